"""Read a model's weights from a checkpoint's tensors: widened, packed as stored, or in NF4."""

from collections.abc import Mapping

import numpy as np

from jaxmoe.layers.packed import Format
from jaxmoe.models.hf.files import StoredTensor, StoredTensors
from jaxmoe.models.hf.naming import Link
from jaxmoe.models.storage import Arrays, by_expert, in_nf4, packed_arrays, reader_of_groups
from jaxmoe.models.weights import Key, Reader


def checkpoint_reader(
    parts: Mapping[Key, list[Link]],
    tensors: StoredTensors,
    formats: Mapping[Key, Format],
    dtype: np.dtype,
) -> Reader:
    """Return a reader of the weights that `parts` locates, in their `formats` or else plain.

    Each tensor is read once, and experts one at a time. Plain experts are cast to `dtype` at once.
    """
    sharing: dict[str, list[Key]] = {}  # a fused tensor holds both the gate and the up matrices
    for key, links in parts.items():
        sharing.setdefault(links[0].tensor, []).append(key)

    def read(key: Key, rows: slice | None) -> Arrays:
        first, held = parts[key][0], formats.get(key)
        keys, tensor = sharing[first.tensor], tensors[first.tensor]
        if rows is None:
            return _convert(tensor, None, [parts[key][0] for key in keys], held)

        def read_expert(expert: int) -> Arrays:
            if first.expert is None:
                return _convert(tensor, expert, [parts[key][0] for key in keys], held)
            link = parts[key][expert]
            return _convert(tensors[link.tensor], None, [link], held)

        count = first.shape[0] if first.expert is None else len(parts[key])
        return by_expert(read_expert, range(count)[rows], None if held else dtype)

    return reader_of_groups(read)


def _convert(
    tensor: StoredTensor, expert: int | None, links: list[Link], held: Format | None
) -> Arrays:
    """Read a tensor, or one expert's part of it, as the arrays of the weights that it holds."""
    arrays: Arrays = {}
    if tensor.packed and tensor.packed.format == held:
        codes, scales = tensor.packed.read(expert)
        for link in links:
            arrays |= packed_arrays(link.key, link.view(codes), link.view(scales))
        return arrays
    values = tensor.read(expert)
    for link in links:
        weight = link.view(values)
        if link.padding:
            weight = np.pad(weight, ((0, link.padding), (0, 0)))
        arrays |= in_nf4(link.key, weight, held) if held else {link.key: weight}
    return arrays
