"""The statistics behind the plots and the seed check."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution
from scipy import stats

from orchestrator.inference.scoring import MAX_MISCLASSIFICATIONS, MisclassificationTracker
from orchestrator.plots.sweep_plots import (
    SweepPlotData,
    TrialPoint,
    plot_optimization_history,
    plot_parallel_coordinates,
)
from orchestrator.spec.space import ChoiceDimension, IntervalDimension
from orchestrator.sweeps.importance import compute_importances
from orchestrator.sweeps.seed_check import compute_seed_check


@given(st.integers(1, 100), st.integers(0, 10))
@settings(max_examples=20)
def test_most_confident_misclassifications_ignore_batch_size(batch_size, seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(100, 4) * 8, torch.randint(4, (100,))
    tracker = MisclassificationTracker()
    for batch_logits, batch_labels in zip(
        logits.split(batch_size), labels.split(batch_size), strict=True
    ):
        tracker.add_batch(batch_logits, batch_logits, batch_labels)
    confidence = logits.double().softmax(1).amax(1) * (logits.argmax(1) != labels)
    expected = confidence.argsort(descending=True)[:MAX_MISCLASSIFICATIONS].tolist()
    assert [sample.sample_index for sample in tracker.most_confident] == expected


def test_importance_identifies_deciding_setting():
    rng = np.random.default_rng(0)
    sampled_params = [
        {"a": rng.random(), "b": rng.random(), "c": number % 3} for number in range(100)
    ]
    space = dict.fromkeys("ab", FloatDistribution(0, 1)) | {"c": CategoricalDistribution(range(3))}
    ranked = list(enumerate(sorted(sampled_params, key=lambda values: values["b"])))
    assert compute_importances(ranked, space)["b"] > 0.7
    assert compute_importances([(0, values) for values in sampled_params], space) == {}


def test_seed_check_uses_student_t_and_paired_differences():
    best_values, other_values = [0.9, 0.8, 0.7, 0.85], [0.89, 0.785, 0.69, 0.845]
    check = compute_seed_check(
        {7: dict(enumerate(best_values)), 2: dict(enumerate(other_values))}, "val_acc", 1, 4
    )
    first, second = check.contenders
    one_sample = stats.ttest_1samp(best_values, 0).confidence_interval()
    assert (first.score.low, first.score.high) == pytest.approx(one_sample)
    paired = stats.ttest_rel(best_values, other_values).confidence_interval()
    assert (second.behind.low, second.behind.high) == pytest.approx(paired)
    assert check.verdict == "clear"


@pytest.mark.parametrize(
    ("other_values", "sign", "verdict"),
    [
        ([1.0, 2.1, 2.9], 1, "within_noise"),
        ([1.0, 2.0, 3.0], 1, "within_noise"),
        ([2.0, 3.1, 4.0], 1, "overtaken"),
        ([2.0, 3.1, 4.0], -1, "clear"),
        ([0.0], 1, "within_noise"),
    ],
)
def test_seed_check_verdict_follows_values(other_values, sign, verdict):
    values = {1: {0: 1.0, 1: 2.0, 2: 3.0}, 2: dict(enumerate(other_values))}
    check = compute_seed_check(values, "x", sign, 4)
    assert check.verdict == verdict
    assert "Trial 1 diverged or failed with 1 of 4" in check.summary


def test_seed_without_result_counts_against_trial():
    stable, unstable = dict.fromkeys(range(10), 0.5), {0: 0.9, 1: 0.91}
    assert compute_seed_check({1: unstable, 2: stable}, "x", 1, 10).verdict == "within_noise"
    assert compute_seed_check({1: {}, 2: stable}, "x", 1, 10).verdict == "overtaken"
    assert compute_seed_check({1: stable, 2: {0: 0.1, 1: 0.45}}, "x", 1, 10).verdict == "clear"
    assert compute_seed_check({1: stable}, "x", 1, 10).verdict == "unknown"


def test_seed_check_rarely_separates_equal_trials():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(200):
        values = {number: dict(enumerate(rng.binomial(100, 0.99, 3) / 100)) for number in range(10)}
        verdicts.append(compute_seed_check(values, "val_acc", 1, 3, step=0.01).verdict)
    assert verdicts.count("within_noise") >= 190


@pytest.mark.parametrize("values", [[0.5], [0.5, 0.5], [1e-9, 1e30, math.nan]])
def test_sweep_plots_render_degenerate_values(values):
    space = {"a": IntervalDimension(1, 2, log=True), "b": ChoiceDimension(("$only",))}
    trials = [
        TrialPoint(number, number, {"a": 1, "b": 0}, value, False, 0)
        for number, value in enumerate(values, 1)
    ]
    data = SweepPlotData(trials, space, "val_loss", -1, {})
    assert data.value_range[0] > data.value_range[1] == values[0]
    assert all(
        plot(data).startswith(b"\x89PNG")
        for plot in (plot_parallel_coordinates, plot_optimization_history)
    )
