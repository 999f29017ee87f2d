"""Warnings about servers that reject an export, or compute other logits than transformers does.

Servers implement a family as its releases use it, and ignore settings that no release has.
docs/serving.md gives the versions that these rules are from, and which of them were run.
"""

from collections.abc import Iterable, Iterator

from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families import FAMILIES, Settings
from jaxmoe.models.hf.families.common import has_experts, top_k, window_of
from jaxmoe.models.hf.naming import HEAD
from jaxmoe.models.hf.settings import with_defaults
from jaxmoe.models.hf.source import Source

LLAMA_CPP, VLLM, SGLANG = "llama.cpp", "vLLM", "SGLang"
# The affected servers, and their limitation as the end of a sentence that starts with "it".
Limit = tuple[tuple[str, ...], str]

# The servers that read `lm_head` in a family even if the config ties it to the embedding.
NEEDS_HEAD = {
    "mixtral": (SGLANG,),
    "qwen2_moe": (LLAMA_CPP, SGLANG),
    "qwen3_moe": (SGLANG,),
    "olmoe": (LLAMA_CPP, SGLANG),
    "gpt_oss": (LLAMA_CPP, VLLM, SGLANG),
    "minimax_m2": (LLAMA_CPP, VLLM, SGLANG),
    "deepseek_v2": (VLLM,),
    "deepseek_v3": (VLLM,),
    "glm4_moe": (VLLM, SGLANG),
    "glm4_moe_lite": (VLLM, SGLANG),
    "qwen3_next": (VLLM, SGLANG),
}
_NO_BIASES = {
    "qwen3": (LLAMA_CPP, VLLM),
    "qwen3_moe": (LLAMA_CPP, VLLM),
    "olmoe": (LLAMA_CPP, SGLANG),
    "granitemoe": (VLLM, SGLANG),
}
# vLLM's limits on adapters.
_VLLM_RANKS = (32, 64, 128, 256, 320, 512)
_FUSED_IN_VLLM = ("gpt_oss", "qwen3_5_moe_text", "gemma4_text")
_FIXED_EMBEDDING = {"gpt_oss", "minimax_m2", "qwen3_next", "glm4_moe", "glm4_moe_lite"}
_FIXED_EMBEDDING |= {"deepseek_v2", "deepseek_v3", "gemma4_text"}


def serving_notices(exported: Source) -> list[str]:
    """Return a line for each server that cannot run this checkpoint as transformers does."""
    config, settings = exported.config, with_defaults(exported.settings)
    family = settings["model_type"]
    limits = [*_attention_limits(config, family, settings["max_position_embeddings"])]
    if has_experts(config):
        limits += _expert_limits(config, family)
    elif family == "qwen2_moe":
        limits.append(((LLAMA_CPP, SGLANG), "needs experts in every layer"))
    if family == "llama" and config.mlp_bias:
        limits.append(((SGLANG,), "lacks the MLP's biases"))
    if config.tie_embeddings and HEAD not in exported.tables:
        limits.append((NEEDS_HEAD.get(family, ()), f"needs a copy of the embedding as {HEAD}"))
    if family == "qwen4_moe_text":
        limits.append(((LLAMA_CPP, SGLANG), "knows only the preview of this family, qwen4_exp"))
    if config.streams and not exported.other_parts:
        servers = (VLLM,) if family == "qwen4_moe_text" else (SGLANG,)
        limits.append((servers, "needs the whole release, with its vision tower"))
    lines = _lines_by_server(f"this {family} model", limits)
    converts = not any(LLAMA_CPP in servers for servers, _ in limits)
    if converts and config.attention_gate and not exported.prediction_layers:
        lines.append(f"With no prediction layer, recent converters of {LLAMA_CPP} need --no-mtp.")
    return lines


