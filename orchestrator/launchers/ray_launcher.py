"""The launcher that trains packs concurrently on Ray workers, and retries them from checkpoints.

Each unit of concurrency is a slot: an asyncio task that owns one `WorkerGroup` at a time.
"""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.errors import ClusterError, StorageError
from orchestrator.formatting import pluralize
from orchestrator.launchers.autoscaling import (
    DEFAULT_WAIT_MINUTES,
    acquire_resources,
    get_max_pending_groups,
    read_autoscaler_error,
)
from orchestrator.launchers.base import JobController
from orchestrator.launchers.event_loop import BackgroundEventLoop
from orchestrator.launchers.pack_attempt import PackAttempt, PendingPack
from orchestrator.launchers.ray_compat import get_draining_nodes
from orchestrator.launchers.ray_session import get_node_resources
from orchestrator.launchers.resources import (
    ResourceAllocation,
    count_schedulable_groups,
    describe_request,
)
from orchestrator.launchers.worker_group import WorkerGroup
from orchestrator.progress import DeduplicatingReporter, ProgressReporter
from orchestrator.protocol import (
    EventBatch,
    JobResult,
    Pack,
    StopReason,
    format_out_of_memory_hint,
)
from orchestrator.spec.run import ComputeSpec

_STOP_POLL_INTERVAL_SECONDS = 0.2
_CLUSTER_POLL_INTERVAL_SECONDS = 1
_STARTUP_GRACE_SECONDS = 60  # For a group that has resources, and needs only to start.


def create_ray_launcher(
    compute: ComputeSpec, max_concurrency: int, is_private: bool, reporter: ProgressReporter
) -> "RayLauncher":
    """Acquire resources for up to `max_concurrency` packs in the open Ray session."""
    allocation = acquire_resources(compute, max_concurrency, is_private, reporter)
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(allocation.threads))
    if is_private:
        environment["HOME"] = str(Path.home())  # A private instance runs with a temporary HOME.
    return RayLauncher(allocation, compute, environment, reporter, _DataSender())


@dataclass
class RayLauncher:
    """Trains packs on Ray worker groups, which exist only during `run`."""

    allocation: ResourceAllocation
    compute: ComputeSpec
    environment: dict[str, str]
    reporter: ProgressReporter
    data_sender: "_DataSender"

    def run(self, controller: JobController) -> None:
        loop = BackgroundEventLoop()
        loop.run(_WorkerPool(self, _DriverProxy(loop, controller, self.reporter)).run())


class _DriverProxy(ProgressReporter):
    """Forwards controller and reporter calls from the event loop to the driver's thread."""

    def __init__(
        self, loop: BackgroundEventLoop, controller: JobController, reporter: ProgressReporter
    ) -> None:
        self._call = loop.call_on_caller
        self._controller = controller
        self._reporter = reporter

    @property
    def is_exhausted(self) -> bool:
        return self._call(lambda: self._controller.is_exhausted)

    @property
    def is_stopping(self) -> bool:
        return self._call(lambda: self._controller.is_stopping)

    def get_next_pack(self) -> Pack | None:
        return self._call(self._controller.get_next_pack)

    def handle_events(self, events: EventBatch) -> Mapping[int, StopReason]:
        return self._call(self._controller.handle_events, events)

    def log_info(self, message: str) -> None:
        self._call(self._reporter.log_info, message)


class _DataSender:
    """Copies prepared data to workers through Ray's object store, into which it is put once."""

    def __init__(self) -> None:
        self._references: dict[Path, dict[str, Any]] = {}

    async def send(self, directory: Path, group: WorkerGroup) -> None:
        """Ensure that every node of `group` has `directory`. One rank per node writes it."""
        if all(await group.call_all("has_data", directory)):
            return
        if directory not in self._references:
            self._references[directory] = {
                path.name: ray.put(np.asarray(np.memmap(path, mode="r")))
                for path in directory.iterdir()
            }
        try:
            await group.call_all("receive_data", directory, self._references[directory])
        except RayTaskError as error:
            if isinstance(error.cause, StorageError):
                raise ClusterError(f"On a worker node: {error.cause}") from None
            raise


