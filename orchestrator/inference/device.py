"""Device selection, the CPU thread count, and OpenMP's wait policy under CPU contention."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from orchestrator.errors import ConfigError

_SAMPLE_INTERVAL_SECONDS = 0.25
# The load, in cores, that other processes may put on torch's cores before spinning is throttled.
_CONTENTION_TOLERANCE_CORES = 0.3


def list_available_devices() -> list[str]:
    """Return the available device types, in order of preference."""
    accelerators = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [*(name for name, is_available in accelerators.items() if is_available), "cpu"]


def choose_device(requested: str) -> torch.device:
    """Resolve `requested`, a value of `compute.device`. Raise ConfigError if it is unavailable."""
    available = list_available_devices()
    if requested != "auto" and requested not in available:
        raise ConfigError(
            f"compute.device={requested}, but this machine has only {' and '.join(available)}. "
            "Use compute.device=auto."
        )
    return torch.device(available[0] if requested == "auto" else requested)


def count_usable_threads() -> int:
    """Return torch's thread count, limited by the CPU affinity and the container's CPU quota."""
    from loky import cpu_count

    return min(torch.get_num_threads(), int(cpu_count()))


@contextmanager
def yield_cores_under_contention() -> Iterator[None]:
    """Make idle OpenMP threads sleep instead of spin while other processes need the cores.

    A thread that spins on a descheduled thread wastes its time slice, which can slow a step 50x,
    whereas sleeping slows a step by 25% on an idle machine. The thread count stays the same,
    because it affects rounding and results must not depend on the machine's load.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or _load_gomp_parallel() is None:
        yield
        return
    stop_event = threading.Event()
    monitor = threading.Thread(target=_monitor_load, args=(thread_count, stop_event), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()


def is_contended(external_load: float, thread_count: int, core_count: int) -> bool:
    """Return whether `external_load`, in cores, leaves too few cores for `thread_count` threads."""
    return external_load > max(0, core_count - thread_count) + _CONTENTION_TOLERANCE_CORES


def _monitor_load(thread_count: int, stop_event: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    with ExitStack() as throttle:
        is_throttled, is_busy = False, True  # Assume contention until the first sample.
        previous = _sample_external_cpu_time(cores)
        while True:
            if is_busy and not is_throttled:
                throttle.enter_context(_throttle_spinning(len(cores) - thread_count))
            elif not is_busy:
                throttle.close()
            is_throttled = is_busy
            if stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
                return
            current = _sample_external_cpu_time(cores)
            external_load = (current[1] - previous[1]) / (current[0] - previous[0])
            is_busy, previous = is_contended(external_load, thread_count, len(cores)), current


def _sample_external_cpu_time(cores: set[int]) -> tuple[float, float]:
    """Return the monotonic time, and the CPU seconds that other processes have used on `cores`."""
    import psutil

    by_core = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    busy_seconds = sum(times.user + times.nice + times.system + times.steal for times in by_core)
    return time.monotonic(), busy_seconds - time.process_time()


@contextmanager
def _throttle_spinning(spare_core_count: int) -> Iterator[None]:
    """Keep a second, idle OpenMP team alive, larger than `spare_core_count`.

    libgomp reads OMP_WAIT_POLICY only when it loads, but it hardly spins while it has more threads
    than there are cores (see GOMP_SPINCOUNT in its manual). A team exits with its parent thread.
    """
    gomp_parallel, stop_event = _load_gomp_parallel(), threading.Event()
    assert gomp_parallel is not None

    def hold_team() -> None:
        gomp_parallel(ctypes.CDLL(None).getpid, None, max(0, spare_core_count) + 2, 0)
        stop_event.wait()

    team_thread = threading.Thread(target=hold_team, daemon=True)
    team_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        team_thread.join()


@cache
def _load_gomp_parallel() -> Callable[..., object] | None:
    """Return GOMP_parallel from torch's libgomp, or None if the user has set a wait policy."""
    if sys.platform != "linux" or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        return None
    try:
        # The library is already loaded, and symbol lookup also searches its dependencies.
        return getattr(ctypes.CDLL("libtorch_cpu.so"), "GOMP_parallel", None)
    except OSError:
        return None
