"""Half-precision compute parameters beside float32 masters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float32, UInt16

from jaxmoe.errors import UsageError

Bits = Any  # a JAX array in a step, a NumPy one on the way to a checkpoint
_HALF_STEP = 0x8000


def is_float(x: Any) -> bool:
    """Whether `x` is an array of floats, or stands for one."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def cast_floats(tree: Any, dtype: Any) -> Any:
    """Cast the floating arrays in `tree`, and leave the rest."""
    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree)


def carried(name: str, new: Any, old: Array) -> Array:
    """`new` as the next value of the state `old`, whose shape and dtype are fixed."""
    new = jnp.asarray(new)
    if new.shape != old.shape or (is_float(new) and not is_float(old)):
        raise UsageError(
            f"{name} starts as {old.dtype}{list(old.shape)}, and a step makes it "
            f"{new.dtype}{list(new.shape)}. Initialise it with that shape and dtype."
        )
    return new.astype(old.dtype)


def split_bits(master: Float32[Bits, "*s"]) -> tuple[BFloat16[Bits, "*s"], UInt16[Bits, "*s"]]:
    """The nearest bf16 value, ties away from zero, and the 16 bits that restore `master`."""
    bits = master.view(np.uint32) + _HALF_STEP
    return (bits >> 16).astype(np.uint16).view(jnp.bfloat16), bits.astype(np.uint16)


def join_bits(weight: BFloat16[Bits, "*s"], low: UInt16[Bits, "*s"]) -> Float32[Bits, "*s"]:
    """Undo `split_bits`, exactly."""
    high = weight.view(np.uint16).astype(np.uint32)
    return ((high << 16 | low) - _HALF_STEP).view(np.float32)
