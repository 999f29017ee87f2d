"""The precisions, by the names that users give them."""

import jax.numpy as jnp

DTYPES = {"fp32": jnp.dtype("float32"), "bf16": jnp.dtype("bfloat16"), "fp16": jnp.dtype("float16")}
