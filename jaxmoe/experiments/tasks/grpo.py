"""The task of GRPO."""

from jaxmoe.experiments.tasks.task import Task


class Grpo(Task): ...
