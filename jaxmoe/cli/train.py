"""`jaxmoe train`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxmoe.errors import UsageError, printable


def _text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def command(
    config: Annotated[
        Path | None, Argument(metavar="CONFIG.toml", help="Settings, which flags override.")
    ] = None,
    data: Annotated[
        list[str] | None, _text("PATH", "A file, a folder, a glob or a hub name. May be repeated.")
    ] = None,
    init: Annotated[
        str | None, _text("MODEL|RUN", "Start from a Hugging Face folder, a hub name or a run.")
    ] = None,
    step: Annotated[
        str | None, _text("N|best", "The checkpoint of --init RUN to start from.")
    ] = None,
    revision: Annotated[
        str | None, _text("REV", "The branch, tag or commit of a hub model. By default main.")
    ] = None,
    steps: Annotated[int | None, _text("N", "The step to stop at.")] = None,
    mesh: Annotated[
        str | None,
        _text("SIZES", "data=2,expert=4 or 2x4; -1 is the rest. Also context=, pipeline=."),
    ] = None,
    zero: Annotated[int | None, _text("N", "The ZeRO stage, 0 to 3.")] = None,
    precision: Annotated[str | None, _text("P", "fp32, bf16 or fp16.")] = None,
    cpu_devices: Annotated[
        int | None, _text("N", "Simulate N CPU devices a process, and use no accelerator.")
    ] = None,
    save_every: Annotated[
        int | None, _text("N", "Steps between checkpoints; 0 saves only at the end.")
    ] = None,
    settings: Annotated[
        list[str] | None, _text("KEY=VALUE", "Any config key, such as router.k=1.", "--set")
    ] = None,
    out: Annotated[
        Path | None, _text("DIR", "The run's folder. By default runs/001, runs/002, ...")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue from the folder's newest intact checkpoint.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Delete the run that the folder holds, and start anew.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Check config and data, print the config, and stop.")
    ] = False,
    coordinator: Annotated[
        str | None, _text("HOST:PORT", "Process 0's address, in a run on several processes.")
    ] = None,
    num_processes: Annotated[int | None, _text("N", "How many processes the run has.")] = None,
    process_id: Annotated[int | None, _text("N", "This process's index, from 0.")] = None,
    profile: Annotated[
        bool, Option("--profile", help="Write a trace of three steps into the run's folder.")
    ] = False,
) -> None:
    """Train a Mixture-of-Experts language model.

    With no arguments: a small byte-level one, on Python's own documentation and source.
    """
    from jaxmoe.experiments.config import load_config, parse_override
    from jaxmoe.experiments.folder import RunFolder
    from jaxmoe.experiments.folder.files import latest_folder
    from jaxmoe.utils.files import is_run

    if resume and overwrite:
        raise UsageError("--resume continues a run and --overwrite deletes it. Choose one.")
    if profile and check:
        raise UsageError("--check takes no step for --profile to trace. Choose one.")
    paths = data[0] if data and len(data) == 1 else data or None
    flags = {"data.path": paths, "init": init, "steps": steps, "mesh": mesh, "zero.stage": zero}
    flags |= {"precision": precision, "save_every": save_every, "revision": revision}
    flags["init_step"] = int(step) if step and step.isdecimal() else step
    flagged = [(key, value) for key, value in flags.items() if value is not None]
    overrides = _last_values([*map(parse_override, settings or ()), *flagged])
    # --data replaces the config's data.sources, and --steps its epochs.
    for flag, other in (("data.path", "data.sources"), ("steps", "epochs")):
        if overrides.get(flag) is not None:
            overrides = {other: None} | overrides
    if resume:
        if out is None and config and is_run(config.parent):
            out = config.parent
        folder = RunFolder(out.expanduser()) if out else latest_folder()
        out = folder.path
        if config is None and folder.config.is_file():
            folder.read_info()
            config, overrides = folder.config, {"mesh": None} | overrides
    loaded = load_config(config, overrides)

    from jaxmoe.distributed.devices import use_whole_gpus
    from jaxmoe.distributed.processes import join_processes
    from jaxmoe.experiments import run
    from jaxmoe.utils.caches import keep_compiled_programs

    use_whole_gpus()
    if check:
        resolved = run.check(loaded, resume=out if resume else None, cpu_devices=cpu_devices)
        text = resolved.to_toml()
        typer.echo(printable(text) if sys.stdout.isatty() else text, nl=False)
        return
    keep_compiled_programs()
    with join_processes(coordinator, num_processes, process_id):
        result = run.train(
            loaded,
            out,
            resume=resume,
            overwrite=overwrite,
            cpu_devices=cpu_devices,
            profile=profile,
        )
    if result.signal:
        raise typer.Exit(128 + result.signal)


def _last_values(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keep each key's last value, and warn if it replaces a different one."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.get(key, value) != value:
            given = f"{key} is given as {values[key]} and as {value}"
            if key == "data.path":
                raise UsageError(f"{given}. To read both, give --data for each.")
            warnings.warn(f"{given}. Using {value}.", stacklevel=2)
        values[key] = value
    return values
