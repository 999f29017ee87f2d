"""Time a LoRA fine-tune on this GPU, as `jaxmoe train` chooses it, or in transformers with PEFT.

python -m benchmarks.fine_tune data chat.jsonl
python -m benchmarks.fine_tune jaxmoe MODEL chat.jsonl RUN [--set KEY=VALUE]
python -m benchmarks.fine_tune peft MODEL chat.jsonl [--rows 1] [--length 4096]

MODEL is a folder, such as `benchmarks.random_model` writes.
"""

import json
import random
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import typer

RANK = 8
_WARM_UP = 2  # steps
app = typer.Typer()


@app.command()
def data(file: Path, conversations: int = 400) -> None:
    """Write conversations whose answers are passages of Python's documentation."""
    rng, text = random.Random(0), "".join(topics.values())
    with file.open("w") as out:
        for _ in range(conversations):
            start, length = rng.randrange(len(text) - 16_000), rng.randrange(2_000, 16_000)
            question, answer = text[start : start + 200], text[start + 200 : start + length]
            turns = {"user": question, "assistant": answer}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": messages}), file=out)


@app.command()
def jaxmoe(
    model: Path,
    data: Path,
    run: Path,
    settings: Annotated[list[str] | None, typer.Option("--set", help="A config key=value.")] = None,
    profile: bool = False,
) -> None:
    """Run the README's command, and print its speed and its peak memory."""
    import jax  # not at the top: PEFT must have the card to itself

    from jaxmoe.cli.commands import app as commands
    from jaxmoe.experiments.config import load_config

    words = ["--init", model, "--data", data, "--out", run, *["--profile"] * profile]
    words += [f"--set={setting}" for setting in (f"lora.rank={RANK}", *(settings or ()))]
    if status := commands(["train", *map(str, words)], standalone_mode=False):
        raise typer.Exit(status)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(row["tokens"] / row["tokens_per_second"] for row in rows[_WARM_UP:])
    batch = load_config(run / "config.toml").data
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    _print(batch.batch_size, batch.seq_len, seconds, peak)


@app.command()
def peft(model: Path, data: Path, rows: int = 1, length: int = 4096, steps: int = 5) -> None:
    """Take the same kind of step with transformers' `grouped_mm` and activation checkpointing."""
    import torch
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options: dict[str, Any] = {"device_map": device, "experts_implementation": "grouped_mm"}
    base: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, **options)
    base.gradient_checkpointing_enable()
    adapters = LoraConfig(
        r=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    adapted = get_peft_model(base, adapters).train()
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], fused=True)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    answers = [json.loads(line)["messages"][-1]["content"] for line in data.open()]
    ids = torch.tensor([i for answer in tokenizer.encode_batch(answers) for i in answer.ids])
    times = []
    for batch in ids.split(rows * length)[: _WARM_UP + steps]:
        start, tokens = time.perf_counter(), batch.view(rows, length).to(device)
        loss = adapted(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        times.append(time.perf_counter() - start)
    _print(rows, length, statistics.median(times[_WARM_UP:]), torch.cuda.max_memory_allocated())


def _print(rows: int, length: int, seconds: float, peak: int) -> None:
    rate = rows * length / seconds
    print(f"{rows} x {length} tokens in {seconds:.3g} s: {rate:,.0f} tokens/s, {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    app()
