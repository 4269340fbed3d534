"""Supplies the step with batches, which are gathered on the device or staged there by the host."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch

from orchestrator.data.augmentation import PARAMETER_COUNT, augment_batch
from orchestrator.data.batches import ArrayBatchSource, Batch, BatchPlan
from orchestrator.training.step.dropout import KEY_COUNT

BatchIterator = Generator[Batch | None]


class BatchBlock(NamedTuple):
    """Consecutive batches of one size. The first three dimensions are step, seed and sample."""

    features: torch.Tensor
    labels: torch.Tensor
    dropout_keys: torch.Tensor | None


class BatchFeed(Protocol):
    """A source of batch blocks."""

    def load_epoch(self, epoch: int) -> None:
        """Upload the tables that the batches of `epoch` need."""

    def stage_block(self, batch_index: int) -> int:
        """Prepare the block that starts at `batch_index`, and return its batch size."""

    def gather_block(self, positions: torch.Tensor, batch_size: int) -> BatchBlock:
        """Return the staged block by capturable operations. `positions` index the epoch."""

    def close(self) -> None:
        """Stop any prefetch threads."""


class DeviceFeed:
    """A feed for samples in device memory.

    An epoch's order, dropout keys and augmentation parameters are uploaded at its start.
    """

    def __init__(
        self,
        source: ArrayBatchSource,
        batch_plan: BatchPlan,
        seeds: Sequence[int],
        class_count: int,
        has_dropout: bool,
    ) -> None:
        self._source, self._class_count = source, class_count
        self._batch_plans = [replace(batch_plan, seed=seed) for seed in seeds]
        self._augmentation = batch_plan.augmentation
        shape = batch_plan.batches_per_epoch, len(seeds), batch_plan.batch_size
        device = source.labels.device
        self._rows = torch.zeros(shape, dtype=torch.int64, device=device)
        self._keys = torch.zeros_like(self._rows) if has_dropout else None
        self._parameters: torch.Tensor | None = None
        if self._augmentation.is_enabled:
            self._parameters = torch.zeros(*shape, PARAMETER_COUNT, device=device)

    def load_epoch(self, epoch: int) -> None:
        self._upload(self._rows, lambda plan: plan.get_epoch_order(epoch))
        if self._keys is not None:
            self._upload(self._keys, lambda plan: plan.sample_dropout_keys(epoch, KEY_COUNT))
        if self._parameters is not None:
            self._upload(self._parameters, lambda plan: self._sample_augmentation(plan, epoch))

    def stage_block(self, batch_index: int) -> int:
        return self._batch_plans[0].get_batch_size(batch_index)

    def gather_block(self, positions: torch.Tensor, batch_size: int) -> BatchBlock:
        def select_batches(table: torch.Tensor) -> torch.Tensor:
            return table.index_select(0, positions)[:, :, :batch_size]

        source, rows = self._source, select_batches(self._rows)
        features = source.normalizer(source.features.index_select(0, rows.flatten()))
        labels = source.labels.index_select(0, rows.flatten())
        if self._parameters is not None:
            parameters = select_batches(self._parameters).flatten(0, 2)
            features, labels = augment_batch(
                features, labels, self._class_count, self._augmentation, parameters, batch_size
            )
        keys = None if self._keys is None else select_batches(self._keys)
        return BatchBlock(features.unflatten(0, rows.shape), labels.unflatten(0, rows.shape), keys)

    def close(self) -> None:
        """Do nothing, because this feed has no threads."""

    def _sample_augmentation(self, batch_plan: BatchPlan, epoch: int) -> np.ndarray:
        start, shape = epoch * batch_plan.batches_per_epoch, self._source.features.shape
        parameters = [
            batch_plan.sample_augmentation(batch_index, self._augmentation, shape)
            for batch_index in range(start, start + batch_plan.batches_per_epoch)
        ]
        return np.concatenate(parameters)

    def _upload(self, table: torch.Tensor, get_values: Callable[[BatchPlan], np.ndarray]) -> None:
        """Fill `table` with each seed's per-sample values, and pad the last batch."""
        by_seed = [get_values(batch_plan) for batch_plan in self._batch_plans]
        batch_count, seed_count, batch_size, *value_shape = table.shape
        padded = np.zeros((seed_count, batch_count * batch_size, *value_shape), by_seed[0].dtype)
        padded[:, : len(by_seed[0])] = by_seed
        table.copy_(torch.from_numpy(padded).unflatten(1, (-1, batch_size)).transpose(0, 1))


class HostFeed:
    """A feed for streamed files, the shard of a DDP rank, or arrays too large for the device.

    A block is one batch, which is copied into tensors at the fixed addresses that a graph needs.
    """

    def __init__(
        self,
        iter_batches: Callable[[int, int], BatchIterator],
        batch_plan: BatchPlan,
        seeds: Sequence[int],
        has_dropout: bool,
    ) -> None:
        """Read from `iter_batches`, which takes a seed and the index of the first batch."""
        self._iter_batches, self._has_dropout = iter_batches, has_dropout
        self._batch_plans = [replace(batch_plan, seed=seed) for seed in seeds]
        self._iterators: list[BatchIterator] = []
        self._buffers: list[torch.Tensor] = []

    def load_epoch(self, epoch: int) -> None:
        """Do nothing, because the iterators continue across epochs."""

    def stage_block(self, batch_index: int) -> int:
        if not self._iterators:
            self._iterators = [
                self._iter_batches(plan.seed, batch_index) for plan in self._batch_plans
            ]
        batch_size = 0
        for index, batch_plan in enumerate(self._batch_plans):
            if (batch := next(self._iterators[index])) is None:
                return 0
            batch_size = len(batch[1])
            tensors = [*batch]
            if self._has_dropout:
                device = batch[1].device
                tensors.append(get_dropout_keys(batch_plan, batch_index, batch_size, device))
            if not self._buffers:
                # A rank with no samples gets a dummy batch of two.
                shape = 1, len(self._batch_plans), max(2, batch_plan.batch_size)
                self._buffers = [tensor.new_empty(*shape, *tensor.shape[1:]) for tensor in tensors]
            for buffer, tensor in zip(self._buffers, tensors, strict=True):
                buffer[0, index, :batch_size] = tensor
        return batch_size

    def gather_block(self, positions: torch.Tensor, batch_size: int) -> BatchBlock:
        features, labels, *keys = (buffer[:, :, :batch_size] for buffer in self._buffers)
        return BatchBlock(features, labels, keys[0] if keys else None)

    def close(self) -> None:
        for iterator in self._iterators:
            iterator.close()


def get_dropout_keys(
    batch_plan: BatchPlan, batch_index: int, sample_count: int, device: torch.device
) -> torch.Tensor:
    """Return the keys of this rank's first `sample_count` samples in batch `batch_index`."""
    epoch, position = divmod(batch_index, batch_plan.batches_per_epoch)
    rank_range = batch_plan.get_rank_range(batch_plan.get_batch_size(batch_index))
    start = position * batch_plan.batch_size + rank_range.start
    indices = range(start, start + sample_count)
    keys = _sample_epoch_keys(batch_plan, epoch).take(indices, mode="wrap")
    return torch.from_numpy(keys).to(device, non_blocking=True)


@lru_cache(maxsize=32)
def _sample_epoch_keys(batch_plan: BatchPlan, epoch: int) -> np.ndarray:
    return batch_plan.sample_dropout_keys(epoch, KEY_COUNT)
