"""Moves batches to a CUDA device ahead of their use, on a background thread and a side stream."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

HostArray = np.ndarray | torch.Tensor

# One batch in use, one queued behind it, and one being transferred.
_DEFAULT_DEPTH = 3
_side_stream_lock = threading.RLock()


def prefetch_arrays(
    batches: Iterable[Iterable[HostArray]], device: torch.device
) -> Generator[tuple[torch.Tensor, ...]]:
    """Yield each tuple of host arrays in `batches` as tensors on `device`. See `prefetch`."""
    return prefetch(batches, lambda batch: tuple(upload(array, device) for array in batch), device)


def prefetch[Item, Result: tuple[Any, ...]](
    items: Iterable[Item],
    transfer: Callable[[Item], Result],
    device: torch.device,
    depth: int = _DEFAULT_DEPTH,
) -> Generator[Result]:
    """Yield `transfer(item)` for each of `items`, ready for use on the current stream.

    On CUDA, a background thread iterates `items` and calls `transfer` on a side stream. The
    consumer's stream waits for the tensors in each result on the device, not on the host. At most
    `depth` results exist that the consumer's stream has not finished with. An exception is raised
    in place of the item that caused it. On other devices this is `map(transfer, items)`.
    """
    if device.type != "cuda":
        yield from map(transfer, items)
        return
    # A new thread starts on device 0, whichever device is current in this one.
    device = torch.cuda.current_stream(device).device
    iterator = iter(items)

    def transfer_next(consumed: torch.cuda.Event | None) -> tuple[Result, torch.cuda.Event] | None:
        for item in iterator:
            if consumed:  # bounds the memory if the consumer only enqueues work
                consumed.synchronize()
            with use_side_stream(device):
                return transfer(item), record_event(device)
        return None

    executor = ThreadPoolExecutor(1, "prefetch", torch.cuda.set_device, (device,))
    try:
        pending = deque(executor.submit(transfer_next, None) for _ in range(depth))
        while produced := pending.popleft().result():
            result, ready = produced
            stream = torch.cuda.current_stream(device)
            stream.wait_event(ready)
            for value in result:
                if isinstance(value, torch.Tensor):
                    value.record_stream(stream)
            yield result
            pending.append(executor.submit(transfer_next, record_event(device)))
    finally:
        # Waiting could deadlock: garbage collection may close this inside `pause_prefetching`.
        executor.shutdown(wait=False, cancel_futures=True)


def upload(array: HostArray, device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` on the current stream, without blocking the host on CUDA."""
    if device.type != "cuda":
        return torch.as_tensor(array, device=device)
    source = np.asarray(array)
    dtype = torch.from_numpy(np.empty(0, source.dtype)).dtype
    pinned = torch.empty(source.shape, dtype=dtype, pin_memory=True)
    # Tensor.pin_memory would start a team of OpenMP threads that compete with the decoders.
    np.copyto(pinned.numpy(), source)
    return pinned.to(device, non_blocking=True)


def record_event(device: torch.device) -> torch.cuda.Event:
    """Record an event on the current stream. Waiting for it sleeps instead of spinning."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


@contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Make the side stream of `device` current. Block while prefetching is paused."""
    with _side_stream_lock:
        index = torch.cuda.current_stream(device).device.index
        with torch.cuda.stream(_get_side_stream(index)):
            yield


@contextmanager
def pause_prefetching() -> Iterator[None]:
    """Stop all prefetch threads from launching or allocating. Do not fetch a batch inside.

    Wrap CUDA graph capture in this. `capture_error_mode="thread_local"` is not sufficient, because
    nvJPEG synchronizes a stream from the same pool as capture streams, and allocates device memory.
    """
    with _side_stream_lock:
        yield


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per device, because the allocator reuses memory only within a stream.

    High priority keeps its short kernels from queueing behind a training step.
    """
    return torch.cuda.Stream(device_index, priority=-1)
