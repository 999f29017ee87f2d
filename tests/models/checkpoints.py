"""Tiny checkpoints of every family, written by transformers, with unusual settings."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

VOCAB = 53
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 3e-3,
    "max_position_embeddings": 64,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_theta": 50.0,
}
SLIDE = {"use_sliding_window": True, "sliding_window": 3}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 10,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 5,
    "v_head_dim": 3,
}
HYBRID = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "shared_expert_intermediate_size": 14,
}
# name: (model_type, settings)
CASES = {
    "llama": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "rope_parameters": LLAMA3},
    ),
    "mistral": ("mistral", {"sliding_window": 4, "head_dim": 8, "tie_word_embeddings": True}),
    "qwen2": (
        "qwen2",
        SLIDE | {"max_window_layers": 1, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "qwen3": (
        "qwen3",
        {"head_dim": 8, "attention_bias": True, "rope_parameters": YARN | {"rope_theta": 30.0}},
    ),
    "mixtral": (
        "mixtral",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 5, "head_dim": 4},
    ),
    "qwen2_moe": (
        "qwen2_moe",
        SLIDE
        | {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 10,
            "shared_expert_intermediate_size": 14,
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        SLIDE
        | {
            "head_dim": 8,
            "mlp_only_layers": [1],
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 10,
            "norm_topk_prob": True,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        HYBRID
        | {
            "full_attention_interval": 2,
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
            "attention_bias": True,
            "linear_conv_kernel_dim": 3,
        },
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        HYBRID
        | {
            "layer_types": ["full_attention", "linear_attention"],
            "rope_parameters": YARN
            | {"rope_theta": 30.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
        },
    ),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 1, "clip_qkv": 0.9}),
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 4,
            "attention_bias": True,
            "attention_multiplier": 0.3,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 6.0,
            "tie_word_embeddings": True,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "head_dim": 8,
            "sliding_window": 3,
            "rope_parameters": YARN | {"truncate": False, "rope_theta": 40.0, "beta_fast": 2.0},
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK
        | {
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "n_shared_experts": 2,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.7,
            "q_lora_rank": 9,
            "attention_bias": True,
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "rope_theta": 30.0},
        },
    ),
    "deepseek_v3_plain": (
        "deepseek_v3",
        DEEPSEEK
        | {
            "first_k_dense_replace": 0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
            "q_lora_rank": None,
            "rope_interleave": False,
        },
    ),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK
        | {
            "first_k_dense_replace": 1,
            "kv_lora_rank": 6,  # transformers' complex numbers need even offsets
            "qk_nope_head_dim": 6,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.7,
            "q_lora_rank": None,
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7, "rope_theta": 30.0},
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            "head_dim": 16,
            "attention_bias": True,
            "use_qk_norm": True,
            "moe_intermediate_size": 10,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "routed_scaling_factor": 2.5,
            "rope_parameters": YARN | {"rope_theta": 30.0},
        },
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        DEEPSEEK | {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": 9},
    ),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 10, "rotary_dim": 4},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "num_local_experts": 4,
            "shared_intermediate_size": 14,
            "mamba_n_heads": 12,
            "mamba_d_state": 5,
            "mamba_proj_bias": True,
            "mamba_chunk_size": 8,
            "attention_multiplier": 0.3,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 6.0,
            "tie_word_embeddings": True,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "ME*-",
            "num_hidden_layers": 4,
            "layer_norm_epsilon": 2e-3,
            "head_dim": 10,
            "mamba_num_heads": 6,
            "mamba_head_dim": 3,
            "ssm_state_size": 5,
            "n_groups": 3,
            "conv_kernel": 3,
            "chunk_size": 8,
            "time_step_limit": [0.3, 1.1],
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.7,
            "moe_intermediate_size": 10,
            "moe_shared_expert_intermediate_size": 14,
            "moe_latent_size": 12,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 3,
            "head_dim": 6,
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 10,
            "final_logit_softcapping": 1.5,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 50.0,
                    "partial_rotary_factor": 0.4,
                },
            },
        },
    ),
    "qwen4_moe": (
        "qwen4_moe_text",
        HYBRID
        | {
            "full_attention_interval": 2,
            "output_gate_type": "sigmoid",
            "rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.5},
            "hc_count": 3,
            "hc_lowrank": 5,
            "ple_layer_ids": [1],
            "ple_embed_dim": 20,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 30,
            "make_ngram_vocab_size_divisible_by": 8,
            "split_ngram_parts": 3,  # of which the last is short
            # With few heads, many blocks score exactly 0, and PyTorch breaks such ties at random.
            "indexer_n_heads": 24,
            "indexer_head_dim": 10,
            "indexer_budget": 4,
            "indexer_compress_ratio": 2,
        },
    ),
}

# These only combine parts that other cases have. PARITY_FULL=1 runs the costly checks on them too.
ALIKE = ("deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2")
ALIKE += ("mistral", "qwen2", "qwen3", "qwen3_5_moe", "deepseek_v3_plain")

# These have parts that no other family has, and tests of their own on a mesh.
OWN_PARTS = ("granitemoehybrid", "nemotron_h", "gemma4", "qwen4_moe")


def distinct_cases(*wanted, but=()):
    """The cases for a costly check: those that are unlike the others, and the `wanted` ones."""
    everything = os.environ.get("PARITY_FULL") == "1"
    return [case for case in CASES if everything or case not in (*ALIKE, *but) or case in wanted]


def save(folder, case, *, dtype="float32", saving=None, **changes):
    """Write a case with every tensor random: norms and biases too, which start out trivial."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind, settings = CASES[case]
    settings = json.loads(json.dumps(BASE | settings | changes))  # transformers edits its input
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        # Large enough in GPT-OSS to reach its clamps.
        std = 1.0 if kind == "gpt_oss" and name.endswith("gate_up_proj") else 0.2
        if tensor.is_floating_point():
            near_one = "norm" in name or name.endswith(("scale", "scalar"))
            tensor.copy_(torch.randn(tensor.shape) * std + near_one)
    model.save_pretrained(folder, **saving or {})
    return folder


def batch(rows=4, length=9, vocab=VOCAB):
    ids = np.random.default_rng(1).integers(vocab, size=(rows, length + 1), dtype=np.int32)
    ids[0, 1] = BASE["pad_token_id"]  # whose embedding takes no gradient from the lookup
    return {"tokens": ids[:, :-1], "labels": ids[:, 1:]}


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def bits(folder):
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors(folder).items()}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    edited = {name: t for name, t in (tensors(folder) | changes).items() if t is not None}
    save_file(edited, folder / "model.safetensors", {"format": "pt"})


def settings(folder):
    return json.loads((folder / "config.json").read_text())


def edit_settings(folder, *remove, **changes):
    kept = {key: value for key, value in settings(folder).items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))
