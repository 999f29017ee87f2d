"""Training objectives. Each is a `Task`, in a file of its own."""

from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import Config
from jaxmoe.experiments.tasks.custom import CustomBatchesTask
from jaxmoe.experiments.tasks.distill import Distill
from jaxmoe.experiments.tasks.dpo import Dpo
from jaxmoe.experiments.tasks.grpo import Grpo
from jaxmoe.experiments.tasks.language_model import LanguageModel
from jaxmoe.experiments.tasks.task import CustomParts, Task

_TASKS: dict[str, type[Task]] = {
    "sft": LanguageModel,
    "dpo": Dpo,
    "distill": Distill,  # type: ignore[type-abstract]  # its `variant` is concrete
    "grpo": Grpo,
}


def task_class(config: Config, custom: CustomParts) -> type[Task]:
    """Return the task that a run's config and custom parts ask for."""
    objective = config.objective
    objective.check()
    if custom.names and objective.kind != "sft":
        raise UsageError(
            f'objective = "{objective.kind}" has its own loss and data, and needs the built-in '
            f"model. Leave out either the objective or your {' and '.join(custom.names)}."
        )
    return _TASKS[objective.kind].variant(config) if custom.batches is None else CustomBatchesTask
