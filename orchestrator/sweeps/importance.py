"""Hyperparameter importances, by Optuna's PED-ANOVA."""

import math
import warnings
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution

from orchestrator.spec.space import Params
from orchestrator.startup import defer_imports

_MIN_TRIALS = 4
_MAX_TRIALS = 1000  # a larger sweep is subsampled
_MIN_TOP_TRIALS = 5  # as Optuna's documentation advises


def compute_importances(
    ranked_params: Sequence[tuple[int, Params]], distributions: Mapping[str, BaseDistribution]
) -> dict[str, float]:
    """Return how strongly each setting distinguishes the best trials, largest first.

    `ranked_params` holds each trial's rank and sampled parameters, best first. The importances sum
    to 1. The result is empty if there are too few trials, or if all of them have the same rank.
    """
    sample = ranked_params[:: math.ceil(len(ranked_params) / _MAX_TRIALS)]
    if len(sample) < _MIN_TRIALS or sample[0][0] == sample[-1][0]:
        return {}
    # Only Optuna's other evaluators use scikit-learn, whose import takes a second.
    with defer_imports({"sklearn.ensemble": ["RandomForestRegressor"]}):
        from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.RandomSampler())
    study.add_trials(
        optuna.trial.create_trial(params=params, distributions=dict(distributions), value=rank)
        for rank, params in sample
    )
    fraction_above_worst = sum(rank < sample[-1][0] for rank, _ in sample) / len(sample)
    quantile = min(0.5, fraction_above_worst, max(0.1, _MIN_TOP_TRIALS / len(sample)))
    with warnings.catch_warnings(action="ignore"):
        evaluator = PedAnovaImportanceEvaluator(target_quantile=quantile)
        return get_param_importances(study, evaluator=evaluator)
