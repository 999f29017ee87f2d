"""The task of distillation."""

from jaxmoe.experiments.tasks.task import Task


class Distill(Task): ...
