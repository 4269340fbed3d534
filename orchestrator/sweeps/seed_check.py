"""The significance test of whether the best trial's lead exceeds the variance between seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence

from orchestrator.driver.results import (
    ConfidenceInterval,
    ContenderResult,
    SeedCheck,
    SeedCheckVerdict,
)
from orchestrator.formatting import format_list

_ALPHA = 0.05


def compute_seed_check(
    values: Mapping[int, Mapping[int, float]],
    metric: str,
    sign: int,
    seed_count: int,
    step: float = 0,
) -> SeedCheck:
    """Compare the best trial with each of the others, paired by seed.

    `values` holds `metric` by trial number, with the best trial first, and then by seed. It omits
    the replicates that diverged or failed. `sign` is 1 if higher is better, and -1 otherwise.
    `step` is the resolution of `metric`, such as one validation sample for an accuracy.
    """
    (best_number, best_values), *others = values.items()
    best_score = _compute_interval([*best_values.values()], step)
    contenders = [ContenderResult(best_number, len(best_values), best_score, None)]
    unbeaten_numbers = []
    better_trials = {}  # a sort key by trial number
    for number, other_values in others:
        leads = [
            sign * (best_values[seed] - value)
            for seed, value in other_values.items()
            if seed in best_values
        ]
        unpaired = len(best_values.keys() - other_values), len(other_values.keys() - best_values)
        score = _compute_interval([*other_values.values()], step)
        lead = _compute_interval(leads, step)
        contenders.append(ContenderResult(number, len(other_values), score, lead))
        # A clear lead must pass every comparison. Being overtaken needs only one, so that test
        # has a Bonferroni correction.
        if _test_lead(leads, unpaired, step, _ALPHA) <= 0:
            unbeaten_numbers.append(number)
        if _test_lead(leads, unpaired, step, _ALPHA / len(others)) < 0:
            better_trials[number] = len(other_values), -sum(leads)
    verdict: SeedCheckVerdict
    if better_trials:
        number = max(better_trials, key=better_trials.__getitem__)
        verdict, summary = (
            "overtaken",
            f"Trial {best_number} was lucky: trial {number} does better.",
        )
    elif not others or len(best_values) < 2:
        verdict = "unknown"
        summary = f"There are too few results to judge trial {best_number}'s lead."
    elif unbeaten_numbers:
        verdict, noun = "within_noise", "trials" if len(unbeaten_numbers) > 1 else "trial"
        summary = (
            f"Trial {best_number}'s lead over {noun} {format_list(unbeaten_numbers)} "
            "is within noise."
        )
    else:
        verdict, summary = "clear", f"Trial {best_number}'s lead holds with new seeds."
    for contender in contenders:
        if (missing_count := seed_count - contender.results) > 0:
            summary += (
                f" Trial {contender.number} diverged or failed with {missing_count} of "
                f"{seed_count}."
            )
    return SeedCheck(metric, seed_count, tuple(contenders), verdict, summary)


def _compute_interval(
    values: Sequence[float], step: float, alpha: float = _ALPHA
) -> ConfidenceInterval | None:
    """Return the mean of `values` with its Student's t interval, or None for fewer than two.

    Multiples of `step` are often equal by chance, so `step` is the minimum standard deviation.
    """
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return None
    mean, quantile = statistics.fmean(values), float(stdtrit(count - 1, 1 - alpha / 2))
    margin = quantile * max(step, statistics.stdev(values)) / math.sqrt(count)
    return ConfidenceInterval(mean, mean - margin, mean + margin)


def _test_lead(leads: list[float], unpaired: tuple[int, int], step: float, alpha: float) -> int:
    """Return 1 if the best trial is significantly ahead, -1 if the other trial is, and else 0.

    `unpaired` counts the seeds for which only the best trial, and only the other, has a result.
    Those seeds have no difference to average. If there are any, a sign test replaces the t-test,
    and a missing result counts as a loss.
    """
    if not any(unpaired):
        interval = _compute_interval(leads, step, alpha)
        return (interval.low > 0) - (interval.high < 0) if interval else 0
    wins = unpaired[0] + sum(lead > 0 for lead in leads)
    losses = unpaired[1] + sum(lead < 0 for lead in leads)
    tail_count = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    if 2 * tail_count / 2 ** (wins + losses) > alpha:
        return 0
    return 1 if wins > losses else -1
