"""The interfaces between the driver and a launcher."""

from collections.abc import Mapping
from typing import Protocol

from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.protocol import EventBatch, Pack, StopReason


class JobController(Protocol):
    """Supplies packs to a launcher and receives their events.

    A launcher accesses every member sequentially, on the thread that called `Launcher.run`.
    """

    @property
    def is_exhausted(self) -> bool:
        """Whether the controller will supply no more packs."""

    @property
    def is_stopping(self) -> bool:
        """Whether the controller is stopping its running jobs, so that none should be retried."""

    def get_next_pack(self) -> Pack | None:
        """Return the next pack to train, or None if the controller is exhausted."""

    def handle_events(self, events: EventBatch) -> Mapping[int, StopReason]:
        """Process `events`, and return the jobs to stop, keyed by job number.

        Each job's events arrive in order and end with a `JobResult`. A retried pack repeats the
        events since its last checkpoint, and must receive the same stop decisions again.
        """


class Launcher(Protocol):
    """Trains the packs of a `JobController`."""

    allocation: ResourceAllocation

    def run(self, controller: JobController) -> None:
        """Train packs until `controller` is exhausted and every started job has a result."""
