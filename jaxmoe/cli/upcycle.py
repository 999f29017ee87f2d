"""`jaxmoe upcycle`."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxmoe.cli.trained import Revision
from jaxmoe.errors import RunError, UsageError, printable

if TYPE_CHECKING:
    from jaxmoe.models import TransformerConfig


def command(
    dense: Annotated[str, typer.Argument(help="A Hugging Face model: a folder or a hub name.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    experts: Annotated[int, typer.Option(help="Experts per converted layer.")] = 8,
    top_k: Annotated[int, typer.Option(help="Experts per token.")] = 2,
    layers: Annotated[
        str, typer.Option(help="Layers to convert, from 0: all, odd, even, or as in 0,4,10-19.")
    ] = "all",
    noise: Annotated[
        float, typer.Option(min=0, help="Noise on each expert, relative to its weights' std.")
    ] = 0.0,
    renormalize: Annotated[bool, typer.Option(help="Make routing weights sum to 1.")] = True,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the routers and the noise.")] = 0,
    revision: Revision = None,
) -> None:
    """Turn a dense model into an MoE whose experts start as copies of its MLPs."""
    import jax

    from jaxmoe.models import from_hf, read_config, read_source, to_hf, upcycle
    from jaxmoe.models.hf.assets import copied_notice
    from jaxmoe.models.hf.card import CARD, card_notice, with_card
    from jaxmoe.models.hf.destination import check_destination
    from jaxmoe.models.hf.hub import pin
    from jaxmoe.models.hf.quantised import dequantised_notice
    from jaxmoe.models.hf.serving import serving_notices
    from jaxmoe.models.hf.settings import to_settings
    from jaxmoe.models.upcycling import logit_gap, upcycled_config

    # Check everything possible before downloading any weights.
    check_destination(out)
    commit = pin(dense, revision)
    config = read_config(dense, revision=commit)
    chosen = _parse_layers(layers, config.num_layers)
    sparse = upcycled_config(config, experts, top_k, chosen, renormalize)
    _check_memory(config, sparse)
    family = to_settings(sparse, {})

    try:
        before = from_hf(dense, revision=commit)
        after = upcycle(
            before, experts, top_k, layers=chosen, noise=noise, renormalize=renormalize, seed=seed
        )
        chosen = [layer for layer in chosen if after.config.layers[layer].num_experts]
        gap, largest = logit_gap(before, after)
        facts = {"experts": experts, "top_k": top_k, "layers": chosen, "noise": noise}
        facts |= {"renormalize": renormalize, "seed": seed}
        assert after.source
        after.source = with_card(after.source, dense, "Upcycled", facts)
        to_hf(after, out)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError("The device ran out of memory. Use fewer --experts or --layers.") from None
    assert before.source
    copied = copied_notice(name for name, _ in before.source.assets if name != CARD)
    notices = copied, card_notice(before.source), dequantised_notice(before.source.settings)
    for line in filter(None, (*notices, *serving_notices(read_source(out)))):
        print(printable(line))
    print(
        f"Wrote {printable(out)}: a {family['model_type']} model with {experts} experts, "
        f"top {top_k}, in {len(chosen)} of {config.num_layers} layers.\n"
        f"Gap in logits to the dense model: {gap:.1e} (its largest logit is {largest:.3g})."
    )


def _check_memory(*configs: "TransformerConfig") -> None:
    from jaxmoe.distributed.devices import device_memory
    from jaxmoe.mesh import make_mesh
    from jaxmoe.models.weights import abstract_model, weight_shapes
    from jaxmoe.utils.units import format_bytes

    shapes = (shape for c in configs for shape in weight_shapes(abstract_model(c)).values())
    need, have = 4 * sum(map(math.prod, shapes)), device_memory(make_mesh(1, 1))
    if need > have:
        raise UsageError(
            f"The dense and the upcycled model take {format_bytes(need)} in fp32, but the device "
            f"has {format_bytes(have)}. Use fewer --experts or --layers, or jaxmoe.upcycle on a "
            "mesh."
        )


def _parse_layers(text: str, count: int) -> list[int]:
    named = {"all": range(count), "even": range(0, count, 2), "odd": range(1, count, 2)}
    if text.strip().lower() in named:
        return list(named[text.strip().lower()])
    chosen: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise UsageError(
                f"--layers cannot have {part.strip()!r}. Give all, odd, even, or numbers and "
                f"ranges from 0 to {count - 1}, as in 0,2-3."
            )
        chosen.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return sorted(chosen)
