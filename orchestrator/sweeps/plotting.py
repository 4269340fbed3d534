"""The plots of a sweep and of its top trials. Importing this module loads Matplotlib."""

import math
from dataclasses import astuple
from typing import Any

from orchestrator.config.overrides import format_short_value
from orchestrator.config.resolution import SweepConfig
from orchestrator.driver.results import SeedCheck, SweepResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.run_plots import create_run_plots
from orchestrator.driver.scoring import ScoredSplit
from orchestrator.plots.figures import plot_table
from orchestrator.plots.sweep_plots import (
    SweepPlotData,
    TrialPoint,
    plot_importances,
    plot_optimization_history,
    plot_parallel_coordinates,
    plot_seed_check,
)
from orchestrator.spec.objective import format_metric, select_summary_metrics
from orchestrator.spec.space import SearchSpace
from orchestrator.sweeps.controller import SweepController
from orchestrator.sweeps.importance import compute_importances
from orchestrator.sweeps.replicates import ReplicateValues
from orchestrator.sweeps.sampling import build_distributions
from orchestrator.sweeps.state import SweepState
from orchestrator.tracking import names
from orchestrator.tracking.tracker import Tracker

_MAX_LEADERBOARD_TRIALS = 15
_MAX_LEADERBOARD_SETTINGS = 8


def save_sweep_plots(
    sweep: RunLogger[SweepResult],
    config: SweepConfig,
    controller: SweepController,
    tracker: Tracker,
    test_scores: ScoredSplit | None,
    replicate_values: ReplicateValues | None,
) -> None:
    """Save the plots of `sweep` and of its `sweep.top` best trials.

    `test_scores` belong to the best trial, whose plots are also copied to `sweep`.
    """
    result, trials = sweep.result, controller.state.trials
    data = _build_plot_data(result, config.search.space, controller.state)
    plots = {
        "leaderboard.png": _plot_leaderboard(result, data.plotted_keys[:_MAX_LEADERBOARD_SETTINGS]),
        "progress.png": plot_optimization_history(data),
        "parallel_coordinates.png": plot_parallel_coordinates(data),
    }
    if data.importances:
        plots["importances.png"] = plot_importances(data)
    if result.seed_check and replicate_values:
        plots["seeds.png"] = _plot_replicates(result.seed_check, replicate_values)
    ranked_indices = [trial.number - 1 for trial in result.leaderboard if trial.is_rankable]
    top_runs = {index: trials.runs[index] for index in ranked_indices[: config.base_spec.sweep.top]}
    curves = tracker.read_metric_curves([run.key for run in top_runs.values()])
    for index, run in top_runs.items():
        job, validation = controller.create_job(index), trials.best_validations[index]
        is_best = index == trials.best_trial_index
        scores = test_scores if is_best else None
        trial_plots = create_run_plots(job, run.result, curves[run.key], validation, scores)
        run.save_artifact(names.PLOTS_ARTIFACT, trial_plots)
        if is_best:
            plots |= {f"winner_{name}": plot for name, plot in trial_plots.items()}
    sweep.save_artifact(names.PLOTS_ARTIFACT, plots)


def _build_plot_data(sweep: SweepResult, space: SearchSpace, state: SweepState) -> SweepPlotData:
    metric, sign = sweep.objective.get_metric_and_sign(sweep.metrics)
    points: list[TrialPoint] = []
    ranks: dict[tuple[float, ...], int] = {}  # by sort key without its tie-break, so ties share one
    for trial in sweep.leaderboard:
        rank = ranks.setdefault(trial.get_sort_key()[:-1], len(points))
        params = state.get_sampled_params(trial.number - 1)
        value = trial.metrics[metric] if trial.is_rankable else math.nan
        seconds = state.trials.elapsed_seconds.get(trial.number - 1, 0)
        is_finished = trial.status == "finished"
        points.append(TrialPoint(trial.number, rank, params, value, is_finished, seconds))
    ranked_params = [(point.rank, point.sampled_params) for point in points]
    importances = compute_importances(ranked_params, build_distributions(space))
    return SweepPlotData(points, space, metric, sign, importances)


def _plot_leaderboard(sweep: SweepResult, keys: list[str]) -> bytes:
    trials = sweep.leaderboard[:_MAX_LEADERBOARD_TRIALS]
    metric_names = select_summary_metrics(trials[0].metrics, sweep.objective)
    rows = [
        [
            str(trial.number),
            *(format_metric(name, trial.metrics.get(name, math.nan)) for name in metric_names),
            *(format_short_value(trial.params[key]) for key in keys),
            str(trial.epochs),
            trial.status,
        ]
        for trial in trials
    ]
    title = f"{sweep.name}: the best {len(trials)} of {len(sweep.trials):,} trials"
    return plot_table(title, ["trial", *metric_names, *keys, "epochs", "status"], rows)


def _plot_replicates(check: SeedCheck, values: ReplicateValues) -> bytes:
    intervals: dict[int, Any] = {c.number: astuple(c.score) for c in check.contenders if c.score}
    values_by_trial = {number: list(by_seed.values()) for number, by_seed in values.items()}
    return plot_seed_check(check.summary, check.metric, values_by_trial, intervals)
