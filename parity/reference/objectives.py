"""The losses and gradients of TRL's trainers for DPO, distillation and GRPO, on fixed tokens.

GRPO's loss has no public entry, so pyproject.toml pins TRL's version.
"""

import logging
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import tokenizers
import torch
import transformers
import trl
from tqdm import tqdm
from trl.trainer.utils import pad

from parity.reference.launch import Rank
from parity.reference.lora import backward, files_of, lora_config, perturb, random_model
from parity.reference.specs import VOCAB, Answers, ObjectiveSpec

_ARGUMENTS = {"bf16": False, "gradient_checkpointing": False, "report_to": "none"}
_DRIFT = 0.3  # between policies, in nats: enough that some ratios are clipped and some are not


def gradients(
    rank: Rank, specs: Sequence[ObjectiveSpec], data: Answers
) -> dict[ObjectiveSpec, dict[str, Any]]:
    """Run each objective. They share this process, as importing TRL is most of the cost."""
    # The hub's client has read the environment by now. TRL reports its usage by default.
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)  # of the missing reward
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a rank would leave behind
    warnings.simplefilter("ignore")  # of experimental and deprecated options
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        shared = _ARGUMENTS | {"output_dir": folder, "use_cpu": rank.device == "cpu"}
        return {spec: _run(spec, data, shared | spec.options) for spec in specs}


def _run(spec: ObjectiveSpec, data: Answers, arguments: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    base = random_model()
    result: dict[str, Any] = {"base": files_of(base)}
    adapters = lora_config(base) if spec.lora else None
    parts = {"processing_class": _tokenizer(), "peft_config": adapters}
    objective = {"dpo": _dpo, "distill": _distill, "grpo": _grpo}[spec.kind]
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        # Without LoRA, a trainer loads its reference from where the model came from.
        for name, content in result["base"].items():
            Path(folder, name).write_bytes(content)
        base.config.name_or_path = folder
        model, loss, extras = objective(base, data, arguments, parts)
    if not spec.lora:
        result["policy"] = files_of(model)
    return result | extras | backward(model, loss)


def _dpo(base: Any, data: Answers, arguments: dict, parts: dict) -> tuple[Any, Any, dict]:
    """Take each prompt's first answer as the chosen one, and its second as the rejected."""
    trainer = trl.DPOTrainer(
        base,
        args=trl.DPOConfig(**arguments, router_aux_loss_coef=0.0),
        train_dataset=_unused_dataset("prompt", "chosen", "rejected"),
        **parts,
    )
    pairs = [
        {"prompt_ids": list(prompt), "chosen_ids": list(chosen), "rejected_ids": list(rejected)}
        for prompt, (chosen, rejected, *_) in zip(data.prompts, data.answers, strict=True)
    ]
    model = _trained_a_little(trainer)
    batch = {name: x.to(model.device) for name, x in trainer.data_collator(pairs).items()}
    return model, trainer.compute_loss(model, batch), {}


def _distill(base: Any, data: Answers, arguments: dict, parts: dict) -> tuple[Any, Any, dict]:
    teacher = random_model(hidden_size=24, num_hidden_layers=1)
    files = files_of(teacher)
    trainer = trl.DistillationTrainer(
        base,
        teacher_model=teacher,
        args=trl.DistillationConfig(**arguments),
        train_dataset=_unused_dataset("prompt"),
        **parts,
    )
    model, batch = _trained_a_little(trainer), {}
    prompts, answers = zip(*data.rows, strict=True)
    for name, rows, side in (("prompt", prompts, "left"), ("completion", answers, "right")):
        ids = [torch.tensor(row, device=model.device) for row in rows]
        batch[f"{name}_ids"] = pad(ids, padding_side=side)
        batch[f"{name}_mask"] = pad([torch.ones_like(row) for row in ids], padding_side=side)
    return model, trainer.compute_loss(model, batch), {"teacher": files}


def _grpo(base: Any, data: Answers, arguments: dict, parts: dict) -> tuple[Any, Any, dict]:
    """Have TRL score the given answers, and return the log-probabilities of earlier policies."""
    prompts, answers = ([list(ids) for ids in column] for column in zip(*data.rows, strict=True))
    rollout = {"prompt_ids": prompts, "completion_ids": answers, "logprobs": None}
    trainer = trl.GRPOTrainer(
        base,
        reward_funcs=lambda **_: [reward for group in data.rewards for reward in group],
        args=trl.GRPOConfig(
            **arguments,
            num_generations=len(data.answers[0]),
            per_device_train_batch_size=len(answers),
            router_aux_loss_coef=0.0,
            num_iterations=2,
            vllm_importance_sampling_mode="token_truncate",
        ),
        train_dataset=_unused_dataset("prompt"),
        rollout_func=lambda *_: rollout,
        **parts,
    )
    model = _trained_a_little(trainer)
    batch = trainer._generate_and_score_completions([{"prompt": "2"} for _ in answers])
    now = batch["old_per_token_logps"]
    old = now + _DRIFT * torch.randn(now.shape).to(now.device)
    sampler = old + 3 * _DRIFT * torch.randn(now.shape).to(now.device)
    batch |= {"old_per_token_logps": old, "sampling_per_token_logps": sampler}
    # TRL corrects for the sampler only if that is vLLM. Its training loop would set the other.
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    scored = batch["completion_mask"].bool()
    extras = {"old_logprobs": old[scored], "sampler_logprobs": sampler[scored]}
    extras["advantages"] = batch["advantages"]
    loss = trainer._compute_loss(model, batch)
    return model, loss, {name: x.cpu().numpy() for name, x in extras.items()}


def _trained_a_little(trainer: Any) -> Any:
    """Move the policy away from the reference, which the trainer has fixed by now."""
    perturb(trainer.model, 0.1)
    return trainer.model.train()


def _tokenizer() -> Any:
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCAB)}, unk_token="0")
    plain = tokenizers.Tokenizer(words)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="0", eos_token="1"
    )


def _unused_dataset(*columns: str) -> datasets.Dataset:
    return datasets.Dataset.from_dict({column: ["2 "] for column in columns})
