"""The recipe of docs/fine-tuning.md in short form, on released weights from the hub."""

import json
import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

pytest.importorskip("transformers")

import torch
import transformers

from parity.reference.pretrained import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = """
steps = 2
eval_every = 1
[data]
eval_path = "held_out.txt"
seq_len = 32
batch_size = 4
[optimizer]
learning_rate = 5e-5
[schedule]
warmup_steps = 1
"""


@pytest.mark.slow
def test_a_released_model_is_upcycled_fine_tuned_and_handed_back(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # 3 GB

    def run(command):
        # Each in a process that gives its memory back, and with the compiler's optimisations on.
        patience = "--xla_cpu_collective_call_terminate_timeout_seconds=900"
        env = os.environ | {"XLA_FLAGS": patience, "PYTHONPATH": str(request.config.rootpath)}
        subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, env=env, check=True)

    held_out = topics["while"][:500]
    (tmp_path / "held_out.txt").write_text(held_out, "utf-8")
    (tmp_path / "text.txt").write_text(topics["specialnames"] + topics["execmodel"], "utf-8")
    (tmp_path / "tune.toml").write_text(CONFIG)

    run(f"parity model {MODEL} --length 16")
    run(f"jaxmoe upcycle {MODEL} moe --experts 4 --top-k 2 --layers 27-29")  # all 30 need 14 GB
    run(
        "jaxmoe train tune.toml --init moe --data text.txt --mesh data=2,expert=2 --zero 3 "
        "--cpu-devices 4 --out run"
    )
    shutil.rmtree(tmp_path / "moe")
    run("jaxmoe export run tuned")
    run("parity model tuned --length 16 --no-gradients")

    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [row["eval_loss"] for row in rows]
    assert losses[-1] < losses[0]

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    ids = tokenizer(held_out, return_tensors="pt").input_ids
    original = transformers.AutoTokenizer.from_pretrained(MODEL)
    np.testing.assert_array_equal(ids[0], original(held_out).input_ids)
    with torch.no_grad():
        before = load(MODEL)(ids, labels=ids).loss
        tuned = load(tmp_path / "tuned")
        after = tuned(ids, labels=ids).loss
    assert after < before

    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(tuned.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
    assert "Paris" in answer
