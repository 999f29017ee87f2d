"""The options of the one transformer that serves every model family."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from flax import nnx

from jaxmoe.dispatch import Dispatcher
from jaxmoe.errors import UsageError, check_choice, check_count, check_positive
from jaxmoe.kernels import KernelChoice, LogitScale
from jaxmoe.layers.packed import Format
from jaxmoe.models.rope import Rope
from jaxmoe.models.sizes import DeltaNet, GlobalAttention, Indexer, Latent, Mamba, NGrams, Streams
from jaxmoe.routing import Router
from jaxmoe.routing.protocol import RouterLike, hooks_of
from jaxmoe.routing.routers import DEFAULT_ROUTER

MAX_LAYERS, MAX_MTP_LAYERS = 4096, 64
Branches = Literal["both", "mixer", "feed_forward"]
_PATTERNS = ("num_experts", "window", "linear_attention", "branches")


class Storage(NamedTuple):
    """How a checkpoint stores a model's weights. Only a model that is loaded packed follows it.

    Attributes:
        formats: The layer, the name within it and the format of each quantised weight.
        expert_dtype: The narrowest of "fp32", "bf16" and "fp16" that holds the experts' values.
    """

    formats: tuple[tuple[int, str, Format], ...] = ()
    expert_dtype: str = "fp32"


class LayerKind(NamedTuple):
    """The options that may differ between layers.

    Attributes:
        num_experts: Zero means a dense MLP.
        window: Attention's sliding window.
        mixer: The part that mixes tokens, if the layer has one.
        feed_forward: Whether it has an MLP or an MoE.
        ngram_table: The index of the table of n-grams that it adds to its input, if any.
    """

    num_experts: int
    window: int | None
    mixer: Literal["attention", "delta_net", "mamba"] | None = "attention"
    feed_forward: bool = True
    ngram_table: int | None = None

    @property
    def branches(self) -> Branches:
        """Return which of the two branches it has."""
        return "feed_forward" if not self.mixer else "both" if self.feed_forward else "mixer"

    @property
    def linear(self) -> bool:
        """Return whether its mixer is linear attention."""
        return self.mixer in ("delta_net", "mamba")


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A pre-norm causal decoder. docs/models.md describes each option.

    `num_experts`, `window`, `linear_attention` and `branches` take one value for all layers, or a
    pattern that repeats over them: `num_experts=(0, 8)` alternates dense and MoE layers.

    Each MoE layer calls `make_router(d_model, num_experts, rngs=rngs)`, if it is given, for a
    router of its own, which may have parameters; and likewise
    `make_experts(d_model, d_hidden, num_experts, rngs=rngs)` for its experts.

    Fewer `num_kv_heads` than `num_heads` is grouped-query attention (GQA, arXiv:2305.13245).

    Examples:
        >>> import jaxmoe
        >>> config = jaxmoe.TransformerConfig(num_layers=4, num_experts=(0, 8), num_kv_heads=2)
        >>> [layer.num_experts for layer in config.layers]
        [0, 8, 0, 8]
    """

    vocab_size: int = 256
    d_model: int = 128
    num_layers: int = 2
    branches: Branches | tuple[Branches, ...] = "both"
    # Attention
    num_heads: int = 4
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope: Rope = field(default_factory=Rope)
    window: int | tuple[int | None, ...] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip_qkv: float | None = None
    sinks: bool = False
    attention_scale: float | None = None
    attention_gate: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    global_attention: GlobalAttention | None = None
    indexer: Indexer | None = None
    latent: Latent | None = None
    linear_attention: bool | tuple[bool, ...] = False
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None
    # Feed-forward
    d_hidden: int = 256
    dense_hidden: int | None = None
    activation: str = "swiglu"
    mlp_bias: bool = False
    num_experts: int | tuple[int, ...] = 8
    router: RouterLike = DEFAULT_ROUTER
    router_bias: bool = False
    shared_hidden: int | None = None
    shared_gate: bool = False
    residual: bool = False
    expert_latent: int | None = None
    expert_scales: bool = False
    parallel_mlp: bool = False
    # Norms, residual streams, embeddings and scales
    norm_eps: float = 1e-5
    zero_centred_norm: bool = False
    sandwich_norm: bool = False
    streams: Streams | None = None
    ngrams: NGrams | None = None
    tie_embeddings: bool = False
    pad_id: int | None = None
    embed_scale: float = 1.0
    branch_scale: float = 1.0
    layer_scales: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # Multi-token prediction: extra layers that predict tokens further ahead
    mtp_layers: int = 0
    # Speed and memory only
    remat: str | Callable[..., Any] = "full"
    kernel: str | KernelChoice = "auto"
    dispatch: Dispatcher | None = None
    split: Literal["experts", "hidden"] = "experts"
    # Custom routers and experts
    make_router: Callable[..., RouterLike] | None = None
    make_experts: Callable[..., nnx.Module] | None = None
    # Layers at which a new stack starts, so that the layers before can be frozen separately
    stack_breaks: tuple[int, ...] = ()
    # Set by `read_config` and `from_hf`. It describes the files, and is no part of the model.
    storage: Storage = field(default=Storage(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in (*_PATTERNS, "stack_breaks"):
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        self._check_numbers()
        self._check_factories()
        self._check_layers()
        self._check_attention()
        self._check_linear_attention()
        self._check_streams()

    @property
    def kv_heads(self) -> int:
        """Return `num_kv_heads`, which defaults to `num_heads`."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        """Return `head_dim`, which defaults to `d_model / num_heads`."""
        return self.head_dim or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        """Return the width of a head's values."""
        return self.latent.v_dim if self.latent else self.head_size

    @property
    def rope_dim(self) -> int:
        """Return how many of a head's features RoPE rotates."""
        if self.latent:
            return self.latent.rope_dim
        return int(self.head_size * (1 if self.rope.proportional else self.rope.fraction))

    @property
    def score_scale(self) -> float:
        """Return `attention_scale`, which defaults to `head_size ** -0.5`."""
        return self.attention_scale or self.head_size**-0.5

    @property
    def dense_size(self) -> int:
        """Return `dense_hidden`, which defaults to `d_hidden`."""
        return self.dense_hidden or self.d_hidden

    @property
    def expert_width(self) -> int:
        """Return the width of a routed expert's input and output."""
        return self.expert_latent or self.d_model

    @property
    def widest_hidden(self) -> int:
        """Return the largest hidden width of a layer's experts, or else of its MLP."""
        kinds = (kind for kind in self.layers if kind.feed_forward)
        return max((self.d_hidden if k.num_experts else self.dense_size for k in kinds), default=0)

    @property
    def stream_width(self) -> int:
        """Return the width of what passes from layer to layer: all residual streams."""
        return self.d_model * (self.streams.count if self.streams else 1)

    @property
    def head_scale(self) -> LogitScale:
        """Return `logit_scale` and `logit_cap` as a function."""
        return LogitScale(self.logit_scale, self.logit_cap)

    def for_attention(self, window: int | None) -> "TransformerConfig":
        """Return the config of the attention with this window, with any `global_attention`."""
        if window or not self.global_attention:
            return self
        return replace(self, **vars(self.global_attention), global_attention=None)

    @property
    def layers(self) -> tuple[LayerKind, ...]:
        """List each layer's parts."""
        tables = {layer: i for i, layer in enumerate(self.ngrams.layers if self.ngrams else ())}
        kinds, patterns = [], zip(*map(self._per_layer, _PATTERNS), strict=True)
        for layer, (experts, window, linear, branches) in enumerate(patterns):
            kind = LayerKind(experts, window, ngram_table=tables.get(layer))
            if linear:
                kind = kind._replace(window=None, mixer="mamba" if self.mamba else "delta_net")
            if branches == "mixer":
                kind = kind._replace(num_experts=0, feed_forward=False)
            elif branches == "feed_forward":
                kind = kind._replace(window=None, mixer=None)
            kinds.append(kind)
        return tuple(kinds)

    @property
    def prediction_layers(self) -> tuple[LayerKind, ...]:
        """List the `mtp_layers`, which have full attention and the last MoE's expert count."""
        experts = next((kind.num_experts for kind in reversed(self.layers) if kind.num_experts), 0)
        return (LayerKind(experts, None),) * self.mtp_layers

    def _per_layer(self, name: str) -> tuple[Any, ...]:
        value = getattr(self, name)
        pattern = value if isinstance(value, tuple) else (value,)
        if not pattern or self.num_layers % len(pattern):
            raise UsageError(
                f"{name} has {len(pattern)} entries for {self.num_layers} layers. "
                "Give one value, one a layer, or a pattern whose length divides num_layers."
            )
        return pattern * (self.num_layers // len(pattern))

    def _check_numbers(self) -> None:
        for name in ("vocab_size", "d_model", "num_layers", "num_heads", "d_hidden"):
            check_count(name, getattr(self, name))
        check_count("mtp_layers", self.mtp_layers, minimum=0)
        for name, limit in (("mtp_layers", MAX_MTP_LAYERS), ("num_layers", MAX_LAYERS)):
            if (value := getattr(self, name)) > limit:
                raise UsageError(f"{name}={value} is above the limit of {limit}.")
        for name in ("num_kv_heads", "head_dim", "dense_hidden", "shared_hidden", "expert_latent"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("norm_eps", "embed_scale", "branch_scale", "logit_scale"):
            check_positive(name, getattr(self, name))
        for name in ("clip_qkv", "attention_scale", "logit_cap"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.pad_id is not None and self.pad_id not in range(self.vocab_size):
            raise UsageError(f"pad_id={self.pad_id} is outside a vocabulary of {self.vocab_size}.")

    def _check_factories(self) -> None:
        for name in ("make_router", "make_experts"):
            make = getattr(self, name)
            if make is not None and (not callable(make) or isinstance(make, nnx.Module | Router)):
                raise UsageError(
                    f"Each layer calls {name} to make its own, so give it a class or a function, "
                    f"not an instance of {type(make).__name__}."
                )
        if self.make_router is not None and self.router != DEFAULT_ROUTER:
            raise UsageError("make_router replaces router. Give only one of them.")
        if isinstance(self.router, nnx.Module) and nnx.state(self.router, nnx.Param):
            raise UsageError(
                f"The router {type(self.router).__name__} has parameters, so each layer needs its "
                "own. Pass make_router, called as make_router(d_model, num_experts, rngs=rngs)."
            )

    def _check_layers(self) -> None:
        for branches in dict.fromkeys(self._per_layer("branches")):
            check_choice("branches", branches, get_args(Branches))
        for kind in dict.fromkeys(self.layers):
            check_count("num_experts", kind.num_experts, minimum=0)
            if kind.window is not None:
                check_count("window", kind.window)
            if kind.num_experts and self.make_router is None:
                hooks_of(self.router).check(kind.num_experts)

    def _check_attention(self) -> None:
        check_choice("qk_norm", self.qk_norm, (None, "head", "projection"))
        if self.head_dim is None and self.d_model % self.num_heads:
            raise UsageError(
                f"d_model={self.d_model} cannot be split over num_heads={self.num_heads}. "
                "Use a divisor of d_model, or set head_dim."
            )
        if self.num_heads % self.kv_heads:
            raise UsageError(
                f"num_kv_heads={self.kv_heads} must divide num_heads={self.num_heads}."
            )
        if self.rope_dim % 2 or not bool(self.rope.fraction) <= self.rope_dim <= self.head_size:
            raise UsageError(
                f"RoPE cannot rotate {self.rope_dim} of a head's {self.head_size} features. "
                "Use an even head_dim, of which rope.fraction or latent.rope_dim is an even part."
            )
        if self.latent and (self.kv_heads != self.num_heads or self.qk_norm or self.clip_qkv):
            raise UsageError("Latent attention takes no num_kv_heads, qk_norm or clip_qkv.")
        if self.latent and self.rope.fraction != 1:
            raise UsageError("Latent attention takes latent.rope_dim in place of rope.fraction.")
        if self.latent and (self.attention_gate or self.zero_centred_norm):
            raise UsageError("Latent attention takes no attention_gate or zero_centred_norm.")
        if self.latent and (self.value_norm or self.keys_as_values or self.global_attention):
            raise UsageError(
                "Latent attention takes no value_norm, keys_as_values or global_attention."
            )
        if self.indexer and (self.latent or self.sinks or any(k.window for k in self.layers)):
            raise UsageError("An indexer takes no latent attention, sinks or window.")
        if self.indexer and (rotated := self.for_attention(None).rope_dim) > self.indexer.head_dim:
            raise UsageError(
                f"RoPE rotates {rotated} features, so indexer.head_dim={self.indexer.head_dim} "
                "must be at least that."
            )
        self.for_attention(None)  # checks the options of `global_attention`

    def _check_linear_attention(self) -> None:
        for value in dict.fromkeys(self._per_layer("linear_attention")):
            check_choice("linear_attention", value, (False, True))
        linear = any(kind.linear for kind in self.layers)
        given = [name for name in ("delta_net", "mamba") if getattr(self, name)]
        if linear and len(given) != 1:
            raise UsageError(
                "linear_attention needs the sizes in delta_net (key_heads, value_heads, key_dim "
                "and value_dim) or else in mamba (heads, head_dim and state_dim)."
            )
        if given and not linear:
            raise UsageError(
                f"{given[0]} does nothing without linear_attention, which says in which layers: "
                "[true, true, true, false] leaves full attention in every fourth."
            )

    def _check_streams(self) -> None:
        if self.streams and (self.sandwich_norm or self.parallel_mlp):
            raise UsageError("Several residual streams take no sandwich_norm or parallel_mlp.")
        if self.streams and self.mtp_layers:
            raise UsageError(
                "With several residual streams, prediction layers cannot be trained. Leave out "
                "mtp_layers, and an export has the model's own unchanged."
            )
        if not (ngrams := self.ngrams):
            return
        if not ngrams.layers or not set(ngrams.layers) <= set(range(self.num_layers)):
            raise UsageError(
                f"ngrams.layers={ngrams.layers} must name layers from 0 to {self.num_layers - 1}."
            )
        if ngrams.eos_id >= self.vocab_size or self.vocab_size > 2**24:
            raise UsageError(
                f"N-grams need a vocabulary of at most {2**24:,} that holds ngrams.eos_id="
                f"{ngrams.eos_id}, and it has {self.vocab_size:,} tokens."
            )
