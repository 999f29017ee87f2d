"""Run a checkpoint in transformers, in fp32, and record what happens inside."""

import inspect
import re
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

_FINAL_NORMS = ("norm", "norm_f", "hyper_connection_mixer")


class RouterTrace(NamedTuple):
    """A router's input, [batch, seq, width], and its choice, [batch, seq, k]."""

    input: np.ndarray
    experts: np.ndarray


class Trace(NamedTuple):
    """A recorded pass. `hidden` is each layer's input, then the output. `routed` is by layer."""

    hidden: list[np.ndarray]
    routed: dict[int, RouterTrace]
    logits: np.ndarray
    gradients: dict[str, np.ndarray]


def load(path_or_name: Any) -> Any:
    """Load a model with eager attention and experts, without running its code or any pickle."""
    transformers.logging.disable_progress_bar()
    settings, _ = transformers.PretrainedConfig.get_config_dict(path_or_name)
    renamed = {}
    if settings.pop("model_type", None) == "kimi_k2":  # known to transformers as DeepSeek-V3
        settings.pop("auto_map", None)
        renamed["config"] = transformers.DeepseekV3Config(**settings)
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        path_or_name,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **renamed,
    )
    model, info = loaded
    # transformers ignores prediction layers only at the depths of the releases that it knows.
    depth = model.config.get_text_config().num_hidden_layers
    info["unexpected_keys"] = [
        key
        for key in info["unexpected_keys"]
        if not ((layer := re.match(r"model\.layers\.(\d+)\.", key)) and int(layer[1]) >= depth)
    ]
    if problems := {kind: keys for kind, keys in info.items() if keys}:
        raise ValueError(f"transformers did not load {path_or_name} cleanly: {problems}")
    return model.eval()


def trace(
    path_or_name: Any, tokens: np.ndarray, labels: np.ndarray, *, gradients: bool = True
) -> Trace:
    """Record one forward pass, and the gradients of the mean cross-entropy by parameter name."""
    model = load(path_or_name)
    hidden: list[np.ndarray] = []
    routed: dict[int, RouterTrace] = {}
    gate_inputs: dict[Any, np.ndarray] = {}

    def array(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().numpy().reshape(*tokens.shape, -1).copy()

    def on_input(_: Any, inputs: tuple) -> None:
        hidden.append(array(inputs[0]))

    def on_route(router: Any, inputs: tuple, outputs: tuple) -> None:
        (experts,) = (output for output in outputs if not output.is_floating_point())
        routed[len(hidden) - 1] = RouterTrace(
            gate_inputs.pop(router, array(inputs[0])), array(experts).astype(np.int32)
        )

    def on_gate(router: Any, _: Any, inputs: tuple) -> None:
        gate_inputs[router] = array(inputs[0])

    text = getattr(model.model, "language_model", model.model)
    last = next(getattr(text, name) for name in _FINAL_NORMS if hasattr(text, name))
    for module in (*text.layers, last):
        module.register_forward_pre_hook(on_input)
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(on_route)
            if hasattr(module, "proj"):  # Gemma's router normalises its input first
                module.proj.register_forward_pre_hook(partial(on_gate, module))
    with torch.set_grad_enabled(gradients), _token_by_token(text):
        logits = model(torch.tensor(tokens).long(), use_cache=False).logits
    if gradients:
        targets = torch.tensor(labels).long().flatten()
        # Over a real vocabulary, PyTorch's fp32 softmax alone is off by more than the tolerance.
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), targets).backward()
    return Trace(hidden, routed, logits.detach().numpy(), gradients_of(model))


def _token_by_token(model: Any) -> AbstractContextManager:
    """Have transformers run the delta rule in its recurrent form.

    Its chunked form subtracts running sums, which can round a decay's gradient by over 1e-4.
    """
    code = inspect.getmodule(model)
    if recurrent := getattr(code, "torch_recurrent_gated_delta_rule", None):
        return mock.patch.object(code, "torch_chunk_gated_delta_rule", recurrent)
    return nullcontext()


def gradients_of(model: Any) -> dict[str, np.ndarray]:
    """Return the gradients by their names in a text model, with n-grams' tables in parts."""
    found: dict[str, np.ndarray] = {}
    for name, parameter in model.named_parameters():
        name = name.replace("model.language_model.", "model.")
        if parameter.grad is not None and name.endswith("ngram_embedding.weight"):
            parts = parameter.grad.chunk(model.config.get_text_config().split_ngram_parts)
            prefix = name.removesuffix("weight")
            found |= {f"{prefix}shard_{i}.weight": part.numpy() for i, part in enumerate(parts)}
        elif parameter.grad is not None:
            found[name] = parameter.grad.numpy()
    return found
