"""The objective: the metric that selects the best epoch and trial, and its direction."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

ObjectiveMode = Literal["auto", "min", "max"]
# The common names for each built-in metric.
_METRIC_PATTERNS = {
    "val_acc": r"val(id|idation)?[_/ .-]acc(uracy)?",
    "val_loss": r"val(id|idation)?[_/ .-]loss",
    "train_loss": r"(train(ing)?[_/ .-])?loss",
}
_MODE_KEYWORDS: dict[ObjectiveMode, set[str]] = {
    "min": {"loss", "err", "error", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl"},
    "max": {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "dice", "r2"},
}


def find_metric(name: str, logged_names: Iterable[str]) -> str | None:
    """Return the name in `logged_names` that matches `name`, such as val/loss for val_loss."""
    names = list(logged_names)
    if name in names:
        return name
    pattern = _METRIC_PATTERNS.get(name, re.escape(name))
    return next((other for other in names if re.fullmatch(pattern, other, re.IGNORECASE)), None)


def infer_mode(name: str) -> ObjectiveMode | None:
    """Return min or max from the words in the metric `name`, or None if they are ambiguous."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    modes = [mode for mode, keywords in _MODE_KEYWORDS.items() if words & keywords]
    return modes[0] if len(modes) == 1 else None


@dataclass(frozen=True)
class Objective:
    """The settings train.monitor and train.mode, either of which may be `auto`."""

    monitor: str
    mode: ObjectiveMode

    def find_monitored_metric(self, logged_names: Iterable[str]) -> str | None:
        """Return the monitored metric in `logged_names`, or None if it is missing or ambiguous."""
        names = list(logged_names)
        if self.monitor != "auto":
            return find_metric(self.monitor, names)
        if standard_name := find_metric("val_acc", names) or find_metric("val_loss", names):
            return standard_name
        if not (val_names := [name for name in names if name.lower().startswith("val")]):
            return find_metric("train_loss", names)
        return val_names[0] if len(val_names) == 1 and infer_mode(val_names[0]) else None

    def compute_rank_key(self, metrics: dict[str, float]) -> tuple[float, ...]:
        """Return a sort key where higher is better. Validation loss and accuracy break ties."""
        name, sign, loss, accuracy = _resolve_objective(self, tuple(metrics))
        value = sign * metrics[name]
        return value, -metrics[loss] if loss else 0, metrics[accuracy] if accuracy else 0

    def get_metric_and_sign(self, metrics: dict[str, float]) -> tuple[str, int]:
        """Return the monitored metric's name, with 1 if it is maximized or -1 if minimized."""
        return _resolve_objective(self, tuple(metrics))[:2]

    def is_reached(self, target: float, metrics: dict[str, float]) -> bool:
        name, sign = self.get_metric_and_sign(metrics)
        return sign * metrics[name] >= sign * target


def select_summary_metrics(
    metrics: dict[str, float], objective: Objective, max_count: int = 2
) -> list[str]:
    """Return up to `max_count` metric names: the monitored one, then other validation metrics."""
    names = [
        objective.find_monitored_metric(metrics),
        *(name for name in metrics if name.startswith("val")),
    ]
    return [name for name in dict.fromkeys(names) if name][:max_count]


def clamp_to_metric_range(name: str, estimate: Sequence[float]) -> list[float]:
    """Clamp `estimate`, a mean and its interval bounds, to [0, 1] if `name` is an accuracy."""
    is_fraction = name.endswith("acc") and 0 <= estimate[0] <= 1
    return [min(1.0, max(0.0, value)) if is_fraction else value for value in estimate]


def format_metric(name: str, value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:.2%}" if name.endswith("acc") and 0 <= value <= 1 else f"{value:.4g}"


@lru_cache
def _resolve_objective(
    objective: Objective, logged_names: tuple[str, ...]
) -> tuple[str, int, str | None, str | None]:
    """Return the monitored name, its sign, and the validation loss and accuracy names.

    The result is cached because a sweep needs it at every validation of every trial.
    """
    name = objective.find_monitored_metric(logged_names)
    assert name is not None
    mode = infer_mode(name) if objective.mode == "auto" else objective.mode
    tie_breakers = find_metric("val_loss", logged_names), find_metric("val_acc", logged_names)
    return name, 1 if mode == "max" else -1, *tie_breakers
