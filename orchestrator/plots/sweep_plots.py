"""Plots of a sweep: optimization history, importances, parallel coordinates and replicates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator, PercentFormatter

from orchestrator.config.overrides import format_short_value
from orchestrator.plots.figures import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    add_axes,
    create_figure,
    format_metric_axis,
    render_png,
    truncate_text,
)
from orchestrator.spec.objective import clamp_to_metric_range, format_metric
from orchestrator.spec.space import ChoiceDimension, IntervalDimension, Params, SearchSpace

MeanInterval = tuple[float, float, float]  # The mean, and its interval's low and high bounds.
_MAX_PLOTTED_KEYS = 10
_MAX_TRIAL_LINES = 400
_MAX_AXIS_TICKS = 8


@dataclass(frozen=True)
class TrialPoint:
    """The values of one trial that the plots use."""

    number: int
    rank: int  # 0 for the best trial.
    sampled_params: Params  # A choice is represented by its index.
    value: float  # NaN if the trial has no result.
    is_complete: bool  # Neither pruned nor interrupted.
    elapsed_seconds: float  # From the start of the sweep to the end of the trial.


@dataclass(frozen=True)
class SweepPlotData:
    """The input of the plots of a search."""

    trials: Sequence[TrialPoint]  # Best first.
    space: SearchSpace
    metric: str
    sign: int  # 1 to maximize, -1 to minimize.
    importances: Mapping[str, float]

    @property
    def plotted_keys(self) -> list[str]:
        """The swept keys that fit in a plot, by descending importance if that is known."""
        return list(self.importances or self.space)[:_MAX_PLOTTED_KEYS]

    @property
    def value_range(self) -> tuple[float, float]:
        """The worst and best value to plot, without outliers that would compress the scale."""
        values = [trial.value for trial in self.trials if math.isfinite(trial.value)]
        scores = self.sign * np.array(values)
        best, typical = scores.max(), np.quantile(scores, 0.4)
        outlier_limit = best - 8 * (best - typical) if best > typical else -math.inf
        worst = max(scores.min(), outlier_limit)
        return self.sign * (worst if worst < best else best - 0.01), self.sign * best


def plot_optimization_history(data: SweepPlotData) -> bytes:
    """Plot each trial's value and the best so far, against time and against trial number."""
    best_trial = data.trials[0]
    title = (
        f"Trial {best_trial.number} of {len(data.trials):,} reached {data.metric} "
        f"{format_metric(data.metric, best_trial.value)}"
    )
    figure = create_figure(title, 10, 4.2)
    seconds = np.array([trial.elapsed_seconds for trial in data.trials])
    time_unit, seconds_per_unit = ("minutes", 60) if seconds.max() > 300 else ("seconds", 1)
    numbers = np.array([trial.number for trial in data.trials])
    scores = data.sign * np.array([trial.value for trial in data.trials])
    for x_values, label, left in (
        (seconds / seconds_per_unit, f"elapsed {time_unit}", 0),
        (numbers, "trial", 5),
    ):
        axes = add_axes(figure, left + 0.8, 0.55, 5.2 - left)
        order = np.argsort(x_values, kind="stable")
        best_so_far = data.sign * np.fmax.accumulate(scores[order])
        axes.step(x_values[order], best_so_far, where="post", color=ORANGE, label="best so far")
        _scatter_trials(axes, x_values, data)
        axes.set_xlabel(label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_values is numbers))
    figure.legend(*axes.get_legend_handles_labels(), loc=(0.07, 0.83), ncols=5)
    return render_png(figure)


