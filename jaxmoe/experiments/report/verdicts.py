"""Diagnoses of a run's problems, each with its evidence and a fix to try.

docs/report.md states each rule. The thresholds allow for what healthy runs do, such as a released
router's uneven loads and fp16's first overflows.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxmoe.experiments.report.history import DEAD_SHARE, History

NOTHING_WRONG = "Nothing looks wrong."
_COLLAPSED_SHARE = 0.9
_SPREAD_SHARE = 0.75
_DROP_RATE = 0.01
_STEPS_WITH_EXTRA_ROUNDS = 0.25
_SPIKE_DEVIATIONS = 8
_SPIKE_RISE = 0.1  # of the loss just before
_SPIKE_FLOOR = 0.02  # of the first loss, as a loss near 0 is all relative noise
_HELD_OUT_RISE = 0.02
_ROUTINE_OVERFLOWS = 0.02
_MAX_LISTED = 8
_FEWEST_REWARDS = 12  # steps, below which a trend cannot be told from noise
_EQUAL_GROUPS = 0.8
_TRUNCATED = 0.25
_SAMPLER_KL = 0.01  # nats per token


class Verdict(NamedTuple):
    finding: str
    evidence: str
    advice: str


def verdicts(run: History) -> list[Verdict]:
    """Return the run's problems, the most serious first. A healthy run has none."""
    checks = (
        *(_skipped, _spikes, _collapsed, _held_out_rises, _no_preference),
        *(_sampler_drifts, _equal_groups, _truncated, _reward_stalls, _held_out_reward_falls),
        *(_dead, _dropped, _extra_rounds),
    )
    return [verdict for check in checks if (verdict := check(run))]


