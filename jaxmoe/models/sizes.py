"""The sizes of the optional parts that a `TransformerConfig` can give its layers."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.models.rope import Rope

# The n-grams' hash is computed in 32 bits, which bounds a table's size.
MAX_NGRAM_ROWS = 2**27


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA), from DeepSeek-V2 (arXiv:2405.04434).

    Keys and values, and queries if `q_rank` is set, pass through a low rank.
    The last `rope_dim` of a head's `head_dim` query and key features are rotated, and that part
    of the key is shared by all heads. Values have `v_dim` features per head.

    Examples:
        >>> import jaxmoe
        >>> latent = jaxmoe.models.Latent(kv_rank=32, rope_dim=8, v_dim=16)
        >>> jaxmoe.TransformerConfig(head_dim=24, latent=latent).rope_dim
        8
    """

    kv_rank: int
    rope_dim: int
    v_dim: int
    q_rank: int | None = None
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        _check_counts("latent", self)
        if self.q_rank is not None:
            check_count("latent.q_rank", self.q_rank)
        check_positive("latent.norm_eps", self.norm_eps)


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of linear attention by Gated DeltaNet (arXiv:2412.06464), as in Qwen3-Next.

    Each value head keeps a `key_dim x value_dim` state, which decays and is overwritten key by key.
    Neighbouring value heads share a head of queries and keys. All three first pass through a causal
    convolution over `conv_size` tokens. `fused` stores the four projections from the model's width
    as two, which share their LoRA adapters and Muon's updates. `gate` is the output gate's
    activation.

    Examples:
        >>> import jaxmoe
        >>> sizes = jaxmoe.models.DeltaNet(key_heads=2, value_heads=4, key_dim=16, value_dim=16)
        >>> config = jaxmoe.TransformerConfig(delta_net=sizes, linear_attention=(True, False))
        >>> [layer.linear for layer in config.layers]
        [True, False]
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    fused: bool = False
    gate: Literal["silu", "sigmoid"] = "silu"

    def __post_init__(self) -> None:
        _check_counts("delta_net", self)
        check_choice("delta_net.gate", self.gate, ("silu", "sigmoid"))
        if self.value_heads % self.key_heads:
            raise UsageError(
                f"delta_net.key_heads={self.key_heads} must divide "
                f"delta_net.value_heads={self.value_heads}."
            )

    @property
    def channels(self) -> int:
        """Return the total width of the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Mamba:
    """The sizes of linear attention by Mamba-2 (arXiv:2405.21060), as in Nemotron 3 and Granite 4.

    Each head keeps a `state_dim x head_dim` state, which decays and is added to token by token. The
    heads of one of the `groups` share their queries and keys, which the paper calls C and B. `bias`
    is for the two projections, and `step_limits` clips each token's time step.

    Examples:
        >>> import jaxmoe
        >>> sizes = jaxmoe.models.Mamba(heads=4, head_dim=16, state_dim=8)
        >>> config = jaxmoe.TransformerConfig(mamba=sizes, linear_attention=(True, False))
        >>> [layer.mixer for layer in config.layers]
        ['mamba', 'attention']
    """

    heads: int
    head_dim: int
    state_dim: int
    groups: int = 1
    conv_size: int = 4
    conv_bias: bool = True
    bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)

    def __post_init__(self) -> None:
        _check_counts("mamba", self)
        if self.heads % self.groups:
            raise UsageError(f"mamba.groups={self.groups} must divide mamba.heads={self.heads}.")
        if not 0 <= self.step_limits[0] <= self.step_limits[1]:
            raise UsageError(f"mamba.step_limits={self.step_limits} must ascend from 0 or more.")

    @property
    def width(self) -> int:
        """Return the total width of the values."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Return the total width of the values, keys and queries."""
        return self.width + 2 * self.groups * self.state_dim