def plot_importances(data: SweepPlotData) -> bytes:
    """Plot each key's importance, and the trials' values against the most important key."""
    figure, keys = create_figure("Hyperparameter importance", 10, 4.2), data.plotted_keys
    labels = [truncate_text(key, 26) for key in keys]
    bar_axes = add_axes(figure, 0.3 + 0.085 * max(map(len, labels)), 0.55, 5.6)
    bars = bar_axes.barh(range(len(keys)), [data.importances[key] for key in keys], 0.6, color=BLUE)
    bar_axes.bar_label(bars, fmt="{:.0%}", padding=3)
    bar_axes.set_yticks(range(len(keys)), labels)
    bar_axes.set(title="Importance", xlim=(0, 1.12), ylim=(max(len(keys), 4) - 0.5, -0.5))
    bar_axes.set_xticks([0, 0.5, 1])
    bar_axes.xaxis.set_major_formatter(PercentFormatter(1))

    axes, dimension = add_axes(figure, 5.5, 0.55, 0.3), data.space[keys[0]]
    sampled_values = [trial.sampled_params[keys[0]] for trial in data.trials]
    _scatter_trials(axes, _normalize_values(sampled_values, dimension), data)
    axes.set_xticks(*zip(*_compute_ticks(dimension, 5, 12), strict=True))
    title = f"{data.metric} against the most important setting"
    axes.set(title=title, xlabel=labels[0], xlim=(-0.05, 1.05))
    return render_png(figure)


def plot_parallel_coordinates(data: SweepPlotData) -> bytes:
    """Plot a line for each trial, or for an even sample of many, across keys and the metric."""
    keys, (worst, best) = data.plotted_keys, data.value_range
    trials = data.trials[:: math.ceil(len(data.trials) / _MAX_TRIAL_LINES)]
    subject = "One line per trial" if len(trials) == len(data.trials) else "A sample of the trials"
    title = f"{subject}: darker is better, the best is orange"
    figure = create_figure(title, max(8, 1.7 * len(keys) + 2), 5)
    axes = add_axes(figure, 0.2, 0.2, 0.2)
    scores = np.nan_to_num([(trial.value - worst) / (best - worst) for trial in trials]).clip(0, 1)
    y_values = [
        _normalize_values([trial.sampled_params[key] for trial in trials], data.space[key])
        for key in keys
    ]
    x_values = np.broadcast_to(np.arange(len(keys) + 1), (len(trials), len(keys) + 1))
    lines = np.stack([x_values, np.transpose([*y_values, scores])], 2)
    shades = [1 - 0.85 * trial.rank / len(data.trials) for trial in trials]
    colors = colormaps["Blues"](shades, 0.75)
    axes.add_collection(LineCollection(list(lines[::-1]), colors=colors[::-1], linewidths=1))
    axes.plot(*lines[0].T, color=ORANGE, linewidth=2.5)

    metric_ticks = [
        (y, format_metric(data.metric, worst + y * (best - worst))) for y in (0.0, 0.5, 1.0)
    ]
    if not all(data.sign * trial.value >= data.sign * worst for trial in trials):
        metric_ticks[0] = 0, f"{metric_ticks[0][1]}\nor worse"
    key_ticks = {key: _compute_ticks(data.space[key], _MAX_AXIS_TICKS, 16) for key in keys}
    label_box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    for x, (name, ticks) in enumerate([*key_ticks.items(), (data.metric, metric_ticks)]):
        axes.plot([x] * 2, [0, 1], color=GRAY, linewidth=1)
        axes.text(x, 1.06, truncate_text(name, 20), ha="center", weight="bold", size=9)
        for y, label in ticks:
            axes.text(x + 0.02, y, label, size=8.5, va="center", bbox=label_box)
    axes.set(xlim=(-0.1 * len(keys) - 0.1, 1.08 * len(keys) + 0.15), ylim=(-0.04, 1.04))
    axes.set_axis_off()
    return render_png(figure)