def _collapsed(run: History) -> Verdict | None:
    # GRPO does not balance the load, and its prompts are often narrow, so only a change is a fault.
    found, at_first = {}, run.first_shares() if run.has_rewards else {}
    for layer, shares in run.recent_shares().items():
        count = len(shares)
        few = max(count // 4, min(count // 2, 4))
        served = np.cumsum(np.sort(shares)[::-1]) / count
        was_uneven = at_first and np.sort(at_first[layer])[-few:].sum() > _SPREAD_SHARE * count
        if few and served[few - 1] >= _COLLAPSED_SHARE and not was_uneven:
            used = int(np.argmax(served >= _COLLAPSED_SHARE)) + 1
            found[layer] = (
                f"layer {layer} sends {served[used - 1]:.0%} of its tokens to {used} of its "
                f"{count} experts"
            )
    if not found:
        return None
    return Verdict(
        f"The router of layer {next(iter(found))} has collapsed."
        if len(found) == 1
        else f"The routers of {len(found)} layers have collapsed.",
        f"{_lately(run)}, {_listed(found.values(), '; ')}.",
        f"{_balancing(run)} If the router's entropy is near 0 too, add loss.z_coef = 0.001 or "
        "lower the learning rate.",
    )


def _dead(run: History) -> Verdict | None:
    if run.has_rewards or not (dead := run.dead_experts()):
        return None
    names = (f"layer {layer} expert {expert}" for layer, expert in dead)
    return Verdict(
        "1 expert is dead." if len(dead) == 1 else f"{len(dead):,} experts are dead.",
        f"{_lately(run)}, under {DEAD_SHARE:.0%} of an even share went to {_listed(names)}.",
        f"{_balancing(run)} A fine-tune on narrow data may leave some experts unused without harm.",
    )


def _balancing(run: History) -> str:
    """Suggest how to balance the load. A selection bias could make a fine-tune unexportable."""
    if run.is_fine_tune:
        return "Raise loss.balance_coef."
    return (
        "Raise loss.balance_coef, or set router.bias_rate = 0.001 to balance by a selection bias, "
        "which only some families can export."
    )


def _dropped(run: History) -> Verdict | None:
    rates = run.recent("drop_rate")
    if not rates.size or rates.mean() < _DROP_RATE:
        return None
    return Verdict(
        "Tokens are dropped.",
        f"{_lately(run)}, capacity dropped {rates.mean():.1%} of the routers' choices, and "
        f"{rates.max():.1%} at worst.",
        "Remove router.capacity to drop no tokens, or raise its factor.",
    )


def _extra_rounds(run: History) -> Verdict | None:
    rounds = run.recent("rounds")
    if not rounds.size or (rounds > 1).mean() < _STEPS_WITH_EXTRA_ROUNDS:
        return None
    placing = "Use" if run.moves else "Rebalance the experts with rebalance_every = 50, use"
    return Verdict(
        "Skew costs extra dispatch rounds.",
        f"{_lately(run)}, {(rounds > 1).mean():.0%} of the steps took more than one round, and "
        f"up to {rounds.max():.0f}. That costs time, but no token is lost.",
        f"{placing} a smaller expert axis, or enlarge the dispatch buffers with "
        'transport = {kind = "all_to_all", margin = 1}.',
    )


def _spikes(run: History) -> Verdict | None:
    if run.has_rewards:  # that loss is noise around 0
        return None
    steps, loss = run.finite("loss")
    usual, noise = _trend(loss)
    rise = loss - usual
    # Once DPO is sure of most pairs, any batch with a hard one stands out.
    floor = (1 if run.has_preferences else _SPIKE_FLOOR) * abs(loss[:1])
    least = np.maximum(_SPIKE_RISE * abs(usual), floor)
    high = rise > np.maximum(_SPIKE_DEVIATIONS * noise, least)
    if not high.any():
        return None
    starts = steps[high & ~np.roll(high, 1)]
    worst = np.flatnonzero(high)[rise[high].argmax()]
    evidence = f"At step {steps[worst]:,} it rose from {usual[worst]:.4g} to {loss[worst]:.4g}."
    if len(starts) > 1:
        evidence += f" Spikes start at steps {_listed(map(str, starts))}."
    if np.median(loss[worst:][-5:]) > usual[worst] + least[worst]:
        evidence += " It has not come back."
    return Verdict(
        "The loss spikes.",
        evidence,
        "Lower optimizer.learning_rate, lengthen schedule.warmup_steps or lower "
        "optimizer.clip_norm. If it always happens at the same steps, look at their data.",
    )


def _trend(
    loss: Float[np.ndarray, " n"],
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the median loss just before each step, and the noise's standard deviation there.

    Both come from medians, so that a spike does not hide itself. Both are NaN for the first steps.
    """
    usual, noise = np.full((2, len(loss)), np.nan)
    jumps, width = abs(np.diff(loss)), max(5, len(loss) // 2000)
    for start in range(width, len(loss), width):
        usual[start : start + width] = np.median(loss[max(0, start - 2 * width) : start])
        around = jumps[max(0, start - 10 * width) : start + 10 * width]
        noise[start : start + width] = 1.05 * np.median(around)  # the factor for Gaussian noise
    return usual, noise


def _held_out_rises(run: History) -> Verdict | None:
    rises = []
    for key in ["eval_loss", *run.sources]:
        steps, loss = run.finite(key)
        if loss.size and loss[-1] - loss.min() > _HELD_OUT_RISE * abs(loss.min()):
            where = "overall" if key == "eval_loss" else f"on {run.sources[key]}"
            rises.append(
                f"{where}, from {loss.min():.4g} at step {steps[loss.argmin()]:,} to "
                f"{loss[-1]:.4g} at step {steps[-1]:,}"
            )
    if not rises:
        return None
    return Verdict(
        "The held-out loss rises.",
        f"It has risen {_listed(rises, '; ')}.",
        "If the training loss still falls, the model is overfitting: train for "
        "fewer steps or epochs, or on more data. If not, lower optimizer.learning_rate.",
    )


def _no_preference(run: History) -> Verdict | None:
    steps, accuracy = run.finite("eval_reward_accuracy")
    if not (steps.size and steps[-1]) or accuracy[-1] > 0.5:
        return None
    return Verdict(
        "The held-out preferences are not learnt.",
        f"At step {steps[-1]:,}, the chosen answer has gained on the rejected one in "
        f"{accuracy[-1]:.0%} of the held-out pairs, which is no better than chance.",
        "If the training accuracy is near 50% too, raise optimizer.learning_rate or train for "
        "longer. If it is high, give more pairs.",
    )


def _sampler_drifts(run: History) -> Verdict | None:
    kl = run.recent("sampler_kl")
    if not kl.size or kl.mean() < _SAMPLER_KL:
        return None
    return Verdict(
        "The sampler and the trainer drift apart.",
        f"{_lately(run)}, their KL divergence was {kl.mean():.2g} nats a token, and "
        f"{kl.max():.2g} at worst. Importance weights correct only a small difference.",
        'Use precision = "fp16" or "fp32", which round less than bf16, and remove objective.top_k '
        "and top_p. If it has grown during the run, lower optimizer.learning_rate.",
    )


def _equal_groups(run: History) -> Verdict | None:
    equal, reward = run.recent("frac_reward_zero_std"), run.recent("reward")
    if not equal.size or equal.mean() < _EQUAL_GROUPS:
        return None
    return Verdict(
        "Most groups have no variance.",
        f"{_lately(run)}, all answers to a prompt got the same reward in {equal.mean():.0%} of the "
        "groups, which then teach nothing."
        + (f" The mean reward was {reward.mean():.3g}." if reward.size else ""),
        "If the model is always right, stop, or give harder prompts. If it is always wrong, check "
        "the reward against the samples, and give easier prompts or partial credit. Otherwise "
        "raise objective.num_generations or objective.temperature.",
    )


def _truncated(run: History) -> Verdict | None:
    cut = run.recent("frac_truncated")
    if not cut.size or cut.mean() < _TRUNCATED:
        return None
    return Verdict(
        "Answers hit the length limit.",
        f"{_lately(run)}, {cut.mean():.0%} of the answers were cut off before they ended.",
        "Raise objective.max_completion_length, or ask for shorter answers in the prompt. To learn "
        "nothing from such answers, set objective.mask_truncated_completions = true.",
    )


def _reward_stalls(run: History) -> Verdict | None:
    steps, reward = run.finite("reward")
    if not run.has_rewards or len(reward) < _FEWEST_REWARDS:
        return None
    third, held_out = len(reward) // 3, run.finite("eval_reward")[1]
    first, last = reward[:third].mean(), reward[-third:].mean()
    noise = 2 * _reward_noise(run)
    margin = noise * np.sqrt(2 / third) + 1e-9 * abs(first)
    if last - first > margin or (held_out.size and held_out[-1] - held_out[0] > noise):
        return None
    evidence = (
        f"It averaged {first:.3g} up to step {steps[third - 1]:,}, and {last:.3g} from step "
        f"{steps[-third]:,} on. Noise would explain a change of {margin:.2g}."
    )
    if first - last > margin:
        advice = "Lower optimizer.learning_rate, or stay near the first model with objective.beta."
        return Verdict("The reward falls.", evidence, advice)
    return Verdict(
        "The reward is flat.",
        evidence,
        "Read the samples, to check that better answers get more. If they do, raise "
        "optimizer.learning_rate or data.batch_size, or train for longer.",
    )


def _held_out_reward_falls(run: History) -> Verdict | None:
    steps, reward = run.finite("eval_reward")
    if not (run.has_rewards and reward.size and reward.max() - reward[-1] > 3 * _reward_noise(run)):
        return None
    return Verdict(
        "The held-out reward falls.",
        f"It has fallen from {reward.max():.3g} at step {steps[reward.argmax()]:,} to "
        f"{reward[-1]:.3g} at step {steps[-1]:,}.",
        "Export with --step best. If the training reward still rises, give more prompts. If not, "
        "lower optimizer.learning_rate.",
    )


def _reward_noise(run: History) -> float:
    """Estimate the standard deviation of a batch's reward, from the changes between batches."""
    jumps = np.diff(run.finite("reward")[1])
    if not jumps.size:
        return np.inf
    jumps = jumps[jumps != 0]  # the steps that reuse a batch repeat its reward
    return float(np.sqrt(np.square(jumps).mean() / 2)) if jumps.size else 0.0


def _skipped(run: History) -> Verdict | None:
    steps, flags = run.curves.get("skipped") or (run.curves["loss"][0], None)
    skipped = np.isnan(run.curves["loss"][1]) if flags is None else flags > 0
    scales = run.finite("loss_scale")[1]
    if not skipped.any() or (np.unique(scales).size > 1 and _are_routine(skipped)):
        return None
    count = f"{skipped.sum():,} of {len(steps):,} steps"
    where = f"step{'s' * int(skipped.sum() > 1)} {_listed(map(str, steps[skipped]))}"
    advice = "Lower optimizer.learning_rate, and look at those steps' data."
    if scales.size:
        advice = (
            f'The loss scale ended at {scales[-1]:g}. Use precision = "bf16", which needs none.'
        )
    if flags is None:
        return Verdict("The loss is not finite.", f"This affects {count}: {where}.", advice)
    return Verdict("Steps are skipped.", f"{count} had a non-finite gradient: {where}.", advice)


def _are_routine(skipped: Bool[np.ndarray, " n"]) -> bool:
    """Return whether skips are a dynamic loss scale's normal ones: at first, and as it grows."""
    settled = skipped[skipped.argmin() :]
    return not skipped.all() and settled.sum() <= max(2, _ROUTINE_OVERFLOWS * len(settled))


def _lately(run: History) -> str:
    first, last = run.recent_steps
    return f"In step {last:,}" if first == last else f"Over steps {first:,} to {last:,}"


def _listed(items: Iterable[str], separator: str = ", ") -> str:
    words = list(items)
    more = f"{separator}and {len(words) - _MAX_LISTED:,} more" * (len(words) > _MAX_LISTED)
    return separator.join(words[:_MAX_LISTED]) + more
