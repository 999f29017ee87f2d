"""`--profile`: a trace of a few steps, for XProf, TensorBoard or Perfetto."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import jax

WARM_UP_STEPS, TRACED_STEPS = 2, 3


def steps_to_trace(finished: int, steps: int) -> range:
    """The first steps load kernels and fill pools, so they are passed over if others remain."""
    last = min(finished + WARM_UP_STEPS + TRACED_STEPS, steps)
    return range(max(last - TRACED_STEPS, finished) + 1, last + 1)


class Profiler:
    """Traces `steps`, which may be none, into a new folder in `folder`."""

    def __init__(self, folder: Path, steps: range, say: Callable[[str], None]) -> None:
        self._folder, self._steps, self._say = folder, steps, say
        self._tracing = ExitStack()

    def switches_at(self, step: int) -> bool:
        """Whether the trace starts or stops just before `step`."""
        return bool(self._steps) and step in (self._steps.start, self._steps.stop)

    def switch(self, step: int) -> None:
        """Start or stop. The steps before `step` must have ended."""
        if step == self._steps.stop:
            self.close()
            return
        path = self._folder / f"steps-{step}-{self._steps[-1]}"
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing every Python call would slow the host down
        self._tracing.callback(self._say, f"Wrote a trace in {path}.")
        self._tracing.enter_context(jax.profiler.trace(path, profiler_options=options))

    def close(self) -> None:
        """Write the trace, if one is being taken."""
        self._tracing.close()
