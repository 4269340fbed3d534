"""Tests the prefetch thread with fake CUDA streams, and with real ones on a GPU."""

import threading
from contextlib import nullcontext
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.data import prefetch as prefetch_module
from orchestrator.data.prefetch import pause_prefetching, prefetch, prefetch_arrays

CUDA = torch.device("cuda")
SLEEP_CYCLES = 20_000_000  # about 10 ms of GPU time
TIMEOUT_SECONDS = 30


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replace streams and events, so that the threading runs without a GPU."""
    state = SimpleNamespace(waited_events=[], consumer_finished=threading.Event())
    state.consumer_finished.set()
    stream = SimpleNamespace(device=torch.device("cuda", 0), wait_event=state.waited_events.append)
    event = SimpleNamespace(synchronize=lambda: state.consumer_finished.wait(TIMEOUT_SECONDS))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(prefetch_module, "_get_side_stream", lambda index: None)
    monkeypatch.setattr(prefetch_module, "record_event", lambda device: event)
    return state


def test_cpu_prefetch_shares_memory_and_is_lazy():
    array, numbers = np.arange(4, dtype=np.uint8), count()
    batches = prefetch_arrays(((array,) for _ in numbers), torch.device("cpu"))
    assert np.shares_memory(next(batches)[0].numpy(), array)
    assert next(numbers) == 1


def test_transfer_runs_in_background_and_errors_keep_their_position(fake_cuda):
    def transfer(number):
        if number == 5:
            raise ValueError("item 5")
        return number, threading.current_thread()

    batches = prefetch(range(9), transfer, CUDA)
    numbers, threads = zip(*islice(batches, 5), strict=True)
    assert numbers == (0, 1, 2, 3, 4)
    assert threading.current_thread() not in threads
    assert len(fake_cuda.waited_events) == 5
    with pytest.raises(ValueError, match="item 5"):
        next(batches)


def test_transfer_waits_for_consumer_stream_beyond_depth(fake_cuda):
    fake_cuda.consumer_finished.clear()
    transferred = []
    batches = prefetch(range(6), lambda number: (transferred.append(number),), CUDA, depth=2)
    assert len(list(islice(batches, 2))) == 2
    assert transferred == [0, 1]
    fake_cuda.consumer_finished.set()
    assert len(list(batches)) == 4


def test_closing_while_paused_releases_the_source(fake_cuda):
    source_closed = threading.Event()

    def generate_numbers():
        try:
            yield from count()
        finally:
            source_closed.set()

    batches = prefetch(generate_numbers(), lambda number: (number,), CUDA)
    next(batches)
    with pause_prefetching():
        batches.close()
    assert source_closed.wait(TIMEOUT_SECONDS)


@pytest.mark.gpu
def test_slow_consumer_gets_intact_batches_in_bounded_memory():
    size, batch_count = 2**22, 40
    host_batches = ((np.full(size, n, np.uint8), torch.tensor([n])) for n in range(batch_count))
    matches = []
    with torch.cuda.stream(torch.cuda.Stream()):
        reserved_before = torch.cuda.memory_reserved()
        for values, number in prefetch_arrays(host_batches, CUDA):
            torch.cuda._sleep(SLEEP_CYCLES)
            matches.append((values.min() == number) & (values.max() == number))
        assert torch.cat(matches).tolist() == [True] * batch_count
    assert torch.cuda.memory_reserved() - reserved_before < size * batch_count / 2


@pytest.mark.gpu
def test_graph_capture_succeeds_between_prefetched_batches():
    batches = prefetch_arrays(((np.full(8, n, np.float32),) for n in range(10)), CUDA)
    static_input, total = next(batches)[0].clone(), torch.zeros(8, device=CUDA)
    graph = torch.cuda.CUDAGraph()
    with pause_prefetching(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total += static_input
    for (values,) in batches:
        static_input.copy_(values)
        graph.replay()
    assert total.tolist() == [45] * 8
