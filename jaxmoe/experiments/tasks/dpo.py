"""The task of DPO."""

from jaxmoe.experiments.tasks.task import Task


class Dpo(Task): ...
