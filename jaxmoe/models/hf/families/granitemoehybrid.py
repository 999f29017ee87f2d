"""Granite 4: Granite MoE with Mamba-2 in most layers, a shared expert, and optional RoPE."""

from dataclasses import replace

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families import granitemoe
from jaxmoe.models.hf.families.common import (
    AUX_LOSS,
    FULL,
    LINEAR,
    has_experts,
    layer_types,
    mamba_names,
    read_experts,
    read_step_limits,
    write_step_limits,
)
from jaxmoe.models.hf.families.family import Family, Names, Settings
from jaxmoe.models.rope import Rope
from jaxmoe.models.sizes import Mamba

_SIZES = {
    "heads": "mamba_n_heads",
    "state_dim": "mamba_d_state",
    "groups": "mamba_n_groups",
    "conv_size": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "bias": "mamba_proj_bias",
}


def _read(s: Settings) -> Settings:
    count, shared = s["num_hidden_layers"], s["shared_intermediate_size"]
    types = s.get("layer_types") or s.get("layers_block_type") or [LINEAR] * count
    linear = tuple(kind == LINEAR for kind in layer_types(types, (LINEAR, FULL), count))
    options = granitemoe.read_scales(s) | {"linear_attention": linear}
    if any(linear):
        options["mamba"] = _read_mamba(s)
    if s.get("position_embedding_type") != "rope":
        options["rope"] = Rope(fraction=0.0)
    if not s["num_local_experts"]:
        return options | {"dense_hidden": shared}
    return options | read_experts(s, renormalize=True) | {"shared_hidden": shared or None}


def _read_mamba(s: Settings) -> Mamba:
    if (head_dim := s["mamba_d_head"]) == "auto":
        head_dim = s["mamba_expand"] * s["hidden_size"] // s["mamba_n_heads"]
    sizes = {ours: s[theirs] for ours, theirs in _SIZES.items()}
    return Mamba(**sizes, head_dim=head_dim, step_limits=read_step_limits(s))


def _write(c: TransformerConfig) -> Settings:
    # transformers checks these sizes even in a model with no such layer.
    mamba = c.mamba or Mamba(heads=1, head_dim=c.d_model, state_dim=1)
    return {
        **granitemoe.write_granite(c),
        **{theirs: getattr(mamba, ours) for ours, theirs in _SIZES.items()},
        **write_step_limits(c),
        "mamba_d_head": mamba.head_dim,
        "mamba_expand": mamba.width // c.d_model,
        # The releases' spelling, which old versions of servers need.
        "layer_types": ["mamba" if kind.linear else "attention" for kind in c.layers],
        "position_embedding_type": "rope" if c.rope_dim else "nope",
        "shared_intermediate_size": (c.shared_hidden or 0) if has_experts(c) else c.dense_size,
    }


def _obstacles(c: TransformerConfig) -> list[str]:
    uneven = c.mamba and c.mamba.width % c.d_model
    return ["a mamba.heads x mamba.head_dim that is no multiple of d_model"] if uneven else []


def _with_hybrid_parts(names: Names) -> Names:
    return replace(
        names,
        always_shared="plain",
        fused_mlp=("input_linear", "output_linear"),
        modules={"mlp": "shared_mlp", "moe/shared": "shared_mlp"},
        others=mamba_names("mamba"),
    )


FAMILY = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    _read,
    _write,
    defaults={
        **AUX_LOSS,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
        "mamba_n_heads": 128,
        "mamba_d_head": "auto",
        "mamba_d_state": 256,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    only={"normalization_function": ("rmsnorm",), "time_step_limit": None},
    obstacles=_obstacles,
    names=_with_hybrid_parts(granitemoe.FAMILY.tensor_names(fused=False)),
    fused_names=_with_hybrid_parts(granitemoe.FAMILY.tensor_names(fused=True)),
    also_dense=True,
)
