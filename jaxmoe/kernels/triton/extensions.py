"""Operations that Triton has and Pallas does not expose.

They use Pallas's private lowering, which no longer changes: it ends with JAX 0.12.1.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.pallas.triton import lowering
from jax._src.state import WriteEffect
from jax.extend import core
from jaxtyping import Array, Float, Int

# For the exact GELU.
lowering.triton_lowering_rules.setdefault(lax.copy_p, lambda _, x: x)
lowering.triton_lowering_rules.setdefault(
    lax.erfc_p,
    lowering._make_dispatch_table(
        "erfc", cuda=[lowering._Extern([jnp.float32], "__nv_erfcf", jnp.float32)]
    ),
)

_relaxed_add = core.Primitive("relaxed_add")
_relaxed_add.multiple_results = True
_relaxed_add.def_effectful_abstract_eval(lambda *_: ([], {WriteEffect(0)}))


@lowering.register_lowering(_relaxed_add)
def _lower(context: Any, pointer: Any, offsets: Any, values: Any) -> list:
    pointers = lowering._add(lowering._bcast_to(pointer, context.avals_in[1].shape), offsets)
    triton = lowering.tt_dialect
    lowering._atomic_rmw(triton.RMWOp.FADD, pointers, values, semantic=triton.MemSemantic.RELAXED)
    return []


def relaxed_add(flat: Any, offsets: Int[Array, "M N"], values: Float[Array, "M N"]) -> None:
    """`flat[offsets] += values`, atomically. Pallas's own atomics fence memory at each value."""
    _relaxed_add.bind(flat, offsets, values)
