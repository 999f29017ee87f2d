"""PEFT's LoRA on tiny models from transformers: their attention, and both kinds of experts."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from parity.reference.groups import device_name
from parity.reference.launch import Rank
from parity.reference.specs import LORA_ALPHA, LORA_RANK, VOCAB

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "layer_types": ["full_attention"] * 2},
}


def gradients(rank: Rank, batch: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return a random base's files and random adapters, with their loss and their gradients."""
    torch.manual_seed(0)
    base = random_model()
    return {"base": files_of(base)} | adapter_gradients(rank, base, batch)


def adapter_gradients(rank: Rank, base: Any, batch: dict[str, np.ndarray]) -> dict[str, Any]:
    """Add random adapters to `base`, and differentiate the mean cross-entropy."""
    model = peft.get_peft_model(base, lora_config(base)).to(rank.device)
    perturb(model, 0.8 / base.config.hidden_size**0.5, from_zero=True)
    tokens, labels = (torch.tensor(batch[k]).long().to(rank.device) for k in ("tokens", "labels"))
    logits = model(tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return backward(model, loss)


def random_model(family: str = "qwen2_moe", **sizes: int) -> Any:
    """Build a model whose biases and norms are random too."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        tensor.copy_(0.8 / config.hidden_size**0.5 * torch.randn(tensor.shape) + ("norm" in name))
    return model


def lora_config(base: Any) -> peft.LoraConfig:
    return peft.LoraConfig(
        r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        target_modules=[name for name, _ in base.named_modules() if name.endswith("_proj")],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )


def perturb(model: Any, size: float, from_zero: bool = False) -> None:
    """Add noise to the weights that train. A factor at zero would hide the other's gradient."""
    for weight in _trained(model).values():
        noise = size * torch.randn(weight.shape).to(weight.device)
        weight.data.copy_(noise if from_zero else weight + noise)


def backward(model: Any, loss: torch.Tensor) -> dict[str, Any]:
    """Return the loss, the weights that train, and their gradients."""
    loss.backward()
    return {
        "loss": loss.item(),
        "weights": {name: p.detach().cpu().numpy() for name, p in _trained(model).items()},
        "gradients": {name: p.grad.cpu().numpy() for name, p in _trained(model).items()},
        "device": device_name(loss),
    }


def files_of(model: Any) -> dict[str, bytes]:
    """Return the files that transformers saves, by name."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        model.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def _trained(model: Any) -> dict[str, Any]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
