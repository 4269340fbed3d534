"""Shards each batch of the user's DataLoader across the ranks, so its batch size stays global."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from orchestrator.training.ddp.communicator import Communicator

_BATCHES_PER_BROADCAST = 1000


class ShardedBatchSampler:
    """Yields this rank's shard of each batch of `batch_sampler`.

    Rank 0 samples the batches and broadcasts them, because the ranks' RNG states differ.
    """

    def __init__(self, batch_sampler: Any, communicator: Communicator, min_shard_size: int) -> None:
        # Lightning calls `set_epoch` on this attribute.
        self.sampler = getattr(batch_sampler, "sampler", batch_sampler)
        self.loss_weights: list[float] = []  # this rank's fraction of each batch of the epoch
        self._batch_sampler = batch_sampler
        self._communicator = communicator
        self._min_shard_size = min_shard_size

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        self.loss_weights = []
        shard = self._communicator.shard
        global_batches: Iterable[Any] = iter(self._batch_sampler if shard.rank == 0 else ())
        while batches := self._communicator.broadcast_object(
            [list(batch) for batch in islice(global_batches, _BATCHES_PER_BROADCAST)]
        ):
            for batch in batches:
                indices = shard.get_range(len(batch), self._min_shard_size)
                self.loss_weights.append(len(indices) / len(batch))
                # A rank with an empty shard must still take the step, so it gets a dummy batch.
                yield batch[indices.start : indices.stop] or batch[: self._min_shard_size]


def shard_batches(
    loader: object, communicator: Communicator, min_shard_size: int
) -> ShardedBatchSampler | None:
    """Install a `ShardedBatchSampler` in `loader`, and return it.

    Return None if `loader` has no batch sampler, or already uses a `DistributedSampler`.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    original = loader.batch_sampler
    if original is None or isinstance(getattr(original, "sampler", original), DistributedSampler):
        return None
    sharded = ShardedBatchSampler(original, communicator, min_shard_size)
    # DataLoader rejects this assignment, and a subclass cannot be reconstructed in general.
    vars(loader)["batch_sampler"] = sharded
    return sharded


def disable_sharding(loader: object) -> None:
    """Make any `DistributedSampler` of `loader` yield every sample exactly once."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(sampler := getattr(owner, "sampler", None), DistributedSampler):
            size = len(cast(Sized, sampler.dataset))
            vars(sampler).update(rank=0, num_replicas=1, num_samples=size, total_size=size)
