"""`frozen` patterns that name layers by their number: `layers:0-11`, `layers:3/attention`.

One array holds a weight of every layer in a stack, so stacks are split where a range starts and
ends. A frozen stack then needs no gradients and no optimizer state.
"""

import re
from collections.abc import Sequence
from typing import Any

from jaxmoe.errors import UsageError
from jaxmoe.models import TransformerConfig
from jaxmoe.models.transformer import stack_specs

_PREFIX = "layers:"
_RANGE = re.compile(_PREFIX + r"([0-9]{1,9})(?:-([0-9]{1,9}))?(/.+)?")


def stack_breaks(frozen: Sequence[str]) -> tuple[int, ...]:
    """Return the layers at which a new stack must start."""
    ranges = [_parse(pattern)[0] for pattern in frozen if pattern.startswith(_PREFIX)]
    return tuple(sorted({edge for layers in ranges for edge in (layers.start, layers.stop)} - {0}))


def by_path(frozen: Sequence[str], model: Any) -> list[str]:
    """Replace each layer range in `frozen` by its stacks' paths. `model` may be a config."""
    config = getattr(model, "config", model)
    return [
        path
        for pattern in frozen
        for path in (_stacks(pattern, config) if pattern.startswith(_PREFIX) else [pattern])
    ]


def _stacks(pattern: str, config: Any) -> list[str]:
    layers, part = _parse(pattern)
    if not isinstance(config, TransformerConfig):
        raise UsageError(
            f"The frozen pattern {pattern!r} numbers the layers of a jaxmoe.Transformer. "
            "Name the parameters of another model by their paths."
        )
    count = config.num_layers
    if layers.stop > count:
        raise UsageError(
            f"The frozen pattern {pattern!r} reaches layer {layers[-1]}, but the model's {count} "
            f"layers are numbered 0 to {count - 1}."
        )
    starts = [spec.start for spec in stack_specs(config)]
    if not {layers.start, layers.stop} <= {*starts, count}:
        raise UsageError(
            f"The frozen pattern {pattern!r} covers part of a stack. Build the model with "
            f"stack_breaks={stack_breaks([pattern])}."
        )
    inside = f"/*{part}" if part else ""
    stacks = [f"stacks/{index}{inside}" for index, start in enumerate(starts) if start in layers]
    if not config.ngrams or (part or "/ngrams").rstrip("/") != "/ngrams":
        return stacks
    # A layer's table of n-grams lies outside its stack.
    return stacks + [f"ngrams/{i}" for i, at in enumerate(config.ngrams.layers) if at in layers]


def _parse(pattern: str) -> tuple[range, str | None]:
    """Parse a pattern into its layers and the path within each, if it has one."""
    match = _RANGE.fullmatch(pattern)
    layers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not (match and layers):
        raise UsageError(
            f"Cannot read the frozen pattern {pattern!r}. Write layers:3, layers:0-11 (the first "
            "and the last, counted from 0) or layers:0-11/attention."
        )
    return layers, match[3]
