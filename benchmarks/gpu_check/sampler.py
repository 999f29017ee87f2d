"""The sampler: its log-probabilities against those of the training pass, and its speed."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxmoe
from benchmarks.gpu_check.findings import Report
from benchmarks.gpu_check.random_base import base_config, load_base, lora_trainer
from jaxmoe.models import Sample

_PROMPTS, _GROUP = 8, 8
# In nats. Both passes round to bf16 in different places; a wrong context is off by tenths.
_TOLERANCE = 2**-5


def check(report: Report) -> None:
    """Sample 64 answers from a plain model, and from a trainer's live adapters on an NF4 base."""
    sizes, rng = report.session.sizes, np.random.default_rng(0)
    config, new = base_config(sizes, sizes.base_layers // 2), max(sizes.length // 32, 8)
    prompts = [rng.integers(sizes.vocab, size=n) for n in rng.integers(1, new + 1, _PROMPTS)]

    def adapted() -> jaxmoe.Transformer:
        trainer = lora_trainer(config, quantize="nf4")
        return trainer.view(trainer.init(weights=load_base(config, quantize="nf4")))

    models: dict[str, Callable[[], jaxmoe.Transformer]] = {
        "bf16": partial(load_base, config),
        "LoRA on NF4": adapted,
    }
    if report.needs_a_gpu("bf16"):  # the other rehearses all of its code
        del models["bf16"]
    runs: dict[str, Callable[[], list[Sample]]] = {}
    for name, build in models.items():
        with report.attempt(name):
            model = build()
            run = partial(jaxmoe.sample, model, prompts, n=_GROUP, max_new_tokens=new)
            batch, drawn = _batch(prompts, run(), 2 * new)
            scored = np.asarray(jax.jit(jaxmoe.token_logprobs)(model, batch))[batch["labels"] >= 0]
            gap = float(np.abs(scored - drawn).mean())
            report.within(f"{name}: log-probabilities", gap, _TOLERANCE, "Mean gap in nats")
            runs[name] = run
    with report.session.alone_on_the_card():
        for name, again in runs.items():
            start = time.perf_counter()
            rate = sum(len(sample.tokens) for sample in again()) / (time.perf_counter() - start)
            detail = f"{rate:,.0f} tokens/s over {config.num_layers} layers, prompts included"
            report.figure(f"{name}: {_PROMPTS * _GROUP} answers of {new} tokens", rate, detail)


def _batch(
    prompts: list[np.ndarray], samples: list[Sample], length: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Lay out the samples with their routes, and return their log-probabilities in that order."""

    def stack(rows: Any, fill: int = 0) -> np.ndarray:
        stacked = np.full((len(rows), length, *rows[0].shape[1:]), fill, np.int32)
        for index, row in enumerate(rows):
            stacked[index, : len(row)] = row
        return stacked

    pairs = [(prompts[place // _GROUP], sample.tokens) for place, sample in enumerate(samples)]
    inputs = [np.r_[prompt, answer[:-1]] for prompt, answer in pairs]
    batch = {
        "tokens": stack(inputs),
        "labels": stack([np.r_[[-1] * (len(prompt) - 1), answer] for prompt, answer in pairs], -1),
        "mask": stack([np.ones(len(row)) for row in inputs]).astype(bool),
        "routes": [stack(layer) for layer in zip(*(s.routes for s in samples), strict=True)],
    }
    return batch, np.concatenate([sample.logprobs for sample in samples])
