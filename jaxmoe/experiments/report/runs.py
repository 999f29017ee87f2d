"""The parts of the page that show runs: their curves together, then each one's experts."""

from collections.abc import Iterator, Sequence

import numpy as np
from jax.sharding import AbstractMesh
from jaxtyping import Float

from jaxmoe.errors import UsageError
from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.report.history import History
from jaxmoe.mesh import DATA, EXPERT, placement

DEAD_SHARE = 0.01
_RECENT = 0.1
_MAX_LAYERS = 4
_MAX_PLACEMENTS = 8
_MAX_LISTED = 64
_MAX_OTHER_CURVES = 12
_CURVES = {
    "loss": ("Loss", "With auxiliary losses. Dots are held-out data."),
    "grad_norm": ("Gradient norm", "Before clipping. A gap is a step that was not finite."),
    "loss_scale": ("Loss scale", "Halves when fp16 gradients overflow."),
    "entropy": ("Router entropy", "In nats. It falls as the routers grow sure."),
    "balance_loss": ("Balance loss", "1 at perfect balance."),
    "imbalance": ("Busiest expert", "Its load over an even share, in the worst layer."),
    "dead": ("Dead experts", f"How many get under {DEAD_SHARE:.0%} of an even share."),
    "drop_rate": ("Drops", "The share of choices that capacity dropped."),
    "rounds": ("Exchange rounds", "Above 1 when skew overfills the slots."),
    "tokens_per_second": ("Tokens per second", "Over all devices."),
    "tflops": ("TFLOPS", "The model's useful FLOPs per second on each device, in units of 1e12."),
    "mfu": ("MFU", "Model FLOPs utilisation: their share of the device's nominal peak."),
}
_NOT_CHARTED = {"eval_loss", "skipped", "tokens", "weight", "dropped"}


def run_parts(runs: Sequence[History]) -> Iterator[str]:
    for run in runs:
        if run.loads.seen:
            dead = sum((_shares(layer) < DEAD_SHARE).sum(1) for layer in run.loads.by_layer())
            run.curves["dead"] = np.array(run.loads.steps), np.asarray(dead, float)
    yield page.table([_summary(run) for run in runs])
    yield page.heading("Training")
    if len(runs) > 1:
        yield page.legend({run.name: charts.colour(i) for i, run in enumerate(runs)})
    keys = dict.fromkeys(key for run in runs for key in run.curves)
    others = [key for key in keys if key not in _CURVES.keys() | _NOT_CHARTED]
    yield page.grid(_curves(runs, _CURVES | {key: (key, "") for key in others[:_MAX_OTHER_CURVES]}))
    if left_out := others[_MAX_OTHER_CURVES:]:
        yield page.note(f"Metrics with no chart here: {', '.join(left_out)}.")
    if not any("loss_scale" in run.curves for run in runs):
        yield page.note("There is no loss scale to show: only fp16 uses one.")
    for run in runs:
        if run.loads.seen:
            yield page.heading("Experts" if len(runs) == 1 else f"Experts of {run.name}")
            yield from _experts(run)
        if run.config:
            yield page.folded(f"Settings of {run.name}", run.config)


def _summary(run: History) -> dict[str, str]:
    def last(key: str, spec: str) -> str:
        return format(run.curves[key][1][-1], spec) if key in run.curves else "-"

    skipped = np.nansum(run.curves["skipped"][1]) if "skipped" in run.curves else 0
    return {
        "run": run.name,
        "data x expert": "{}x{}".format(*run.mesh) if run.mesh else "-",
        "steps": f"{run.curves['loss'][0][-1]:,}",
        "skipped": f"{skipped:,.0f}",
        "last loss": last("loss", ".4f"),
        "held-out loss": last("eval_loss", ".4f"),
        "busiest expert": last("imbalance", ".2f"),
        "dead experts": last("dead", ".0f"),
        "drops": last("drop_rate", ".1%"),
    }


def _curves(runs: Sequence[History], labels: dict[str, tuple[str, str]]) -> Iterator[str]:
    for key, (title, caption) in labels.items():
        curves = [
            charts.Curve(*run.curves[name], charts.colour(i), marked=name == "eval_loss")
            for i, run in enumerate(runs)
            for name in ((key, "eval_loss") if key == "loss" else (key,))
            if name in run.curves
        ]
        if curves:
            log_base = {"loss_scale": 2, "grad_norm": 10}.get(key)
            yield page.figure(title, caption, charts.lines(curves, log_base=log_base))


def _experts(run: History) -> Iterator[str]:
    layers, steps = run.loads.by_layer(), run.loads.steps
    numbers = run.layers if run.layers and len(run.layers) == len(layers) else range(len(layers))
    recent = max(1, round(len(steps) * _RECENT))
    shares = [_shares(layer[-recent:].sum(0)) for layer in layers]
    table = np.full((len(layers), max(run.loads.counts)), np.nan)
    for row, share in zip(table, shares, strict=True):
        row[: len(share)] = share
    heatmap = page.figure(
        "Load by layer and expert",
        "Over the last tenth of the run. 1 is an even share.",
        charts.loads(table, "expert", "layer", rows=numbers),
    )
    # A deep model shows its least balanced layers.
    worst = sorted(np.argsort([-np.nan_to_num(share).max() for share in shares])[:_MAX_LAYERS])
    span = run.curves["loss"][0][0], steps[-1]
    over_time = [
        page.figure(
            f"Load over time, layer {numbers[i]}",
            "Each row is an expert." + " Among the least balanced." * (len(worst) < len(layers)),
            charts.loads(_shares(layers[i]).T, "step", "expert", span=span),
        )
        for i in worst
    ]
    yield page.grid([heatmap, *over_time, *_placements(run)])
    dead = [
        f"layer {number} expert {expert}"
        for number, share in zip(numbers, shares, strict=True)
        for expert in np.flatnonzero(share < DEAD_SHARE)
    ]
    more = f", and {len(dead) - _MAX_LISTED} more" * (len(dead) > _MAX_LISTED)
    listed = ", ".join(dead[:_MAX_LISTED]) or "none"
    yield page.note(f"Dead experts over the last tenth of the run: {listed}{more}.")
    if run.sliced:
        yield page.note("Every device holds a slice of every expert's hidden width.")


def _placements(run: History) -> Iterator[str]:
    if run.mesh and not run.sliced:
        for count in sorted(set(run.loads.counts))[:_MAX_PLACEMENTS]:
            try:
                where = placement(count, AbstractMesh(run.mesh, (DATA, EXPERT)))
            except UsageError as error:
                raise UsageError(f"The loads of {run.name} do not fit its mesh. {error}") from None
            yield page.figure(
                "Which device holds which expert",
                f"Layers of {count} experts. Replicas share a colour.",
                charts.devices(where, *run.mesh),
            )


def _shares(load: Float[np.ndarray, "*windows E"]) -> Float[np.ndarray, "*windows E"]:
    """Loads as multiples of an even share; NaN where no token was routed."""
    mean = load.mean(-1, keepdims=True)
    return load / np.where(mean > 0, mean, np.nan)
