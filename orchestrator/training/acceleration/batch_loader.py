"""A DataLoader that fetches whole batches, with the order and RNG consumption of the original."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset, default_collate

from orchestrator.training.acceleration.gathering import fetch_batch, supports_gathering
from orchestrator.training.lightning_compat import wrap_method


def enable_batch_fetching(strategy: Any) -> None:
    """Make `strategy` give Lightning a `BatchLoader` in place of each eligible DataLoader."""

    def process_and_replace(process_dataloader: Callable[[Any], Any], loader: Any) -> object:
        # Check first, because `detach_dataloader_workers` sets a `worker_init_fn`.
        is_eligible = type(loader) is DataLoader and _is_eligible(loader)
        loader = process_dataloader(loader)
        return BatchLoader.from_loader(loader) if is_eligible else loader

    wrap_method(strategy, "process_dataloader", lambda method: partial(process_and_replace, method))


class BatchLoader(DataLoader[Any]):
    """A view that shares the attributes of the user's loader, so a hook may change either one."""

    __slots__ = ("_has_iterated",)
    _has_iterated: bool

    @classmethod
    def from_loader(cls, loader: DataLoader[Any]) -> "BatchLoader":
        view = object.__new__(cls)
        view.__dict__ = loader.__dict__
        view._has_iterated = False
        return view

    def __iter__(self) -> Any:
        if self.collate_fn is not default_collate:
            return super().__iter__()
        assert self.batch_sampler is not None
        index_batches = iter(self.batch_sampler)
        # Every iterator draws a seed for its workers; persistent workers draw only the first time.
        if not (self.persistent_workers and self._has_iterated):
            iter(DataLoader(torch.empty(0), generator=self.generator))  # type: ignore[arg-type]
        self._has_iterated = True
        # With workers the sampler runs ahead, which changes when it draws its random numbers.
        prefetch_count = self.num_workers * (self.prefetch_factor or 0)
        return self._iter_batches(index_batches, deque(islice(index_batches, prefetch_count)))

    def _iter_batches(self, index_batches: Iterator[Any], prefetched: deque[Any]) -> Iterator[Any]:
        should_pin = self.pin_memory and torch.cuda.is_available()
        while True:
            prefetched.extend(islice(index_batches, 1))
            if not prefetched:
                return
            batch = fetch_batch(self.dataset, prefetched.popleft())
            if should_pin:
                batch = apply_to_collection(batch, torch.Tensor, torch.Tensor.pin_memory)
            yield batch


def _is_eligible(loader: DataLoader[Any]) -> bool:
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return False
    # A `worker_init_fn` may change the dataset. A loader with workers also starts its sampler
    # twice, which has no effect only if the sampler is a generator.
    is_lazy = inspect.isgeneratorfunction(type(loader.batch_sampler).__iter__)
    if loader.num_workers and (loader.worker_init_fn is not None or not is_lazy):
        return False
    return loader.collate_fn is default_collate and supports_gathering(loader.dataset)
