"""The sampling of trial parameters: grid search, and random or TPE search by Optuna.

Optuna is driven through ask and tell. Ray Tune is not used, because it binds one trial to one
worker, which rules out packs, and adds seconds to each trial.
"""

import heapq
import math
import random
from collections.abc import Iterator, Mapping

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from orchestrator.spec.run import RunSpec, RunStatus
from orchestrator.spec.space import (
    ChoiceDimension,
    IntervalDimension,
    Params,
    SearchPlan,
    SearchSpace,
    compute_grid_size,
)

# Optuna's time per trial grows with its history, so only these many trials are kept. TPE models
# the best 25 against the rest.
_BEST_TRIALS_KEPT = 25
_RECENT_TRIALS_KEPT = 175


class TrialSampler:
    """Proposes the parameters of each trial of `search`.

    A sample depends only on the seed, the trial index and the results so far. The sampler
    therefore has no state to save: a resume rebuilds it by repeating the same calls.
    """

    def __init__(self, search: SearchPlan, spec: RunSpec) -> None:
        self._search = search
        self._objective = spec.train.objective
        self._seed = spec.seed
        self._distributions = build_distributions(search.space)
        self._grid = _iterate_grid(search.space, search.trial_count, spec.seed)
        self._used_grid_points: set[tuple[int, ...]] = set()
        self._running_trials: dict[int, optuna.Trial] = {}  # by trial index
        self._tell_count = 0
        self.sampled_params: list[Params] = []  # by trial index; a choice is stored as its index
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = _create_study()

    def ask(self, sampled: Params | None = None) -> tuple[int, Params]:
        """Start a trial, and return its index and its values of the swept settings.

        A resume passes the trial's earlier entry of `sampled_params` as `sampled`.
        """
        index = len(self.sampled_params)
        if self._search.sampler == "grid":
            # A resume with more trials has a larger subset of the grid, which contains the earlier
            # points in another order.
            sampled = sampled or next(
                point for point in self._grid if (*point.values(),) not in self._used_grid_points
            )
            self._used_grid_points.add((*sampled.values(),))
        else:
            if sampled:
                self._study.enqueue_trial(sampled)
            else:
                self._study.sampler = self._create_optuna_sampler(index)
            self._running_trials[index] = self._study.ask(self._distributions)
            sampled = self._running_trials[index].params
        self.sampled_params.append(sampled)
        params = {}
        for key, dimension in self._search.space.items():
            value = sampled[key]
            params[key] = (
                dimension.values[value] if isinstance(dimension, ChoiceDimension) else value
            )
        return index, params

    def report_rung(self, rung: int, values: Mapping[int, float]) -> None:
        """Report intermediate `values` by trial index. TPE ranks pruned trials by them."""
        for index in values.keys() & self._running_trials.keys():
            self._running_trials[index].report(values[index], rung)

    def tell(self, index: int, status: RunStatus, metrics: dict[str, float]) -> None:
        """Report the final `status` and the best `metrics` of the trial at `index`."""
        if (trial := self._running_trials.pop(index, None)) is None:
            return
        if status == "finished":
            frozen_trial = trial.study.tell(trial, self._objective.compute_rank_key(metrics)[0])
        elif status == "diverged":  # the worst possible result, so that TPE avoids the region
            frozen_trial = trial.study.tell(trial, -math.inf)
        else:
            state = TrialState.PRUNED if status == "pruned" else TrialState.FAIL
            frozen_trial = trial.study.tell(trial, state=state)
        if trial.study is not self._study:  # the history was truncated while the trial ran
            self._study.add_trial(frozen_trial)
        self._tell_count += 1
        if self._tell_count % _RECENT_TRIALS_KEPT == 0:
            self._truncate_history()

    def _create_optuna_sampler(self, index: int) -> BaseSampler:
        seed = int(np.random.SeedSequence([self._seed, index]).generate_state(1)[0])
        if self._search.sampler == "random":
            return RandomSampler(seed)
        # The constant liar keeps concurrent trials from sampling the same region.
        return TPESampler(seed=seed, constant_liar=True)

    def _truncate_history(self) -> None:
        """Replace the study by one that holds only the recent trials and the best older ones."""
        trials = self._study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
        older = [t for t in trials[:-_RECENT_TRIALS_KEPT] if t.state == TrialState.COMPLETE]
        best = heapq.nlargest(_BEST_TRIALS_KEPT, older, key=lambda trial: trial.values)
        self._study = _create_study()
        if self._search.sampler == "tpe":
            self._study.add_trials(best + trials[-_RECENT_TRIALS_KEPT:])


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    """Return Optuna's distribution for each key of `space`."""
    return {key: _build_distribution(dimension) for key, dimension in space.items()}


def _build_distribution(dimension: ChoiceDimension | IntervalDimension) -> BaseDistribution:
    if isinstance(dimension, ChoiceDimension):  # sampled by index, because a value may be a list
        count = len(dimension.values)
        if dimension.ordered:
            return IntDistribution(0, count - 1)
        return CategoricalDistribution(range(count))
    low, high = dimension.low, dimension.high
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=dimension.log)
    return FloatDistribution(low, high, log=dimension.log)


def _create_study() -> optuna.Study:
    return optuna.create_study(direction="maximize", sampler=RandomSampler())


def _iterate_grid(space: SearchSpace, trial_count: int, seed: int) -> Iterator[Params]:
    """Yield every grid point in order, or a seeded subset if there are more than `trial_count`."""
    size = compute_grid_size(space) or 0
    rng = random.Random(seed)
    flat_indices = set(range(size)) if trial_count >= size else set()
    while len(flat_indices) < min(trial_count, size):
        flat_indices.add(rng.randrange(size))
    for flat_index in sorted(flat_indices):
        point = {}
        for key, dimension in reversed(space.items()):
            assert isinstance(dimension, ChoiceDimension)
            flat_index, point[key] = divmod(flat_index, len(dimension.values))
        yield point
