"""Batch order, sharding and normalization, and the batches of in-memory arrays.

Order, augmentation and dropout are functions of the seed and the batch index, so any batch can be
reproduced without replaying earlier ones. No Python code runs per sample.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol

import numpy as np
import torch

from orchestrator.data.augmentation import augment_batch, sample_augmentation
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.prefetch import prefetch_arrays
from orchestrator.spec.data import AugmentSpec

Batch = tuple[torch.Tensor, torch.Tensor]
# A rank's features and labels, with the index of each sample in the global batch.
IndexedBatch = tuple[torch.Tensor, torch.Tensor, np.ndarray]

# Small batches are gathered and normalized many at a time, in blocks that fit in the CPU cache.
VALUES_PER_BLOCK = 2**18
_MIN_EVALUATION_BATCH_SIZE, _MAX_EVALUATION_BATCH_SIZE = 16, 1024
# A GPU needs large batches to be saturated. This bounds inputs and activations at 1 GB in fp32.
_GPU_VALUES_PER_EVALUATION_BATCH, _MAX_GPU_EVALUATION_BATCH_SIZE = 2**28, 2**14
_MAX_GPU_MEMORY_FRACTION = 1 / 4  # of the free memory, for one split
_ORDER_STREAM, _AUGMENTATION_STREAM, _DECODING_STREAM, _DROPOUT_STREAM = range(4)  # RNG streams


@dataclass(frozen=True)
class Shard:
    """One rank's part of a partition of samples, in which no sample is dropped or repeated."""

    rank: int = 0
    world_size: int = 1

    def get_range(self, count: int, min_count: int = 1) -> range:
        """Return this rank's contiguous indices among `count` samples.

        If there are too few samples for each rank to get `min_count`, the last ranks get none.
        """
        active_ranks = max(1, min(self.world_size, count // min_count))
        if self.rank >= active_ranks:
            return range(0)
        size, remainder = divmod(count, active_ranks)
        start = self.rank * size + min(self.rank, remainder)
        return range(start, start + size + (self.rank < remainder))


UNSHARDED = Shard()


class Normalizer:
    """A callable that normalizes raw features on `device`, so that only uint8 is transferred."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        per_channel = (-1,) + (1,) * (len(preprocessing.shape) - 1)
        self.device = device
        self.mean = torch.tensor(preprocessing.mean, device=device).view(per_channel)
        self.std = torch.tensor(preprocessing.std, device=device).view(per_channel)

    def __call__(self, raw: torch.Tensor) -> torch.Tensor:
        return raw.to(self.device).to(torch.float32, copy=True).sub_(self.mean).div_(self.std)


@dataclass(frozen=True)
class BatchPlan:
    """The samples and random parameters of each training batch. Batch indices span all epochs."""

    sample_count: int
    batch_size: int
    augmentation: AugmentSpec
    seed: int
    # Batch norm cannot train on one sample. This drops a last batch of one, and gives no rank one.
    avoid_single_sample: bool = False
    shard: Shard = UNSHARDED

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self._samples_per_epoch / self.batch_size)

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        """Return the shuffled sample indices of `epoch`."""
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
        return rng.permutation(self.sample_count)[: self._samples_per_epoch]

    def get_batch_size(self, batch_index: int) -> int:
        """Return the global size of batch `batch_index`, over all ranks."""
        start = batch_index % self.batches_per_epoch * self.batch_size
        return min(self.batch_size, self._samples_per_epoch - start)

    def get_rank_range(self, batch_size: int) -> range:
        """Return the indices that this rank trains on in a global batch of `batch_size`."""
        return self.shard.get_range(batch_size, 1 + self.avoid_single_sample)

    def get_load_indices(self, batch_size: int) -> np.ndarray:
        """Return the indices that this rank loads from a global batch of `batch_size`.

        With mixup or cutmix, they start with the sample that the rank's first one is mixed with.
        """
        indices = self.get_rank_range(batch_size)
        needs_predecessor = self.augmentation.mixes_samples and 0 < len(indices) < batch_size
        return np.arange(indices.start - needs_predecessor, indices.stop) % batch_size

    def create_decoding_rng(self, batch_index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, _DECODING_STREAM, batch_index])

    def sample_augmentation(
        self, batch_index: int, spec: AugmentSpec, image_shape: Sequence[int]
    ) -> np.ndarray:
        """Return the augmentation parameters of every image in the global batch `batch_index`."""
        rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM, batch_index])
        return sample_augmentation(spec, rng, self.get_batch_size(batch_index), image_shape)

    def sample_dropout_keys(self, epoch: int, key_count: int) -> np.ndarray:
        """Return an integer below `key_count` for each position in the order of `epoch`."""
        rng = np.random.default_rng([self.seed, _DROPOUT_STREAM, epoch])
        return rng.integers(0, key_count, self._samples_per_epoch)

    @property
    def _samples_per_epoch(self) -> int:
        drops_last = self.avoid_single_sample and self.sample_count % self.batch_size == 1
        return self.sample_count - drops_last


class BatchSource(Protocol):
    """A training split that can be read in the order of a `BatchPlan`."""

    def get_remaining_augmentation(self, augmentation: AugmentSpec) -> AugmentSpec:
        """Return the part of `augmentation` that `iter_epoch` does not apply."""

    def iter_epoch(self, plan: BatchPlan, epoch: int, start_batch: int) -> Iterator[IndexedBatch]:
        """Yield this rank's shard of each batch from `start_batch`, normalized on the device."""


class ArrayBatchSource:
    """A `BatchSource` for decoded arrays."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, normalizer: Normalizer) -> None:
        self.features, self.labels = _to_tensors(features, labels, normalizer.device)
        self.normalizer = normalizer

    def get_remaining_augmentation(self, augmentation: AugmentSpec) -> AugmentSpec:
        return augmentation

    def iter_epoch(self, plan: BatchPlan, epoch: int, start_batch: int) -> Iterator[IndexedBatch]:
        size = plan.batch_size
        order = plan.get_epoch_order(epoch)[start_batch * size :]
        full_count = len(order) // size * size
        for batches in (order[:full_count].reshape(-1, size), order[full_count:].reshape(1, -1)):
            if batches.size:
                indices = plan.get_load_indices(batches.shape[1])
                yield from self._gather_batches(batches[:, indices], indices)

    def _gather_batches(self, batches: np.ndarray, indices: np.ndarray) -> Iterator[IndexedBatch]:
        """Yield a batch for each row of sample indices in `batches`."""
        per_block = VALUES_PER_BLOCK // (self.features[0].numel() * max(1, len(indices)))
        blocks = torch.from_numpy(batches).to(self.labels.device).split(max(1, per_block))
        gathered = ((self.features.index_select(0, b.flatten()), self.labels[b]) for b in blocks)
        for raw, labels in _move_to_device(gathered, self.labels.device, self.normalizer.device):
            features = self.normalizer(raw).unflatten(0, labels.shape)
            yield from zip(features, labels, repeat(indices))


class ArrayEvaluationBatches:
    """Every sample once, in order and without augmentation. Empty arrays give one empty batch."""

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        normalizer: Normalizer,
        batch_size: int | None = None,
    ) -> None:
        self.features, self.labels = _to_tensors(features, labels, normalizer.device)
        self.normalizer = normalizer
        self.batch_size = batch_size or get_default_evaluation_batch_size(features.shape[1:])

    def __len__(self) -> int:
        return max(1, math.ceil(len(self.labels) / self.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        size = self.batch_size
        batches = zip(self.features.split(size), self.labels.split(size), strict=True)
        for raw, labels in _move_to_device(batches, self.labels.device, self.normalizer.device):
            yield self.normalizer(raw), labels


def iter_training_batches(
    source: BatchSource, plan: BatchPlan, class_count: int, start_batch: int = 0
) -> Iterator[Batch]:
    """Yield shuffled, augmented batches indefinitely, from the batch index `start_batch`.

    The shards of all ranks concatenate to exactly the batch that a single rank would get.
    """
    spec = source.get_remaining_augmentation(plan.augmentation)
    is_augmented = spec.is_enabled
    batch_index = start_batch
    while True:
        epoch, batch_in_epoch = divmod(batch_index, plan.batches_per_epoch)
        for features, labels, indices in source.iter_epoch(plan, epoch, batch_in_epoch):
            if is_augmented and len(labels):
                sampled = plan.sample_augmentation(batch_index, spec, features.shape[1:])[indices]
                parameters = torch.from_numpy(sampled).to(features.device, non_blocking=True)
                features, labels = augment_batch(features, labels, class_count, spec, parameters)
                # Drop another rank's sample, which was loaded only for mixing.
                if indices[0] not in plan.get_rank_range(plan.get_batch_size(batch_index)):
                    features, labels = features[1:], labels[1:]
            yield features, labels
            batch_index += 1


def get_default_evaluation_batch_size(shape: tuple[int, ...]) -> int:
    """Return a batch size that keeps samples of `shape` in the CPU cache."""
    size = VALUES_PER_BLOCK // math.prod(shape)
    return min(_MAX_EVALUATION_BATCH_SIZE, max(_MIN_EVALUATION_BATCH_SIZE, size))


def choose_evaluation_batch_size(
    shape: tuple[int, ...], device: torch.device, activation_count: int
) -> int:
    """Return a batch size for `device`. `activation_count` is per sample, or 0 if unknown."""
    if device.type != "cuda" or not activation_count:
        return get_default_evaluation_batch_size(shape)
    size = _GPU_VALUES_PER_EVALUATION_BATCH // (math.prod(shape) + activation_count)
    return min(_MAX_GPU_EVALUATION_BATCH_SIZE, max(_MIN_EVALUATION_BATCH_SIZE, size))


def _move_to_device(
    batches: Iterable[Batch], source: torch.device, destination: torch.device
) -> Iterable[tuple[torch.Tensor, ...]]:
    """Prefetch `batches` from the device `source`, unless they are on `destination` already."""
    return batches if source.type == destination.type else prefetch_arrays(batches, destination)


def _to_tensors(features: np.ndarray, labels: np.ndarray, device: torch.device) -> Batch:
    """Copy the arrays to a CUDA `device` if they are small enough, or wrap them without a copy."""
    if device.type != "cuda" or (
        features.nbytes > _MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    ):
        device = torch.device("cpu")
    return torch.from_numpy(features).to(device), torch.from_numpy(labels).to(device)
