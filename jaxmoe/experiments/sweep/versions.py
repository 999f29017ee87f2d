"""Keeping a sweep on its first commits and steps, since a branch or a run may move on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxmoe.data.hub import hub_data
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.sweep.results import as_text

_DATA = ("path", "eval_path", "sources")
_MODELS = {
    "init": ("revision", "init_step"),
    "objective.teacher": ("objective.teacher_revision", "objective.teacher_step"),
}


@dataclass
class Versions:
    """The commit or step that each data set and model had when the sweep first read it."""

    known: dict[str, str | int]

    def pins(self, given: Config) -> dict[str, Any]:
        """Return the overrides that name the data's commits, and the models' known versions."""
        data = given.data.model_dump(include=set(_DATA), exclude_none=True, mode="json")
        pins = {f"data.{k}": new for k, old in data.items() if (new := self._pinned(old)) != old}
        pins = {k: x[0] if k != "data.sources" and len(x) == 1 else x for k, x in pins.items()}
        return pins | {key: self.known[name] for key, name in _names(given) if name in self.known}

    def keep(self, given: Config, prepared: Config) -> None:
        """Note the models' versions that `given` led to."""
        found = prepared.flat()
        self.known |= {name: found[key] for key, name in _names(given) if key in found}

    def _pinned(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._pinned, value))
        if isinstance(value, dict):
            return value | {"path": self._pinned(value["path"])}
        if not (data := hub_data(value)):
            return value
        name = f"commit of the data {data.name}@{data.revision or 'main'}"
        if name not in self.known:
            self.known[name] = str(data.pinned().revision)
        return str(data._replace(revision=str(self.known[name])))


def _names(given: Config) -> Iterator[tuple[str, str]]:
    """Yield each key that can pin a model, with its name in `Versions.known`."""
    flat = given.flat()
    for model, (revision, step) in _MODELS.items():
        if model in flat:
            asked = as_text([flat[model], flat.get(revision, "main"), flat.get(step)])
            yield from ((revision, f"commit of {asked}"), (step, f"step of {asked}"))
