"""The losses and gradients of DPO, distillation and GRPO over a mesh, against TRL's on one device.

Each side computes its own reference log-probabilities, teacher's predictions and advantages.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxmoe.layers.state import assign
from jaxmoe.models import Transformer
from jaxmoe.models.distillation import distillation_loss, teacher_features
from jaxmoe.models.generation.sampling import Sampling
from jaxmoe.models.grpo import group_advantages, grpo_loss, policy_logprobs
from jaxmoe.models.hf.save import hf_tensors
from jaxmoe.models.preference import answer_logprobs, dpo_loss, with_reference
from jaxmoe.training import Trainer
from jaxmoe.training.batch import Shared
from parity.compare.machine import CaseSetup, Machine, device_names
from parity.compare.results import Arrays, Comparison
from parity.reference.specs import VOCAB, Answers, Ids, ObjectiveSpec
from parity.suite.checks.lora import compare_adapters, load, with_adapters

Batch = dict[str, Any]
_PROMPTS, _GROUP, _MICROBATCHES, _UNSCORED = 7, 3, 2, -100


def check_objective(
    setup: CaseSetup, spec: ObjectiveSpec, together: tuple[ObjectiveSpec, ...]
) -> Comparison:
    """Compare every gradient under ZeRO-3, over microbatches with unequal numbers of answers.

    TRL runs all the objectives in `together` at once, and `spec` is one of them.
    """
    reference, result = _references(setup.machine, together)[spec], Comparison()
    if spec.lora:
        model = with_adapters(result, load(reference["base"], setup.mesh), reference)
    else:
        model = load(reference["policy"], setup.mesh)
    loss_fn, make_batch = _OBJECTIVES[spec.kind]
    batch = make_batch(spec, reference, _MICROBATCHES * setup.world)
    trainer = Trainer(
        model,
        partial(loss_fn, balance_coef=0.0, **spec.options),
        optax.sgd(1.0),
        mesh=setup.mesh,
        zero=3,
        microbatches=_MICROBATCHES,
    )
    if "advantages" in batch:
        result.close(
            "advantages", batch["advantages"][: _PROMPTS * _GROUP], reference["advantages"]
        )
    loss, grads = trainer.gradients(trainer.init(), batch)
    result.close("loss", loss, reference["loss"])
    (compare_adapters if spec.lora else _compare_weights)(result, model, grads, reference)
    result.devices = {"jax": device_names(loss), "torch": {reference["device"]}}
    return result


def _dpo_batch(spec: ObjectiveSpec, reference: dict[str, Any], multiple: int) -> Batch:
    data = _answers()
    pairs = [
        [(p, group[0]), (p, group[1])] for p, group in zip(data.prompts, data.answers, strict=True)
    ]
    batch = _pack([pairs[0] + pairs[1], *pairs[2:]], multiple)
    logprobs = jax.jit(answer_logprobs)(load(reference["base"], None), batch)
    return dict(with_reference(batch, np.asarray(logprobs)))


def _distillation_batch(spec: ObjectiveSpec, reference: dict[str, Any], multiple: int) -> Batch:
    teacher = load(reference["teacher"], None)
    batch = _pack([[row] for row in _answers().rows], multiple)
    return batch | {
        "teacher_features": np.asarray(jax.jit(teacher_features)(teacher, batch)),
        "teacher_head": Shared(np.asarray(teacher.head_matrix)),
    }


def _grpo_batch(spec: ObjectiveSpec, reference: dict[str, Any], multiple: int) -> Batch:
    data = _answers()
    batch = _pack([[row] for row in data.rows], multiple)
    if spec.options.get("beta"):
        score = partial(policy_logprobs, sampling=Sampling(spec.options.get("temperature", 1.0)))
        logprobs, _ = jax.jit(score)(load(reference["base"], None), batch)
        batch["reference_logprobs"] = np.asarray(logprobs)
    for name in ("old_logprobs", "sampler_logprobs"):
        batch[name] = np.zeros(batch["labels"].shape, np.float32)
        batch[name][batch["labels"] >= 0] = reference[name]
    advantages = group_advantages(np.array(data.rewards, float)).ravel()
    return batch | {"advantages": np.pad(advantages, (0, -len(advantages) % multiple))}


_OBJECTIVES: dict[str, tuple[Any, Any]] = {
    "dpo": (dpo_loss, _dpo_batch),
    "distill": (distillation_loss, _distillation_batch),
    "grpo": (grpo_loss, _grpo_batch),
}


def _pack(rows: Sequence[Sequence[tuple[Ids, Ids]]], multiple: int) -> Arrays:
    """Lay out each row's prompts and answers, and add rows of padding up to a `multiple`."""
    longest = max(sum(len(prompt + answer) - 1 for prompt, answer in row) for row in rows)
    shape = len(rows) + -len(rows) % multiple, longest + longest % 2
    tokens, segments = np.zeros((2, *shape), np.int32)
    labels = np.full(shape, _UNSCORED, np.int32)
    for index, row in enumerate(rows):
        end = 0
        for segment, (prompt, answer) in enumerate(row, 1):
            start, end = end, end + len(prompt + answer) - 1
            tokens[index, start:end], segments[index, start:end] = (prompt + answer)[:-1], segment
            labels[index, end - len(answer) : end] = answer
    return {"tokens": tokens, "labels": labels, "mask": segments > 0, "segments": segments}


def _compare_weights(
    result: Comparison, model: Transformer, tree: nnx.State, reference: dict[str, Any]
) -> None:
    holder = nnx.clone(model)
    flat = {path: np.asarray(grad[...]) for path, grad in nnx.to_flat_state(tree)}
    assign(holder, flat)  # type: ignore[arg-type]
    grads = dict(hf_tensors(holder, "qwen2_moe", fused=True))
    result.same_names("gradients", grads, reference["gradients"])
    for name, expected in reference["gradients"].items():
        result.close(f"gradient of {name}", grads[name], expected)


@cache
def _references(machine: Machine, specs: tuple[ObjectiveSpec, ...]) -> dict[ObjectiveSpec, Any]:
    return machine.launch("objectives:gradients", 1, specs, _answers())[0]


def _answers() -> Answers:
    """Draw prompts and answers of 1 to 6 tokens. One group is flat, and one lacks a reward."""
    rng = np.random.default_rng(0)

    def texts(count: int) -> tuple[Ids, ...]:
        return tuple(tuple(rng.integers(2, VOCAB, n).tolist()) for n in rng.integers(1, 7, count))

    rewards = [(1.0, 1.0, 1.0), (0.0, None, 1.0), *rng.random((_PROMPTS - 2, _GROUP)).tolist()]
    answers = tuple(texts(_GROUP) for _ in range(_PROMPTS))
    return Answers(texts(_PROMPTS), answers, tuple(map(tuple, rewards)))