class _WorkerPool:
    """The slots and the retry queue of one `RayLauncher.run` call."""

    def __init__(self, launcher: RayLauncher, driver: _DriverProxy) -> None:
        self._allocation, self._compute = launcher.allocation, launcher.compute
        self._environment, self._data_sender = launcher.environment, launcher.data_sender
        self._driver = driver
        self._autoscaler_errors = DeduplicatingReporter(driver)
        self._slots: set[asyncio.Task[None]] = set()
        self._starting_slots: set[asyncio.Task[Any]] = set()
        self._retry_queue: deque[PendingPack] = deque()
        self._draining_nodes: set[str] = set()
        self._running_pack_count = 0
        self._idle_since = time.monotonic()
        self._has_reported_wait = False

    async def run(self) -> None:
        """Run slots until no pack is running or left to start, then shut every group down."""
        self._add_slots(self._allocation.concurrency)
        try:
            await self._monitor_slots()
        finally:
            for slot in self._slots:
                slot.cancel()
            await asyncio.gather(*self._slots, return_exceptions=True)
        for pending in self._retry_queue:
            self._finish_pack(pending.pack, JobResult("interrupted"))

    async def _monitor_slots(self) -> None:
        next_cluster_poll = time.monotonic()
        while self._has_work() or self._running_pack_count:
            finished_slots, _ = await asyncio.wait(
                self._slots,
                timeout=_STOP_POLL_INTERVAL_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for slot in finished_slots:
                self._slots.remove(slot)
                if not slot.cancelled():
                    slot.result()
            if time.monotonic() > next_cluster_poll:
                next_cluster_poll = time.monotonic() + _CLUSTER_POLL_INTERVAL_SECONDS
                self._draining_nodes = get_draining_nodes()
                self._autoscaler_errors.log_info(read_autoscaler_error())
                self._check_idle_timeout()
                self._resize()

    def _has_work(self) -> bool:
        if self._driver.is_stopping:
            return False
        return bool(self._retry_queue) or not self._driver.is_exhausted

    def _add_slots(self, count: int) -> None:
        self._slots.update(asyncio.create_task(self._run_slot()) for _ in range(count))

    def _resize(self) -> None:
        """Add or cancel pending groups, which are what makes an autoscaler add or keep nodes."""
        allocation = self._allocation
        if not self._has_work():
            for slot in self._starting_slots:
                slot.cancel()
        elif allocation.autoscale_headroom and self._running_pack_count:
            max_slots = allocation.concurrency + allocation.autoscale_headroom
            max_starting = get_max_pending_groups(allocation.world_size)
            self._add_slots(
                min(max_slots - len(self._slots), max_starting - len(self._starting_slots))
            )

    async def _run_slot(self) -> None:
        """Train packs until none is left, replacing a group that fails or whose node drains."""
        startup_failure_count = 0
        while self._has_work():
            group = WorkerGroup(self._allocation, self._environment)
            try:
                await self._start_group(group)
            except RayError as error:
                startup_failure_count += 1
                if startup_failure_count > self._compute.retries:
                    raise ClusterError(
                        "A Ray worker could not start. Install this version of orchestrator on "
                        f"every node.\n{str(error).strip().splitlines()[-1]}"
                    ) from None
            else:
                startup_failure_count = 0
                await self._run_packs_on_group(group)
            finally:
                group.shutdown()

    async def _start_group(self, group: WorkerGroup) -> None:
        slot = asyncio.current_task()
        assert slot is not None
        self._starting_slots.add(slot)
        try:
            await group.start()
        finally:
            self._starting_slots.remove(slot)

    async def _run_packs_on_group(self, group: WorkerGroup) -> None:
        def is_draining() -> bool:
            return not group.node_ids.isdisjoint(self._draining_nodes)

        while not is_draining() and (pending := self._get_next_pack()):
            attempt = PackAttempt(pending, group, self._driver, is_draining)
            self._running_pack_count += 1
            try:
                if (data := pending.pack[0].data) is not None:
                    await self._data_sender.send(data.directory, group)
                await attempt.run()
            except RayError as error:
                attempt.failure_message, attempt.is_group_healthy = str(error), False
            self._running_pack_count -= 1
            self._idle_since, self._has_reported_wait = time.monotonic(), False
            if not attempt.is_pack_finished:
                self._retry_or_fail(pending, attempt.failure_message)
            if not attempt.is_group_healthy:
                return

    def _get_next_pack(self) -> PendingPack | None:
        if self._retry_queue and not self._driver.is_stopping:
            return self._retry_queue.popleft()
        pack = self._driver.get_next_pack()
        return PendingPack(pack) if pack else None

    def _retry_or_fail(self, pending: PendingPack, failure_message: str | None) -> None:
        """Queue `pending` again. A drain, which has no `failure_message`, uses up no retry."""
        pack, max_retries = pending.pack, self._compute.retries
        origin = "its last checkpoint" if pack[0].checkpoint else "the beginning"
        if failure_message is None:
            self._driver.log_info(f"A node is being drained. Restarting its job from {origin}.")
        elif pending.failure_count < max_retries:
            pending.failure_count += 1
            self._driver.log_info(
                f"A worker was lost. Retrying its job from {origin} "
                f"({pending.failure_count} of {max_retries})."
            )
        else:
            reason = (
                "The worker was killed, crashed or ran out of memory, and "
                f"compute.retries={max_retries} is used up. If it ran out of memory, lower "
                f"sweep.parallel. {format_out_of_memory_hint(pack[0].spec, len(pack))}"
            )
            result = JobResult("failed", reason, traceback=failure_message, is_worker_lost=True)
            self._finish_pack(pack, result)
            return
        self._retry_queue.append(pending)

    def _finish_pack(self, pack: Pack, result: JobResult) -> None:
        self._driver.handle_events({job.number: result for job in pack})

    def _check_idle_timeout(self) -> None:
        """Report a wait for resources, and raise if no pack has run for `compute.wait_minutes`."""
        if self._running_pack_count:
            return
        allocation, idle_seconds = self._allocation, time.monotonic() - self._idle_since
        request = allocation.world_size, allocation.cpus, allocation.gpus
        wait_minutes = self._compute.wait_minutes or DEFAULT_WAIT_MINUTES
        free = ray.available_resources()
        details = (
            f"{describe_request(*request)}; Ray has {pluralize(free.get('CPU', 0), 'core')} and "
            f"{pluralize(free.get('GPU', 0), 'GPU')} free."
        )
        is_schedulable = count_schedulable_groups(get_node_resources(), *request) > 0
        if idle_seconds > 60 * wait_minutes + (_STARTUP_GRACE_SECONDS if is_schedulable else 0):
            raise ClusterError(f"No worker started in {idle_seconds:.0f} s. {details}")
        is_starting = is_schedulable and idle_seconds <= _STARTUP_GRACE_SECONDS
        if not (is_starting or self._has_reported_wait):
            self._has_reported_wait = True
            self._driver.log_info(
                f"Waiting up to {wait_minutes:g} min for cluster resources. {details}"
            )
