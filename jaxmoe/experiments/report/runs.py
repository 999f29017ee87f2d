"""The report's sections on runs: all their curves together, then each run's experts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxmoe.errors import UsageError, printable
from jaxmoe.experiments.folder import RunFolder
from jaxmoe.experiments.report import charts, page
from jaxmoe.experiments.report.comparison import Comparison
from jaxmoe.experiments.report.history import DEAD_SHARE, History, shares
from jaxmoe.experiments.report.verdicts import NOTHING_WRONG, verdicts
from jaxmoe.experiments.sweep.outcome import read_outcome
from jaxmoe.mesh import MeshShape, placement
from jaxmoe.utils.units import format_mesh

_MAX_DETAILED = 4  # runs, whose samples and experts are shown
_MAX_LAYERS = 4
_MAX_PLACEMENTS = 8
_MAX_OWN_CURVES = 36
_MAX_SOURCES = 20  # the number of colours
_MAX_TEXT = 4000  # characters of a sample
_TRAINING = {
    "loss": ("Loss", "With auxiliary losses. Dots are held-out data."),
    "nll": ("Cross-entropy", "The loss without auxiliary losses, in nats per token."),
    "divergence": ("Divergence", "From the teacher, in nats per token, as the held-out loss is."),
    "learning_rate": ("Learning rate", "From the schedule."),
    "grad_norm": ("Gradient norm", "Before clipping. A gap is a step that was not finite."),
    "loss_scale": ("Loss scale", "Halves when fp16 gradients overflow."),
}
_POST_TRAINING = {
    "reward": ("Reward", "The mean over a step's answers. Dots are held-out prompts."),
    "frac_reward_zero_std": ("Groups without variance", "The share whose rewards are all equal."),
    "completion_length": ("Answer length", "In tokens, on average."),
    "frac_truncated": ("Answers cut off", "The share that hit the length limit."),
    "sampler_kl": ("Sampler KL", "Between the sampler and the trainer, in nats per token."),
    "kl": ("KL from the reference", "In nats per token."),
    "clip_ratio": ("Clipped tokens", "The share that gives no gradient, as its ratio is too far."),
    "reward_accuracy": ("Preference accuracy", "The share of pairs with a positive margin."),
    "reward_margin": ("Reward margin", "The chosen answer's implicit reward less the other's."),
    "chosen_reward": ("Chosen reward", "Beta times its log-probability's gain on the reference."),
    "rejected_reward": ("Rejected reward", "The same, for the rejected answer."),
}
_ROUTING = {
    "balance_loss": ("Balance loss", "1 at perfect balance."),
    "z_loss": ("Router z-loss", "It grows with the routers' logits."),
    "entropy": ("Router entropy", "In nats. It falls as the routers grow confident."),
    "imbalance": ("Busiest expert", "Its load over an even share, in the worst layer."),
    "busiest_share": ("Busiest device", "Its load over the mean. Dashed: without rebalancing."),
    "dead": ("Dead experts", f"Under {DEAD_SHARE:.0%} of an even share for a tenth of the run."),
    "drop_rate": ("Drops", "The share of routing choices dropped for capacity."),
    "rounds": ("Dispatch rounds", "Above 1 when uneven loads overflow the dispatch buffers."),
}
_THROUGHPUT = {
    "tokens_per_second": ("Tokens per second", "Over all devices."),
    "steps_per_second": ("Steps per second", "Without evaluation and saving."),
    "tflops": ("TFLOPS", "Useful FLOPs per second on each device, in units of 1e12."),
    "mfu": ("MFU", "Useful FLOPs as a share of the device's nominal peak."),
}
_DASHED = {"busiest_share": "busiest_share_in_order"}
_KNOWN = {
    *_DASHED.values(),
    "skipped",
    "stopped_early",
    "tokens",
    "flops",
    "weight",
    "dropped",
    *_TRAINING,
    *_POST_TRAINING,
    *_ROUTING,
    *_THROUGHPUT,
}


def run_parts(comparison: Comparison) -> Iterator[str]:
    yield from comparison.parts()
    if not (runs := comparison.runs):
        return
    yield from _verdicts(runs)
    yield page.heading("Summary")
    yield page.table([_summary(run) for run in runs])
    yield from map(page.note, filter(None, map(early_stop, runs)))
    own = dict.fromkeys(key for run in runs for key in run.curves if key not in run.sources)
    held_out = {f"eval_{key}" for key in own}  # drawn with the training curve
    others = [key for key in own if key not in _KNOWN and key not in held_out]
    rewards = {key: (key, "Before its weight.") for key in others if key.startswith("reward/")}
    rewards = dict(list(rewards.items())[:_MAX_OWN_CURVES])
    others = [key for key in others if key not in rewards]
    sections = {
        "Post-training": [*_curves(comparison, _POST_TRAINING | rewards)],
        "Training": [*_curves(comparison, _TRAINING), *_sources(runs[:_MAX_DETAILED])],
        "Routing": [*_curves(comparison, _ROUTING)],
        "Throughput": [*_curves(comparison, _THROUGHPUT)],
        "Other metrics": [
            *_curves(comparison, {key: (key, "") for key in others[:_MAX_OWN_CURVES]})
        ],
    }
    for title, figures in sections.items():
        if figures:
            yield page.heading(title)
            if len(runs) > 1:
                yield page.legend(comparison.legend)
            yield page.grid(figures)
    if left_out := others[_MAX_OWN_CURVES:]:
        yield page.note(f"Metrics with no chart here: {', '.join(left_out)}.")
    for run in runs[:_MAX_DETAILED]:
        if run.samples:
            yield page.heading("Samples" if len(runs) == 1 else f"Samples of {run.name}")
            yield page.note("The first and the last few. samples.jsonl has more, and in full.")
            yield from map(_sample, run.samples)
        if run.loads.seen:
            yield page.heading("Experts" if len(runs) == 1 else f"Experts of {run.name}")
            yield from _experts(run)
    if len(runs) > _MAX_DETAILED:
        yield page.note(
            f"Only the first {_MAX_DETAILED} of the {len(runs)} runs are shown one by one. "
            "A report on any other has its experts, sources and samples."
        )
    yield from (page.folded(f"Settings of {run.name}", run.config) for run in runs if run.config)


def early_stop(run: History) -> str:
    """Say where a run stopped, if it stopped early."""
    if not (run.path and "stopped_early" in run.curves):
        return ""
    end = read_outcome(RunFolder(run.path))
    where = f"at step {end.last_step} of {end.config.get('steps')}; the best is step {end.step}"
    return f"{run.name} stopped early {where}." * end.stopped_early


def _verdicts(runs: Sequence[History]) -> Iterator[str]:
    found = {run.name: "".join(page.verdict(*each) for each in verdicts(run)) for run in runs}
    yield page.heading("Verdicts")
    if len(runs) == 1:
        yield found[runs[0].name] or page.paragraph(NOTHING_WRONG)
        return
    if healthy := [name for name, text in found.items() if not text]:
        yield page.paragraph(f"{', '.join(healthy)}: {NOTHING_WRONG}")
    yield from (page.subheading(name) + text for name, text in found.items() if text)


def _summary(run: History) -> dict[str, str]:
    def last(key: str, spec: str) -> str:
        return format(run.curves[key][1][-1], spec) if key in run.curves else "-"

    drops = run.recent("drop_rate")
    teacher = {"teacher": run.teacher} if run.teacher else {}
    figures = {"held-out reward": "eval_reward", "held-out accuracy": "eval_reward_accuracy"}
    return {
        "run": run.name,
        **teacher,
        "mesh": format_mesh(*run.mesh) if run.mesh else "-",
        "steps": f"{run.curves['loss'][0][-1]:,}",
        "skipped": f"{run.finite('skipped')[1].sum():,.0f}",
        "last loss": last("loss", ".4f"),
        "held-out loss": last("eval_loss", ".4f"),
        **{name: last(key, ".3f") for name, key in figures.items() if key in run.curves},
        "busiest expert": last("imbalance", ".2f"),
        "dead experts": last("dead", ",.0f"),
        "drops": f"{drops.mean():.1%}" if drops.size else "-",
    }


def _curves(comparison: Comparison, labels: dict[str, tuple[str, str]]) -> Iterator[str]:
    for key, (title, caption) in labels.items():
        curves = [
            comparison.curve(run, *run.curves[name], name == f"eval_{key}", name != key)
            for run in comparison.runs
            for name in (key, f"eval_{key}", _DASHED.get(key))
            if name in run.curves
        ]
        if curves:
            log_base = {"loss_scale": 2, "grad_norm": 10}.get(key)
            yield page.figure(title, caption, charts.lines(curves, log_base=log_base))


def _sample(row: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        whole = printable(f"{value:.4g}" if isinstance(value, float) else value)
        half = _MAX_TEXT // 2
        return whole if len(whole) <= _MAX_TEXT else f"{whole[:half]} [...] {whole[-half:]}"

    notes = [f"Step {row['step']:,}"]
    notes += ["held out"] * bool(row.get("held_out"))
    notes += ["cut off"] * (row.get("finished") is False)
    shown = ("step", "held_out", "finished", "prompt", "completion")
    notes += [f"{text(key)} {text(value)}" for key, value in row.items() if key not in shown]
    return page.sample(
        ", ".join(notes), text(row.get("prompt", "")), text(row.get("completion", ""))
    )


def _sources(runs: Sequence[History]) -> Iterator[str]:
    for run in filter(lambda run: run.sources, runs):
        colours = {key: charts.colour(i) for i, key in enumerate(list(run.sources)[:_MAX_SOURCES])}
        curves = [charts.Curve(*run.curves[key], ink, marked=True) for key, ink in colours.items()]
        cut = f" The first {len(curves)} of {len(run.sources)}." * (len(curves) < len(run.sources))
        yield page.figure(
            "Held-out loss by source" + f" in {run.name}" * (len(runs) > 1),
            f"In nats per token.{cut}",
            charts.lines(curves),
            {run.sources[key]: ink for key, ink in colours.items()},
        )


def _experts(run: History) -> Iterator[str]:
    layers, numbers = run.loads.by_layer(), run.layer_numbers
    recent = [shares(layer[-run.loads.recent :].sum(0)) for layer in layers]
    table = np.full((len(layers), max(run.loads.counts)), np.nan)
    for row, share in zip(table, recent, strict=True):
        row[: len(share)] = share
    heatmap = page.figure(
        "Load by layer and expert",
        "Over the last tenth of the run. 1 is an even share.",
        charts.loads(table, "expert", "layer", rows=numbers),
    )
    # A deep model shows its least balanced layers.
    worst = sorted(np.argsort([-np.nan_to_num(share).max() for share in recent])[:_MAX_LAYERS])
    span = run.curves["loss"][0][0], run.loads.steps[-1]
    over_time = [
        page.figure(
            f"Load over time, layer {numbers[i]}",
            "Each row is an expert." + " One of the least balanced." * (len(worst) < len(layers)),
            charts.loads(shares(layers[i]).T, "step", "expert", span=span),
        )
        for i in worst
    ]
    yield page.grid([heatmap, *over_time, *_placements(run)])
    if run.moves:
        times = "once," if len(run.moves) == 1 else f"{len(run.moves):,} times, last"
        yield page.note(
            f"Experts were rebalanced across devices {times} after step {run.moves[-1]:,}. "
            "That step's record in metrics.jsonl has their placement."
        )
    if run.sliced:
        yield page.note("Every device holds a slice of every expert's hidden width.")


def _placements(run: History) -> Iterator[str]:
    if run.mesh and not run.sliced:
        stored = MeshShape(run.mesh.data, run.mesh.expert)  # the other sizes move no weights
        for count in sorted(set(run.loads.counts))[:_MAX_PLACEMENTS]:
            try:
                where = placement(count, stored.abstract())
            except UsageError as error:
                raise UsageError(f"The loads of {run.name} do not fit its mesh. {error}") from None
            yield page.figure(
                "Which device holds which expert",
                f"Layers of {count} experts. Replicas share a colour."
                + " At the start of the run." * bool(run.moves),
                charts.devices(where, stored.data, stored.expert),
            )
