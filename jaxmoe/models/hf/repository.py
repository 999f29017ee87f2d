"""Downloading from a model's or a data set's repository on the Hugging Face hub."""

import json
import re
import time
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from jaxmoe.errors import RunError, UsageError
from jaxmoe.utils.files import write_atomically
from jaxmoe.utils.progress import heartbeat, on_terminal, share_done
from jaxmoe.utils.units import format_bytes

NAME_PART = r"\w(?:[\w.-]*\w)?"  # an owner's or a repository's name
_FIRST_TIMEOUT_SECONDS = 5  # how long to wait for the hub before trying the cache
# A command looks a name up several times, and should wait for an unresponsive hub only once.
_RETRY_SECONDS = 300
_silent_until: dict[str, float] = {}


class Repository(NamedTuple):
    """A repository on the hub, and its part of the hub client's cache."""

    name: str
    kind: Literal["model", "dataset"] = "model"

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        return root / f"{self.kind}s--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        """Return the cache's folder for the files of a commit."""
        return self.cache / "snapshots" / commit

    def download(
        self, revision: str | None, patterns: Collection[str], progress: bool = False, size: int = 0
    ) -> Path:
        """Download files and return their folder. Use the cache alone if the hub times out.

        `size` is the number of bytes to come, if it is known.
        """
        from huggingface_hub import constants, snapshot_download

        _check_revision(revision)
        options: dict[str, Any] = {"revision": revision, "allow_patterns": [*patterns]}
        options |= {"repo_type": self.kind, "tqdm_class": _NoBar}
        if progress and on_terminal():
            options["tqdm_class"] = None  # the client's own bars
        endpoint, timeout = constants.ENDPOINT, constants.HF_HUB_ETAG_TIMEOUT
        brief, unresponsive = min(_FIRST_TIMEOUT_SECONDS, timeout), _was_silent()
        if unresponsive or self._times_out(revision, brief):
            with suppress(Exception):  # The cache lacks it, or the next request says what is wrong.
                folder = Path(snapshot_download(self.name, local_files_only=True, **options))
                if not unresponsive:
                    _silent_until[endpoint] = time.monotonic() + _RETRY_SECONDS
                    message = f"{endpoint} did not answer in {brief} s, so the cache is used."
                    warnings.warn(message, stacklevel=2)
                return folder
            if self._times_out(revision, timeout):
                raise RunError(
                    f"{self.incomplete(None)} {endpoint} did not answer in {timeout} s. Check the "
                    "connection, or wait longer with HF_HUB_ETAG_TIMEOUT=SECONDS."
                )
            _silent_until.pop(endpoint, None)
        try:
            with self._heartbeat(size) if options["tqdm_class"] else nullcontext():
                return Path(snapshot_download(self.name, **options))
        except Exception as error:  # The hub client raises its own errors and its HTTP library's.
            raise self._explain(error, revision) from error

    def saved_listing(self, commit: str) -> dict[str, int] | None:
        """Return what `listing` found earlier, if it did."""
        from pydantic import NonNegativeInt, TypeAdapter  # slow to import

        with suppress(OSError, ValueError):
            saved = self._listing_file(commit).read_bytes()
            return TypeAdapter(dict[str, NonNegativeInt]).validate_json(saved)
        return None

    def listing(self, commit: str) -> dict[str, int]:
        """Return the size of each file of a commit, by its path.

        The list is saved, since the cache alone cannot show that it has all of a split's files.
        """
        from huggingface_hub import HfApi, constants

        if (saved := self.saved_listing(commit)) is not None:
            return saved
        if constants.HF_HUB_OFFLINE or _was_silent():  # as after `hf download`
            folder = self.snapshot(commit)
            files = [file for file in folder.rglob("*") if file.is_file()]
            warnings.warn(
                f"Without the hub, {self.name} is taken to be its {len(files):,} files in "
                f"{folder}. Check that they are all that you need.",
                stacklevel=2,
            )
            return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
        options: dict[str, Any] = {"revision": commit, "repo_type": self.kind, "recursive": True}
        try:
            with heartbeat(f"listing the files of {self.name}"):
                entries: list[Any] = list(HfApi().list_repo_tree(self.name, **options))
        except Exception as error:
            raise self._explain(error, commit) from error
        sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        with suppress(OSError, RunError):  # a shared cache may be read-only
            self._listing_file(commit).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._listing_file(commit), json.dumps(sizes))
        return sizes

    def incomplete(self, revision: str | None) -> str:
        """Say that neither the disk nor the cache has the files."""
        return f"{self._not_local(revision)}, and is not complete in the cache {self.cache.parent}."

    def _not_local(self, revision: str | None) -> str:
        at = f" at {revision}" if revision else ""
        return f"{self.name}{at} is not a {'file or ' * (self.kind == 'dataset')}folder"

    def _listing_file(self, commit: str) -> Path:
        return self.cache / "jaxmoe" / f"{commit}.json"

    def _heartbeat(self, size: int) -> AbstractContextManager[None]:
        """Report a download by the cache's growth, as the client's hooks differ by version."""

        def stored() -> int:
            total = 0
            for blob in self.cache.glob("blobs/*"):
                with suppress(OSError):  # a finished file is renamed
                    total += blob.stat().st_size
            return total

        def status(seconds: float) -> str:
            done = max(stored() - before, 0)
            return share_done(done, size, seconds) if size else format_bytes(done)

        before = stored()
        return heartbeat(f"downloading {self.name}", status)

    def _times_out(self, revision: str | None, seconds: float) -> bool:
        """Return whether the hub fails to answer in time. The client's listings have no timeout."""
        from huggingface_hub import HfApi

        try:
            HfApi().repo_info(self.name, revision=revision, repo_type=self.kind, timeout=seconds)
        except Exception as error:  # The download will report any other error.
            # Match by name, since versions of the client use different HTTP libraries.
            return any(kind.__name__ == "TimeoutException" for kind in type(error).__mro__)
        return False

    def _explain(self, error: Exception, revision: str | None) -> UsageError | RunError:
        from huggingface_hub import constants, errors

        name, is_data = self.name, self.kind == "dataset"
        noun = "data set" if is_data else "model"
        page = f"{constants.ENDPOINT}/{'datasets/' * is_data}{name}"
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        cause = error.__cause__ or error
        if isinstance(error, errors.GatedRepoError):
            return UsageError(f"{name} is gated. Ask for access at {page}, and {log_in}.")
        if isinstance(error, errors.RepositoryNotFoundError):
            return UsageError(
                f"{self._not_local(None)}, and the Hugging Face hub has no such {noun}. Check the "
                f"name. If the {noun} is private, {log_in}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return UsageError(
                f"{name} has no revision {revision!r}. Its branches, tags and commits are at "
                f"{page}/tree/main."
            )
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return UsageError(f"{self.incomplete(revision)} Unset HF_HUB_OFFLINE to fetch it.")
        reason = " ".join(str(cause).split())[:300].rstrip(".")
        status = getattr(getattr(cause, "response", None), "status_code", None)
        failure = f"{self._not_local(revision)}, and could not be fetched from {constants.ENDPOINT}"
        if status in (401, 403):
            return UsageError(f"{failure} ({reason}). Check that your token may read it: {log_in}.")
        if isinstance(error, ValueError):
            return UsageError(f"{failure} ({reason}).")
        return RunError(
            f"{failure} ({reason}). Check the connection, and the space for {self.cache.parent}."
        )


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _was_silent() -> bool:
    from huggingface_hub import constants

    return time.monotonic() < _silent_until.get(constants.ENDPOINT, 0)


def _check_revision(revision: object) -> None:
    # The cache keeps a branch's commit in a file of that name.
    if revision is not None and not (
        isinstance(revision, str) and re.fullmatch(r"[^\s./][^\s/]*(/[^\s./][^\s/]*)*", revision)
    ):
        raise UsageError(f"revision must name a branch, a tag or a commit, not {revision!r:.60}.")
