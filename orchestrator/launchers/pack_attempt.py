"""One attempt to train a pack on a worker group.

A checkpoint is an event like any other. The driver keeps the latest one for the next attempt, so
a run, a pack and a DDP group are all retried in the same way.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError

from orchestrator.launchers.base import JobController
from orchestrator.launchers.worker import PackResults, PollResult, merge_stop_reasons
from orchestrator.launchers.worker_group import WorkerGroup
from orchestrator.protocol import CheckpointEvent, EventBatch, Pack, StopReason

# How long the other ranks get to finish, once rank 0 has finished or any rank has failed.
_RANK_EXIT_TIMEOUT_SECONDS = 3


@dataclass
class PendingPack:
    """A pack with the state that persists across its attempts."""

    pack: Pack
    failure_count: int = 0

    def set_checkpoint(self, checkpoint: bytes) -> None:
        self.pack = (replace(self.pack[0], checkpoint=checkpoint), *self.pack[1:])


class PackAttempt:
    """Relays events and stop decisions between a group's ranks and the controller.

    After `run`, the pack is finished, or has lost a worker (`failure_message` is set), or has been
    checkpointed so that it can migrate from a draining node.
    """

    def __init__(
        self,
        pending: PendingPack,
        group: WorkerGroup,
        controller: JobController,
        is_draining: Callable[[], bool],
    ) -> None:
        self.is_pack_finished = False
        self.is_group_healthy = True
        self.failure_message: str | None = None
        self._pending = pending
        self._group = group
        self._controller = controller
        self._is_draining = is_draining
        self._is_migrating = False
        self._polls: dict[int, asyncio.Future[PollResult]] = {}  # Keyed by rank.
        self._results: dict[int, PackResults] = {}  # Keyed by rank.

    async def run(self) -> None:
        group, pack = self._group, self._pending.pack
        argument = ray.put(pack) if group.world_size > 1 else pack  # Serialize it only once.
        self._polls = {
            rank: group.call(rank, "start_pack", argument) for rank in range(group.world_size)
        }
        try:
            await self._poll_ranks()
        except RayError as error:
            self.failure_message = str(error)
        finally:
            for poll in self._polls.values():
                poll.cancel()
        failures = self._get_failures()
        # Ranks that failed at different points may have left a collective operation incomplete.
        have_failed_identically = (
            len(failures) == group.world_size and len(set(map(_get_reason, failures))) == 1
        )
        have_all_returned = not (self.failure_message or self._polls)
        self.is_group_healthy = have_all_returned and (have_failed_identically or not failures)
        self._report_results(failures)

    async def _poll_ranks(self) -> None:
        deadline = None
        while self._polls and (deadline is None or time.monotonic() < deadline):
            await asyncio.wait(self._polls.values(), return_when=asyncio.FIRST_COMPLETED)
            for rank in [rank for rank, poll in self._polls.items() if poll.done()]:
                event_batches, results = self._polls.pop(rank).result()
                stop_reasons = self._handle_worker_events(event_batches)
                if results is None:
                    self._polls[rank] = self._group.call(rank, "poll_events", stop_reasons)
                else:
                    self._results[rank] = results
            if deadline is None and (0 in self._results or self._get_failures()):
                deadline = time.monotonic() + _RANK_EXIT_TIMEOUT_SECONDS

    def _handle_worker_events(self, event_batches: list[EventBatch]) -> dict[int, StopReason]:
        """Pass `event_batches` to the controller, and return the jobs that the rank must stop."""
        stop_reasons: dict[int, StopReason] = {}
        self._is_migrating |= self._is_draining()
        if self._is_migrating:
            stop_reasons = {job.number: "interrupted" for job in self._pending.pack}
        for events in event_batches:
            if decisions := self._controller.handle_events(events):
                stop_reasons = merge_stop_reasons(stop_reasons, decisions)
            for event in events.values():
                if isinstance(event, CheckpointEvent):
                    self._pending.set_checkpoint(event.content)
        return stop_reasons

    def _get_failures(self) -> list[PackResults]:
        """Return the results of the ranks on which a job failed, in rank order."""
        return [
            results
            for _, results in sorted(self._results.items())
            if any(result.status == "failed" for result in results.values())
        ]

    def _report_results(self, failures: list[PackResults]) -> None:
        """Give the controller the pack's final results, unless the pack has to run again."""
        results = self._results.get(0)
        if results is None or results in failures:
            # A job's own error takes precedence over a lost rank, which it may have caused.
            results = next(filter(_is_job_error, failures), None)
        if results is None:
            self.is_group_healthy = False
            self.failure_message = self.failure_message or _get_reason(failures[0])
            return
        self.failure_message = None
        is_interrupted = any(result.status == "interrupted" for result in results.values())
        if not (is_interrupted and self._is_migrating and not self._controller.is_stopping):
            self.is_pack_finished = True
            self._controller.handle_events(results)


def _is_job_error(results: PackResults) -> bool:
    return not any(result.is_worker_lost for result in results.values())


def _get_reason(results: PackResults) -> str:
    return next(iter(results.values())).reason
