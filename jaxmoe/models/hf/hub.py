"""Finding a model's files, in a folder or at one commit on the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jaxmoe.errors import RunError, UsageError
from jaxmoe.models.hf.files import CONFIG, INDEX, WEIGHTS, PathOrName, weight_files
from jaxmoe.models.hf.repository import NAME_PART, Repository
from jaxmoe.utils.files import near_folder, refuse_sweep


class Location(NamedTuple):
    """The folder with a model's files. `commit` is None unless it is in the hub's cache."""

    name: str
    folder: Path
    commit: str | None = None

    def fetch(self, patterns: Collection[str], *, progress: bool = False) -> None:
        """Download the model's files that match `patterns`, unless they are in `folder` already."""
        if self.commit and not all(os.path.isfile(self.folder / name) for name in patterns):
            Repository(self.name).download(self.commit, patterns, progress)

    def fetch_weights(self) -> Path:
        """Download the safetensors files, but no other format of weights, and return `folder`."""
        if not any((self.folder / name).is_file() for name in (WEIGHTS, INDEX)):
            self.fetch([WEIGHTS, INDEX], progress=True)
        self.fetch(weight_files(self.folder, self.name), progress=True)
        return self.folder


def locate(path_or_name: PathOrName, revision: str | None = None) -> Location:
    """Find a model in a folder, or else on the hub at `revision`. Download only its config."""
    path, name = Path(path_or_name).expanduser(), os.fspath(path_or_name)
    if path.is_dir():
        refuse_sweep(path)
        refuse_revision(path, revision)
        return Location(name, path)
    if path.exists():
        raise UsageError(f"{path} is a file. Give the folder that holds {CONFIG} and the weights.")
    if not is_hub_name(path_or_name):
        raise UsageError(f"There is no folder {name}.{near_folder(path)}")
    try:
        folder = Repository(name).download(revision, [CONFIG])
    except (UsageError, RunError) as error:  # a mistyped folder looks like a hub name
        raise type(error)(f"{error}{near_folder(path)}") from error.__cause__
    return Location(name, folder, folder.name)


def pin(path_or_name: PathOrName, revision: str | None) -> str | None:
    """Resolve `revision` to a commit, so that several calls read the same files. None if local."""
    return locate(path_or_name, revision).commit


def is_hub_name(path_or_name: object) -> bool:
    """Return whether this is a string that looks like a hub name and is not an existing path."""
    return (
        isinstance(path_or_name, str)
        and re.fullmatch(f"(?:{NAME_PART}/)?{NAME_PART}", path_or_name) is not None
        and not os.path.exists(path_or_name)
    )


def is_commit(revision: object) -> bool:
    """Return whether this is a full commit hash, which unlike a branch or tag cannot move."""
    return isinstance(revision, str) and re.fullmatch("[0-9a-f]{40}", revision) is not None


def refuse_revision(path: Path, revision: str | None) -> None:
    """Raise if a revision is given for a local model, where it would have no effect."""
    if revision is not None:
        raise UsageError(
            f"{path} is on the disk, so it has no revision {revision!r:.60}. Leave out the "
            "revision, or give a hub name."
        )
