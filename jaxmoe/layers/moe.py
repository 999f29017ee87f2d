"""The Mixture-of-Experts layer: route, dispatch, compute, combine."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, Integer, Shaped

from jaxmoe.dispatch import AllGather, Auto, Dispatcher
from jaxmoe.errors import UsageError, check_choice, check_count
from jaxmoe.kernels import KernelChoice
from jaxmoe.kernels.common import wide
from jaxmoe.layers.experts import MLP, FeedForward
from jaxmoe.layers.linear import Linear, project_in_fp32
from jaxmoe.layers.local_experts import (
    check_experts,
    dispatch_choices,
    dispatch_tokens,
    local_experts,
    routed_tokens,
)
from jaxmoe.layers.moe_parallel import SplitRows, call_on_mesh
from jaxmoe.layers.packed import PACKED_OUTPUT, is_packed
from jaxmoe.layers.params import ExpertSlots, Fp32Param, RouterBias, RouterLoad, role_of
from jaxmoe.layers.randomness import RowRngs
from jaxmoe.layers.state import variables
from jaxmoe.mesh import Grid, mesh_sizes, varying
from jaxmoe.routing import Context, Routing, Stats, update_bias
from jaxmoe.routing.protocol import RouterLike, hooks_of
from jaxmoe.routing.routers import DEFAULT_ROUTER
from jaxmoe.routing.stats import LayerPath, layer_stats


class MoE(nnx.Module):
    """A Mixture-of-Experts layer: `y, stats = moe(x, mask=None, routes=None)`.

    The result is the same on one device, under `jax.set_mesh`, and in a `Trainer`. Under context
    parallelism it takes this device's part of each row, `[rows, part, d_model]`.

    The layer is from Shazeer et al. (arXiv:1701.06538). It drops no tokens by default, as in
    MegaBlocks (arXiv:2211.15841). Shared experts are from DeepSeekMoE (arXiv:2401.06066), and
    PR-MoE from DeepSpeed-MoE (arXiv:2201.05596).

    Args:
        d_model: The width of the input and the output.
        d_hidden: Each expert's hidden width.
        num_experts: How many experts there are, over all devices.
        router: Chooses each token's experts from its logits: a `Router`, or a function like one.
        activation: As in `FeedForward`.
        bias: Whether the experts' projections have biases.
        experts: Your own network, `experts(rows, sizes)`, with `ExpertParam` weights.
        router_bias: Adds a trained bias to the logits.
        shared_hidden: The width of an MLP that every token also passes through.
        shared_gate: Scales that MLP's output by a learned sigmoid.
        residual: Mixes the output with a dense MLP's by a learned softmax (PR-MoE).
        latent: The routed experts work at this width, between two projections that they share.
        expert_scales: Multiplies each expert's routing weight by a learned factor.
        split: "experts" gives each device whole experts, and "hidden" a slice of every expert.
        dispatch: The token `Dispatcher`. By default, the built-in one that sends fewer bytes.
        kernel: "auto", "portable" to turn the GPU kernels off, or what `tune_kernels` returned.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmoe
        >>> def layer(x):
        ...     return jaxmoe.MoE(8, 16, num_experts=4, router=jaxmoe.TopK(2), rngs=nnx.Rngs(0))(x)
        >>> y, stats = jax.eval_shape(layer, jnp.ones((2, 5, 8)))
        >>> y.shape, stats.layers[0].load.shape
        ((2, 5, 8), (4,))
    """

    # The trainer sets these: the layer's path in the model, and where it has moved the experts.
    origin: str | None = None
    expert_slots: ExpertSlots | None = None

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        router: RouterLike = DEFAULT_ROUTER,
        activation: str = "swiglu",
        bias: bool = False,
        experts: nnx.Module | None = None,
        router_bias: bool = False,
        shared_hidden: int | None = None,
        shared_gate: bool = False,
        residual: bool = False,
        latent: int | None = None,
        expert_scales: bool = False,
        split: str = "experts",
        dispatch: Dispatcher | None = None,
        kernel: str | KernelChoice = "auto",
        rngs: nnx.Rngs,
    ):
        check_count("d_model", d_model)
        check_count("d_hidden", d_hidden)
        check_count("num_experts", num_experts)
        if latent is not None:
            check_count("latent", latent)
        _check_dispatch(split, dispatch, custom_experts=experts is not None)
        if shared_gate and shared_hidden is None:
            raise UsageError("shared_gate needs a shared expert: set shared_hidden too.")
        hooks = hooks_of(router)
        hooks.check(num_experts)
        if isinstance(router, nnx.Module):
            _mark_as_router(router)
        self.d_model, self.d_hidden, self.num_experts = d_model, d_hidden, num_experts
        self.router, self.split, self.dispatch = router, split, dispatch
        self.deterministic = False
        self.counts_load = False  # the trainer turns this on for its training steps

        def gate(outputs: int) -> Fp32Param:
            init = nnx.initializers.variance_scaling(0.1, "fan_in", "truncated_normal")
            return Fp32Param(init(rngs.params(), (d_model, outputs), jnp.float32), role="router")

        def mlp(width: int) -> MLP:
            return MLP(d_model, width, activation=activation, bias=bias, rngs=rngs)

        # Keep this order: it decides which random key initialises each weight.
        self.gate = gate(num_experts)
        self.gate_bias = Fp32Param(jnp.zeros(num_experts), role="bias") if router_bias else None

        if experts is None:
            options: dict[str, Any] = {"activation": activation, "bias": bias, "kernel": kernel}
            experts = FeedForward(latent or d_model, d_hidden, num_experts, **options, rngs=rngs)
        else:
            has_mlp = shared_hidden is not None or residual
            _warn_of_unused_options(activation, bias, kernel, has_mlp)
        check_experts(experts, num_experts)
        self.experts = experts
        if split == "hidden":
            for weight in variables(experts, nnx.Param).values():
                weight.set_metadata(split_hidden=True)

        self.shared = None if shared_hidden is None else mlp(shared_hidden)
        self.shared_gate = gate(1) if shared_gate else None
        self.residual = mlp(d_hidden) if residual else None
        self.mixer = gate(2) if residual else None
        self.mixer_bias = Fp32Param(jnp.zeros(2), role="bias") if residual else None
        self.latent_in = Linear(d_model, latent, use_bias=bias, rngs=rngs) if latent else None
        self.latent_out = Linear(latent, d_model, use_bias=bias, rngs=rngs) if latent else None
        self.gains = Fp32Param(jnp.ones(num_experts), role="other") if expert_scales else None

        rate = hooks.bias_rate
        self.selection_bias = None if rate is None else RouterBias(jnp.zeros(num_experts))
        self.step_load = RouterLoad(jnp.zeros(num_experts, jnp.int32)) if rate else None
        self.rngs = RowRngs(rngs) if hooks.random else None

    def __call__(
        self,
        x: Float[Array, "*batch D"],
        mask: Shaped[Array, "*batch"] | None = None,
        routes: Integer[Array, "*batch K"] | None = None,
        *,
        router_input: Float[Array, "*batch D"] | None = None,
        dropless: bool = False,
        dispatch: Dispatcher | None = None,
        measure: bool = False,
    ) -> tuple[Float[Array, "*batch D"], Stats]:
        """Return the layer's output and its routing statistics.

        Args:
            x: The tokens.
            mask: False for padding, which gives zero and is left out of the statistics.
            routes: The `stats.routes[0]` of an earlier call, to repeat its choice of experts.
            router_input: What the router reads, if not `x`.
            dropless: Ignore the router's capacity, as generation does.
            dispatch: Replaces the layer's dispatcher for this call. With `split="hidden"` it must
                send every token to every peer, as `AllGather` does.
            measure: Add the `norms` of the experts' weighted outputs to the statistics. They must
                not depend on the batch, so this implies `dropless`.
        """
        x = jnp.asarray(x)
        self._check_shapes(x, mask, routes)
        real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
        mesh = jax.sharding.get_abstract_mesh()
        # `mesh_sizes` refuses unknown axes, along which tokens would be counted twice.
        if math.prod(mesh_sizes(mesh)) > 1 and not mesh.manual_axes:
            options = {"dropless": dropless, "dispatch": dispatch, "measure": measure}
            return call_on_mesh(self, mesh, x, real, routes, router_input, **options)

        real = varying(real.ravel())

        def flattened(x: Array) -> Float[Array, "T D"]:
            tokens = varying(x.reshape(-1, self.d_model))
            return tokens if mask is None else jnp.where(real[:, None], tokens, 0)

        tokens, length = flattened(x), x.shape[-2] if x.ndim > 2 else None
        read = tokens if router_input is None else flattened(router_input)
        context = self._context(read, real, routes, length, dropless or measure)
        logits, routing = self._route(read, context, SplitRows(x.shape[:-1]))
        kept = real[:, None] & (routing.weights != 0 if routing.kept is None else routing.kept)
        kept &= (routing.experts >= 0) & (routing.experts < self.num_experts)
        y, rounds, norms = self._run_experts(tokens, routing, kept, dispatch, measure)
        y = self._add_dense(tokens, y)
        if mask is not None:
            y = jnp.where(real[:, None], y, 0)
        stats = layer_stats(logits, routing, real, kept, rounds, x.shape[:-1])
        norms = None if norms is None else norms.reshape(*x.shape[:-1], -1)
        stats = dataclasses.replace(stats, origin=LayerPath(self.origin), norms=norms)
        if self.step_load is not None and self.counts_load and not self.deterministic:
            self.step_load[...] += stats.load
        return y.astype(x.dtype).reshape(x.shape), Stats((stats,))

    def end_step(self) -> None:
        """Update the selection bias from this step's expert loads. The trainer calls this."""
        if self.selection_bias is not None and self.step_load is not None:
            load, rate = self.step_load[...], hooks_of(self.router).bias_rate or 0.0
            self.selection_bias[...] = update_bias(self.selection_bias[...], load, rate)
            self.step_load[...] = jnp.zeros_like(load)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Switch between training and evaluation. `nnx.view` calls this."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _check_shapes(self, x: Array, mask: Array | None, routes: Array | None) -> None:
        batch = x.shape[:-1]
        if x.ndim < 2 or x.shape[-1] != self.d_model or 0 in batch:
            raise UsageError(f"x must be [..., tokens, {self.d_model}] and not empty: {x.shape}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UsageError(f"x must hold floats, not {x.dtype}. Embed the tokens first.")
        if mask is not None and jnp.shape(mask) != batch:
            raise UsageError(f"x is {x.shape}, so mask must be {batch}, not {jnp.shape(mask)}.")
        if routes is not None and jnp.shape(routes)[:-1] != batch:
            raise UsageError(f"x is {x.shape}, so routes must be {batch} + (k,): {routes.shape}.")

    def _context(
        self,
        tokens: Float[Array, "T D"],
        real: Bool[Array, " T"],
        routes: Integer[Array, "*batch K"] | None,
        sequence_length: int | None,
        dropless: bool,
    ) -> Context:
        return Context(
            key=self.rngs.peek() if self.rngs else None,
            mask=real,
            training=not self.deterministic,
            sequence_length=sequence_length,
            offset=self.rngs.first_row(len(tokens)) if self.rngs else 0,
            axes=Grid.current().rows,
            replay=None if routes is None else jnp.reshape(routes, (len(tokens), -1)),
            hidden=tokens,
            dropless=dropless,
        )

    @jax.named_scope("route")
    def _route(
        self, tokens: Float[Array, "T D"], context: Context, parts: SplitRows
    ) -> tuple[Float[Array, "T E"], Routing]:
        widened = tokens.astype(wide(tokens.dtype))
        hooks = hooks_of(self.router)
        local, context = parts.contexts(context)
        # Without noise, keep the tokens in half precision: the gate's matmul is then faster.
        tokens = tokens if (noisy := hooks.perturb_input(widened, local)) is widened else noisy
        logits = project_in_fp32(tokens, self.gate, self.gate_bias)
        bias = None if self.selection_bias is None else self.selection_bias[...]
        routing = parts.local_routing(self.router(parts.join(logits), bias, context=context))
        if context.replay is not None and "replay" not in context.used:
            raise UsageError("This router cannot replay routes: have it call context.choose.")
        if self.rngs and "key" in context.used:
            self.rngs.advance()
        return logits, dataclasses.replace(routing, experts=routing.experts.astype(jnp.int32))

    def _run_experts(
        self,
        tokens: Float[Array, "T D"],
        routing: Routing,
        kept: Bool[Array, "T K"],
        dispatch: Dispatcher | None,
        measure: bool,
    ) -> tuple[Float[Array, "T D"], Int[Array, ""], Float[Array, "T K"] | None]:
        hidden = self.d_hidden if self.split == "hidden" else None
        local = local_experts(self.experts, self.num_experts, hidden)
        if self.gains is not None:
            scales = self.gains[...].at[routing.experts].get(mode="clip")
            routing = dataclasses.replace(routing, weights=routing.weights * scales)
        if self.latent_in is not None:
            tokens = self.latent_in(tokens)
        routed = routed_tokens(
            tokens, routing, kept, self.experts, local, self.num_experts, self.expert_slots
        )
        call = dispatch or self.dispatch or Auto(), routed, local
        y, rounds, norms = dispatch_choices(*call) if measure else (*dispatch_tokens(*call), None)
        if variables(self.experts, is_packed):
            y = checkpoint_name(y, PACKED_OUTPUT)
        if self.latent_out is not None:
            y = self.latent_out(y.astype(tokens.dtype))
        if not self.deterministic:
            for count in variables(self.experts, nnx.RngCount).values():
                count[...] += 1
        return y, rounds, norms

    def _add_dense(self, x: Float[Array, "T D"], y: Float[Array, "T D"]) -> Float[Array, "T D"]:
        if self.shared is not None:
            gate = self.shared_gate
            y += (1 if gate is None else nnx.sigmoid(project_in_fp32(x, gate))) * self.shared(x)
        if self.residual is not None and self.mixer is not None:
            logits = project_in_fp32(x, self.mixer, self.mixer_bias)
            # A softmax of two, without the division that XLA rounds differently in each program.
            mix = nnx.sigmoid(logits - logits[:, ::-1])
            y = mix[:, :1] * y + mix[:, 1:] * self.residual(x)
        return y


def _check_dispatch(split: str, dispatch: Dispatcher | None, custom_experts: bool) -> None:
    check_choice("split", split, ("experts", "hidden"))
    if dispatch is not None and (not callable(dispatch) or isinstance(dispatch, type)):
        raise UsageError(
            f"dispatch must be AllToAll(), AllGather(), a dispatcher of your own or None, "
            f"not {dispatch!r}."
        )
    if split == "hidden" and (custom_experts or not isinstance(dispatch, AllGather | Auto | None)):
        raise UsageError(
            'split="hidden" needs the built-in experts and the all-gather transport. '
            "Leave out `experts` and `dispatch`."
        )


def _warn_of_unused_options(
    activation: str, bias: bool, kernel: str | KernelChoice, has_mlp: bool
) -> None:
    given = {
        "kernel": kernel != "auto",
        "activation": activation != "swiglu" and not has_mlp,
        "bias": bias and not has_mlp,
    }
    if unused := [name for name in given if given[name]]:
        warnings.warn(
            f"With your own experts, MoE ignores {' and '.join(unused)}. Set such options on the "
            "experts themselves.",
            stacklevel=2,
        )


def _mark_as_router(router: nnx.Module) -> None:
    """Give the matrices of a router module the role "router", unless they declare another."""
    for path, param in variables(router, nnx.Param).items():
        if "role" not in param.get_metadata() and role_of(path, param).is_matrix:
            param.set_metadata(role="router")
