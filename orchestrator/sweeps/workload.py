"""The steps of a whole sweep: the search, the best trial's test, the replicates and the plots."""

from collections import Counter
from dataclasses import replace

from orchestrator.config.resolution import SweepConfig
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import SweepResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.run_plots import track_plotting
from orchestrator.driver.signals import StopRequest
from orchestrator.launchers.base import JobController
from orchestrator.protocol import JobResult
from orchestrator.sweeps.best_trial import (
    log_best_trial_config,
    log_trial_comparison,
    promote_best_trial,
    score_best_trial,
)
from orchestrator.sweeps.plotting import save_sweep_plots
from orchestrator.sweeps.replicates import ReplicateRunner, ReplicateValues
from orchestrator.sweeps.stages import SweepStage
from orchestrator.tracking import names
from orchestrator.tracking.records import ReplicatesRecord, SearchEndedRecord, SearchStartedRecord
from orchestrator.tracking.tracker import Tracker

_MAX_FAILURE_REASONS = 3


class SweepWorkload:
    """The `Workload` of a sweep's top-level `run`."""

    def __init__(
        self,
        config: SweepConfig,
        run: RunLogger[SweepResult],
        search_stage: SweepStage,
        replicates: ReplicateRunner,
        tracker: Tracker,
        stop: StopRequest,
        listener: RunListener,
        use_new_code: bool,
    ) -> None:
        self._config, self._run, self._replicates = config, run, replicates
        self._search_stage, self._state = search_stage, search_stage.controller.state
        self._tracker, self._stop, self._listener = tracker, stop, listener
        self._ended_search = None if use_new_code else self._find_ended_search()

    @property
    def is_complete(self) -> bool:
        return self._state.is_complete

    def start(self) -> JobController | None:
        if self._ended_search:
            self._search_stage.restore_as_ended(self._ended_search.incomplete_trials)
            return None
        self._tracker.append_state_record(SearchStartedRecord())
        if self._tracker.history.get_state_records(ReplicatesRecord):
            self._run.log_tags({names.SEED_CHECK_TAG: ""})  # the best trials may now change
        return self._search_stage.start()

    def finish(self) -> JobResult:
        if not self._ended_search:
            self._search_stage.finish()
        config, run, trials = self._config, self._run, self._state.trials
        if (best_index := trials.best_trial_index) is None:
            return JobResult("interrupted") if self._stop.is_requested else self._describe_failure()
        settings = config.base_spec.sweep
        if not self._stop.is_requested:
            incomplete_trials = trials.summarize_incomplete_trials()
            trial_count = config.search.trial_count
            self._tracker.append_state_record(
                SearchEndedRecord(trial_count, settings.seeds, settings.top, incomplete_trials)
            )
        best_run, best_validation = trials.runs[best_index], trials.best_validations[best_index]
        promote_best_trial(run, best_run, self._tracker)
        if self._stop.is_requested:
            return JobResult("interrupted")
        job = replace(self._search_stage.controller.create_job(best_index), key=best_run.key)
        test_scores = score_best_trial(run, best_run, job, best_validation, self._listener)
        log_trial_comparison(run, best_validation.metrics, [*config.search.space], self._tracker)
        log_best_trial_config(run, job.spec, config.fixed_overrides | best_run.result.params)
        replicate_values: ReplicateValues | None = None
        if settings.seeds:
            replicate_values = self._replicates.run_replicates(best_validation)
            if replicate_values is None:
                return JobResult("interrupted")
        if config.base_spec.tracking.pictures:
            with track_plotting(self._listener):
                controller, tracker = self._search_stage.controller, self._tracker
                save_sweep_plots(run, config, controller, tracker, test_scores, replicate_values)
        if self._state.indices_at_target:
            return JobResult("finished", "a trial reached sweep.stop_at")
        return JobResult("finished", "its time limit was reached" if self._has_timed_out() else "")

    def abort(self, result: JobResult) -> None:
        self._search_stage.abort(result)

    def _find_ended_search(self) -> SearchEndedRecord | None:
        """Return the record of the ended search if this resume only has replicates to train.

        Any other resume continues the search, with the whole of sweep.max_minutes again.
        """
        history, settings = self._tracker.history, self._config.base_spec.sweep
        records = [
            record
            for record in history.state_records
            if isinstance(record, SearchStartedRecord | SearchEndedRecord)
        ]
        record = records[-1] if records else None
        if not isinstance(record, SearchEndedRecord) or not settings.seeds:
            return None
        if record.trial_count != self._config.search.trial_count:
            return None
        close_record = history.runs[self._run.key].close_record
        has_finished = close_record is not None and close_record.status == "finished"
        has_same_replicates = (record.seed_count, record.top_count) == (
            settings.seeds,
            settings.top,
        )
        return None if has_finished and has_same_replicates else record

    def _has_timed_out(self) -> bool:
        trials = self._run.result.trials
        is_any_interrupted = any(trial.status == "interrupted" for trial in trials)
        return is_any_interrupted or len(trials) < self._config.search.trial_count

    def _describe_failure(self) -> JobResult:
        """Return the result of a sweep in which no trial is rankable."""
        if self._has_timed_out():
            max_minutes = self._config.base_spec.sweep.max_minutes
            return JobResult(
                "failed",
                f"No trial had a result within sweep.max_minutes={max_minutes}. Raise that limit.",
            )
        trials = self._run.result.trials
        status_counts = Counter(trial.status for trial in trials)
        statuses = " and ".join(f"{count} {status}" for status, count in status_counts.items())
        reason_counts = Counter(trial.reason for trial in trials).most_common(_MAX_FAILURE_REASONS)
        reasons = [f"  {count} of them: {reason}" for reason, count in reason_counts]
        return JobResult("failed", "\n".join([f"No trial succeeded: {statuses}.", *reasons]))
