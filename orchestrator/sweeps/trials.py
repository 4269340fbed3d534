"""The trials of a sweep: the job of each, its nested MLflow run, and the best trial so far.

A trial's index counts from 0, and is the `number` of its job. Users see `index + 1`.
"""

import bisect
import json
import time
from dataclasses import asdict

from orchestrator.config.overrides import format_value
from orchestrator.config.resolution import SweepConfig
from orchestrator.data.manifest import SkippedFile
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import InputCache
from orchestrator.driver.results import SweepResult, TrialResult
from orchestrator.driver.run_logger import RunLogger, append_settings_to_name, build_mlflow_params
from orchestrator.progress import DeduplicatingReporter
from orchestrator.protocol import (
    FileSkippedEvent,
    JobResult,
    StepChangedEvent,
    SystemMetricsEvent,
    TrainingEvent,
    TrainingJob,
    ValidationEvent,
)
from orchestrator.redaction import redact
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import Params
from orchestrator.tracking import names
from orchestrator.tracking.records import TrialCompletedRecord, TrialSummary


class TrialJobFactory:
    """Creates the job of a trial from its values of the swept settings."""

    def __init__(self, config: SweepConfig, inputs: InputCache) -> None:
        self._config, self._inputs = config, inputs

    def create_job(self, index: int, params: Params) -> TrainingJob:
        """Return the job of trial `index`. Raise InputError if `params` are incompatible."""
        return self._create_job_from_spec(self._config.build_trial_spec(params), index)

    def create_example_jobs(self) -> list[TrainingJob]:
        """Return jobs that span the search space, or none if that would prepare more data."""
        specs = self._config.sampled_variants
        if not all(map(self._inputs.is_prepared, specs)):
            return []
        return [self._create_job_from_spec(spec, 0) for spec in specs]

    def _create_job_from_spec(self, spec: RunSpec, index: int) -> TrainingJob:
        spec = self._inputs.resolve_dataset(spec)
        data, code = self._inputs.get_dataset(spec), self._inputs.get_code_snapshot(spec)
        return TrainingJob(spec, data, code, number=index)


