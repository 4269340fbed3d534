"""The Ray actor that trains one pack after another, so that torch is imported only once."""

import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import ray

from orchestrator.protocol import EventBatch, JobResult, Pack, StopReason, ValidationEvent
from orchestrator.startup import enable_fast_startup
from orchestrator.storage.local import (
    build_directory_atomically,
    get_home_directory,
    translate_os_errors,
)
from orchestrator.training import import_training_stack

if TYPE_CHECKING:
    from orchestrator.training.ddp.communicator import Communicator

_POLL_TIMEOUT_SECONDS = 1

type PackResults = dict[int, JobResult]  # Keyed by job number.


class PollResult(NamedTuple):
    """The events since the previous poll, and the pack's results once `fit` has returned."""

    event_batches: list[EventBatch]
    results: PackResults | None


class _FitFinished(NamedTuple):
    results: PackResults


def merge_stop_reasons(
    current: Mapping[int, StopReason], new: Mapping[int, StopReason]
) -> dict[int, StopReason]:
    """Return `current` updated with `new`, except that a pruned job stays pruned."""
    return {**current, **{job: new[job] for job in new if current.get(job) != "pruned"}}


class TrainingWorker:
    """Runs `fit` on a dedicated thread, so that the actor can serve the driver's polls."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        enable_fast_startup()
        self._executor = ThreadPoolExecutor(1)
        self._outbox: queue.SimpleQueue[EventBatch | _FitFinished] = queue.SimpleQueue()
        self._communicator: Communicator | None = None
        self._rungs: frozenset[int] = frozenset()
        self._stop_reasons: dict[int, StopReason] = {}
        # At a rung, the training thread blocks until the next poll brings the pruning decision.
        self._rung_decision = threading.Semaphore(0)
        self._awaits_rung_decision = False

    def warm_up(self) -> str:
        """Import the training stack, and return the ID of this worker's node."""
        import_training_stack()
        return ray.get_runtime_context().get_node_id()

    def join_process_group(self, connect: "Callable[[], Communicator]") -> None:
        """Call `connect` on the training thread, because the current CUDA device is per thread."""
        self._communicator = self._executor.submit(connect).result()

    def has_data(self, directory: Path) -> bool:
        return _resolve_data_directory(directory).exists()

    def receive_data(self, directory: Path, files: "dict[str, ray.ObjectRef[np.ndarray]]") -> None:
        """Write `files`, the contents of the driver's cache `directory`, to this node's cache."""

        def write_files(staging_directory: Path) -> None:
            for name, content in files.items():
                ray.get(content).tofile(staging_directory / name)

        local_directory = _resolve_data_directory(directory)
        with translate_os_errors("write", local_directory):
            build_directory_atomically(local_directory, write_files)

    def start_pack(self, pack: Pack) -> PollResult:
        """Start training `pack`, and return its first events."""
        data, code = pack[0].data, pack[0].code
        self._rungs, self._stop_reasons = pack[0].rungs, {}
        if data is not None:
            data = replace(data, directory=_resolve_data_directory(data.directory))
            pack = tuple(replace(job, data=data) for job in pack)
        if code is not None and code.working_directory.is_dir():
            os.chdir(code.working_directory)  # User code may open files by relative paths.
        self._executor.submit(self._train_pack, pack)
        return self.poll_events({})

    def poll_events(self, stop_reasons: dict[int, StopReason]) -> PollResult:
        """Apply `stop_reasons`, the driver's reply to the previous poll, and return new events."""
        self._stop_reasons = merge_stop_reasons(self._stop_reasons, stop_reasons)
        if self._awaits_rung_decision:
            self._rung_decision.release()
        items = []
        with suppress(queue.Empty):
            items.append(self._outbox.get(timeout=_POLL_TIMEOUT_SECONDS))
            while True:
                items.append(self._outbox.get_nowait())
        event_batches = [item for item in items if not isinstance(item, _FitFinished)]
        self._awaits_rung_decision = any(map(self._is_rung, event_batches))
        results = next((item.results for item in items if isinstance(item, _FitFinished)), None)
        return PollResult(event_batches, results)

    def _train_pack(self, pack: Pack) -> None:
        from orchestrator.training.fit import fit

        try:
            results = fit(pack, self._send_events, self._communicator)
        except Exception as error:  # The driver waits for a result.
            results = {job.number: JobResult.from_exception(error) for job in pack}
        if self._communicator and self._communicator.shard.rank:  # Rank 0 sends the same bundle.
            results = {job: result for job, result in results.items() if result.status == "failed"}
        self._outbox.put(_FitFinished(results))

    def _send_events(self, events: EventBatch) -> dict[int, StopReason]:
        self._outbox.put(events)
        if self._is_rung(events):
            self._rung_decision.acquire()
        return {job: self._stop_reasons[job] for job in events if job in self._stop_reasons}

    def _is_rung(self, events: EventBatch) -> bool:
        first_event = next(iter(events.values()), None)  # A pack's jobs validate together.
        return isinstance(first_event, ValidationEvent) and first_event.number in self._rungs


def _resolve_data_directory(driver_directory: Path) -> Path:
    """Return `driver_directory` if this node can see it, or else its path in this node's cache."""
    if driver_directory.exists():
        return driver_directory
    return get_home_directory() / "cache" / driver_directory.name
