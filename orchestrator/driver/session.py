"""The lifecycle of a run, shared by `train`, `sweep`, a sweep's replicates and `resume`.

1. `open_session` opens the journal. The caller then prepares the job and opens a launcher.
2. `RunSession.open_run` installs the signal handlers, saves the plan and opens the MLflow run.
3. `RunLifecycle.execute` logs the config, trains, waits for checkpoints, has the `Workload` test
   and plot, and closes the run with its final status, including after an error.
4. When `open_session` exits, it waits for the export to MLflow and completes the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from orchestrator.config.settings import dump_settings, flatten_settings
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.driver.checkpoints import CheckpointManager
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import InputCache
from orchestrator.driver.results import Interrupted, RunResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.signals import StopRequest, handle_stop_signals
from orchestrator.errors import ConfigError
from orchestrator.formatting import format_list
from orchestrator.launchers.base import JobController, Launcher
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import JobResult, TrainingJob
from orchestrator.redaction import MASK
from orchestrator.spec.run import RunSpec
from orchestrator.tracking import names
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.provenance import build_origin_tags, build_provenance_tags
from orchestrator.tracking.records import (
    CodeRecord,
    PlanRecord,
    RunCompletedRecord,
    RunKind,
    StateRecord,
)
from orchestrator.tracking.tracker import Tracker


@dataclass(frozen=True)
class RunRequest:
    """A request to start or resume a run or a sweep."""

    kind: RunKind
    config: UnresolvedConfig
    command: str  # the command line, with secrets redacted
    override_keys: list[str] = field(default_factory=list)  # the keys that the user set
    journal: Journal | None = None  # the locked journal to continue, for a resume
    use_new_code: bool = False
    plan: PlanRecord | None = None  # for a submitted job, whose journal already contains it

    def filter_state_records(self, records: Sequence[StateRecord]) -> list[StateRecord]:
        """Return `records`, without the saved code snapshots if `use_new_code` is set."""
        return [r for r in records if not (self.use_new_code and isinstance(r, CodeRecord))]


def build_plan_record(
    request: RunRequest, spec: RunSpec, store: TrackingStore, earlier_plans: Sequence[PlanRecord]
) -> PlanRecord:
    """Return the record from which a resume can rebuild `request` without any config file."""
    return PlanRecord(
        run_kind=request.kind,
        command=earlier_plans[0].command if earlier_plans else request.command,
        config_yaml=request.config.to_yaml(),
        settings=flatten_settings(dump_settings(spec)),
        working_directory=str(Path.cwd()),
        store_name=store.name,
        checkpoint_path=spec.checkpoint.path,
    )


class RunSession:
    """The resources that one command holds for a run or a sweep: journal, inputs and checkpoints.

    A run has one session for its first command, and one more for each resume.
    """

    def __init__(
        self, request: RunRequest, spec: RunSpec, tracker: Tracker, reporter: ProgressReporter
    ) -> None:
        self._request, self._spec = request, spec
        self._job_plan = request.plan.job if request.plan else None
        self._run: RunLogger[Any] | None = None
        self.tracker = tracker
        self.inputs = InputCache(
            spec,
            reporter,
            append_record=tracker.append_state_record,
            records=request.filter_state_records(tracker.history.state_records),
            data_copies=self._job_plan.data_copies if self._job_plan else None,
        )
        self.checkpoints = CheckpointManager(spec.checkpoint, tracker, reporter)

    @contextmanager
    def open_run[Result: RunResult](
        self, result: Result, params: dict[str, str]
    ) -> Iterator[tuple[RunLogger[Result], StopRequest]]:
        """Open the top-level MLflow run, which is resumable from then on, and handle signals."""
        request, tracker = self._request, self.tracker
        tracker.check_destinations()
        with handle_stop_signals() as stop:
            plans = tracker.history.get_state_records(PlanRecord)
            earlier_plans = [plan for plan in plans if plan != request.plan]
            if (plan := request.plan) is None:
                plan = build_plan_record(request, self._spec, tracker.store, earlier_plans)
                tracker.append_state_record(plan)
            origin_tags = (self._job_plan and self._job_plan.tags) or build_origin_tags()
            tags = build_provenance_tags(plan.command) | origin_tags
            run = self._run = RunLogger(tracker, tracker.key, result, tags)
            run.open(request.kind, params)
            if earlier_plans:
                run.log_tags({f"{names.RESUMED_TAG}.{len(earlier_plans)}": request.command})
            if path := self._spec.checkpoint.path:
                run.log_tags({names.CHECKPOINTS_TAG: path})
            yield run, stop

    def finalize_result(self) -> None:
        """Complete the result after the export, and raise Interrupted if a signal ended the run."""
        if self._run:
            self._run.finalize_result()
            if self._run.result.status == "interrupted":
                raise Interrupted(self._run.result)


@contextmanager
def open_session(
    request: RunRequest, spec: RunSpec, reporter: ProgressReporter
) -> Iterator[RunSession]:
    """Open the journal of `request`. On exit, raise Interrupted if its run was interrupted."""
    settings = flatten_settings(spec.model_dump())
    if keys := [k for k, v in settings.items() if v == MASK or f"{MASK}@" in str(v)]:
        raise ConfigError(
            f"{format_list(keys)} holds {MASK} in place of a secret. Pass the real value."
        )
    with Tracker(spec, reporter, request.journal) as tracker:
        session = RunSession(request, spec, tracker, reporter)
        yield session
    session.finalize_result()


class Workload(Protocol):
    """The steps of the lifecycle that differ between a single run, a sweep and its replicates."""

    @property
    def is_complete(self) -> bool:
        """Whether a resume has nothing to add, given that the workload has finished."""

    def start(self) -> JobController | None:
        """Return the controller of the jobs to train, or None if there is nothing to train."""

    def finish(self) -> JobResult:
        """Do the work that follows training, such as testing and plotting. Return the status."""

    def abort(self, result: JobResult) -> None:
        """Close the nested runs that an error in the driver has left open, with `result`."""


class RunLifecycle:
    """Takes an open run through training to its final status."""

    def __init__(
        self, launcher: Launcher, checkpoints: CheckpointManager, listener: RunListener
    ) -> None:
        self._launcher, self._checkpoints, self._listener = launcher, checkpoints, listener

    def execute(
        self, run: RunLogger[Any], workload: Workload, job: TrainingJob | None = None
    ) -> None:
        """Execute `workload`, and close `run`. If `job` is given, first log its config and data.

        An exception becomes the final status. In a nested run it is also raised again, so that it
        ends the parent too.
        """
        is_nested = run.parent_key is not None
        try:
            if job:
                run.log_config_and_datasets(job)
                if job.manifest:
                    run.log_skipped_files(job.manifest)
            controller = workload.start()
            if not is_nested:
                run.on_run_url(self._listener.on_run_url)
            if controller:
                self._launcher.run(controller)
                self._checkpoints.wait_for_writes()
            result = workload.finish()
        except BaseException as error:
            result = JobResult.from_exception(error)
            workload.abort(result)
            run.close(result, is_final=False)
            if is_nested:
                raise
        else:
            is_complete = result.status == "finished" and workload.is_complete
            is_final = result.status in ("finished", "diverged")
            run.close(result, is_final, RunCompletedRecord() if is_complete else None)