@dataclass(frozen=True)
class GlobalAttention:
    """The options that the layers with no window have in place of the config's, as in Gemma 4.

    Examples:
        >>> import jaxmoe
        >>> wide = jaxmoe.models.GlobalAttention(64, 1, jaxmoe.models.Rope(1e6))
        >>> config = jaxmoe.TransformerConfig(window=(8, None), global_attention=wide)
        >>> [config.for_attention(layer.window).head_size for layer in config.layers]
        [32, 64]
    """

    head_dim: int
    num_kv_heads: int
    rope: Rope
    keys_as_values: bool = False


@dataclass(frozen=True)
class Indexer:
    """Sparse attention over the blocks of keys that a small, frozen indexer picks, as in Qwen4.

    A document is cut into blocks of `block` tokens. The indexer scores them with `heads` heads of
    `head_dim` features. A query attends to the best complete ones, which hold `budget` tokens, and
    to the incomplete one that it is in.

    Examples:
        >>> from jaxmoe.models import Indexer
        >>> Indexer(heads=4, head_dim=128, budget=2048, block=4).reach
        2051
    """

    heads: int
    head_dim: int
    budget: int
    block: int

    def __post_init__(self) -> None:
        _check_counts("indexer", self)
        if self.budget % self.block:
            raise UsageError(f"indexer.block={self.block} must divide its budget={self.budget}.")

    @property
    def reach(self) -> int:
        """Return the most keys that a query sees. Up to that length, attention is not sparse."""
        return self.budget + self.block - 1


@dataclass(frozen=True)
class Streams:
    """Hyper-connections (arXiv:2409.19606) as in Qwen4: `count` residual streams in place of one.

    A branch reads their mean under gates of rank `rank`, and writes to each with its own weight.

    Examples:
        >>> import jaxmoe
        >>> jaxmoe.TransformerConfig(d_model=64, streams=jaxmoe.models.Streams(4, 8)).stream_width
        256
    """

    count: int
    rank: int

    def __post_init__(self) -> None:
        _check_counts("streams", self)


@dataclass(frozen=True)
class NGrams:
    """Embeddings of each token's hashed n-grams, which some layers add to their input, as in Qwen4.

    Attributes:
        layers: The layers, from 0, that have a table.
        dim: The width of a token's embeddings, side by side.
        rows: Each hash has about this many rows of a table: the next unused prime.
        eos_id: The token that ends a text. It stands for whatever lies before a text's start.
        longest: N-grams have from 2 tokens to this many.
        hashes: How many hashes there are for each length.
        conv_size: The taps of the convolution after the lookup, which are `longest` tokens apart.
        seed: Decides the hashes' multipliers.
        multiple: A table is padded to a multiple of this many rows.
        parts: It is then stored in this many parts, which are loaded and saved one at a time.

    Examples:
        >>> from jaxmoe.models import NGrams
        >>> NGrams(layers=(1,), dim=64, rows=1000, eos_id=0, hashes=2).heads
        4
    """

    layers: tuple[int, ...]
    dim: int
    rows: int
    eos_id: int
    longest: int = 3
    hashes: int = 8
    conv_size: int = 4
    seed: int = 1234
    multiple: int = 128
    parts: int = 1

    def __post_init__(self) -> None:
        _check_counts("ngrams", self, from_zero=("eos_id", "seed"))
        check_count("ngrams.longest", self.longest, minimum=2)
        object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))
        if self.dim % self.heads:
            raise UsageError(f"ngrams.dim={self.dim} cannot be split over {self.heads} hashes.")
        if self.rows > MAX_NGRAM_ROWS or self.rows * self.heads > 2**30:
            raise UsageError(
                f"{self.heads} hashes of ngrams.rows={self.rows:,} are above the limits of "
                f"{MAX_NGRAM_ROWS:,} rows for each, and {2**30:,} in all."
            )

    @property
    def heads(self) -> int:
        """Return the number of rows that a token looks up in a table."""
        return (self.longest - 1) * self.hashes


def _check_counts(name: str, sizes: Any, from_zero: tuple[str, ...] = ()) -> None:
    """Check every integer field of a dataclass."""
    for field in dataclasses.fields(sizes):
        if field.type is int:
            minimum = int(field.name not in from_zero)
            check_count(f"{name}.{field.name}", getattr(sizes, field.name), minimum=minimum)
