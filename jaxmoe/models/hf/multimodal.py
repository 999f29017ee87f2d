"""Take the text model's tensors out of a multimodal release, and put them back for an export."""

from collections.abc import Mapping

from jaxmoe.models.hf.families.family import Multimodal
from jaxmoe.models.hf.files import Stored

_ALONE = "model."


def other_tensors(tensors: Mapping[str, Stored], release: Multimodal) -> dict[str, Stored]:
    """Those of the release's other parts, such as a vision tower."""
    prefixes = tuple(release.left_out.values())
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def text_tensors(tensors: Mapping[str, Stored], release: Multimodal) -> dict[str, Stored]:
    """Those of its text model, under the names that it has alone."""
    others = other_tensors(tensors, release)
    return {
        _renamed(name, release.prefix, _ALONE): tensor
        for name, tensor in tensors.items()
        if name not in others
    }


def name_in_release(name: str, release: Multimodal) -> str:
    """The reverse of the renaming in `text_tensors`."""
    return _renamed(name, _ALONE, release.prefix)


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name
