"""Importing reward functions, and calling them as TRL does."""

import asyncio
import copy
import functools
import importlib
import inspect
import sys
import threading
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxmoe.data.prompts import Prompt
from jaxmoe.distributed.processes import gather, together
from jaxmoe.errors import RunError, UsageError, either
from jaxmoe.experiments.folder.logs import Say
from jaxmoe.experiments.tasks.exact_match import ANSWER_KEYS, exact_match
from jaxmoe.experiments.tasks.task import StopRun

_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class TrainerState(NamedTuple):
    """The fields of transformers' `TrainerState` that a reward can schedule itself by."""

    global_step: int
    max_steps: int
    epoch: float


@dataclass
class Scored:
    """Some answers' rewards, with NaN for None. Only process 0 has what the functions logged."""

    by_name: dict[str, Float[np.ndarray, " answers"]]
    total: Float[np.ndarray, " answers"]
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class Rewards:
    """A run's reward functions. Making this imports them, which runs the user's code.

    Args:
        specs: Each is "exact_match", "FILE.py:NAME" or "MODULE:NAME".
        weights: One for each, or None for all 1.
        columns: The data's other columns, which the functions get as keywords.
        answer_key: The column that "exact_match" reads. By default it is found by its name.
        say: Gets a line for each import.
    """

    def __init__(
        self,
        specs: Sequence[str],
        weights: Sequence[float] | None,
        columns: Sequence[str],
        answer_key: str | None,
        say: Say,
    ) -> None:
        self._weights, self._columns = np.array(weights or [1.0] * len(specs)), columns
        self._functions: dict[str, Callable[..., Any]] = {}
        modules: dict[str, ModuleType] = {}
        for number, spec in enumerate(specs, 1):
            name = spec.rpartition(":")[2]
            name = f"{name}-{number}" if name in self._functions else name
            if spec == "exact_match":
                self._functions[name] = _built_in(columns, answer_key, say)
            else:
                function = _import(spec, modules, say)
                self._functions[name] = _taking(function, name, [*_KEYWORDS, *columns])

    def __call__(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: TrainerState,
    ) -> Scored:
        """Score an answer to each prompt. If a function fails, raise `StopRun` on all processes.

        Process 0 scores them all: a reward may be random, or look at the whole batch.
        """
        metrics: dict[str, list[float]] = defaultdict(list)
        columns: dict[str, list[Any]] = defaultdict(list)
        keywords: dict[str, Any] = {n: [p.columns.get(n) for p in prompts] for n in self._columns}
        keywords |= {
            "prompts": [prompt.value for prompt in prompts],
            "completions": [
                text if isinstance(prompt.value, str) else [{"role": "assistant", "content": text}]
                for prompt, text in zip(prompts, texts, strict=True)
            ],
            "completion_ids": list(ids),
            "trainer_state": state,
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: columns[str(column)].extend(values),
        }
        table = np.zeros((len(self._functions), len(prompts)), np.float32)
        try:
            with together():
                for i, name in enumerate(self._functions if jax.process_index() == 0 else ()):
                    table[i] = _call(name, self._functions[name], keywords, len(prompts))
        except (UsageError, RunError) as error:
            saved = f" Step {state.global_step} is saved: correct it, then continue with --resume."
            raise StopRun(f"{error}{saved * bool(state.global_step)}") from error.__cause__
        table = gather(table)[0].astype(np.float64)
        total = np.where(np.isnan(table).all(0), np.nan, self._weights @ np.nan_to_num(table))
        return Scored(dict(zip(self._functions, table, strict=True)), total, metrics, columns)


