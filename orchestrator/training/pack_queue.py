"""Splits a pack that runs out of memory into sub-packs, which train one after another."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.protocol import (
    CheckpointEvent,
    EventBatch,
    EventChannel,
    Pack,
    StopReason,
    TrainingJob,
)
from orchestrator.training.checkpointing.state import (
    CheckpointState,
    deserialize_checkpoint,
    serialize_checkpoint,
)
from orchestrator.training.trial_state import TrialState


class SubPack(NamedTuple):
    job_numbers: list[int]
    checkpoint: bytes | None  # may also hold the trials of other sub-packs


class PackQueue:
    """The pending sub-packs of a pack.

    Each checkpoint of the running sub-pack includes those of the pending ones, so that a resumed
    pack has every trial.
    """

    def __init__(self, pack: Pack, channel: EventChannel) -> None:
        self._job: TrainingJob = pack[0]
        self._channel = channel
        self._checkpoint: bytes | None = None  # the latest of the running sub-pack
        self.pending = deque([SubPack([job.number for job in pack], pack[0].checkpoint)])

    def start_next(self, trials: list[TrialState]) -> CheckpointState | None:
        """Reduce `trials` to those of the next sub-pack, and return its checkpoint state."""
        job_numbers, self._checkpoint = self.pending.popleft()
        saved = deserialize_checkpoint(self._checkpoint, self._job)
        if saved and "parts" in saved:
            self.pending += (SubPack(*sub_pack) for sub_pack in saved["parts"])
            return self.start_next(trials)
        # A trial that is missing from the checkpoint had already ended.
        remaining_numbers = set(job_numbers).intersection(
            saved["monitor"]["members"] if saved else job_numbers
        )
        trials[:] = [trial for trial in trials if trial.job.number in remaining_numbers]
        return saved

    def split_current(self, job_numbers: list[int]) -> None:
        """Queue the two halves of `job_numbers`, which both resume from the last checkpoint."""
        middle = (len(job_numbers) + 1) // 2
        self.pending.extendleft(
            SubPack(half, self._checkpoint) for half in (job_numbers[middle:], job_numbers[:middle])
        )

    def forward_events(
        self, events: EventBatch, trials: list[TrialState]
    ) -> Mapping[int, StopReason]:
        """Send `events` to the driver. `trials` are the running sub-pack's remaining trials."""
        number, event = next(iter(events.items()), (0, None))
        if isinstance(event, CheckpointEvent):
            self._checkpoint = event.content
            if self.pending:
                job_numbers = [trial.job.number for trial in trials]
                sub_packs = [(job_numbers, event.content), *map(tuple, self.pending)]
                events = {number: CheckpointEvent(serialize_checkpoint({"parts": sub_packs}))}
        return self._channel(events)
