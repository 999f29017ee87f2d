"""From a run's checkpoint to a Hugging Face folder."""

import dataclasses
import warnings
from pathlib import Path

import tokenizers

from jaxmoe.errors import UsageError, either
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.data.tokenizer import BYTES
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.job import open_run
from jaxmoe.experiments.resuming import saved_config
from jaxmoe.layers.state import path_name, variables
from jaxmoe.models import Source, to_hf
from jaxmoe.models.files import CONFIG, dump_json
from jaxmoe.models.hf_export import check_destination
from jaxmoe.models.settings import to_settings
from jaxmoe.models.source import read_side_files
from jaxmoe.models.weights import WEIGHT, abstract_model
from jaxmoe.training.checkpoint import Checkpoints

_END = "<|endoftext|>"


def export_run(
    run: Path, out: Path, *, step: int | None = None, dtype: str | None = None
) -> tuple[int, str]:
    """Export `step`, by default the newest. Returns it and the family that the model became."""
    check_destination(out)
    folder = RunFolder(run)
    folder.read_info()
    checkpoints = Checkpoints(folder.checkpoints)
    if not (steps := checkpoints.steps()):
        raise UsageError(f"{run} has no checkpoint yet. Train it with --save-every above 0.")
    if step is not None and step not in steps:
        raise UsageError(f"{run} has no checkpoint of step {step}, only of {either(steps)}.")
    step = checkpoints.newest() if step is None else step

    config, model_config, source = open_run(run, saved_config(checkpoints, step))
    model = abstract_model(model_config)
    model.source = _with_tokenizer(source, folder, config)
    family = to_settings(model_config, model.source.settings)["model_type"]

    saved = checkpoints.read(step)
    values = saved["params"] | saved["state"]
    weights = {path_name(path): weight for path, weight in variables(model, WEIGHT).items()}
    for name in sorted(weights.keys() | saved["params"].keys()):
        if name not in weights or name not in values or values[name].shape != weights[name].shape:
            raise UsageError(
                f"The checkpoint does not match its model at {name}. Undo any edit in {run}."
            )
        weights[name].set_value(values[name])
    to_hf(model, out, dtype=dtype, balance_coef=config.loss.balance_coef)
    return step, family


def _with_tokenizer(source: Source | None, folder: RunFolder, config: Config) -> Source:
    """`source`, with the tokenizer that the run's data went through."""
    data = folder.read_info()["data"]
    if config.data.tokenizer not in (None, "bytes"):
        files = dict(read_side_files(folder.tokenizer))
        if "tokenizer.json" not in files:
            raise UsageError(
                f"{folder.tokenizer / 'tokenizer.json'} is missing. Copy it there from "
                f"{config.data.tokenizer}."
            )
    elif data["tokenizer"] == "bytes":
        files = {"tokenizer.json": _byte_tokenizer().to_str().encode()}
    elif source is None:
        warnings.warn("The run was given token ids, so the export has no tokenizer.", stacklevel=3)
        files = {}
    else:
        return source
    if files:
        tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        end = None if data["eos_id"] is None else tokenizer.id_to_token(data["eos_id"])
        generic = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
        files.setdefault("tokenizer_config.json", dump_json(generic))
    files.pop("generation_config.json", None)
    settings = source.settings if source else {"max_position_embeddings": config.data.seq_len}
    files[CONFIG] = dump_json(
        settings | {"bos_token_id": data["bos_id"], "eos_token_id": data["eos_id"]}
    )
    return dataclasses.replace(source or Source(), side_files=tuple(files.items()))


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """A token's id is its byte. The library spells unprintable bytes, in order, from U+0100 up."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    names = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    names[BYTES.eos_id] = _END
    vocabulary = {name: byte for byte, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