def adapter_notices(base: Source, adapter: Settings) -> list[str]:
    """Return lines that say which servers cannot load this adapter, and which flags vLLM needs."""
    config, family = base.config, base.settings["model_type"]
    targets = {name.rpartition(".")[2] for name in adapter["target_modules"]}
    limits: list[Limit] = []
    merge = "so serve the merged model"
    if family == "nemotron_h" and "out_proj" in targets:
        limits.append((("PEFT",), f"cannot adapt Mamba's output, {merge}"))
    if family == "granitemoehybrid" and adapter["target_parameters"]:
        limits.append(((VLLM,), f"cannot adapt this family's experts, {merge}"))
    if family != "nemotron_h" and any(name.startswith("in_proj") for name in targets):
        limits.append(((SGLANG,), f"cannot adapt linear attention, {merge}"))
    if "q_proj" in targets and (config.latent or family == "qwen3_next"):
        limits.append(((SGLANG,), f"cannot adapt this family's q_proj, {merge}"))
    shared = any(".shared_expert." in name for name in adapter["target_modules"])
    if shared and not config.attention_gate and config.shared_hidden != config.dense_size:
        limits.append(((SGLANG,), f"takes the shared expert to be as wide as an MLP, {merge}"))
    if "lm_head" in targets and family in _FIXED_EMBEDDING:
        limits.append(((VLLM,), f"cannot adapt this family's embedding, {merge}"))
    beyond_help = {server for servers, _ in limits for server in servers}
    refusing, layout = _other_layout(adapter, targets)
    helped = tuple(server for server in refusing if server not in beyond_help)
    limits.insert(0, (helped, f"needs an export with --layout {layout}"))
    lines, flags = _lines_by_server("this adapter", limits), []
    if (rank := adapter["r"]) > 16:
        flags.append(f"--max-lora-rank {next((n for n in _VLLM_RANKS if n >= rank), rank)}")
    if "lm_head" in targets:
        flags.append("--enable-lora-embedding-modules")
    if "experts.up_proj" in adapter["target_modules"] and family in _FUSED_IN_VLLM:
        flags.append("--enable-mixed-moe-lora-format")
    if "lm_head" in targets and config.tie_embeddings:
        lines.append(
            "PEFT's merge would add the tokens' rows to the tied embedding twice. To merge, export "
            "without --adapter."
        )
    if flags and not any(VLLM in servers for servers, _ in limits):
        lines.append(f"Start vLLM with --enable-lora {' '.join(flags)}.")
    return lines


def _other_layout(adapter: Settings, targets: set[str]) -> tuple[tuple[str, ...], str]:
    """Return the programs that cannot read this adapter's layout, and the one that they can."""
    if "w1" in targets:
        return (SGLANG,), "servers"
    by_expert = "experts.up_proj" in adapter["target_modules"]
    if adapter["rank_pattern"] or (adapter["target_parameters"] and not by_expert):
        return (VLLM, SGLANG), "servers"
    return ("PEFT",) if adapter["target_parameters"] else (), "peft"


def _lines_by_server(subject: str, limits: Iterable[Limit]) -> list[str]:
    """Join the limits of each server into one line."""
    reasons: dict[str, list[str]] = {}
    for servers, reason in limits:
        for server in servers:
            reasons.setdefault(server, []).append(reason)
    return [
        f"{server} cannot run {subject} correctly: it {'; it '.join(found)}."
        for server, found in reasons.items()
    ]


def _expert_limits(c: TransformerConfig, family: str) -> Iterator[Limit]:
    sparse, renormalize = [bool(kind.num_experts) for kind in c.layers], top_k(c).renormalize
    if family in ("qwen2_moe", "qwen3_moe", "qwen3_next") and not all(sparse):
        yield (LLAMA_CPP, SGLANG), "needs experts in every layer"
    if family == "glm4_moe_lite" and sparse != sorted(sparse):
        yield (LLAMA_CPP, VLLM, SGLANG), "needs the dense layers to come first"
    if FAMILIES[family].names.always_shared and not c.shared_hidden:
        yield (LLAMA_CPP,), "needs a shared expert"
    if family in ("qwen2_moe", "olmoe") and renormalize:
        servers = (LLAMA_CPP, SGLANG) if family == "olmoe" else (LLAMA_CPP,)
        yield servers, "never renormalises the router's weights"
    if family in ("qwen3_moe", "qwen3_next") and not renormalize:
        yield (LLAMA_CPP,), "always renormalises the router's weights"


def _attention_limits(c: TransformerConfig, family: str, longest: int | None) -> Iterator[Limit]:
    window = window_of(c)
    if family == "gpt_oss":
        if any(bool(kind.window) != (i % 2 == 0) for i, kind in enumerate(c.layers)):
            yield (LLAMA_CPP, VLLM), "gives a window to the even layers, and to no others"
    elif window and family != "gemma4_text" and not (longest and longest <= window):
        yield (LLAMA_CPP, SGLANG), f"ignores the window, which matters past {window} tokens"
    if c.out_bias:
        everywhere = (LLAMA_CPP, VLLM, SGLANG) if c.latent or c.attention_gate else ()
        yield _NO_BIASES.get(family, everywhere), "lacks attention's biases"
    if c.clip_qkv:
        yield (LLAMA_CPP, SGLANG), "ignores clip_qkv"
    if c.latent and not c.rope.interleaved:
        yield (LLAMA_CPP, VLLM), "ignores rope_interleave=false"
    if c.latent and not c.latent.q_rank and c.num_layers not in (26, 27):  # the Lite releases
        yield (LLAMA_CPP,), "needs a q_lora_rank"
    if c.attention_gate:
        full = [i + 1 for i, kind in enumerate(c.layers) if not kind.linear]
        if full and full != list(range(full[0], c.num_layers + 1, full[0])):
            yield (LLAMA_CPP, SGLANG), "needs full attention at regular intervals"
