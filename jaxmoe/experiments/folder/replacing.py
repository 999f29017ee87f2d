"""Starting a new run in a folder that holds one. Only files that jaxmoe wrote are touched."""

import contextlib
import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from jaxmoe.checkpoint import Checkpoints
from jaxmoe.checkpoint.removal import set_aside
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.folder.files import EVENT_FILES, RunFolder, names_run, numbered_folder

_TRACES = "steps-*/plugins/profile/*/*"
_STORAGE, _TENSORS = "source/storage.json", "model*.safetensors*"
# The files that a run may have copied, if its run.json predates the key `copies`.
_UNLISTED_COPIES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def protect_inputs(config: Config, folder: RunFolder) -> None:
    """Refuse a folder in which the run would replace a user's file, or a run that it reads."""
    is_new = config.objective.kind != "sft" and not folder.objective_files()
    for file in filter(os.path.lexists, (folder.samples, folder.reference) if is_new else ()):
        raise UsageError(f"This run could replace {file}. Move it, or choose another --out.")
    inputs = {f"objective.{key}": getattr(config.objective, key) for key in config.objective.paths}
    for key, path in (inputs | {"init": names_run(config.init) and config.init}).items():
        if isinstance(path, str) and os.path.realpath(path) == os.path.realpath(folder.path):
            raise UsageError(
                f"{key} is {folder.path}, which this run would replace. Choose another --out."
            )


def delete_run(folder: RunFolder) -> None:
    """Delete a run, for `--overwrite`. Its config and `run.json` stay until they are replaced."""
    _set_links_aside([*folder.contents(), folder.profile, *folder.objective_files()])
    Checkpoints(folder.checkpoints).clear()
    for path in _records(folder):
        path.unlink()
        _remove_empty_parents(path, folder)


def keep_history(folder: RunFolder) -> Path | None:
    """Move a run that has no checkpoint into `history/`, for `--resume`. Return its new folder."""
    if not folder.info.is_file():
        return None
    kept = numbered_folder(folder.history)
    # Copied and not moved, so that a run killed here is still resumed with its own config.
    for path in filter(Path.is_file, (folder.config, folder.info)):
        shutil.copy2(path, kept)
    _set_links_aside([path for path in folder.contents() if path != folder.checkpoints])
    for path in _records(folder):
        target = kept / path.relative_to(folder.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
        _remove_empty_parents(path, folder)
    return kept


def _records(folder: RunFolder) -> list[Path]:
    """List the files that jaxmoe wrote, except the checkpoints, the config and `run.json`."""
    paths = [folder.metrics, *folder.tensorboard.glob(EVENT_FILES), *folder.profile.glob(_TRACES)]
    paths += [*folder.objective_files(), *_copies(folder)]
    if folder.report.is_file():
        with folder.report.open("rb") as page:
            paths += [folder.report] if b"<title>jaxmoe: " in page.read(4096) else []
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _copies(folder: RunFolder) -> list[Path]:
    listed = None
    with contextlib.suppress(UsageError):
        listed = folder.read_info().get("copies")

    def is_copy(path: Path) -> bool:
        name = path.relative_to(folder.path).as_posix()
        if listed is not None:
            return name in listed
        return any(fnmatchcase(name.partition("/")[2], known) for known in _UNLISTED_COPIES)

    found = [*folder.source.rglob("*"), *folder.tokenizer.rglob("*")]
    holders = folder.source / "carried", folder.first_weights, folder.first_adapters
    tensors = [path for holder in holders for path in holder.glob(_TENSORS)]
    return [*filter(is_copy, found), folder.path / _STORAGE, folder.lineage, *tensors]


def _set_links_aside(paths: list[Path]) -> None:
    """Rename symbolic links. jaxmoe makes none, and their targets may belong to another run."""
    for path in filter(Path.is_symlink, paths):
        set_aside(path)


def _remove_empty_parents(path: Path, folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        for parent in path.relative_to(folder.path).parents[:-1]:
            (folder.path / parent).rmdir()
