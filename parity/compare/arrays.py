"""Tensors by name, the form in which both sides are compared."""

from typing import Any

import numpy as np
from flax import nnx

Arrays = dict[str, np.ndarray]


def flatten(state: nnx.State) -> dict[str, Any]:
    """The variables of an NNX state, by path."""
    return {"/".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
