"""Batch-wise accumulation of classification metrics, for validation, test and `evaluate`."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import numpy as np
import torch

from orchestrator.inference.results import Evaluation

MAX_MISCLASSIFICATIONS = 24


class EvaluationAccumulator:
    """Accumulates the confusion matrix, loss and top-5 count of one network or of a pack."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes = classes
        # Each list has one tensor per batch, whose first dimension is the network.
        self.confusion_indices: list[torch.Tensor] = []
        self.loss_sums: list[torch.Tensor] = []
        self.top5_counts: list[torch.Tensor] = []

    def add_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        """Add `logits` of shape (batch, classes), or (networks, batch, classes) for a pack."""
        logits = logits.reshape(-1, *logits.shape[-2:])
        targets = labels[:, None].expand(len(logits), -1, -1)
        self.confusion_indices.append(labels * len(self.classes) + logits.argmax(2))
        self.loss_sums.append(-logits.log_softmax(2).gather(2, targets).sum((1, 2)))
        target_ranks = (logits >= logits.gather(2, targets)).sum(2)  # Ties get the worst rank.
        self.top5_counts.append((target_ranks <= 5).sum(1))

    @classmethod
    def merge_on_cpu(cls, accumulators: Sequence[Self]) -> Self:
        """Return one accumulator with the batches of all `accumulators`, moved to the CPU."""
        merged = cls(accumulators[0].classes)
        for accumulator in accumulators:
            merged.confusion_indices += [tensor.cpu() for tensor in accumulator.confusion_indices]
            merged.loss_sums += [tensor.cpu() for tensor in accumulator.loss_sums]
            merged.top5_counts += [tensor.cpu() for tensor in accumulator.top5_counts]
        return merged

    def compute_evaluations(self) -> Iterator[Evaluation]:
        """Yield one evaluation per network."""
        class_count = len(self.classes)
        confusion_indices = torch.cat(self.confusion_indices, 1).cpu().numpy()
        loss_sums = torch.stack(self.loss_sums).cpu().double().sum(0).tolist()
        top5_counts = torch.stack(self.top5_counts).sum(0).tolist()
        for indices, loss_sum, top5_count in zip(
            confusion_indices, loss_sums, top5_counts, strict=True
        ):
            counts = np.bincount(indices, minlength=class_count**2)
            confusion, sample_count = counts.reshape(class_count, class_count), len(indices)
            yield Evaluation(
                self.classes, confusion, loss_sum / sample_count, top5_count / sample_count
            )

    def compute_evaluation(self) -> Evaluation:
        """Return the evaluation of the first network."""
        return next(self.compute_evaluations())


@dataclass(frozen=True)
class Misclassification:
    sample_index: int  # in evaluation order
    true_class: int
    predicted_class: int
    log_odds: float  # of the predicted class
    confidence: float
    inputs: np.ndarray  # the normalized network input


class MisclassificationTracker:
    """Keeps the misclassified samples with the highest confidence, in descending order."""

    def __init__(self) -> None:
        self.most_confident: list[Misclassification] = []
        self._sample_count = 0

    def add_batch(self, batch: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> None:
        predicted, confidences = logits.argmax(1), logits.softmax(1).amax(1)
        # Rank by log odds, because probabilities that round to 1 would tie.
        other_classes = logits.scatter(1, predicted[:, None], -math.inf).logsumexp(1)
        log_odds = (logits.amax(1) - other_classes).masked_fill(predicted == labels, -math.inf)
        is_full = len(self.most_confident) == MAX_MISCLASSIFICATIONS
        threshold = self.most_confident[-1].log_odds if is_full else -math.inf
        top = log_odds.topk(min(MAX_MISCLASSIFICATIONS, len(log_odds)))
        candidates = [
            Misclassification(
                self._sample_count + row,
                int(labels[row]),
                int(predicted[row]),
                float(log_odds[row]),
                float(confidences[row]),
                batch[row].cpu().numpy().copy(),
            )
            for row in top.indices[top.values > threshold].tolist()
        ]
        self.most_confident = heapq.nlargest(
            MAX_MISCLASSIFICATIONS, self.most_confident + candidates, key=attrgetter("log_odds")
        )
        self._sample_count += len(labels)
