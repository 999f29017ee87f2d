"""Turn a dense transformer into an MoE whose experts start as copies of its MLPs."""

import dataclasses
import math
import warnings
import zlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmoe.errors import UsageError, check_count
from jaxmoe.layers.packed import widened
from jaxmoe.models.config import Storage, TransformerConfig
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.weights import Key, abstract_model, assemble, checked_config, weight_reader
from jaxmoe.routing import TopK
from jaxmoe.utils.dtypes import DTYPES


def upcycle(
    dense: Transformer,
    experts: int,
    top_k: int = 2,
    *,
    layers: Iterable[int] | None = None,
    noise: float = 0.0,
    renormalize: bool = True,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> Transformer:
    """Convert a dense model to an MoE that by default gives the same outputs, to rounding.

    From Sparse Upcycling (arXiv:2212.05055).

    Args:
        dense: A model with no MoE layer. It is left as it is.
        experts: How many copies of each MLP to make.
        top_k: How many of them a token uses.
        layers: The layers to convert, counted from 0. By default all.
        noise: Adds normal noise to each copy, as this fraction of its standard deviation.
        renormalize: Without it, a token's expert weights sum to less than 1.
        seed: For the routers and the noise, which do not depend on the mesh.
        mesh: Spread the new weights over these devices.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(d_model=8, num_layers=1, d_hidden=8, num_experts=0)
        >>> dense = jax.jit(lambda: jaxmoe.Transformer(config, rngs=nnx.Rngs(0)))()
        >>> jaxmoe.upcycle(dense, experts=4, top_k=2).config.num_experts
        (4,)
    """
    if not isinstance(dense, Transformer):
        raise UsageError(f"upcycle takes a model, such as from_hf gives, not {dense!r}.")
    check_count("seed", seed, minimum=0)
    if not 0 <= noise < math.inf:
        raise UsageError(f"noise must be a finite number of at least 0, not {noise}.")
    dense = widened(dense)
    config = upcycled_config(checked_config(dense), experts, top_k, layers, renormalize)
    if not renormalize and top_k < experts:
        warnings.warn(
            f"Without renormalising, a converted MLP's output shrinks to about {top_k}/{experts} "
            "of the dense model's, so the logits will differ.",
            stacklevel=2,
        )
    model, read_dense = abstract_model(config), weight_reader(dense)
    model.source = dense.source

    def normal(key: Key, expert: int, shape: tuple[int, ...]) -> np.ndarray:
        entropy = [seed, key.layer or 0, zlib.crc32(key.name.encode()), expert]
        return np.random.default_rng(entropy).standard_normal(shape, np.float32)

    def read(key: Key, rows: slice) -> np.ndarray:
        if key.name == "moe/gate":
            # Random, or all tokens would choose the same experts; and rounded to the source's
            # dtype, so that the export can keep that dtype.
            gate = normal(key, 0, (config.d_model, experts)) * math.sqrt(0.1 / config.d_model)
            return gate.astype(DTYPES[dense.source.dtype if dense.source else "fp32"])[rows]
        if not key.name.startswith("moe/experts/"):
            return read_dense(key)[rows]
        weight = read_dense(Key(key.layer, key.name.replace("moe/experts/", "mlp/")))
        if not noise:
            return np.broadcast_to(weight, (experts, *weight.shape))[rows]
        std = noise * weight.astype(np.float32).std()
        return np.stack([weight + std * normal(key, e, weight.shape) for e in range(experts)[rows]])

    return assemble(model, read, mesh, dense.embed.embedding.dtype)


def upcycled_config(
    dense: TransformerConfig,
    experts: int,
    top_k: int,
    layers: Iterable[int] | None,
    renormalize: bool,
) -> TransformerConfig:
    """Return the config of the model that `upcycle` makes."""
    if any(kind.num_experts for kind in dense.layers):
        raise UsageError("This model already has MoE layers. Only a dense one can be upcycled.")
    check_count("experts", experts)
    every = range(dense.num_layers)
    chosen = list(every if layers is None else layers)
    if wrong := [layer for layer in chosen if layer not in every]:
        raise UsageError(f"There is no layer {wrong[0]}: the model has layers 0 to {every[-1]}.")
    kinds = dense.layers
    if not (chosen := [layer for layer in chosen if kinds[layer].feed_forward]):
        raise UsageError(f"No layer was chosen that has an MLP. Choose from 0 to {every[-1]}.")
    return dataclasses.replace(
        dense,
        num_experts=tuple(experts if layer in chosen else 0 for layer in every),
        router=TopK(top_k, renormalize=renormalize),
        d_hidden=dense.dense_size,
        # A dense config may set these to no effect; in the MoE they would change the outputs.
        router_bias=False,
        shared_hidden=None,
        shared_gate=False,
        residual=False,
        expert_latent=None,
        expert_scales=False,
        parallel_mlp=False,
        make_router=None,
        make_experts=None,
        storage=Storage(),
    )


def logit_gap(a: Transformer, b: Transformer) -> tuple[float, float]:
    """Return two models' largest logit difference on random tokens, and `a`'s largest logit."""
    tokens = np.random.default_rng(0).integers(a.config.vocab_size, size=(2, 32))

    @jax.jit
    def compare(a: Transformer, b: Transformer) -> tuple[jax.Array, jax.Array]:
        ours, theirs = a(tokens)[0], b(tokens)[0]
        return jnp.abs(ours - theirs).max(), jnp.abs(ours).max()

    with jax.default_matmul_precision("highest"):
        gap, largest = compare(a, b)
    return float(gap), float(largest)
