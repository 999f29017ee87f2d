"""`jaxmoe plan`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from jaxmoe.cli.terminal import show
from jaxmoe.cli.trained import Revision


def command(
    config: Annotated[
        str | None,
        Argument(metavar="[CONFIG]", help="A TOML config, a config.json, a hub name or a run."),
    ] = None,
    devices: Annotated[int, Option(metavar="N", help="The number of devices on all hosts.")] = 1,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="Memory per device, such as 80GB. Default: from --hardware."),
    ] = None,
    host_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="RAM per host, which limits offloading. Default: no limit."),
    ] = None,
    devices_per_host: Annotated[
        int | None, Option(metavar="N", help="Default: from --hardware, 8 for GPUs.")
    ] = None,
    hardware: Annotated[
        str,
        Option(
            metavar="NAME[,KEY=V]",
            help="A card such as 4090, l40s or h100, or cpu. Overrides follow: h100,network=25GB.",
        ),
    ] = "h100",
    precision: Annotated[str | None, Option(metavar="P", help="fp32, bf16 or fp16.")] = None,
    revision: Revision = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any config key, such as data.batch_size=512."),
    ] = None,
    tokens: Annotated[
        str | None, Option(metavar="N", help="Estimate the time for N tokens, such as 1T.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="List every layout, with its memory and traffic in detail.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Recommend a layout that fits, with its speed, its cost and the command that trains it.

    Needs no accelerator, and allocates no weights.
    """
    import jax

    jax.config.update("jax_platforms", "cpu")  # planning must not take the GPUs from a run

    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.plan import plan

    overrides = dict(map(parse_override, settings or ()))
    flags = {"precision": precision, "revision": revision}
    result = plan(
        config,
        devices=devices,
        memory=memory,
        devices_per_host=devices_per_host,
        hardware=hardware,
        tokens=tokens,
        host_memory=host_memory,
        overrides=overrides | {key: value for key, value in flags.items() if value},
    )
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=1))
    else:
        show(result.text(everything))
