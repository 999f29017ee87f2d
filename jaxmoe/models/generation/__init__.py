"""Text generation: one decoder over a key-value cache, whose finished rows are refilled."""

from jaxmoe.models.generation.api import generate, sample, stream
from jaxmoe.models.generation.decoder import Sample

__all__ = ["Sample", "generate", "sample", "stream"]
