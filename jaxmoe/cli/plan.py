"""`jaxmoe plan`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from jaxmoe.cli.inference import Revision


def command(
    devices: Annotated[int, Option(metavar="N", help="How many devices there are in all.")],
    config: Annotated[
        str | None,
        Argument(metavar="[CONFIG]", help="A TOML config, a model's config.json or a hub name."),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="A device's, such as 80GB. Default: the hardware's."),
    ] = None,
    devices_per_host: Annotated[
        int | None, Option(metavar="N", help="Default: the hardware's, 8 for GPUs.")
    ] = None,
    hardware: Annotated[
        str,
        Option(
            metavar="NAME[,KEY=V]",
            help="a100, h100, h200, b200 or cpu, with any changes: h100,network=25GB.",
        ),
    ] = "h100",
    precision: Annotated[str | None, Option(metavar="P", help="fp32, bf16 or fp16.")] = None,
    revision: Revision = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any config key, such as data.batch_size=512."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List the layouts that fit, with their memory, traffic and estimated step time.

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
        overrides=overrides | {key: value for key, value in flags.items() if value},
    )
    typer.echo(json.dumps(result.to_dict(), indent=1) if as_json else str(result))