class TrialRegistry:
    """Opens, logs to and closes the nested runs of `parent`, and tracks the best trial.

    Settings with `ignored_prefixes` are left out of the trials' MLflow params.
    """

    def __init__(
        self,
        parent: RunLogger[SweepResult],
        stage: int,
        ignored_prefixes: tuple[str, ...],
        listener: RunListener,
    ) -> None:
        self._parent, self._stage, self._listener = parent, stage, listener
        self._excluded_param_prefixes = ("sweep.", *ignored_prefixes)
        self._fallback_reporter = DeduplicatingReporter(listener)
        self._skipped_files: set[SkippedFile] = set()
        self._start_time = time.monotonic()  # a resume moves it back by the time already spent
        self._final_result_count = 0
        # Each of these is keyed by, or holds, trial indices.
        self.runs: dict[int, RunLogger[TrialResult]] = {}
        self.completed: set[int] = set()  # the trials that a resume does not run again
        self.best_validations: dict[int, ValidationEvent] = {}  # of the rankable trials
        self.elapsed_seconds: dict[int, float] = {}  # from the sweep's start to the trial's end
        self.best_trial_index: int | None = None

    def is_running(self, index: int) -> bool:
        return self.runs[index].result.status == "running"

    def open_trial(self, index: int, params: Params, job: TrainingJob | None) -> None:
        """Open or reopen the run of trial `index`. `job` is None if `params` are invalid."""
        run = self.runs.get(index) or self._add_trial(index, params)
        mlflow_params = {key: format_value(value) for key, value in params.items()}
        if job:
            mlflow_params |= build_mlflow_params(job.spec, self._excluded_param_prefixes)
        tags = {names.TRIAL_TAG: str(index + 1), names.PARAMS_TAG: json.dumps(params)}
        run.open("trial", mlflow_params, tags)
        if job:
            run.log_config_and_datasets(job)

    def log_event(self, index: int, event: TrainingEvent) -> None:
        """Log `event` to trial `index`, and forward what concerns the whole sweep."""
        self.runs[index].log_event(event)
        if isinstance(event, StepChangedEvent):
            for reason in event.fallbacks:
                self._fallback_reporter.log_info(reason)
        elif isinstance(event, SystemMetricsEvent):
            self._parent.log_event(event)
        elif isinstance(event, FileSkippedEvent) and event.file not in self._skipped_files:
            self._skipped_files.add(event.file)
            self._parent.log_event(event)
            self._listener.on_run_event(event)

    def close_trial(
        self, index: int, job_result: JobResult, is_final: bool, is_completed: bool
    ) -> TrialResult:
        """Close the run of trial `index`.

        If `is_final` is true, its best metrics are logged and count as a result of the sweep. If
        `is_completed` is true, a resume does not run the trial again.
        """
        run, best = self.runs[index], job_result.best
        trial = run.result
        trial.status, trial.reason = job_result.status, redact(job_result.reason)
        trial.metrics = dict(best.metrics) if best else {}
        self._update_best_trial(index, best, is_final)
        self.elapsed_seconds[index] = round(time.monotonic() - self._start_time, 2)
        record = None
        if is_completed:
            self.completed.add(index)
            record = TrialCompletedRecord(self._summarize_trial(index, best), self._stage)
        run.close(job_result, is_final, record)
        self._listener.on_trial_end(trial)
        return trial

    def abort_running_trials(self, result: JobResult) -> None:
        """Close the trials that are still running with the status and reason of `result`."""
        for index, run in self.runs.items():
            if self.is_running(index):
                run.result.metrics = {}  # the weights that these describe were never saved
                run.close(JobResult(result.status, result.reason), is_final=False)

    def summarize_incomplete_trials(self) -> list[TrialSummary]:
        """Return the results of the rankable trials that a resume could still continue."""
        return [
            self._summarize_trial(index, best)
            for index, best in self.best_validations.items()
            if index not in self.completed
        ]

    def restore_trial(self, index: int, params: Params) -> None:
        """Register trial `index` with its saved status, if an earlier command opened it."""
        if status := self._parent.get_saved_child_status(index):
            self._add_trial(index, params).result.status = status

    def restore_result(self, summary: TrialSummary, is_completed: bool) -> TrialResult:
        """Apply `summary` to a trial that `restore_trial` has registered."""
        index, run = summary.trial_index, self.runs[summary.trial_index]
        trial, best = run.result, None
        trial.status, trial.reason = summary.status, summary.reason
        if summary.best_validation:
            best = ValidationEvent.from_json(summary.best_validation)
            trial.metrics, trial.model = dict(best.metrics), run.bundle_directory
        if is_completed:
            self.completed.add(index)
        self.elapsed_seconds[index] = summary.elapsed_seconds
        self._start_time = min(self._start_time, time.monotonic() - summary.elapsed_seconds)
        self._update_best_trial(index, best, is_final=True)
        return trial

    def _add_trial(self, index: int, params: Params) -> RunLogger[TrialResult]:
        sweep = self._parent.result
        # A replicate's name already shows its trial number, as one of its params.
        base_name = sweep.name if self._stage else f"{sweep.name} #{index + 1}"
        name = append_settings_to_name(base_name, params)
        trial = TrialResult(name=name, number=index + 1, params=params, objective=sweep.objective)
        bisect.insort(sweep.trials, trial, key=lambda other: other.number)
        self.runs[index] = self._parent.create_child(index, trial)
        return self.runs[index]

    def _summarize_trial(self, index: int, best: ValidationEvent | None) -> TrialSummary:
        trial, best_fields = self.runs[index].result, asdict(best) if best else None
        assert trial.status != "running"
        return TrialSummary(
            index, best_fields, trial.status, trial.reason, self.elapsed_seconds[index]
        )

    def _update_best_trial(self, index: int, best: ValidationEvent | None, is_final: bool) -> None:
        """Rank trial `index` against the best one, and extend the sweep's best-so-far curve."""
        trial = self.runs[index].result
        best_trial = None
        if self.best_trial_index is not None:
            best_trial = self.runs[self.best_trial_index].result
        if best and trial.is_rankable:
            self.best_validations[index] = best
            if not best_trial or trial.get_sort_key() > best_trial.get_sort_key():
                self.best_trial_index, best_trial = index, trial
        self._final_result_count += is_final
        if best_trial and is_final and self._stage == 0:
            self._parent.log_best_so_far(best_trial.metrics, self._final_result_count)
