"""The text model of Qwen4's MoEs: Qwen3.5 with residual streams, n-grams and an indexer."""

from dataclasses import replace

from jaxmoe.errors import UsageError
from jaxmoe.models.config import TransformerConfig
from jaxmoe.models.hf.families.common import FULL, convolution, read_experts, top_k
from jaxmoe.models.hf.families.family import Family, Multimodal, Names, Settings
from jaxmoe.models.hf.families.qwen3_next import (
    DELTA_NET_NAMES,
    HYBRID_DEFAULTS,
    PREDICTION,
    UNFUSED,
    read_hybrid,
    write_hybrid,
)
from jaxmoe.models.sizes import Indexer, NGrams, Streams

_INDEXED = ("indexed_attention", "qwen_sparse_attention")
_STREAMS = {"count": "hc_count", "rank": "hc_lowrank"}
_INDEXER = {
    "heads": "indexer_n_heads",
    "head_dim": "indexer_head_dim",
    "budget": "indexer_budget",
    "block": "indexer_compress_ratio",
}
_NGRAMS = {
    "dim": "ple_embed_dim",
    "rows": "ngram_vocab_size_base",
    "longest": "ngram_size",
    "hashes": "heads_per_ngram",
    "conv_size": "ple_conv_kernel_size",
    "seed": "seed",
    "multiple": "make_ngram_vocab_size_divisible_by",
    "parts": "split_ngram_parts",
}


def _respell(s: Settings) -> Settings:
    types = [FULL if kind in _INDEXED else kind for kind in s.get("layer_types") or ()]
    return {"layer_types": types, "ple_embed_dim": s["ple_embed_dim"] or s["hidden_size"]}


def _read(s: Settings) -> Settings:
    def sizes(keys: dict[str, str]) -> Settings:
        return {ours: s[theirs] for ours, theirs in keys.items()}

    options = read_experts(s, renormalize=s["norm_topk_prob"]) | {
        **read_hybrid(s, fused=False, gate=s["output_gate_type"] or "silu"),
        "d_hidden": s["moe_intermediate_size"],
        "streams": Streams(**sizes(_STREAMS)),
        "indexer": Indexer(**sizes(_INDEXER)),
    }
    if layers := s["ple_layer_ids"]:  # which count from 1
        ends = s.get("eos_token_id")
        if (eos := next(iter(ends), None) if isinstance(ends, list) else ends) is None:
            raise UsageError("ple_layer_ids needs eos_token_id, at which the n-grams start anew.")
        options["ngrams"] = NGrams(tuple(i - 1 for i in layers), eos_id=eos, **sizes(_NGRAMS))
    return options


def _write(c: TransformerConfig) -> Settings:
    parts = (c.streams, _STREAMS), (c.indexer, _INDEXER), (c.ngrams, _NGRAMS)
    sizes = {key: getattr(part, name) for part, keys in parts if part for name, key in keys.items()}
    return {
        **write_hybrid(c),
        **sizes,
        **({"eos_token_id": c.ngrams.eos_id} if c.ngrams else {}),
        "indexer_kv_heads": 1,
        "ple_layer_ids": [layer + 1 for layer in c.ngrams.layers] if c.ngrams else [],
        "norm_topk_prob": top_k(c).renormalize,
        "output_gate_type": c.delta_net and c.delta_net.gate,
    }


def _obstacles(c: TransformerConfig) -> list[str]:
    faults = {
        "a single stream": c.streams and c.streams.count == 1,
        "no shared expert": c.streams and not c.shared_hidden,
        "n-grams in a layer of full attention": any(
            kind.ngram_table is not None and not kind.linear for kind in c.layers
        ),
    }
    return [fault for fault, found in faults.items() if found]


def _connection(ours: str, theirs: str) -> dict[str, str]:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    return {f"{ours}/{part}": f"{theirs}.{name}" for part, name in parts.items()}


_DEFAULTS = HYBRID_DEFAULTS | {
    "intermediate_size": None,
    "partial_rotary_factor": 1.0,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "output_gate_type": None,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_layer_ids": None,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
}
_RELEASE = Multimodal("qwen4_moe", "model.language_model.", {"the vision tower": "model.visual."})
FAMILY = Family(
    "qwen4_moe_text",
    "Qwen4MoeForCausalLM",
    _read,
    _write,
    defaults=_DEFAULTS | dict(zip(_INDEXER.values(), (4, 256, 2048, 4), strict=True)),
    only={"indexer_kv_heads": (1,)},
    respell=_respell,
    obstacles=_obstacles,
    names=Names(
        modules={
            **_connection("norm", "model.hyper_connection_mixer"),
            **_connection("attention_norm", "attn_hyper_connection"),
            **_connection("mlp_norm", "mlp_hyper_connection"),
            "attention/indexer/qk": "self_attn.indexer.index_qk_proj",
            "attention/indexer/q_norm": "self_attn.indexer.q_layernorm",
            "attention/indexer/k_norm": "self_attn.indexer.k_layernorm",
            **{f"ngrams/{name}": f"ple.{name}_proj" for name in ("key", "value")},
            **{f"ngrams/{name}_norm": f"ple.norm_{name}" for name in ("query", "key", "conv")},
        },
        others=DELTA_NET_NAMES | UNFUSED | {"ngrams/taps": convolution("ple.conv1d.weight")},
    ),
    prediction=replace(PREDICTION, parts={}, loadable=False),
    multimodal=_RELEASE,
)
# Qwen3.8-Flash-Next, the preview of this architecture. Its indexer's sizes have no defaults.
PREVIEW = replace(
    FAMILY,
    model_type="qwen4_exp_text",
    architecture="Qwen4ExpForCausalLM",
    defaults=_DEFAULTS,
    multimodal=_RELEASE._replace(model_type="qwen4_exp"),
)
