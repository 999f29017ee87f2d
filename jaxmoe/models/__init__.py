"""The transformer, its Hugging Face import and export, and upcycling."""

from jaxmoe.models.config import Latent, TransformerConfig
from jaxmoe.models.rope import Rope

__all__ = ["Latent", "Rope", "TransformerConfig"]
