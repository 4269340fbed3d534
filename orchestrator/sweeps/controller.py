"""The scheduling of a sweep's trials: which pack trains next, and which trials stop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from orchestrator.driver.checkpoints import CheckpointManager
from orchestrator.driver.preparation import ChangedDataError
from orchestrator.driver.signals import StopRequest
from orchestrator.errors import InputError
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import (
    CheckpointEvent,
    EventBatch,
    JobResult,
    MessageEvent,
    Pack,
    StopReason,
    TrainingEvent,
    TrainingJob,
    ValidationEvent,
)
from orchestrator.spec.run import MAX_TRIALS
from orchestrator.sweeps.packing import PackPlanner
from orchestrator.sweeps.state import SweepState
from orchestrator.sweeps.trials import TrialJobFactory
from orchestrator.tracking.records import StateRecord


class SweepController:
    """The `JobController` of one stage of a sweep. Its decisions are recorded in `state`.

    The `max_minutes` limit starts at construction. `raise_write_error` is called after each batch
    of events, so that a journal or an artifact that cannot be written ends the sweep.
    """

    def __init__(
        self,
        state: SweepState,
        job_factory: TrialJobFactory,
        planner: PackPlanner,
        checkpoints: CheckpointManager,
        stop: StopRequest,
        reporter: ProgressReporter,
        raise_write_error: Callable[[], None],
        *,
        max_minutes: float | None,
        uses_gpu: bool,
    ) -> None:
        self.state = state
        self._job_factory, self._planner, self._checkpoints = job_factory, planner, checkpoints
        self._stop, self._reporter, self._raise_write_error = stop, reporter, raise_write_error
        self._deadline = time.monotonic() + 60 * (max_minutes or math.inf)
        self._uses_gpu = uses_gpu
        self._restored_trial_count = 0  # only these trials can have a checkpoint
        self._pending_packs: deque[Pack] = deque()
        self._running_packs: dict[int, Pack] = {}  # by the index of each member, running or not

    def restore(self, records: Sequence[StateRecord]) -> None:
        """Replay `records`, and queue the trials that earlier commands did not complete.

        A pack resumes with all of its original members, to match its checkpoint.
        """
        packs = self.state.replay_journal(records)
        self._restored_trial_count = len(self.state.trial_params)
        completed = self.state.trials.completed
        for indices in packs:
            if completed.issuperset(indices):
                self._checkpoints.prune(self._get_pack_id(indices[0]), keep=0)
            else:
                self._pending_packs.append(tuple(map(self.create_job, indices)))
        # These had invalid parameters, and are being retried or were never closed.
        unpacked = set(range(self._restored_trial_count)).difference(completed, *packs)
        jobs, errors = self._create_jobs(sorted(unpacked))
        self._pending_packs += ((job,) for job in jobs)
        self._fail_trials(errors)

    def create_job(self, index: int) -> TrainingJob:
        """Return the job of the sampled trial at `index`."""
        return self._job_factory.create_job(index, self.state.trial_params[index])

    @property
    def is_stopping(self) -> bool:
        return (
            self._stop.is_requested
            or bool(self.state.indices_at_target)
            or time.monotonic() >= self._deadline
        )

    @property
    def is_exhausted(self) -> bool:
        return self.is_stopping or not (self._pending_packs or self.state.unsampled_count)

    def get_next_pack(self) -> Pack | None:
        while not self._pending_packs and not self.is_exhausted:
            self._sample_packs()
        return None if self.is_exhausted else self._start_pack(self._pending_packs.popleft())

    def handle_events(self, events: EventBatch) -> Mapping[int, StopReason]:
        rung_validations: dict[int, ValidationEvent] = {}
        for index, event in events.items():
            if pack := self._running_packs.get(index):
                if isinstance(event, ValidationEvent) and event.number in pack[0].rungs:
                    rung_validations[index] = event
                self._handle_trial_event(index, event, pack)
        self._raise_write_error()
        stop_reasons: dict[int, StopReason] = {}
        if self.is_stopping:
            stop_reasons |= dict.fromkeys(events, "interrupted")
        # Prune even while stopping, because a resume does not repeat this rung.
        if not self.state.indices_at_target:
            for index in self.state.select_trials_to_prune(rung_validations):
                stop_reasons[index] = "pruned"
        return stop_reasons

    def _sample_packs(self) -> None:
        """Sample one trial, and then as many more as its cost suggests, and queue their packs."""
        jobs, errors = self._create_jobs(self.state.sample_trials(1))
        if jobs:
            sample_count = self._planner.choose_sample_count(jobs[0])
            more_jobs, errors = self._create_jobs(self.state.sample_trials(sample_count - 1))
            jobs += more_jobs
        packs = self._planner.split_into_packs(jobs)
        self.state.record_packs([[job.number for job in pack] for pack in packs])
        self._pending_packs += packs
        self._fail_trials(errors)

    def _create_jobs(
        self, indices: Iterable[int]
    ) -> tuple[list[TrainingJob], dict[int, InputError]]:
        """Return the jobs of the valid trials in `indices`, and the errors of the others."""
        jobs, errors = [], {}
        for index in indices:
            try:
                jobs.append(self.create_job(index))
            except ChangedDataError:
                raise
            except InputError as error:  # each value was validated, but not each combination
                errors[index] = error
        return jobs, errors

    def _fail_trials(self, errors: Mapping[int, InputError]) -> None:
        for index, error in errors.items():
            self.state.trials.open_trial(index, self.state.trial_params[index], None)
            self._end_trial(index, JobResult.from_exception(error))

    def _start_pack(self, pack: Pack) -> Pack:
        """Open the runs of `pack`, and return its jobs with their keys, rungs and checkpoint."""
        trials = self.state.trials
        for job in pack:
            if job.number not in trials.completed:
                trials.open_trial(job.number, self.state.trial_params[job.number], job)
        rungs = self.state.get_rungs(pack[0].spec.train.validation_count)
        pack = tuple(
            replace(job, key=trials.runs[job.number].key, rungs=rungs, uses_gpu=self._uses_gpu)
            for job in pack
        )
        self._running_packs |= dict.fromkeys((job.number for job in pack), pack)
        if pack[0].number >= self._restored_trial_count:
            return pack
        checkpoint = self._checkpoints.load_latest(self._get_pack_id(pack[0].number))
        return replace(pack[0], checkpoint=checkpoint), *pack[1:]

    def _handle_trial_event(self, index: int, event: TrainingEvent, pack: Pack) -> None:
        if isinstance(event, CheckpointEvent):
            # A resume from a later checkpoint would miss the validation that reached the target.
            if not self.state.indices_at_target:
                self._checkpoints.save(self._get_pack_id(pack[0].number), event.content)
        elif isinstance(event, MessageEvent):
            self._reporter.log_info(f"trial {index + 1}: {event.message}")
        elif self.state.trials.is_running(index):
            self.state.trials.log_event(index, event)
            if isinstance(event, ValidationEvent):
                self.state.update_trial_metrics(index, event.metrics)
            elif isinstance(event, JobResult):
                self._end_trial(index, event)
                self._release_pack_if_done(pack)

    def _end_trial(self, index: int, result: JobResult) -> None:
        """Close trial `index`. If it was stopped, give it the status and reason for that stop."""
        result = self._stop.mark_interrupted_if_signaled(result)
        is_final = is_completed = not result.is_worker_lost
        if result.status == "interrupted":
            if index in self.state.indices_at_target:
                result = replace(result, status="finished", reason="it reached sweep.stop_at")
            elif self.state.indices_at_target:
                if not self._stop.is_requested:
                    result = replace(result, reason="Another trial reached sweep.stop_at.")
            elif self._stop.is_requested:
                is_final = is_completed = False
            else:  # its result so far counts, but a resume can still continue the trial
                result = replace(result, reason="The sweep reached sweep.max_minutes.")
                is_final, is_completed = True, False
        self.state.end_trial(index, result, is_final, is_completed)

    def _release_pack_if_done(self, pack: Pack) -> None:
        """Drop `pack` once no member is running, and prune its checkpoints if all are completed."""
        trials = self.state.trials
        # Members mostly end in order, so a search from the end stops early.
        if any(trials.is_running(job.number) for job in reversed(pack)):
            return
        for job in pack:
            del self._running_packs[job.number]
        if trials.completed.issuperset(job.number for job in pack):
            self._checkpoints.prune(self._get_pack_id(pack[0].number), keep=0)

    def _get_pack_id(self, first_trial_index: int) -> int:
        return self.state.stage * MAX_TRIALS + first_trial_index
