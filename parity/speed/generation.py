"""The benchmarks of greedy generation against transformers, on the same weights and prompts."""

import tempfile
from functools import partial
from typing import Any

import numpy as np

from jaxmoe.models import Transformer, from_hf, generate, sample
from parity.speed.timing import Timing, fastest, take_turns, timed

# The shape of SmolLM2-135M, upcycled to 4 experts with top 2. The weights are random.
_SETTINGS: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
_TINY = {"vocab_size": 64, "hidden_size": 36, "intermediate_size": 16, "num_hidden_layers": 2}
_BATCHES, _PROMPT, _NEW_TOKENS = (1, 8), 32, 24
_ANSWERS, _SHORTEST, _LONGEST = 64, 4, 128  # the lengths are evenly spread on a log scale
_IMPLEMENTATIONS = ("eager", "grouped_mm")


def generation(repeats: int, precision: str, device: str, tiny: bool) -> list[Timing]:
    """Time whole calls, with prefill but not compilation. In fp32 all tokens must agree."""
    model, reference = _models(precision, device, tiny)
    rows = []
    for batch in _BATCHES:
        prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, _PROMPT))
        ours = partial(generate, model, prompts, max_new_tokens=_NEW_TOKENS)
        theirs = partial(_answers, reference, list(prompts), [_NEW_TOKENS] * batch)
        calls = {f"transformers, {name}": partial(theirs, name) for name in _IMPLEMENTATIONS}
        expected = ours()
        differing = max(float(np.mean(call() != expected)) for call in calls.values())
        baselines = {name: timed(call) for name, call in calls.items()}
        times = take_turns({"us": timed(ours), **baselines}, repeats)
        best = fastest(times, baselines)
        work = f"generating {batch} x {_NEW_TOKENS} tokens"
        error = differing if precision == "fp32" else None
        rows.append(Timing(work, best, 1.0, times["us"], times[best], error))
    return rows


def sampling(repeats: int, precision: str, device: str, tiny: bool) -> list[Timing]:
    """Time greedy answers of mixed lengths to different prompts, as `generation` does."""
    model, reference = _models(precision, device, tiny)
    rng = np.random.default_rng(0)
    lengths = rng.integers(_PROMPT // 4, _PROMPT + 1, _ANSWERS)
    prompts = [rng.integers(model.config.vocab_size, size=length) for length in lengths]
    limits = rng.permutation(np.geomspace(_SHORTEST, _LONGEST, _ANSWERS).round().astype(int))
    options: dict[str, Any] = {"temperature": 0, "max_prompt_length": _PROMPT}
    # A whole call takes a minute, so short ones compile ours and choose their implementation.
    sample(model, prompts, max_new_tokens=[_LONGEST] + [1] * (_ANSWERS - 1), **options)
    trial = partial(_answers, reference, [prompt[:1] for prompt in prompts], [3] * _ANSWERS)
    trials = {name: timed(partial(trial, name)) for name in _IMPLEMENTATIONS}
    best = fastest(take_turns(trials, 3), trials)
    written: dict[str, Any] = {}

    def ours() -> None:
        samples = sample(model, prompts, max_new_tokens=limits.tolist(), **options)
        written["us"] = np.concatenate([answer.tokens for answer in samples])

    def theirs() -> None:
        answers = _answers(reference, prompts, limits.tolist(), best)
        written["them"] = answers[np.arange(_LONGEST) < limits[:, None]]

    times = take_turns({"us": timed(ours), "them": timed(theirs)}, repeats)
    error = float(np.mean(written["us"] != written["them"])) if precision == "fp32" else None
    work = f"{_ANSWERS} answers of {_SHORTEST} to {_LONGEST} tokens"
    return [Timing(work, f"transformers, {best}", 2.0, times["us"], times["them"], error)]


def _models(precision: str, device: str, tiny: bool) -> tuple[Transformer, Any]:
    """Return our model and transformers', with the same random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    settings: dict[str, Any] = _SETTINGS | (_TINY if tiny else {})
    config = transformers.MixtralConfig(**settings)
    reference: Any = transformers.MixtralForCausalLM(config).eval()
    with tempfile.TemporaryDirectory(prefix="parity-speed-") as folder:
        reference.save_pretrained(folder)
        model = from_hf(folder, dtype=precision)
    reference.to(device, torch.float32 if precision == "fp32" else torch.bfloat16)
    return model, reference


def _answers(
    reference: Any, prompts: list[np.ndarray], limits: list[int], implementation: str
) -> np.ndarray:
    """Run transformers' `generate` on one batch, padded on the left. Each row ends at its limit."""
    import torch

    reference.set_experts_implementation(implementation)
    width = max(map(len, prompts))
    padded = [np.pad(prompt, (width - len(prompt), 0), constant_values=-1) for prompt in prompts]
    ids, ends = (torch.tensor(np.array(x), device=reference.device) for x in (padded, limits))
    written = reference.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        stopping_criteria=[lambda ids, *_, **__: ids.shape[1] - width >= ends],
        max_new_tokens=max(limits),
        do_sample=False,
        pad_token_id=0,
    )
    return written[:, width:].cpu().numpy()