def plot_seed_check(
    title: str, metric: str, values: Mapping[int, list[float]], means: Mapping[int, MeanInterval]
) -> bytes:
    """Plot the replicates' `values` and `means`, both keyed by trial number, best trial first."""
    figure = create_figure(title, 10, 1.8 + 0.5 * len(values))
    axes = add_axes(figure, 1.5, 0.55, 0.4)
    for row, (number, seed_values) in enumerate(values.items()):
        axes.plot(seed_values, [row + 0.2] * len(seed_values), ".", color=GRAY, markersize=8)
        if number in means:
            mean, *bounds = clamp_to_metric_range(metric, means[number])
            axes.plot(bounds, [row] * 2, color=BLUE if row else ORANGE, linewidth=2)
            axes.plot(mean, row, "o", color=BLUE if row else ORANGE)
    labels = [f"trial {number}\n{len(values[number])} results" for number in values]
    axes.set_yticks(range(len(values)), labels)
    axes.set(xlabel=metric, ylim=(len(values) - 0.4, -0.5))
    axes.set_title("Each new seed in gray, and their mean with its 95% interval", size=9)
    max_value = max(max(seed_values, default=0) for seed_values in values.values())
    format_metric_axis(axes.xaxis, metric, max_value)
    return render_png(figure)


def _scatter_trials(axes: Axes, x_values: np.ndarray, data: SweepPlotData) -> None:
    """Plot each trial's value. A missing or out-of-range value is a cross at the worst edge."""
    worst, best = data.value_range
    margin = 0.06 * (best - worst)
    values = np.array([trial.value for trial in data.trials])
    is_complete = np.array([trial.is_complete for trial in data.trials])
    is_in_range = data.sign * values >= data.sign * worst
    values = np.where(is_in_range, values, worst - margin)
    for mask, marker, color, label in (
        (~is_complete & is_in_range, ".", GRAY, "stopped early"),
        (is_complete & is_in_range, ".", BLUE, "finished"),
        (~is_in_range, "x", RED, "no result, or outlier"),
        (np.arange(len(values)) == 0, "o", ORANGE, "best trial"),
    ):
        if mask.any():
            axes.plot(x_values[mask], values[mask], marker, color=color, label=label)
    axes.set_ylim(*sorted((worst - 2 * margin, best + margin)))
    format_metric_axis(axes.yaxis, data.metric, max(worst, best))


def _normalize_values(
    sampled_values: Sequence[float], dimension: ChoiceDimension | IntervalDimension
) -> np.ndarray:
    """Map `sampled_values` of `dimension` to axis positions between 0 and 1."""
    if isinstance(dimension, ChoiceDimension):
        return np.asarray((np.array(sampled_values) + 0.5) / len(dimension.values))
    values = np.array([dimension.low, dimension.high, *sampled_values], float)
    low, high, *scaled_values = np.log(values) if dimension.log else values
    return np.asarray((np.array(scaled_values) - low) / (high - low or 1))


def _compute_ticks(
    dimension: ChoiceDimension | IntervalDimension, max_choices: int, max_label_length: int
) -> list[tuple[float, str]]:
    """Return the position and label of each tick on the axis of `dimension`."""
    if isinstance(dimension, ChoiceDimension):
        choices = dimension.values
        indices = range(0, len(choices), math.ceil(len(choices) / max_choices))
        labels = [
            truncate_text(format_short_value(choices[index]), max_label_length) for index in indices
        ]
        return list(zip(_normalize_values(indices, dimension), labels, strict=True))
    low, high = dimension.low, dimension.high
    values = np.linspace(low, high, 5)
    if dimension.log:  # One tick per decade, if the interval spans 2 to 6 decades.
        values = np.geomspace(low, high, int(np.clip(round(math.log10(high / low)), 2, 6)) + 1)
    values = np.unique(values.round()) if isinstance(low, int) else values
    for digits in range(3, 12):  # Use the fewest digits that keep the labels distinct.
        labels = [f"{float(f'{value:.{digits}g}'):.12g}" for value in values]
        if len(set(labels)) == len(labels):
            break
    return list(zip(_normalize_values(values.tolist(), dimension), labels, strict=True))
