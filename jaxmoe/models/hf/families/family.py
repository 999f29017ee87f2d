"""`Family`, which describes a Hugging Face model type: its settings and tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxmoe.models.config import TransformerConfig

Settings = dict[str, Any]
Shape = tuple[int, ...]
View = Callable[[np.ndarray], np.ndarray]


class Tensor(NamedTuple):
    """A checkpoint tensor whose layout differs from its weight's by more than a transpose.

    `shape` maps the weight's shape to the tensor's. `view` maps the tensor to the weight, and must
    not copy, since export writes through it.
    """

    name: str
    shape: Callable[[Shape], Shape]
    view: View


@dataclass(frozen=True, kw_only=True)
class Names:
    """The names of a family's tensors below `model.layers.N`. The defaults are Qwen3-MoE's.

    Attributes:
        block: The MoE layer, or "" if its parts lie in the layer. The next five are relative to it.
        router: The router.
        shared: The shared expert.
        each: An expert's gate, up and down matrices, or None if experts are fused in two tensors.
        gate_up: The fused tensor of the gate and up matrices.
        down: The fused tensor of the down matrices.
        interleaved: The fused tensors are (in, out), with gate and up in alternate columns.
        gated: Whether experts have a gate matrix. If not, `gate_up` holds the up matrices alone.
        fused_mlp: The two matrices of an MLP that stores its gate and up matrices as one.
        root: What the layers' names start with, in place of `model`.
        modules: Modules with any other name, keyed by their path in the layer or the model, such
            as `{"attention/out": "attention.dense"}`. That covers their weights and biases.
        always_shared: transformers builds a "plain" or a "gated" shared expert even at width 0.
        others: Tensors with any other name, keyed by the weight's path in its layer,
            such as `{"attention/out/kernel": "attention.dense.weight"}`.

    Examples:
        >>> from jaxmoe.models import Names
        >>> Names(block="block_sparse_moe", each=("w1", "w3", "w2")).router
        'gate'
    """

    block: str = "mlp"
    router: str = "gate"
    shared: str = "shared_expert"
    each: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj")
    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    interleaved: bool = False
    gated: bool = True
    fused_mlp: tuple[str, str] | None = None
    root: str = "model"
    modules: Mapping[str, str] = field(default_factory=dict)
    always_shared: Literal["plain", "gated"] | None = None
    others: Mapping[str, str | Tensor] = field(default_factory=dict)

    def in_block(self, name: str) -> str:
        """Return the name, within its layer, of a part of the MoE."""
        return f"{self.block}.{name}" if self.block else name


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The names of a family's multi-token prediction layers. The defaults are DeepSeek-V3's.

    Attributes:
        setting: The setting that counts them; None if there can only be one.
        prefix: The prefix of a layer's tensors. `{}` is its index, which follows the main layers'.
        layer: The further prefix of the tensors in its transformer block.
        parts: The names of its other parts.
        copies: The names of its copies of the embedding and the head, if it has any.
        loadable: If false, they differ from ours, and are only copied to an export or pruned.
    """

    setting: str | None = "num_nextn_predict_layers"
    prefix: str = "model.layers.{}."
    layer: str = ""
    parts: Mapping[str, str] = field(
        default_factory=lambda: {
            "embed_norm": "enorm",
            "hidden_norm": "hnorm",
            "join": "eh_proj",
            "out_norm": "shared_head.norm",
        }
    )
    copies: tuple[str, ...] = ("embed_tokens.weight", "shared_head.head.weight")
    loadable: bool = True


class Multimodal(NamedTuple):
    """A multimodal release. Only its text model is loaded, but an export has all its parts.

    Attributes:
        model_type: The release's model type. The family's settings are in its `text_config`.
        prefix: The prefix of its text model's tensors, in place of `model.`.
        left_out: For each of its other parts, the prefix of that part's tensors.
        head: The prefix of its head's tensors, in place of `lm_head.`.
        loaded_whole: Whether `AutoModelForCausalLM` loads all of it, and not the text model alone.
    """

    model_type: str
    prefix: str
    left_out: Mapping[str, str]
    head: str = "lm_head."
    loaded_whole: bool = False


@dataclass(frozen=True)
class Family:
    """The translation between one Hugging Face `model_type` and `TransformerConfig`.

    Attributes:
        model_type: As in config.json.
        architecture: The name of its class in transformers.
        read: Maps settings to `TransformerConfig` options, beyond those that all families share.
            If it gives `rope`, the usual settings for RoPE are not read.
        write: The reverse. It need not check that the options fit: export reads the result back.
        defaults: transformers' values for the keys that a config leaves out. An MoE family has
            `num_experts_per_tok` among them. It can have `router_aux_loss_coef` and
            `partial_rotary_factor` only if they are among them.
        only: For a setting, the values that are supported; None if it does not matter.
        respell: Maps settings that its releases name differently to their standard names.
        obstacles: Lists a config's options that can be written, but that transformers rejects.
        names: Its tensors' names in released files.
        fused_names: The names in transformers' memory, if they differ by more than fusing experts.
        prediction: Where its releases keep multi-token prediction layers, if they have any.
        multimodal: The release that holds it, if it is the text model of one.
        exported_as: The `model_type` that transformers knows it by, if that is another.
        constants: Settings that transformers ignores and servers need. Every export has them.
        also_dense: Whether an MoE family has models with no experts too.

    Examples:
        >>> from jaxmoe.models import Family
        >>> family = Family("mine", "MineForCausalLM", lambda s: {"qkv_bias": True}, lambda c: {})
        >>> family.sparse
        False
    """

    model_type: str
    architecture: str
    read: Callable[[Settings], Settings]
    write: Callable[[TransformerConfig], Settings]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    only: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict)
    respell: Callable[[Settings], Settings] = lambda _: {}
    obstacles: Callable[[TransformerConfig], list[str]] = lambda _: []
    names: Names = field(default_factory=Names)
    fused_names: Names | None = None
    multimodal: Multimodal | None = None
    exported_as: str | None = None
    prediction: Prediction | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    also_dense: bool = False

    @property
    def sparse(self) -> bool:
        """Whether its models have experts."""
        return "num_experts_per_tok" in self.defaults

    def tensor_names(self, fused: bool) -> Names:
        """Return the names in transformers' memory if `fused`, or else those in released files."""
        return (self.fused_names or replace(self.names, each=None)) if fused else self.names
