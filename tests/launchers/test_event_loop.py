"""The background event loop, and `RayLauncher` on top of it."""

import asyncio
import signal
import threading
import time
from dataclasses import replace

import pytest

from orchestrator.launchers.event_loop import BackgroundEventLoop
from orchestrator.launchers.factory import open_launcher
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import JobResult, ValidationEvent
from support.fitting import build_job


class RecordingController:
    """Supplies `jobs` one at a time, and records their events and the calling threads."""

    is_stopping = False

    def __init__(self, jobs):
        self.jobs, self.events, self.threads = list(jobs), [], set()

    @property
    def is_exhausted(self):
        self.threads.add(threading.current_thread())
        return not self.jobs

    def get_next_pack(self):
        self.threads.add(threading.current_thread())
        return (self.jobs.pop(0),) if self.jobs else None

    def handle_events(self, events):
        self.threads.add(threading.current_thread())
        self.events += events.items()
        return {}


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_callbacks_run_in_order_on_calling_thread():
    loop, calls = BackgroundEventLoop(), []

    def record_call(index):
        calls.append((index, threading.current_thread()))
        return index * 2

    async def call_three_times():
        assert [loop.call_on_caller(record_call, index) for index in range(3)] == [0, 2, 4]

    loop.run(call_three_times())
    assert calls == [(index, threading.current_thread()) for index in range(3)]


def test_coroutine_exception_propagates():
    async def fail():
        raise ValueError("in the coroutine")

    with pytest.raises(ValueError, match="in the coroutine"):
        BackgroundEventLoop().run(fail())


def test_callback_exception_propagates_after_cleanup():
    loop, cleanups = BackgroundEventLoop(), []

    async def call_failing_function():
        try:
            loop.call_on_caller(int, "not a number")
        finally:
            cleanups.append("done")

    with pytest.raises(ValueError, match="not a number"):
        loop.run(call_failing_function())
    assert cleanups == ["done"]


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_cancels_waiting_coroutine():
    loop, cleanups = BackgroundEventLoop(), []
    calling_thread, threads_before = threading.get_ident(), set(threading.enumerate())

    async def interrupt_and_wait():
        try:
            await asyncio.sleep(0.1)
            signal.pthread_kill(calling_thread, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cleanups.append("done")

    with pytest.raises(KeyboardInterrupt):
        loop.run(interrupt_and_wait())
    assert cleanups == ["done"]
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.usefixtures("default_sigint_handler")
def test_repeated_keyboard_interrupt_waits_for_blocking_call_and_cleanup():
    calling_thread, cleanups = threading.get_ident(), []

    async def interrupt_during_blocking_call():
        try:
            for _ in range(3):
                time.sleep(0.2)  # Blocks the loop, as `ray.put` of a large dataset does.
                signal.pthread_kill(calling_thread, signal.SIGINT)
            time.sleep(0.2)
            await asyncio.Event().wait()
        finally:
            cleanups.append("done")

    with pytest.raises(KeyboardInterrupt):
        BackgroundEventLoop().run(interrupt_during_blocking_call())
    assert cleanups == ["done"]


@pytest.mark.ray
def test_ray_launcher_runs_inside_running_event_loop():
    """Call the launcher as a Jupyter cell does."""
    job = build_job("train.epochs=3", "compute.address=local", "compute.device=cpu")
    controller = RecordingController(replace(job, number=number) for number in range(2))

    async def run_cell():
        with open_launcher(job.spec, ProgressReporter()) as launcher:
            launcher.run(controller)

    asyncio.run(run_cell())
    assert controller.threads == {threading.current_thread()}
    assert [
        (number, event.status if isinstance(event, JobResult) else event.epoch)
        for number, event in controller.events
        if isinstance(event, ValidationEvent | JobResult)
    ] == [(number, value) for number in range(2) for value in (1, 2, 3, "finished")]
