"""What a program can depend on: public names and their arguments, flags, and config keys.

`surface.json` is this script's output for release 0.1.0. Never remake it from later code.
"""

import importlib
import inspect
import json
import pkgutil
import typing

import pydantic
import typer

PACKAGES = ["jaxmoe", "jaxmoe.models", "jaxmoe.routing", "jaxmoe.testing"]
PACKAGES += [f"jaxmoe.experiments.{name}" for name in ("plan", "report", "sweep")]
OTHERS = ["config.load_config", "config.Config", "run.train", "run.Result", "workload.Workload"]
COMMANDS = {"jaxmoe": "jaxmoe.cli:app", "parity": "parity.__main__:app"}


def arguments(function):
    """`name`, `name=default` or `name=...` for each, with `*` before the keyword-only ones."""
    found = []
    for p in inspect.signature(function).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            found.append("*" if p.kind == p.VAR_POSITIONAL else "**")
            continue
        if p.kind == p.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        plain = isinstance(p.default, bool | int | float | str | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        found.append(p.name + default)
    return found


def describe(name):
    """The arguments of `name` and of its public members; None for what is not called."""
    value = pkgutil.resolve_name(name)
    if not inspect.isclass(value):
        return {name: arguments(value) if inspect.isfunction(value) else None}
    found = {name: None}
    for base in reversed(value.__mro__):
        if base.__module__.startswith("jaxmoe"):
            for member in [*inspect.get_annotations(base), *vars(base)]:
                if member in ("__init__", "__call__") or not member.startswith(("_", "model_")):
                    attribute = getattr(value, member, None)
                    called = inspect.isroutine(attribute) and callable(attribute)
                    found[f"{name}.{member}"] = arguments(attribute) if called else None
    return found


def flags():
    found = []
    for program, app in COMMANDS.items():
        top = typer.main.get_command(pkgutil.resolve_name(app))
        for name, command in {"": top, **getattr(top, "commands", {})}.items():
            names = [
                flag for param in command.params for flag in (*param.opts, *param.secondary_opts)
            ]
            found += [" ".join(filter(None, (program, name, flag))) for flag in names]
    return found


def config_keys(kind, key=""):
    """Each dotted key, and `key=value` for each value of one that has a fixed choice."""
    if typing.get_origin(kind) is typing.Literal:
        return [f"{key}={value}" for value in typing.get_args(kind)]
    if inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        found = []
        for name, field in kind.model_fields.items():
            dotted = f"{key}.{name}".lstrip(".")
            found += [dotted, *config_keys(field.annotation, dotted)]
        # A table with a `kind` has a subclass for each.
        return found + [k for sub in kind.__subclasses__() for k in config_keys(sub, key)]
    return [found for part in typing.get_args(kind) for found in config_keys(part, key)]


if __name__ == "__main__":
    from jaxmoe.experiments.config import Config

    names = [f"{p}.{name}" for p in PACKAGES for name in importlib.import_module(p).__all__]
    names += [f"jaxmoe.experiments.{name}" for name in OTHERS]
    names.append("parity.compare_modules")
    members = {member: found for name in names for member, found in describe(name).items()}
    lines = {member: found and ", ".join(found) for member, found in members.items()}
    surface = {"names": names, "members": lines, "flags": flags(), "config": config_keys(Config)}
    print(json.dumps(surface, indent=1))
