"""The classification loss, and the accumulator of training loss and accuracy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from orchestrator.data.manifest import Manifest
from orchestrator.errors import ConfigError
from orchestrator.formatting import suggest_name
from orchestrator.spec.run import TrainSpec
from orchestrator.training.ddp.communicator import Communicator

LOSS_SPIKE_FACTOR = 4  # a batch's loss is a spike above this multiple of the first batch's loss
_MIN_INITIAL_LOSS = 0.5  # so that a low first loss does not turn ordinary losses into spikes
_NO_SPIKE = 2**62  # larger than any batch index; stored in checkpoints


class ClassificationLoss(nn.Module):
    """Cross-entropy for one network, or for each member of a stack."""

    weight: torch.Tensor | None

    def __init__(self, spec: TrainSpec, manifest: Manifest) -> None:
        super().__init__()
        self.register_buffer("weight", build_class_weights(spec, manifest))
        self._smoothing = spec.label_smoothing

    def compute(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the mean loss over the batch. A stack's members may share `labels`."""
        logits, is_mixed = logits.float(), labels.is_floating_point()
        if logits.ndim == 2 and self.weight is None:
            return functional.cross_entropy(logits, labels, label_smoothing=self._smoothing)
        # torch's weighted mean with label smoothing would synchronize with the device.
        labels = labels.expand(logits.shape if is_mixed else logits.shape[:-1])
        # Put classes before samples, because softmax over a short last dimension is slow.
        arguments = (logits.movedim(-1, 1), labels.movedim(-1, 1) if is_mixed else labels)
        losses = functional.cross_entropy(
            *arguments, self.weight, reduction="none", label_smoothing=self._smoothing
        )
        if is_mixed or self.weight is None:
            return losses.mean(-1)
        return losses.sum(-1) / self.weight[labels].sum(-1)

    @staticmethod
    def count_correct(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Count the correct predictions in a batch. A mixed label counts as its largest class."""
        class_indices = labels.argmax(-1) if labels.is_floating_point() else labels
        return (logits.argmax(-1) == class_indices).sum(-1)


def build_class_weights(spec: TrainSpec, manifest: Manifest) -> torch.Tensor | None:
    """Return the weight of each class in `manifest`, or None if train.class_weights is unset."""
    if spec.class_weights is None:
        return None
    if spec.class_weights == "balanced":
        counts = torch.tensor(manifest.class_counts["train"]).clamp(min=1)
        return counts.sum() / (len(counts) * counts)
    for name in spec.class_weights.keys() - set(manifest.classes):
        hint = suggest_name(name, manifest.classes)
        raise ConfigError(f"train.class_weights names {name}, which is not a class. {hint}")
    return torch.tensor([spec.class_weights.get(name, 1.0) for name in manifest.classes])


class IntervalMetrics(NamedTuple):
    """One network's training metrics since the last validation."""

    metrics: dict[str, float]
    spike_index: int | None  # the first batch with a loss spike, counted from that validation


class TrainMetricAccumulator:
    """Accumulates loss and accuracy since the last validation, for each network of a pack."""

    def __init__(self, communicator: Communicator, member_count: int) -> None:
        self._communicator, self._member_count = communicator, member_count
        self.total_batch_count = 0  # since the start of training; the caller increments it
        self._initial_losses: np.ndarray | None = None
        self.reset()

    def reset(self) -> None:
        """Start a new interval."""
        self.sample_count = self.batch_count = 0
        self._loss_sums = np.zeros(self._member_count)
        self._correct_counts = np.zeros(self._member_count, int)
        self._spike_indices = np.full(self._member_count, _NO_SPIKE)

    @property
    def has_only_nonfinite_losses(self) -> bool:
        return not np.isfinite(self._loss_sums).any()

    def add_batches(self, losses: np.ndarray, correct: np.ndarray, sizes: np.ndarray) -> None:
        """Add `losses` and `correct`, which have a row per batch and a column per network.

        Batches of size 0 are ignored. Under DDP, each rank passes the sizes and counts of its
        shards, and their contribution to the loss of the global batch.
        """
        losses, correct = (np.where(sizes[:, None] > 0, values, 0) for values in (losses, correct))
        if self._communicator.shard.world_size > 1:
            sums = self._communicator.all_reduce_sum(np.column_stack([losses, correct, sizes]))
            losses, correct, sizes = sums[:, :1], sums[:, 1:2], sums[:, 2]
        losses, sizes = losses[sizes > 0], sizes[sizes > 0]
        if not len(sizes):
            return
        if self._initial_losses is None:
            self._initial_losses = np.maximum(losses[0], _MIN_INITIAL_LOSS)
        is_spike = losses > LOSS_SPIKE_FACTOR * self._initial_losses
        spike_indices = np.where(is_spike.any(0), self.batch_count + is_spike.argmax(0), _NO_SPIKE)
        self._spike_indices = np.minimum(self._spike_indices, spike_indices)
        # Sum sequentially, so that the early flush before a checkpoint does not change rounding.
        weighted = losses * sizes[:, None]
        weighted[0] += self._loss_sums
        self._loss_sums = weighted.cumsum(0)[-1]
        self._correct_counts = self._correct_counts + correct.sum(0).astype(int)
        self.sample_count += int(sizes.sum())
        self.batch_count += len(sizes)

    def select_members(self, rows: list[int]) -> None:
        """Keep only the networks at `rows`, in that order."""
        self._member_count = len(rows)
        if self._initial_losses is not None:
            self._initial_losses = self._initial_losses[rows]
        self._loss_sums, self._correct_counts = self._loss_sums[rows], self._correct_counts[rows]
        self._spike_indices = self._spike_indices[rows]

    def compute_interval_metrics(self) -> list[IntervalMetrics]:
        losses = (self._loss_sums / self.sample_count).tolist()
        accuracies = (self._correct_counts / self.sample_count).tolist()
        spike_indices = [None if i == _NO_SPIKE else i for i in self._spike_indices.tolist()]
        return [
            IntervalMetrics({"train_loss": loss, "train_acc": accuracy}, spike_index)
            for loss, accuracy, spike_index in zip(losses, accuracies, spike_indices, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        arrays = self._initial_losses, self._loss_sums, self._correct_counts, self._spike_indices
        return {
            "counts": (self.total_batch_count, self.sample_count, self.batch_count),
            "columns": [None if array is None else array.tolist() for array in arrays],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total_batch_count, self.sample_count, self.batch_count = state["counts"]
        initial_losses, *columns = state["columns"]
        self._initial_losses = initial_losses and np.array(initial_losses)
        # Version 1 stored a single value for all members until their first batch.
        arrays = (np.resize(values, len(initial_losses or values)) for values in columns)
        self._loss_sums, self._correct_counts, self._spike_indices = arrays
