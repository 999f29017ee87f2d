"""The options of the one transformer that serves every model family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flax import nnx

from jaxmoe.dispatch import Dispatcher
from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.kernels import KernelChoice
from jaxmoe.layers.packed import Format
from jaxmoe.models.rope import Rope
from jaxmoe.routing import Router
from jaxmoe.routing.protocol import RouterLike, hooks_of
from jaxmoe.routing.routers import DEFAULT_ROUTER

MAX_LAYERS, MAX_MTP_LAYERS = 4096, 64


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA), from DeepSeek-V2 (arXiv:2405.04434).

    Keys and values, and queries if `q_rank` is set, pass through a low rank.
    The last `rope_dim` of a head's `head_dim` query and key features are rotated, and that part
    of the key is shared by all heads. Values have `v_dim` features per head.

    Examples:
        >>> import jaxmoe
        >>> latent = jaxmoe.models.Latent(kv_rank=32, rope_dim=8, v_dim=16)
        >>> jaxmoe.TransformerConfig(head_dim=24, latent=latent).rope_dim
        8
    """

    kv_rank: int
    rope_dim: int
    v_dim: int
    q_rank: int | None = None
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("kv_rank", "rope_dim", "v_dim"):
            check_count(f"latent.{name}", getattr(self, name))
        if self.q_rank is not None:
            check_count("latent.q_rank", self.q_rank)
        check_positive("latent.norm_eps", self.norm_eps)


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of linear attention by Gated DeltaNet (arXiv:2412.06464), as in Qwen3-Next.

    Each value head keeps a `key_dim x value_dim` state, which decays and is overwritten key by key.
    Neighbouring value heads share a head of queries and keys. All three first pass through a causal
    convolution over `conv_size` tokens. `fused` stores the four projections from the model's width
    as two, which share their LoRA adapters and Muon's updates.

    Examples:
        >>> import jaxmoe
        >>> sizes = jaxmoe.models.DeltaNet(key_heads=2, value_heads=4, key_dim=16, value_dim=16)
        >>> config = jaxmoe.TransformerConfig(delta_net=sizes, linear_attention=(True, False))
        >>> [layer.linear for layer in config.layers]
        [True, False]
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    fused: bool = False

    def __post_init__(self) -> None:
        for name in ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size"):
            check_count(f"delta_net.{name}", getattr(self, name))
        if self.value_heads % self.key_heads:
            raise UsageError(
                f"delta_net.key_heads={self.key_heads} must divide "
                f"delta_net.value_heads={self.value_heads}."
            )

    @property
    def channels(self) -> int:
        """Return the total width of the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Storage(NamedTuple):
    """How a checkpoint stores a model's weights. Only a model that is loaded packed follows it.

    Attributes:
        formats: The layer, the name within it and the format of each quantised weight.
        expert_dtype: The narrowest of "fp32", "bf16" and "fp16" that holds the experts' values.
    """

    formats: tuple[tuple[int, str, Format], ...] = ()
    expert_dtype: str = "fp32"


class LayerKind(NamedTuple):
    """The options that may differ between layers. Zero experts means a dense MLP."""

    num_experts: int
    window: int | None
    linear: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A pre-norm causal decoder. docs/models.md describes each option.

    `num_experts`, `window` and `linear_attention` take one value for all layers, or a pattern that
    repeats over them: `num_experts=(0, 8)` alternates dense and MoE layers.

    Each MoE layer calls `make_router(d_model, num_experts, rngs=rngs)`, if it is given, for a
    router of its own, which may have parameters; and likewise
    `make_experts(d_model, d_hidden, num_experts, rngs=rngs)` for its experts.

    Fewer `num_kv_heads` than `num_heads` is grouped-query attention (GQA, arXiv:2305.13245).

    Examples:
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(num_layers=4, num_experts=(0, 8), num_kv_heads=2)
        >>> [layer.num_experts for layer in config.layers]
        [0, 8, 0, 8]
    """

    vocab_size: int = 256
    d_model: int = 128
    num_layers: int = 2
    # Attention
    num_heads: int = 4
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope: Rope = field(default_factory=Rope)
    window: int | tuple[int | None, ...] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip_qkv: float | None = None
    sinks: bool = False
    attention_scale: float | None = None
    attention_gate: bool = False
    latent: Latent | None = None
    linear_attention: bool | tuple[bool, ...] = False
    delta_net: DeltaNet | None = None
    # Feed-forward
    d_hidden: int = 256
    dense_hidden: int | None = None
    activation: str = "swiglu"
    mlp_bias: bool = False
    num_experts: int | tuple[int, ...] = 8
    router: RouterLike = DEFAULT_ROUTER
    router_bias: bool = False
    shared_hidden: int | None = None
    shared_gate: bool = False
    residual: bool = False
    # Norms, embeddings and scales
    norm_eps: float = 1e-5
    zero_centred_norm: bool = False
    tie_embeddings: bool = False
    pad_id: int | None = None
    embed_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    # Multi-token prediction: extra layers that predict tokens further ahead
    mtp_layers: int = 0
    # Speed and memory only
    remat: str | Callable[..., Any] = "full"
    kernel: str | KernelChoice = "auto"
    dispatch: Dispatcher | None = None
    split: Literal["experts", "hidden"] = "experts"
    # Custom routers and experts
    make_router: Callable[..., RouterLike] | None = None
    make_experts: Callable[..., nnx.Module] | None = None
    # Layers at which a new stack starts, so that the layers before can be frozen separately
    stack_breaks: tuple[int, ...] = ()
    # Set by `read_config` and `from_hf`. It describes the files, and is no part of the model.
    storage: Storage = field(default=Storage(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("num_experts", "window", "linear_attention", "stack_breaks"):
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        self._check_numbers()
        self._check_factories()
        self._check_layers()
        self._check_attention()
        self._check_linear_attention()

    @property
    def kv_heads(self) -> int:
        """Return `num_kv_heads`, which defaults to `num_heads`."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        """Return `head_dim`, which defaults to `d_model / num_heads`."""
        return self.head_dim or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        """Return the width of a head's values."""
        return self.latent.v_dim if self.latent else self.head_size

    @property
    def rope_dim(self) -> int:
        """Return how many of a head's features RoPE rotates."""
        return self.latent.rope_dim if self.latent else int(self.head_size * self.rope.fraction)

    @property
    def score_scale(self) -> float:
        """Return `attention_scale`, which defaults to `head_size ** -0.5`."""
        return self.attention_scale or self.head_size**-0.5

    @property
    def dense_size(self) -> int:
        """Return `dense_hidden`, which defaults to `d_hidden`."""
        return self.dense_hidden or self.d_hidden

    @property
    def layers(self) -> tuple[LayerKind, ...]:
        """List each layer's expert count, window and kind of attention."""
        patterns = map(self._per_layer, ("num_experts", "window", "linear_attention"))
        return tuple(
            LayerKind(experts, None if linear else window, linear)
            for experts, window, linear in zip(*patterns, strict=True)
        )

    @property
    def prediction_layers(self) -> tuple[LayerKind, ...]:
        """List the `mtp_layers`, which have full attention and the last MoE's expert count."""
        experts = next((kind.num_experts for kind in reversed(self.layers) if kind.num_experts), 0)
        return (LayerKind(experts, None),) * self.mtp_layers

    def _per_layer(self, name: str) -> tuple[Any, ...]:
        value = getattr(self, name)
        pattern = value if isinstance(value, tuple) else (value,)
        if not pattern or self.num_layers % len(pattern):
            raise UsageError(
                f"{name} has {len(pattern)} entries for {self.num_layers} layers. "
                "Give one value, one a layer, or a pattern whose length divides num_layers."
            )
        return pattern * (self.num_layers // len(pattern))

    def _check_numbers(self) -> None:
        for name in ("vocab_size", "d_model", "num_layers", "num_heads", "d_hidden"):
            check_count(name, getattr(self, name))
        check_count("mtp_layers", self.mtp_layers, minimum=0)
        for name, limit in (("mtp_layers", MAX_MTP_LAYERS), ("num_layers", MAX_LAYERS)):
            if (value := getattr(self, name)) > limit:
                raise UsageError(f"{name}={value} is above the limit of {limit}.")
        for name in ("num_kv_heads", "head_dim", "dense_hidden", "shared_hidden"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("norm_eps", "embed_scale", "branch_scale", "logit_scale"):
            check_positive(name, getattr(self, name))
        for name in ("clip_qkv", "attention_scale"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.pad_id is not None and self.pad_id not in range(self.vocab_size):
            raise UsageError(f"pad_id={self.pad_id} is outside a vocabulary of {self.vocab_size}.")

    def _check_factories(self) -> None:
        for name in ("make_router", "make_experts"):
            make = getattr(self, name)
            if make is not None and (not callable(make) or isinstance(make, nnx.Module | Router)):
                raise UsageError(
                    f"Each layer calls {name} to make its own, so give it a class or a function, "
                    f"not an instance of {type(make).__name__}."
                )
        if self.make_router is not None and self.router != DEFAULT_ROUTER:
            raise UsageError("make_router replaces router. Give only one of them.")
        if isinstance(self.router, nnx.Module) and nnx.state(self.router, nnx.Param):
            raise UsageError(
                f"The router {type(self.router).__name__} has parameters, so each layer needs its "
                "own. Pass make_router, called as make_router(d_model, num_experts, rngs=rngs)."
            )

    def _check_layers(self) -> None:
        for kind in dict.fromkeys(self.layers):
            check_count("num_experts", kind.num_experts, minimum=0)
            if kind.window is not None:
                check_count("window", kind.window)
            if kind.num_experts and self.make_router is None:
                hooks_of(self.router).check(kind.num_experts)

    def _check_attention(self) -> None:
        check_choice("qk_norm", self.qk_norm, (None, "head", "projection"))
        if self.head_dim is None and self.d_model % self.num_heads:
            raise UsageError(
                f"d_model={self.d_model} cannot be split over num_heads={self.num_heads}. "
                "Use a divisor of d_model, or set head_dim."
            )
        if self.num_heads % self.kv_heads:
            raise UsageError(
                f"num_kv_heads={self.kv_heads} must divide num_heads={self.num_heads}."
            )
        if self.rope_dim % 2 or not 0 < self.rope_dim <= self.head_size:
            raise UsageError(
                f"RoPE cannot rotate {self.rope_dim} of a head's {self.head_size} features. "
                "Use an even head_dim, of which rope.fraction or latent.rope_dim is an even part."
            )
        if self.latent and (self.kv_heads != self.num_heads or self.qk_norm or self.clip_qkv):
            raise UsageError("Latent attention takes no num_kv_heads, qk_norm or clip_qkv.")
        if self.latent and self.rope.fraction != 1:
            raise UsageError("Latent attention takes latent.rope_dim in place of rope.fraction.")
        if self.latent and (self.attention_gate or self.zero_centred_norm):
            raise UsageError("Latent attention takes no attention_gate or zero_centred_norm.")

    def _check_linear_attention(self) -> None:
        for kind in dict.fromkeys(self.layers):
            check_choice("linear_attention", kind.linear, (False, True))
        linear = any(kind.linear for kind in self.layers)
        if linear and self.delta_net is None:
            raise UsageError(
                "linear_attention needs the sizes in delta_net: key_heads, value_heads, key_dim "
                "and value_dim."
            )
        if self.delta_net and not linear:
            raise UsageError(
                "delta_net does nothing without linear_attention, which says in which layers: "
                "[true, true, true, false] leaves full attention in every fourth."
            )
