"""Run folders that hold only logs, for tests that need no training."""

import json

from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.folder import RunFolder


def logged_run(path, held_out_losses, settings=None, held_out="same", first=None, **last):
    """Write a run with a step of 100 tokens for each loss. `first` and `last` add to those rows."""
    config = load_config(None, {"steps": len(held_out_losses)} | (settings or {}))
    data = {"tokenizer": None, "bos_id": None, "eos_id": None, "fingerprint": "text"}
    info = {"mesh": {"data": 2, "expert": 1}, "devices": [0, 1], "layers": []}
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.describe(config.to_toml(), info | {"data": data | {"held_out": held_out}})
    rows = [
        {"step": step, "loss": 4.0, "tokens": 100, "flops": 5e6, "eval_loss": loss}
        for step, loss in enumerate(held_out_losses, 1)
    ]
    rows[0] |= first or {}
    rows[-1] |= last
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
