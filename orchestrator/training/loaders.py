"""Builds the training and evaluation loaders that Lightning iterates, from prepared data."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import nn

from orchestrator.data.batch_factory import create_batch_source, create_evaluation_batches
from orchestrator.data.batches import (
    UNSHARDED,
    ArrayBatchSource,
    Batch,
    BatchPlan,
    BatchSource,
    Normalizer,
    choose_evaluation_batch_size,
    iter_training_batches,
)
from orchestrator.data.manifest import PreparedData, SkippedFile
from orchestrator.data.tiers import SplitFeatures, open_split
from orchestrator.inference.device import count_usable_threads
from orchestrator.models.build import get_lightning_package, has_batch_norm
from orchestrator.spec.data import DataSpec, Split
from orchestrator.spec.run import RunSpec
from orchestrator.training.ddp.communicator import Communicator, DistributedCommunicator
from orchestrator.training.loss import build_class_weights


class PreparedDataLoaders:
    """Creates this rank's batches on `device`. Each unreadable file is passed to `on_skipped`."""

    def __init__(
        self,
        spec: RunSpec,
        data: PreparedData,
        network: nn.Module,
        device: torch.device,
        on_skipped: Callable[[SkippedFile], object],
        communicator: Communicator,
    ) -> None:
        assert isinstance(spec.data, DataSpec)
        self.manifest = data.manifest
        self._data_spec, self._train_spec = spec.data, spec.train
        self._data, self._on_skipped, self._communicator = data, on_skipped, communicator
        self._normalizer = Normalizer(self.manifest.preprocessing, device)
        self._thread_count = count_usable_threads()  # the cores allocated to this worker
        self._is_user_module = get_lightning_package(type(network)) is not None
        self._is_distributed = isinstance(communicator, DistributedCommunicator)
        self._skip_count = 0
        sample_count = self.manifest.get_sample_count("train")
        self.batch_plan = BatchPlan(
            sample_count,
            min(spec.data.batch_size, sample_count),
            spec.data.augment,
            spec.seed,
            avoid_single_sample=has_batch_norm(network),
            shard=communicator.shard,
        )

    def build_train_loader(self, get_epoch: Callable[[], int]) -> Iterable[Batch | None]:
        """Return a loader whose every iteration yields the batches of epoch `get_epoch()`."""
        length = self.batch_plan.batches_per_epoch
        # Under train.steps, use one long epoch so that no gradient accumulation is cut short.
        # A user's LightningModule keeps real epochs, because its hooks may depend on them.
        if self._train_spec.steps and not self._is_user_module:
            length = self._train_spec.steps * self._train_spec.accumulate

        def start_epoch() -> Iterator[Batch | None]:
            skip_count, self._skip_count = self._skip_count, 0
            batches = self.iter_batches(self.batch_plan.seed, get_epoch() * length + skip_count)
            return islice(batches, length - skip_count)

        return _EpochLoader(start_epoch, length)

    def build_evaluation_loader(self, split: Split, activation_count: int = 0) -> Iterable[Batch]:
        """Return the loader of `split`.

        `activation_count` limits the batch size. It is per sample, summed over the networks that
        run together, or 0 if unknown.
        """
        shape, device = self.manifest.preprocessing.shape, self._normalizer.device
        batch_size = choose_evaluation_batch_size(shape, device, activation_count)
        shard = UNSHARDED if self._is_user_module else self._communicator.shard
        features, labels = self._open_split(split)
        return create_evaluation_batches(features, labels, self._normalizer, shard, batch_size)

    def skip_batches(self, batch_count: int) -> None:
        """Make the train loader omit the first `batch_count` batches of its next epoch."""
        self._skip_count = batch_count

    def get_resident_samples(self) -> ArrayBatchSource | None:
        """Return the training samples if the step can gather whole batches on its device."""
        source = self._batch_source
        if self._is_distributed or type(source) is not ArrayBatchSource:
            return None
        return source if source.labels.device.type == self._normalizer.device.type else None

    def iter_batches(self, seed: int, start_index: int) -> Generator[Batch | None]:
        """Yield the training batches from `start_index` on, across epochs.

        Yield None for a streamed batch that skipped files have made too small to train on.
        """
        plan, class_count = replace(self.batch_plan, seed=seed), len(self.manifest.classes)
        min_size = min(plan.batch_size, 2 if plan.avoid_single_sample else 1)
        batches = iter_training_batches(self._batch_source, plan, class_count, start_index)
        usable = (batch if batch[1].shape[0] >= min_size else None for batch in batches)
        return self._iter_weighted_shards(usable, start_index) if self._is_distributed else usable

    def _iter_weighted_shards(
        self, batches: Iterator[Batch | None], start_index: int
    ) -> Generator[Batch]:
        """Set the communicator's `loss_weight` before yielding each of `batches`.

        A rank with no samples must still take the step, so it gets a dummy batch of weight 0.
        """
        class_weights = None
        if not (self._is_user_module or self._data_spec.augment.mixes_samples):
            class_weights = build_class_weights(self._train_spec, self.manifest)
        needs_reduction = class_weights is not None or self.manifest.streamed_from
        for index, batch in enumerate(batches, start_index):
            local_weight = float(len(batch[1])) if batch else 0.0
            if batch and class_weights is not None:
                local_weight = class_weights[batch[1].cpu()].sum().item()
            if needs_reduction:
                global_weight = self._communicator.all_reduce_sum(np.array([local_weight]))[0]
            else:
                global_weight = self.batch_plan.get_batch_size(index)
            self._communicator.loss_weight = local_weight and local_weight / float(global_weight)
            yield batch or self._make_dummy_batch()

    def _make_dummy_batch(self) -> Batch:
        shape, device = self.manifest.preprocessing.shape, self._normalizer.device
        noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        labels = torch.arange(2, device=device)
        if self._data_spec.augment.mixes_samples:
            labels = nn.functional.one_hot(labels, len(self.manifest.classes)).float()
        return noise.to(device), labels

    @cached_property
    def _batch_source(self) -> BatchSource:
        return create_batch_source(*self._open_split("train"), self._normalizer)

    def _open_split(self, split: Split) -> tuple[SplitFeatures, np.ndarray]:
        return open_split(self._data, split, self._data_spec, self._on_skipped, self._thread_count)


@dataclass
class _EpochLoader[Item]:
    """A sized iterable that calls `start_epoch` lazily, when its first item is requested."""

    start_epoch: Callable[[], Iterator[Item]]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Item]:
        yield from self.start_epoch()