def _call(
    name: str, function: Callable[..., Any], keywords: Mapping[str, Any], count: int
) -> Float[np.ndarray, " answers"]:
    """Call a reward function, and check what it returns. None becomes NaN."""
    with _blaming(f"The reward function {name}"):
        # On copies: one that edited its arguments would change the data, and so a resumed run.
        result = function(**copy.deepcopy(keywords))
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
        values = list(result) if is_list else None
    rule = "It must return a finite number, or None, for each completion."
    if values is None or len(values) != count:
        got = f"{result!r:.40}" if values is None else f"{len(values):,} values"
        raise UsageError(
            f"The reward function {name} returned {got} for {count:,} completions. {rule}"
        )
    for value, completion in zip(values, keywords["completions"], strict=True):
        if value is not None and not _is_finite(value):
            raise UsageError(
                f"The reward function {name} returned {value!r:.40} for {completion!r:.120}. {rule}"
            )
    return np.array([np.nan if value is None else float(value) for value in values], np.float32)


def _is_finite(value: Any) -> bool:
    try:
        return not isinstance(value, str) and abs(float(value)) <= float(np.finfo(np.float32).max)
    except (TypeError, ValueError, OverflowError):
        return False


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """Turn an exception of the user's code into one line, which says where it was raised."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        plumbing = (__file__, "<", sys.prefix, sys.base_prefix)
        own = [frame for frame in frames if not frame.filename.startswith(plumbing)]
        place = f", at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        cause = f"{type(error).__name__}: {error!s:.200}".rstrip(".: \n")
        raise UsageError(f"{subject} raised {cause}{place}.") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start the loop for `async` rewards. There is one, as their clients are bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxmoe_rewards", daemon=True).start()
    return loop


def _built_in(columns: Sequence[str], answer_key: str | None, say: Say) -> Callable[..., Any]:
    wanted = [answer_key] if answer_key else ANSWER_KEYS
    if not (key := next((name for name in wanted if name in columns), None)):
        taught = " To train on its completions, use --set objective=sft."
        raise UsageError(
            f"The reward exact_match needs the column {either([repr(name) for name in wanted])}, "
            f"but beside its prompts the data has {list(columns)[:10]!s:.200}. Name the answers' "
            "column with data.answer_key, or set objective.rewards to a function of your own, as "
            f'"rewards.py:NAME".{taught * ("completion" in columns)}'
        )
    say(f"Reward: exact_match with the column {key!r}")
    return lambda **given: exact_match(given["completions"], given[key])


def _import(spec: str, modules: dict[str, ModuleType], say: Say) -> Callable[..., Any]:
    """Return the function that `spec` names. `modules` keeps each file from running twice."""
    origin, _, name = spec.rpartition(":")
    if not (origin and name.isidentifier()):
        raise UsageError(
            f'objective.rewards has {spec!r:.200}. Each must be "exact_match", or name a function '
            'as "FILE.py:NAME" or "MODULE:NAME".'
        )
    if origin.endswith(".py") and not Path(origin).is_file():
        raise UsageError(f"There is no file {origin}, which objective.rewards names. Correct that.")
    say(f"Reward: importing {name} from {origin}, which runs as a program, with your permissions")
    if origin not in modules:
        with _blaming(f"Importing the reward function {name} from {origin}"):
            is_file = origin.endswith(".py")
            modules[origin] = (
                _run_file(Path(origin)) if is_file else importlib.import_module(origin)
            )
    if not callable(function := getattr(modules[origin], name, None)):
        found = [key for key, value in vars(modules[origin]).items() if inspect.isfunction(value)]
        raise UsageError(
            f"{origin} has no function {name}, only {found!s:.200}. Correct objective.rewards."
        )
    return function


def _run_file(path: Path) -> ModuleType:
    """Import a file afresh. As for a script, the modules beside it can be imported."""
    name = f"jaxmoe_reward_{zlib.crc32(bytes(path)):08x}"  # its own name might hide another module
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _taking(function: Callable[..., Any], name: str, given: list[str]) -> Callable[..., Any]:
    """Refuse a function that needs a keyword which is not `given`. Pass it only those it takes."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled function need not tell
        return function
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in given:
            raise UsageError(
                f"The reward function {name} needs the argument {key!r}, but is given only "
                f"{', '.join(given):.400}. Add that column to the data, or rename the argument."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return function
    return lambda **keywords: function(**{k: v for k, v in keywords.items() if k in named})
