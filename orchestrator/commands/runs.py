"""The `runs` and `sync` commands: queries of the tracking store, and exports to it."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from orchestrator.commands.invocation import Invocation
from orchestrator.config.resolution import compose_run
from orchestrator.driver.results import RunResult, SeedCheck, SweepResult, TrialResult
from orchestrator.errors import StorageError, TrackingError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.objective import Objective, ObjectiveMode
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.mlflow.queries import (
    StoredRun,
    find_run,
    list_recent_runs,
    list_trial_runs,
)
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.mlflow.sync import SyncResult, close_stale_runs, export_pending_journals
from orchestrator.tracking.remote_journals import (
    list_remote_journals,
    pull_remote_journal,
    register_remote_journals,
)

_EXPORT_LOCK_TIMEOUT_SECONDS = 2


def get_store(invocation: Invocation) -> TrackingStore:
    """Return the store that the `tracking.uri` of `invocation` selects."""
    if not invocation.overrides:
        return TrackingStore.from_uri(None)
    spec = compose_run(invocation.overrides, invocation.config_dir)
    return TrackingStore.from_uri(spec.tracking.uri)


def list_runs(store: TrackingStore, limit: int, reporter: ProgressReporter) -> list[RunResult]:
    """Return the `limit` newest runs and sweeps in `store`, without the sweeps' trials."""
    return [_to_run_result(run) for run in list_recent_runs(sync_store(store, reporter), limit)]


def get_run(run_id: str, store: TrackingStore, reporter: ProgressReporter) -> RunResult:
    """Return the run, trial or sweep with the id or id prefix `run_id`, including any trials."""
    sync_store(store, reporter)
    try:
        run = find_run(store, run_id)
    except TrackingError:
        for journal, _ in list_remote_journals():
            if journal.key.startswith(run_id.lower()) and not JournalHistory(journal).runs:
                hint = f"See `orchestrator jobs logs {run_id}`."
                raise TrackingError(f"Job {run_id} has not started training. {hint}") from None
        raise
    result = _to_run_result(run)
    if isinstance(result, SweepResult):
        trials = [
            trial
            for trial in map(_to_run_result, list_trial_runs(store, run))
            if isinstance(trial, TrialResult)
        ]
        result.trials = sorted(trials, key=lambda trial: trial.number)
    return result


def run_sync(invocation: Invocation, reporter: ProgressReporter) -> SyncResult:
    """Pull remote journals, export pending journals to MLflow, and close stale runs.

    If `checkpoint.path` is set, pull every journal there, including those of other machines.
    """
    spec = compose_run(invocation.overrides, invocation.config_dir)
    store = TrackingStore.from_uri(spec.tracking.uri)
    if spec.checkpoint.path:
        register_remote_journals(spec.checkpoint.path, store)
    pull_error = _pull_remote_journals(reporter, include_trial_bundles=True)
    result = export_pending_journals(store, reporter=reporter)
    if pull_error:  # A run whose journal is unreachable may be alive, so close nothing.
        raise pull_error
    return replace(result, closed=close_stale_runs(store))


def sync_store(
    store: TrackingStore, reporter: ProgressReporter, include_trial_bundles: bool = False
) -> TrackingStore:
    """Update `store` from remote and pending journals, ignoring failures, and return it.

    Call this before a query, so that a crashed run does not appear to be running.
    """
    if pull_error := _pull_remote_journals(reporter, include_trial_bundles):
        reporter.log_info(f"Cannot download a job's latest results. {pull_error}")
    with suppress(TrackingError):  # The caller's query raises the same error.
        export_pending_journals(store, lock_timeout=_EXPORT_LOCK_TIMEOUT_SECONDS, reporter=reporter)
    return store


def _pull_remote_journals(
    reporter: ProgressReporter, include_trial_bundles: bool
) -> StorageError | None:
    """Pull every remote journal, and return the first error.

    Skip a location after its first failure, because each attempt may wait for a timeout.
    """
    errors: dict[str, StorageError] = {}
    for journal, location in list_remote_journals():
        if location not in errors:
            try:
                pull_remote_journal(journal, reporter, include_trial_bundles)
            except StorageError as error:
                errors[location] = error
    return next(iter(errors.values()), None)


def _to_run_result(run: StoredRun) -> RunResult:
    metrics = {
        name.removeprefix(names.BEST_PREFIX): value
        for name, value in run.metrics.items()
        if name.startswith((names.BEST_PREFIX, "test")) and name not in ("best_epoch", "best_step")
    }
    fields: dict[str, Any] = {
        "run_id": run.run_id,
        "key": run.tags.get(names.KEY_TAG, ""),
        "name": run.name,
        "status": run.tags.get(names.STATUS_TAG, "running"),
        "reason": run.tags.get(names.REASON_TAG, ""),
        "epochs": int(run.metrics.get("epoch", 0)),
        "metrics": metrics,
        "model": run.local_bundle,
        "objective": Objective(
            names.sanitize_name(run.params.get("train.monitor", "auto")),
            cast(ObjectiveMode, run.params.get("train.mode", "auto")),
        ),
        "link": run.link,
        "started": run.start_time,
    }
    if best_so_far := _parse_json_tag(run, names.BEST_SO_FAR_TAG):
        fields |= {name: best_so_far[name] for name in ("epochs", "metrics")}
    if run.is_stale:
        fields |= {"status": "interrupted", "reason": names.HEARTBEAT_TIMEOUT_REASON}
    match run.tags.get(names.KIND_TAG):
        case "sweep" | "reruns":
            if seed_check := _parse_json_tag(run, names.SEED_CHECK_TAG):
                fields["seed_check"] = SeedCheck.from_json(seed_check)
            if command := run.tags.get(names.TRAIN_COMMAND_TAG):
                fields |= {"train_command": command, "trials_link": run.trials_link}
            return SweepResult(**fields)
        case "trial":
            params = _parse_json_tag(run, names.PARAMS_TAG)
            return TrialResult(number=int(run.tags[names.TRIAL_TAG]), params=params, **fields)
    return RunResult(**fields)


def _parse_json_tag(run: StoredRun, tag: str) -> Any:
    with suppress(ValueError):  # The tag is missing, or was truncated.
        return json.loads(run.tags.get(tag, ""))
    return {}
