"""The transformer, its Hugging Face import and export, upcycling and pruning."""

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.generation import Sample, generate, sample, stream
from jaxmoe.models.hf.families import register_family
from jaxmoe.models.hf.families.family import Family, Names
from jaxmoe.models.hf.load import from_hf
from jaxmoe.models.hf.save import to_hf
from jaxmoe.models.hf.source import Source, read_config, read_source
from jaxmoe.models.loss import lm_loss, token_logprobs
from jaxmoe.models.pruning import prune
from jaxmoe.models.rope import Rope
from jaxmoe.models.sizes import DeltaNet, GlobalAttention, Indexer, Latent, Mamba, NGrams, Streams
from jaxmoe.models.transformer import Transformer
from jaxmoe.models.upcycling import upcycle

__all__ = [
    "DeltaNet",
    "Family",
    "GlobalAttention",
    "Indexer",
    "Latent",
    "Mamba",
    "NGrams",
    "Names",
    "Rope",
    "Sample",
    "Source",
    "Streams",
    "Transformer",
    "TransformerConfig",
    "from_hf",
    "generate",
    "lm_loss",
    "prune",
    "read_config",
    "read_source",
    "register_family",
    "sample",
    "stream",
    "to_hf",
    "token_logprobs",
    "upcycle",
]
