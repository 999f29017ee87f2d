"""At the sizes of the releases, a plan counts the parameters that transformers has."""

import json

import pytest

from jaxmoe.experiments.config.freezing import count_parameters
from jaxmoe.experiments.plan.request import read_request
from jaxmoe.models import read_config

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("intermediate_size", "num_experts_per_tok")
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
RELEASES = {
    "deepseek_v2": (
        (102_400, 2048, 27, 16, 10_944, 6),
        LATENT | {"q_lora_rank": None, "n_routed_experts": 64, "moe_intermediate_size": 1408},
        {"first_k_dense_replace": 1, "scoring_func": "softmax", "seq_aux": True},
    ),
    "kimi_k2": (
        (163_840, 7168, 61, 64, 18_432, 8),
        LATENT | {"q_lora_rank": 1536, "n_routed_experts": 384, "moe_intermediate_size": 2048},
        {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 64},
    ),
    "minimax_m2": (
        (200_064, 3072, 62, 48, 1536, 8),
        {"num_local_experts": 256, "rotary_dim": 64},
        {"use_routing_bias": True, "qk_norm_type": "per_layer", "num_mtp_modules": 3},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RELEASES)
def test_a_release_has_as_many_parameters_as_in_transformers(kind, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes, experts, others = RELEASES[kind]
    settings = dict(zip(SIZES, sizes, strict=True)) | experts | others
    (file := tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": kind}))
    config = transformers.AutoConfig.for_model(kind.replace("kimi_k2", "deepseek_v3"), **settings)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    read_request(file, {}, devices=8)  # which refuses what cannot be planned
    assert count_parameters(read_config(file), ())[0] == theirs.num_parameters()
