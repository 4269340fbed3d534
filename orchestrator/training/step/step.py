"""The training step. The host only selects the next block of batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from orchestrator.spec.run import TrainSpec
from orchestrator.training.loss import TrainMetricAccumulator
from orchestrator.training.step.capture import (
    ReplayRunner,
    StepFunction,
    get_streams,
    run_concurrently,
)
from orchestrator.training.step.feed import BatchFeed
from orchestrator.training.step.learner import Learner


@dataclass(frozen=True)
class StepTimeline:
    """Maps the batches of a run to its optimizer steps and validations."""

    train: TrainSpec
    batches_per_epoch: int

    @property
    def batch_count(self) -> int:
        train = self.train
        return train.steps * train.accumulate if train.steps else train.epochs * self.period_length

    @property
    def step_count(self) -> int:
        return self.count_steps(self.batch_count)

    @property
    def period_length(self) -> int:
        """The number of batches between validations."""
        steps = self.train.steps_per_report
        return steps * self.train.accumulate if steps else self.batches_per_epoch

    def count_steps(self, batch_count: int) -> int:
        """Return the number of optimizer steps that the first `batch_count` batches complete."""
        period_count, remainder = divmod(batch_count, self.period_length)
        accumulate = self.train.accumulate
        return period_count * math.ceil(self.period_length / accumulate) + remainder // accumulate

    def is_update(self, batch_index: int) -> bool:
        """Return whether the batch at `batch_index` ends an optimizer step."""
        return self.count_steps(batch_index + 1) > self.count_steps(batch_index)


class TrainingStep:
    """Trains `learners` on the batches of `feed`, in blocks of up to `block_length` batches.

    Within an epoch nothing is copied to or from the device, unless the feed stages batches. On a
    GPU, the learners run on separate streams of one graph. They share one gather and one launch,
    whereas separate processes would be time-sliced.
    """

    def __init__(
        self,
        learners: list[Learner],
        feed: BatchFeed,
        timeline: StepTimeline,
        train_metrics: TrainMetricAccumulator,
        block_length: int,
        device: torch.device,
    ) -> None:
        self.runner: ReplayRunner | None = None
        self._learners, self._feed = learners, feed
        self._timeline, self._train_metrics = timeline, train_metrics
        self._block_length, self._device = block_length, device
        self._cursor = torch.zeros((), dtype=torch.int64, device=device)  # a position in the epoch
        self._epoch: int | None = None
        # The sizes of the batches whose metrics are still on the device, by position.
        self._unflushed_sizes: dict[int, int] = {}

    def run(self, batches: range, count_samples: Callable[[int], int] = int) -> None:
        """Train on `batches`. `count_samples` maps a batch size to its weight in the metrics."""
        batch_index, batches_per_epoch = batches.start, self._timeline.batches_per_epoch
        while batch_index < batches.stop:
            epoch, position = divmod(batch_index, batches_per_epoch)
            if epoch != self._epoch:
                self._load_epoch(epoch, position)
            batch_size = self._feed.stage_block(batch_index)
            length = self._choose_block_length(batch_index, batches.stop, batch_size)
            updates = self._get_updates(batch_index, length)
            function = partial(self.run_block, batch_size, updates)
            if not batch_size:  # none of its files was readable
                self._skip_batch(position, updates[0])
            elif self.runner:
                self.runner.run((batch_size, updates), function)
            else:
                function()
            sample_count = count_samples(batch_size)
            self._unflushed_sizes |= dict.fromkeys(range(position, position + length), sample_count)
            batch_index += length
            self._train_metrics.total_batch_count = batch_index

    def run_block(self, batch_size: int, updates: tuple[bool, ...]) -> None:
        """Train on the next `len(updates)` batches. This is the function that is captured."""
        positions = self._cursor + torch.arange(len(updates), device=self._device)
        block = self._feed.gather_block(positions, batch_size)
        functions: list[StepFunction] = [
            partial(learner.train_block, block, positions, updates) for learner in self._learners
        ]
        if len(functions) > 1 and self._device.type == "cuda":
            run_concurrently(functions, get_streams(self._device)[1:])
        else:
            for function in functions:
                function()
        self._cursor.add_(len(updates))

    def get_state_tensors(self) -> list[torch.Tensor]:
        tensors = [tensor for learner in self._learners for tensor in learner.get_state_tensors()]
        return [self._cursor, *tensors]

    def discard_gradients(self) -> None:
        for learner in self._learners:
            learner.clear_gradients()

    def flush_metrics(self) -> None:
        """Add the metrics on the device to the accumulator, which synchronizes with the device."""
        if self._unflushed_sizes:
            first = next(iter(self._unflushed_sizes))
            sizes = np.array([*self._unflushed_sizes.values()])
            rows = self._get_metrics()[first : first + len(sizes)].cpu().double().numpy()
            self._unflushed_sizes.clear()
            self._train_metrics.add_batches(rows[:, 0], rows[:, 1], sizes)

    def has_finite_member(self) -> torch.Tensor:
        """Return whether any member has only finite losses in this epoch, without synchronizing."""
        return self._get_metrics()[:, 0].isfinite().all(0).any()

    def close(self) -> None:
        self.runner = None
        self._feed.close()

    def _get_metrics(self) -> torch.Tensor:
        return torch.cat([learner.metrics for learner in self._learners], 2)

    def _load_epoch(self, epoch: int, position: int) -> None:
        self.flush_metrics()
        timeline, first = self._timeline, epoch * self._timeline.batches_per_epoch
        steps: Sequence[int] = range(first, first + timeline.batches_per_epoch)
        if timeline.train.accumulate > 1:
            steps = list(map(timeline.count_steps, steps))
        self._feed.load_epoch(epoch)
        for learner in self._learners:
            learner.load_epoch(steps, timeline.step_count)
        self._cursor.fill_(position)
        self._epoch = epoch

    def _choose_block_length(self, batch_index: int, stop: int, batch_size: int) -> int:
        batches_per_epoch = self._timeline.batches_per_epoch
        remaining_in_epoch = batches_per_epoch - batch_index % batches_per_epoch
        length = min(self._block_length, stop - batch_index, remaining_in_epoch)
        if length > 1 and self._feed.stage_block(batch_index + length - 1) != batch_size:
            length -= 1  # the epoch's last batch is smaller
        # Every other length would need a separate graph.
        return 1 if self.runner and length < self._block_length else length

    def _get_updates(self, batch_index: int, length: int) -> tuple[bool, ...]:
        if self._timeline.train.accumulate == 1:
            return (True,) * length
        return tuple(map(self._timeline.is_update, range(batch_index, batch_index + length)))

    def _skip_batch(self, position: int, is_update: bool) -> None:
        for learner in self._learners:
            learner.skip_batch(position, is_update)
        self._cursor.add_(1)
