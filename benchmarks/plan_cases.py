"""The models and layouts that `check_plan` compiles. Named models have their real main sizes."""

from typing import Any, NamedTuple


def _model(precision: str, seq_len: int, k: int, **model: Any) -> dict[str, Any]:
    return {
        "model": model,
        "router": {"k": k},
        "precision": precision,
        "data": {"seq_len": seq_len},
    }


_QWEN3 = {"num_kv_heads": 4, "head_dim": 128, "num_experts": 128, "vocab_size": 151936}
# fmt: off
MODELS = {
    "default": {},
    "small": _model("fp32", 256, 2, d_model=256, d_hidden=512, num_layers=4, vocab_size=4096),
    "fine": _model(
        "fp32", 128, 4, d_model=192, d_hidden=96, num_layers=6, num_experts=[0, 32],
        dense_hidden=768, shared_hidden=192, vocab_size=1001,
    ),
    "Mixtral": _model(
        "bf16", 4096, 2, d_model=4096, d_hidden=14336, num_layers=32, num_heads=32,
        num_kv_heads=8, vocab_size=32000,
    ),
    "OLMoE": _model(
        "bf16", 2048, 8, d_model=2048, d_hidden=1024, num_layers=16, num_heads=16,
        num_experts=64, vocab_size=50304,
    ),
    "Qwen3-30B": _model(
        "bf16", 4096, 8, d_model=2048, d_hidden=768, num_layers=48, num_heads=32, **_QWEN3
    ),
    "DeepSeek-V3": _model(
        "bf16", 4096, 8, d_model=7168, d_hidden=2048, num_layers=61, num_heads=128, head_dim=192,
        num_experts=[0] * 3 + [256] * 58, dense_hidden=18432, shared_hidden=2048, vocab_size=129280,
        latent={"kv_rank": 512, "q_rank": 1536, "rope_dim": 64, "v_dim": 128},
    ),
    # Held out: the memory model was fitted on none of these.
    "tied": _model(
        "fp32", 192, 2, d_model=128, d_hidden=320, num_layers=5, num_kv_heads=2, num_experts=4,
        vocab_size=3000, tie_embeddings=True,
    ),
    "wide": _model(
        "fp32", 64, 3, d_model=384, d_hidden=192, num_layers=3, num_heads=6, num_experts=16,
        shared_hidden=384, vocab_size=512,
    ),
    "Granite-1B": _model(
        "bf16", 4096, 8, d_model=1024, d_hidden=512, num_layers=24, num_heads=16, num_kv_heads=8,
        num_experts=32, vocab_size=49155, tie_embeddings=True,
    ),
    "DeepSeek-V2-Lite": _model(
        "bf16", 4096, 6, d_model=2048, d_hidden=1408, num_layers=27, num_heads=16, head_dim=192,
        num_experts=[0] + [64] * 26, dense_hidden=10944, shared_hidden=2816, vocab_size=102400,
        latent={"kv_rank": 512, "rope_dim": 64, "v_dim": 128},
    ),
    "gpt-oss-20b": _model(
        "bf16", 4096, 4, d_model=2880, d_hidden=2880, num_layers=24, num_heads=64, num_kv_heads=8,
        head_dim=64, num_experts=32, vocab_size=201088, window=[128, 0], sinks=True,
        activation="clamped_swiglu", mlp_bias=True, qkv_bias=True, out_bias=True,
    ),
    "Phi-3.5-MoE": _model(
        "bf16", 4096, 2, d_model=4096, d_hidden=6400, num_layers=32, num_heads=32, num_kv_heads=8,
        num_experts=16, vocab_size=32064,
    ),
    "Qwen3-Next-80B": _model(
        "bf16", 4096, 10, d_model=2048, d_hidden=512, num_layers=48, num_heads=16, num_kv_heads=2,
        head_dim=256, num_experts=512, shared_hidden=512, shared_gate=True, vocab_size=151936,
        attention_gate=True, qk_norm="head", linear_attention=[True, True, True, False],
        delta_net={"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128},
    ),
    "Qwen3-235B": _model(
        "bf16", 4096, 8, d_model=4096, d_hidden=1536, num_layers=94, num_heads=64, qk_norm="head",
        **_QWEN3,
    ),
}
# fmt: on


class Case(NamedTuple):
    """One given layout, for a batch of `rows`."""

    model: str
    mesh: str
    zero: int
    microbatches: int
    rows: int
    remat: str = "full"
    settings: tuple[tuple[str, Any], ...] = ()


class Job(NamedTuple):
    """A request to the planner, which is compiled with the recommended layout."""

    model: str
    devices: int
    memory: str
    rows: int
    settings: tuple[tuple[str, Any], ...] = ()


# The counts of buffers in the memory model were read from these programs.
FITTED = {
    "cpu": [
        Case("default", "2x4", 0, 1, 48, "none"),
        Case("small", "4x2", 1, 1, 32),
        Case("small", "2x4", 3, 1, 64),
        Case("small", "8x1", 3, 2, 16),
        Case("fine", "1x8", 2, 1, 64),
        Case("small", "2x4", 2, 2, 32),
        Case("small", "1x8", 0, 2, 64),
    ],
    "h100": [
        Case("Mixtral", "8x8", 3, 2, 256),
        Case("OLMoE", "1x8", 0, 1, 64),
        Case("Mixtral", "8x8", 1, 4, 256),
        Case("OLMoE", "2x16", 2, 2, 256, "matmuls"),
        Case("OLMoE", "8x1", 1, 1, 16, "none"),
        Case("Qwen3-30B", "4x16", 3, 1, 128, settings=(("data.seq_len", 8192),)),
        Case("DeepSeek-V3", "32x64", 3, 2, 4096),
        Case("Qwen3-30B", "2x4", 0, 2, 32, settings=(("lora.rank", 16),)),
        Case("Mixtral", "16x2,pipeline=4", 3, 8, 64),
    ],
}
# These were compiled only afterwards. To refit on one, move it to FITTED and add a new one here.
HELD_OUT = {
    "cpu": [
        Job("tied", 8, "60MB", 64),
        Job("tied", 2, "150MB", 16),
        Job("wide", 8, "70MB", 64),
        Job("wide", 4, "400MB", 32),
    ],
    "h100": [
        Job("DeepSeek-V2-Lite", 4, "80GB", 64),
        Job("Granite-1B", 1, "40GB", 32),
        Job("gpt-oss-20b", 8, "80GB", 128),
        Job("gpt-oss-20b", 1, "80GB", 8, (("lora.rank", 16),)),
        Job("Phi-3.5-MoE", 32, "40GB", 256),
        Job("DeepSeek-V2-Lite", 16, "80GB", 4, (("data.seq_len", 131072),)),
        Job("Qwen3-235B", 256, "80GB", 2048),
        Job("Qwen3-Next-80B", 32, "80GB", 256),
    ],
}
# A full fine-tune of a model in benchmarks/models, asked for on one card with this host memory.
ONE_CARD = [
    ("qwen3-30b-a3b", "4090", "128GB"),
    ("qwen3-30b-a3b", "4070", "32GB"),
    ("gpt-oss-20b", "4080", "32GB"),
    ("gpt-oss-20b", "4090", "8GB"),
]
# Tokens per second and GPU, from the performance summary of NVIDIA's NeMo Automodel.
PUBLISHED = {
    Job("Qwen3-30B", 8, "80GB", 512): 12_040,
    Job("gpt-oss-20b", 8, "80GB", 256): 13_058,
    Job("DeepSeek-V3", 256, "80GB", 512): 1_002,
    Job("DeepSeek-V3", 1024, "80GB", 8192): 865,
}
