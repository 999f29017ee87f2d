"""Mistral: Llama with a sliding window."""

from jaxmoe.models.hf.families.common import read_windows, window_of
from jaxmoe.models.hf.families.family import Family

FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    read=lambda s: read_windows(s, s["sliding_window"], lambda _: True),
    write=lambda c: {"sliding_window": window_of(c)},
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)
