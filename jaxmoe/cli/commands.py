"""The Typer app with every command, and the check for repeated flags that they share."""

import copy
import importlib
import warnings
from contextlib import nullcontext
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from jaxmoe.cli import (
    exit_on_interrupt,
    experts,
    plan,
    prune,
    report,
    sweep,
    train,
    trained,
    upcycle,
)
from jaxmoe.errors import UsageError

# Flags of `generate` that are config keys in the commands that take a config.
_AS_KEYS = {"--quantize": "lora.quantize=nf4", "--offload": "lora.offload=true"}
# What these commands are said to be doing, in a long stage that has no progress lines of its own.
_DOING = {"export": "exporting", "upcycle": "upcycling", "prune": "pruning", "plan": "planning"}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (word.partition("=")[0] for word in args):
            if flag in _AS_KEYS and self.name in ("train", "plan", "eval", "experts", "prune"):
                raise UsageError(f"{self.name} has no {flag}. Use --set {_AS_KEYS[flag]}.")
        for flag, values in self._repeated(ctx, args).items():
            given = f"{flag} is given as {' and as '.join(values)}"
            if flag == "--data":
                raise UsageError(f"{given}, but takes one path. Give a folder that holds them all.")
            warnings.warn(f"{given}. Using the last, {values[-1]}.", stacklevel=1)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with exit_on_interrupt():
            importlib.import_module("jaxmoe.models")  # loads JAX, which `--help` does not need
        from jaxmoe.utils.progress import heartbeat

        with heartbeat(_DOING[self.name]) if self.name in _DOING else nullcontext():
            return super().invoke(ctx)

    def _repeated(self, ctx: Any, args: list[str]) -> dict[str, list[str]]:
        """Find single-valued flags that got several values. The parser keeps only the last."""
        probe, flags = copy.copy(self), {}
        probe.params = [copy.copy(param) for param in self.params]
        for param in probe.params:
            if isinstance(param, TyperOption) and not (param.is_flag or param.multiple):
                param.multiple, flags[param.name] = True, param.opts[0]
        given = probe.make_parser(ctx).parse_args(list(args))[0]
        return {
            flag: given[name] for name, flag in flags.items() if len({*given.get(name, ())}) > 1
        }


app = typer.Typer(
    help="Train Mixture-of-Experts models over a data x expert mesh.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train", cls=_Command)(train.command)
app.command("eval", cls=_Command)(trained.eval_command)
app.command("generate", cls=_Command)(trained.generate_command)
app.command("experts", cls=_Command)(experts.command)
app.command("upcycle", cls=_Command)(upcycle.command)
app.command("prune", cls=_Command)(prune.command)
app.command("export", cls=_Command)(trained.export_command)
app.command("plan", cls=_Command)(plan.command)
app.command("sweep", cls=_Command)(sweep.command)
app.command("report", cls=_Command)(report.command)
