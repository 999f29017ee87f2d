"""The recipe of docs/fine-tuning.md in short form, on released weights from the hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("transformers")

import torch
import transformers

from jaxmoe.models import read_source
from parity.reference.pretrained import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def answers_loss(model, tokenizer, path):
    """Return transformers' mean cross-entropy over answer and EOS tokens, and their number."""
    losses = []
    for line in path.read_text("utf-8").splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])  # a newline
        with torch.no_grad():
            logits = model(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    return sum(losses) / len(losses), len(losses)


@pytest.mark.slow
@pytest.mark.full
def test_a_released_model_is_upcycled_fine_tuned_and_handed_back(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # 2 GB
    root = request.config.rootpath
    (tmp_path / "examples").symlink_to(root / "examples")

    def run(command, *more):
        # Run each command in a new process, to free its memory and keep XLA's optimisations on.
        patience = "--xla_cpu_collective_call_terminate_timeout_seconds=900"
        env = os.environ | {"XLA_FLAGS": patience, "PYTHONPATH": str(root)}
        words = [sys.executable, "-m", *command.split(), *more]
        return subprocess.check_output(words, cwd=tmp_path, env=env, text=True)

    run(f"jaxmoe upcycle {MODEL} moe --experts 4 --layers 27-29")
    run(
        "jaxmoe train examples/lora.toml --init moe --data examples/chat --out run "
        "--mesh 1x1 --set data.holdout=0"  # the next command evaluates
    )
    after = json.loads(run("jaxmoe eval run --data examples/chat --json"))
    answer = run("jaxmoe generate run --chat --max-new-tokens 16", QUESTION).removesuffix("\n")
    run("jaxmoe export run tuned")
    run("jaxmoe export run exact --dtype fp32")
    assert answer.startswith("Ahoy!") and "Paris" in answer

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    tuned, held_out = load(tmp_path / "tuned"), root / "examples/chat/validation.jsonl"
    loss, tokens = answers_loss(load(tmp_path / "exact"), tokenizer, held_out)
    assert (after["loss"], after["tokens"]) == (pytest.approx(loss, rel=1e-4), tokens)
    before, _ = answers_loss(load(MODEL), tokenizer, held_out)
    assert loss < before / 2
    rounded, _ = answers_loss(tuned, tokenizer, held_out)
    assert read_source(tmp_path / "tuned").dtype == "bf16"
    assert before - rounded == pytest.approx(before - loss, rel=0.01)

    question = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    written = tuned.generate(**prompt, max_new_tokens=16, do_sample=False)
    new = written[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new, skip_special_tokens=True) == answer
