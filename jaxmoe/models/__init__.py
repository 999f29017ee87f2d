"""The transformer, its Hugging Face import and export, and upcycling."""

from jaxmoe.models.config import Latent, TransformerConfig
from jaxmoe.models.generation import generate, stream
from jaxmoe.models.hf.load import from_hf
from jaxmoe.models.hf.save import to_hf
from jaxmoe.models.hf.source import Source, read_config, read_source
from jaxmoe.models.loss import lm_loss, token_logprobs
from jaxmoe.models.rope import Rope
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.upcycling import upcycle

__all__ = [
    "Latent",
    "Rope",
    "Source",
    "Transformer",
    "TransformerConfig",
    "from_hf",
    "generate",
    "lm_loss",
    "read_config",
    "read_source",
    "stream",
    "to_hf",
    "token_logprobs",
    "upcycle",
]
