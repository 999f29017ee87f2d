"""Prune a released MoE for Python code, by REAP, by load and at random, and then heal it.

The code is the standard library's top-level modules, and the other text is the prose of Python's
language reference. Both ship with Python, so the losses depend on its version.
"""

import argparse
import json
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from jaxmoe.data.batches import Rows
from jaxmoe.experiments.trained.evaluation import score
from jaxmoe.experiments.trained.loading import load
from jaxmoe.experiments.trained.pruning import Pruner
from jaxmoe.models.inference import shard_for_inference
from jaxmoe.models.pruning import choose_experts

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH, BATCH = 256, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--experts", type=int, nargs="+", default=[24, 16])
    parser.add_argument("--tokens", type=int, default=12288, help="a quarter as many are held out")
    parser.add_argument("--seeds", type=int, default=1, help="random choices of each size")
    parser.add_argument("--heal", type=int, nargs="*", default=[16], help="the sizes to heal")
    parser.add_argument("--steps", type=int, default=12, help="of healing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


def compare(args: argparse.Namespace, folder: Path) -> None:
    """Print a row of losses for each way of pruning."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    code = save(folder / "code.jsonl", (file.read_text("utf-8") for file in modules))
    prose = save(folder / "prose.jsonl", topics.values())
    keys: dict[str, object] = {
        "data.seq_len": LENGTH,
        "data.batch_size": BATCH,
        "precision": "fp32",
    }
    keys["data.holdout_rows"] = args.tokens // 4 // LENGTH  # or healing would evaluate on far more
    pruner, other = (
        Pruner(args.model, [path], max(args.experts), tokens=args.tokens, overrides=keys | more)
        for path, more in ((code, {}), (prose, {"data.holdout": 0.5}))
    )
    rows = pruner.held_out | other.held_out
    print("| Experts | Chosen by | Code | Prose |\n|---|---|---|---|")
    show("All", "", pruner.losses({}, rows).values())

    (usage,) = pruner.measure()
    shape = np.shape(usage.load)
    methods = {"REAP": usage.saliency, "Load": usage.load}
    methods |= {
        f"Random, seed {n}": [*np.random.default_rng(n).random(shape)] for n in range(args.seeds)
    }
    for experts in args.experts:
        for name, scores in methods.items():
            kept = choose_experts(pruner.model, scores, experts)
            show(experts, name, pruner.losses(kept, rows).values())
    for experts in args.heal:
        pruned = folder / f"pruned-{experts}"
        pruner.write(pruned, choose_experts(pruner.model, usage.saliency, experts), "saliency")
        train, export = pruner.healing_commands(pruned)
        run = heal(train, export, args.steps)
        show(experts, f"REAP, healed for {args.steps} steps", losses(run, rows.values()))


def save(file: Path, texts: Iterable[str]) -> Path:
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def heal(command: str, export: str, steps: int) -> Path:
    """Run the command that `prune` prints for a few steps, and return the run to `export`."""
    short = ["--steps", str(steps), "--set", "eval_every=0"]
    subprocess.run([sys.executable, "-m", *shlex.split(command), *short], check=True, stdout=2)
    return Path(shlex.split(export)[2])


def losses(run: Path, parts: Iterable[Rows]) -> list[float]:
    placed = shard_for_inference(load(run))
    return [score(placed, rows).loss for rows in parts]


def show(experts: object, method: str, values: Iterable[float]) -> None:
    print(f"| {experts} | {method} | {' | '.join(f'{x:.3f}' for x in values)} |", flush=True)


if __name__ == "__main__":
    main()
