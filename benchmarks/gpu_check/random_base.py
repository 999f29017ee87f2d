"""A random base of Qwen3-30B-A3B's widths, loaded as a checkpoint's would be, and LoRA on it."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmoe
from benchmarks.gpu_check.sizes import Sizes
from jaxmoe.layers.adapter import is_adapter
from jaxmoe.layers.offload import offload_base
from jaxmoe.layers.packed import SCALES
from jaxmoe.models.config import Storage
from jaxmoe.models.storage import formats_by_key, with_packed_shapes
from jaxmoe.models.weights import Key, abstract_model, assemble, weight_shapes

_RANK = 8
_POOL = 65_537  # a prime, so that rows and experts begin at different places in it


def base_config(sizes: Sizes, layers: int) -> jaxmoe.TransformerConfig:
    return jaxmoe.TransformerConfig(
        vocab_size=sizes.vocab,
        d_model=sizes.d_model,
        d_hidden=sizes.d_hidden,
        num_layers=layers,
        num_heads=sizes.heads,
        num_kv_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        num_experts=sizes.experts,
        router=jaxmoe.TopK(sizes.k),
        storage=Storage(expert_dtype="bf16"),
    )


def load_base(config: jaxmoe.TransformerConfig, **holding: Any) -> jaxmoe.Transformer:
    """Load the same bf16 weights at each call, a layer at a time. `holding` is as for `_held`."""
    model = _held(abstract_model(config), **holding)
    shapes, packed = weight_shapes(model), formats_by_key(model)
    rng, starts = np.random.default_rng(0), dict(zip(shapes, itertools.count(), strict=False))
    codes, normal = rng.integers(256, size=_POOL, dtype=np.uint8), rng.standard_normal(_POOL)

    def read(key: Key, rows: slice) -> np.ndarray:
        shape = shapes[key]
        pool: np.ndarray
        if key in packed:
            pool = codes
        elif key.name.endswith(SCALES):
            pool = ((2 + normal / 4) / config.d_model**0.5).astype(jnp.bfloat16).view(np.uint16)
        elif len(shape) == 1:  # a norm's scale
            pool = 1 + normal / 8
        else:
            inputs = 1 if key.name.endswith("embedding") else shape[-2]
            pool = (normal / inputs**0.5).astype(jnp.bfloat16)
        # Repeating one pool is much faster than drawing billions of numbers.
        return np.resize(np.roll(pool, 1009 * starts[key]), math.prod(shape)).reshape(shape)[rows]

    return assemble(model, read, jaxmoe.make_mesh(), jnp.dtype(jnp.bfloat16))


def lora_trainer(config: jaxmoe.TransformerConfig, **holding: Any) -> jaxmoe.Trainer:
    """Build a trainer for `load_base`'s weights, whose optimizer state is the last gradient."""

    def model(rngs: nnx.Rngs) -> jaxmoe.Transformer:
        return with_adapters(_held(jaxmoe.Transformer(config, rngs=rngs), **holding), nnx.Rngs(1))

    optimizer = optax.sgd(1e-3, momentum=0.0)
    return jaxmoe.Trainer(
        model, jaxmoe.lm_loss, optimizer, mesh=jaxmoe.make_mesh(), precision="bf16"
    )


def with_adapters(base: jaxmoe.Transformer, rngs: nnx.Rngs) -> jaxmoe.Transformer:
    """Add adapters with no factor at zero, as that would hide the other's gradient."""
    adapted = jaxmoe.add_lora(base, _RANK, rngs=rngs)
    for _, factor in nnx.to_flat_state(nnx.state(adapted, is_adapter)):
        factor[...] += 0.02 * jnp.sin(jnp.arange(factor.size)).reshape(factor.shape)
    return adapted


def _held(
    model: jaxmoe.Transformer, quantize: str | None = None, offload: bool = False
) -> jaxmoe.Transformer:
    model = with_packed_shapes(model, quantize)
    if offload:
        offload_base(model)
    return model
