"""The driver's side of a single run. `execute_run` is the main path of `train`."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.config.resolution import resolve_run_spec
from orchestrator.driver.checkpoints import CheckpointManager
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import prepare_job, run_preflight
from orchestrator.driver.results import RunResult
from orchestrator.driver.run_logger import RunLogger, build_mlflow_params, build_run_name
from orchestrator.driver.scoring import ScoredSplit, score_test_split
from orchestrator.driver.session import RunLifecycle, RunRequest, open_session
from orchestrator.driver.signals import StopRequest
from orchestrator.launchers.base import JobController
from orchestrator.launchers.factory import get_cluster_address, open_launcher
from orchestrator.protocol import (
    CheckpointEvent,
    EventBatch,
    JobResult,
    Pack,
    StopReason,
    TrainingJob,
    ValidationEvent,
)
from orchestrator.tracking import names
from orchestrator.tracking.tracker import Tracker

_PACK_ID = 0  # a single run is a pack of one job


def execute_run(request: RunRequest, listener: RunListener) -> RunResult:
    """Start or resume the run of `request`. Raise Interrupted if a signal stops it."""
    spec = resolve_run_spec(request.config)
    with open_session(request, spec, listener) as session:
        tracker, checkpoints = session.tracker, session.checkpoints
        job = prepare_job(spec, listener, session.inputs)
        trains_locally = get_cluster_address(spec.compute) is None
        ignored_prefixes = run_preflight(job, request.override_keys, trains_locally, listener)
        checkpoint = checkpoints.load_latest(_PACK_ID)
        if tracker.history.runs and checkpoint is None:
            listener.log_info("The run has no checkpoint, so training restarts from step 0.")
        job = replace(job, key=tracker.key, checkpoint=checkpoint, is_extendable=True)
        params = build_mlflow_params(spec, ("sweep.", *ignored_prefixes))
        with open_launcher(spec, listener) as launcher:
            name = tracker.history.name or build_run_name(job, request.config.overrides.fixed)
            result = RunResult(name=name, objective=spec.train.objective)
            with session.open_run(result, params) as (run, stop):
                controller = RunController(job, run, tracker, checkpoints, listener, stop)
                RunLifecycle(launcher, checkpoints, listener).execute(run, controller, job)
    return result


class RunController:
    """The `Workload` and the `JobController` of a single run."""

    is_complete = True

    def __init__(
        self,
        job: TrainingJob,
        run: RunLogger[RunResult],
        tracker: Tracker,
        checkpoints: CheckpointManager,
        listener: RunListener,
        stop: StopRequest,
    ) -> None:
        self._job, self._run, self._tracker = job, run, tracker
        self._checkpoints, self._listener, self._stop = checkpoints, listener, stop
        self._is_dispatched = False
        self._job_result = JobResult("interrupted")  # unless the job reports another

    def start(self) -> JobController:
        self._listener.on_run_start(self._run.result)
        return self

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_requested

    @property
    def is_exhausted(self) -> bool:
        return self._is_dispatched or self.is_stopping

    def get_next_pack(self) -> Pack | None:
        pack = None if self.is_exhausted else (self._job,)
        self._is_dispatched = True
        return pack

    def handle_events(self, events: EventBatch) -> Mapping[int, StopReason]:
        for event in events.values():
            if isinstance(event, JobResult):
                event = self._job_result = self._stop.mark_interrupted_if_signaled(event)
            self._run.log_event(event)
            self._listener.on_run_event(event)
            if isinstance(event, CheckpointEvent):
                self._checkpoints.save(_PACK_ID, event.content)
        self._tracker.raise_write_error()
        return dict.fromkeys(events, "interrupted") if self.is_stopping else {}

    def finish(self) -> JobResult:
        """Test and plot a finished run, or only plot a diverged one."""
        status, best = self._job_result.status, self._job_result.best
        if best and status == "finished":
            self._save_plots(best, score_test_split(self._job, best, self._run, self._listener))
            self._checkpoints.prune(_PACK_ID, keep=1)  # the last one lets a resume add epochs
        elif best and status == "diverged":
            self._save_plots(best, None)
        return self._job_result

    def abort(self, result: JobResult) -> None:
        """Do nothing, because a single run has no nested runs."""

    def _save_plots(self, best: ValidationEvent, test_scores: ScoredSplit | None) -> None:
        if not self._job.spec.tracking.pictures:
            return
        from orchestrator.driver.run_plots import create_run_plots, track_plotting

        with track_plotting(self._listener):
            curves = self._tracker.read_metric_curves([self._run.key])[self._run.key]
            plots = create_run_plots(self._job, self._run.result, curves, best, test_scores)
            self._run.save_artifact(names.PLOTS_ARTIFACT, plots)
