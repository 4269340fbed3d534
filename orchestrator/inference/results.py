"""The results of `evaluate` and `predict`, with their JSON and CSV forms. Imports no torch."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

_NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+(\.[0-9]+)?")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class ClassScore:
    """The metrics of one class. `support` is its number of true samples."""

    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class Evaluation:
    """A classifier's metrics on labeled data."""

    classes: tuple[str, ...]
    confusion: np.ndarray  # indexed by [true class, predicted class]
    loss: float  # mean cross-entropy
    top5_accuracy: float

    @property
    def correct(self) -> int:
        return int(self.confusion.trace())

    @property
    def total(self) -> int:
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        return self.correct / self.total

    @property
    def per_class(self) -> dict[str, ClassScore]:
        """The metrics by class name. A ratio whose denominator is zero is 0."""
        counts = self.confusion.diagonal(), self.confusion.sum(0), self.confusion.sum(1)
        return {
            name: ClassScore(
                precision=true_positives / max(predicted_count, 1),
                recall=true_positives / max(support, 1),
                f1=2 * true_positives / max(predicted_count + support, 1),
                support=support,
            )
            for name, (true_positives, predicted_count, support) in zip(
                self.classes, np.transpose(counts).tolist(), strict=True
            )
        }

    def to_metrics(self, split: str, top5: bool) -> dict[str, float]:
        """Return the loss, the accuracy and, if `top5`, the top-5 accuracy, prefixed by `split`."""
        metrics = {f"{split}_loss": self.loss, f"{split}_acc": self.accuracy}
        return metrics | ({f"{split}_top5_acc": self.top5_accuracy} if top5 else {})

    def to_json(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "top5_accuracy": self.top5_accuracy,
            "loss": self.loss,
            "correct": self.correct,
            "total": self.total,
            "classes": list(self.classes),
            "confusion": self.confusion.tolist(),
            "per_class": {name: asdict(score) for name, score in self.per_class.items()},
        }


@dataclass(frozen=True)
class Prediction:
    """The most probable class of one sample, and the probability of each class."""

    input: str  # a path, FILE:ROW, or the index of an in-memory sample
    label: str
    probabilities: dict[str, float]


def get_probability_columns(classes: Iterable[str]) -> list[str]:
    return [f"probability_{name}" for name in classes]


def format_predictions_csv(predictions: Sequence[Prediction], classes: Sequence[str]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["input", "label", *get_probability_columns(classes)])
    for prediction in predictions:
        names = map(_escape_formula, (prediction.input, prediction.label))
        probabilities = (f"{value:.6g}" for value in prediction.probabilities.values())
        writer.writerow([*names, *probabilities])
    return buffer.getvalue()


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it (CSV injection)."""
    has_formula_prefix = cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    is_formula = has_formula_prefix and not _NEGATIVE_NUMBER_PATTERN.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
