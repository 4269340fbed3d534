"""Dynamic batching: concurrent requests share forward passes, which run one at a time."""

import asyncio
import timeit
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from orchestrator.data.batches import get_default_evaluation_batch_size
from orchestrator.inference.model import Model

# A faster batch runs on the event loop, because a thread handoff would double its latency.
_MAX_INLINE_SECONDS = 0.002

_QueuedChunk = tuple[np.ndarray, "asyncio.Future[np.ndarray]"]  # features, and their result


class DynamicBatcher:
    """Combines the queued requests into one batch, and never delays a request to fill a batch.

    Construct it on the event loop's thread. The constructor runs the network, which warms it up
    and raises if it is not a classifier.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._max_batch_size = get_default_evaluation_batch_size(model.preprocessing.shape)
        # In a user-defined network, one client's samples could change or fail another's.
        self._max_shared_size = 0 if model.code else self._max_batch_size
        self._queue: deque[_QueuedChunk] = deque()
        self._drain_task: asyncio.Task[None] | None = None
        # Use one torch thread on the event loop. The count is thread-local, but the last value set
        # also applies to new threads, so the executor's call restores the process's default.
        default_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        self._executor = ThreadPoolExecutor(1, "network")
        self._executor.submit(torch.set_num_threads, default_thread_count).result()
        self._executor.submit(model.predict_probabilities, self._make_zero_batch(1)).result()
        self._max_inline_size = self._measure_max_inline_size()

    async def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return the probabilities of `features`. Other requests can run between its batches."""
        results = []
        for start in range(0, len(features), self._max_batch_size):
            future = asyncio.get_running_loop().create_future()
            self._queue.append((features[start : start + self._max_batch_size], future))
            self._drain_task = self._drain_task or asyncio.create_task(self._drain_queue())
            results.append(await future)
        return np.concatenate(results)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def _drain_queue(self) -> None:
        while self._queue:
            chunks = self._dequeue_batch()
            try:
                rows = await self._run_batch(np.concatenate([features for features, _ in chunks]))
            except Exception as error:
                for _, future in chunks:
                    if not future.done():
                        future.set_exception(error)
                continue
            for features, future in chunks:
                if not future.done():  # A canceled request's future is done.
                    future.set_result(rows[: len(features)])
                rows = rows[len(features) :]
        self._drain_task = None

    def _dequeue_batch(self) -> list[_QueuedChunk]:
        chunks = [self._queue.popleft()]
        capacity = self._max_shared_size - len(chunks[0][0])
        while self._queue and (capacity := capacity - len(self._queue[0][0])) >= 0:
            chunks.append(self._queue.popleft())
        return chunks

    async def _run_batch(self, batch: np.ndarray) -> np.ndarray:
        if len(batch) <= self._max_inline_size:
            return self._model.predict_probabilities(batch)
        future = self._executor.submit(self._model.predict_probabilities, batch)
        return await asyncio.wrap_future(future)

    def _measure_max_inline_size(self) -> int:
        """Return the largest power-of-two batch size that runs in _MAX_INLINE_SECONDS, or 0."""
        inline_size = 0
        while (size := max(1, 2 * inline_size)) <= self._max_batch_size:
            run_batch = partial(self._model.predict_probabilities, self._make_zero_batch(size))
            if all(timeit.timeit(run_batch, number=1) > _MAX_INLINE_SECONDS for _ in range(3)):
                break
            inline_size = size
        return inline_size

    def _make_zero_batch(self, size: int) -> np.ndarray:
        return np.zeros((size, *self._model.preprocessing.shape), np.float32)
