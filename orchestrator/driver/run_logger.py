"""The logging of one run: its name, params, metrics, artifacts and final status."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from orchestrator.config.overrides import format_short_value, format_value
from orchestrator.config.settings import dump_settings, flatten_settings, format_yaml
from orchestrator.data.manifest import Manifest
from orchestrator.driver.results import RunResult, SweepResult
from orchestrator.protocol import (
    FileSkippedEvent,
    JobResult,
    MetricsLoggedEvent,
    StepChangedEvent,
    SystemMetricsEvent,
    TrainingEvent,
    TrainingJob,
    TrainingStartedEvent,
    ValidationEvent,
)
from orchestrator.redaction import redact, redact_tree
from orchestrator.spec.data import DataSpec
from orchestrator.spec.run import RunSpec, RunStatus
from orchestrator.spec.space import Params
from orchestrator.tracking import names
from orchestrator.tracking.history import RunHistory
from orchestrator.tracking.journal import get_run_directory
from orchestrator.tracking.records import StateRecord, build_dataset_info
from orchestrator.tracking.tracker import Tracker

_SKIPPED_FILES_ARTIFACT = "left_out.txt"
_SYSTEM_METRICS_INTERVAL_SECONDS = 2
# Overrides with these prefixes appear in a run's name, to distinguish it in lists and legends.
_NAMING_PREFIXES = ("model", "optim", "train.", "seed", "data.batch", "data.image", "data.augment")
_MAX_SETTINGS_IN_NAME = 4
_MAX_VALUE_LENGTH_IN_NAME = 24


class RunLogger[Result: RunResult]:
    """Writes one MLflow run to the journal, and keeps `result` up to date.

    Metric points that a job repeats after a retry or a resume are logged only once.
    `shared_tags` are set on this run and on every run that is nested in it.
    """

    def __init__(
        self,
        tracker: Tracker,
        key: str,
        result: Result,
        shared_tags: dict[str, str],
        parent_key: str | None = None,
    ) -> None:
        self.key, self.result = key, result
        self.shared_tags, self.parent_key = shared_tags, parent_key
        self.bundle_directory = get_run_directory(key) / names.BUNDLE_ARTIFACT
        self._tracker = tracker
        self._history = tracker.history.runs.get(key) or RunHistory()
        self._children: list[RunLogger[Any]] = []
        self._best_metrics: dict[str, float] = {}
        self._skipped_files: dict[str, None] = {}  # an ordered set
        self._saved_skipped_file_count = 0
        self._next_system_metrics_time = 0.0
        result.key, result.epochs = key, self._history.epoch_count

    def create_child[Child: RunResult](self, label: object, result: Child) -> "RunLogger[Child]":
        """Return the logger of a nested run. The same `label` gives the same run after a resume."""
        key = self._compute_child_key(label)
        child = RunLogger(self._tracker, key, result, self.shared_tags, self.key)
        self._children.append(child)
        return child

    def get_saved_child_status(self, label: object) -> RunStatus | None:
        """Return the status in which earlier commands left a nested run, if they opened it."""
        if history := self._tracker.history.runs.get(self._compute_child_key(label)):
            return history.close_record.status if history.close_record else "interrupted"
        return None

    def open(self, kind: str, params: dict[str, str], tags: dict[str, str] | None = None) -> None:
        """Open the MLflow run, or reopen it after a resume. `kind` is the value of its kind tag."""
        self.result.status = "running"
        tags = self.shared_tags | {names.KIND_TAG: kind} | (tags or {})
        self._tracker.open_run(self.key, self.result.name, params, tags, self.parent_key)
        if self._history.last_record_ms:
            path = get_run_directory(self.key) / _SKIPPED_FILES_ARTIFACT
            if path.exists():
                self._skipped_files = dict.fromkeys(path.read_text(encoding="utf-8").splitlines())

    def log_config_and_datasets(self, job: TrainingJob) -> None:
        self.save_artifact("config.yaml", format_yaml(dump_settings(job.spec)))
        if not (manifest := job.manifest):
            return
        assert isinstance(job.spec.data, DataSpec)
        counts = {split: manifest.get_sample_count(split) for split in manifest.class_counts}
        count_tags = {f"data.{split}_samples": str(count) for split, count in counts.items()}
        self.log_tags({"data.fingerprint": manifest.fingerprint} | count_tags)
        datasets = [
            build_dataset_info(job.spec.data, manifest.name, manifest.fingerprint, split, count)
            for split, count in counts.items()
            if count
        ]
        self._tracker.log_datasets(self.key, datasets)

    def log_skipped_files(self, manifest: Manifest) -> None:
        """Save the notes and the unreadable files of `manifest` as an artifact."""
        self._skipped_files |= dict.fromkeys([*manifest.notes, *map(str, manifest.skipped)])
        self._save_skipped_files()

    def log_tags(self, tags: dict[str, str]) -> None:
        self._tracker.log_tags(self.key, tags)

    def save_artifact(self, name: str, content: str | dict[str, bytes]) -> None:
        """Save `content` as a text file, or as a directory if it maps file names to bytes."""
        self._tracker.save_artifact(self.key, get_run_directory(self.key) / name, content)

    def log_event(self, event: TrainingEvent) -> None:
        """Log `event`. For a JobResult, save the bundle; only `close` sets the final status."""
        if isinstance(event, TrainingStartedEvent):
            self.log_tags({f"run.{name}": str(value) for name, value in vars(event).items()})
        elif isinstance(event, StepChangedEvent):
            tags = {"run.fallback": " ".join(event.fallbacks)} if event.fallbacks else {}
            self.log_tags(tags | {"run.step": event.step})
        elif isinstance(event, ValidationEvent):
            self.result.epochs = event.epoch
            metrics = event.rates | {"epoch": event.epoch}
            if event.score:
                metrics, step = event.metrics | metrics, event.position
            else:  # a user's module logs its metrics itself, so use the same step axis
                step = event.step - 1
            self._log_metric_point("validation", event.number, metrics, step)
        elif isinstance(event, MetricsLoggedEvent):
            self._log_metric_point("logged", event.number, event.metrics, event.step)
        elif isinstance(event, SystemMetricsEvent):
            self._log_system_metrics(event)
        elif isinstance(event, FileSkippedEvent):
            self._skipped_files[str(event.file)] = None
        elif isinstance(event, JobResult) and event.best is not None:
            self.result.metrics, self.result.model = dict(event.best.metrics), self.bundle_directory
            self._best_metrics = event.best.metrics | {event.best.unit: event.best.position}
            self._tracker.save_artifact(self.key, self.bundle_directory, event.bundle)

    def log_best_so_far(self, metrics: dict[str, float], trial_count: int) -> None:
        """Add a point to a sweep's curve of its best `metrics` against the number of trials."""
        self._log_metric_point("trials", trial_count, _add_best_prefix(metrics), trial_count)

    def log_final_best(self, metrics: dict[str, float]) -> None:
        """End a sweep's best-so-far curve at `metrics`, unless it already ends there.

        A trial that a resume continues was counted when it first stopped, so it adds no point.
        """
        if repr(self._history.last_point) != repr(_add_best_prefix(metrics)):
            self.log_best_so_far(metrics, self._history.last_point_numbers.get("trials", 0) + 1)

    def log_scalar_metrics(self, metrics: dict[str, float]) -> None:
        """Log each of `metrics` at step 0, or at the next step if an extended run changes it.

        MLflow shows a single value as a number at step 0, and as an empty plot at any other step.
        """
        metrics_by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, value in metrics.items():
            step, previous_value = self._history.scalar_metrics.get(name, (-1, None))
            if repr(previous_value) != repr(value):  # NaN is not equal to itself
                metrics_by_step[step + 1][name] = value
        for step, changed_metrics in metrics_by_step.items():
            self._tracker.log_scalar_metrics(self.key, changed_metrics, step)

    def log_test_metrics(self, metrics: dict[str, float]) -> None:
        self.result.metrics |= metrics
        self.log_scalar_metrics(metrics)

    def on_run_url(self, callback: Callable[[str], None]) -> None:
        """Call `callback` with the run's URL once the run has been exported to MLflow."""
        self._tracker.exporter.on_run_url(self.key, callback)

    def close(
        self, job_result: JobResult, is_final: bool, state_record: StateRecord | None = None
    ) -> None:
        """Close the MLflow run, and append `state_record` atomically with the close record.

        If `is_final` is false, a resume may still change the best metrics. They are then stored in
        the `best_so_far` tag, because MLflow metrics cannot be deleted.
        """
        result = self.result
        result.status, result.reason = job_result.status, redact(job_result.reason)
        # A top-level run also gets an empty reason. It replaces the one that `sync` sets when it
        # closes a run whose heartbeat has timed out.
        has_reason_tag = job_result.reason or self.parent_key is None
        tags = {names.REASON_TAG: job_result.reason} if has_reason_tag else {}
        if is_final:
            self.log_scalar_metrics(_add_best_prefix(self._best_metrics))
        elif result.metrics:
            best_so_far = {"epochs": result.epochs, "metrics": result.metrics}
            tags[names.BEST_SO_FAR_TAG] = json.dumps(best_so_far)
        self._save_skipped_files()
        if job_result.traceback:
            self.save_artifact("traceback.txt", redact(job_result.traceback))
        self._tracker.close_run(self.key, job_result.status, tags, state_record)

    def finalize_result(self) -> None:
        """Set the MLflow ids, URLs and write errors of this run and its children.

        Call this after the tracker has exited, when all of those are known.
        """
        result, exporter = self.result, self._tracker.exporter
        if error := self._tracker.get_write_error(self.key):
            result.status, result.model, result.reason = "failed", None, result.reason or error
        result.link = exporter.get_run_url(self.key)
        result.run_id = exporter.run_ids.get(self.key)
        if isinstance(result, SweepResult) and result.train_command:
            result.trials_link = exporter.get_trials_url(self.key)
        for child in self._children:
            child.finalize_result()

    def _compute_child_key(self, label: object) -> str:
        return hashlib.sha256(f"{self.key} {label}".encode()).hexdigest()[:32]

    def _log_metric_point(
        self, series: str, number: int, metrics: dict[str, float], step: int
    ) -> None:
        """Log point `number` of `series`, unless it has already been logged."""
        if number > self._history.last_point_numbers.get(series, 0):
            self._history.last_point_numbers[series], self._history.last_point = number, metrics
            self._tracker.log_metric_point(self.key, metrics, step, (series, number))

    def _log_system_metrics(self, event: SystemMetricsEvent) -> None:
        """Log `event` at a limited rate, because a sweep receives one from every trial."""
        if time.monotonic() > self._next_system_metrics_time:
            self._next_system_metrics_time = time.monotonic() + _SYSTEM_METRICS_INTERVAL_SECONDS
            metrics = {names.SYSTEM_PREFIX + name: value for name, value in event.metrics.items()}
            step = self._history.scalar_metrics.get(next(iter(metrics)), (-1,))[0] + 1
            self._history.scalar_metrics |= {name: (step, value) for name, value in metrics.items()}
            self._tracker.log_scalar_metrics(self.key, metrics, step)

    def _save_skipped_files(self) -> None:
        if len(self._skipped_files) > self._saved_skipped_file_count:
            self._saved_skipped_file_count = len(self._skipped_files)
            self.save_artifact(_SKIPPED_FILES_ARTIFACT, "\n".join(self._skipped_files) + "\n")


def build_mlflow_params(spec: RunSpec, excluded_prefixes: tuple[str, ...]) -> dict[str, str]:
    """Return the non-empty settings of `spec` as text, except those with `excluded_prefixes`."""
    # A mapping whose keys are the user's class or file names stays a single param.
    leaf_keys = ("class_names", "class_weights", "md5")
    return {
        key: value if isinstance(value, str) else format_value(value)
        for key, value in flatten_settings(dump_settings(spec), leaf_keys=leaf_keys).items()
        if value not in (None, {}) and not key.startswith(excluded_prefixes)
    }


def get_base_name(job: TrainingJob) -> str:
    """Return the `name` setting of `job`, or else the name of its dataset or model."""
    return job.spec.name or (job.manifest.name if job.manifest else job.spec.model.target)


def build_run_name(job: TrainingJob, overrides: Params) -> str:
    """Return the base name of `job`, followed by the `overrides` that distinguish the run."""
    name = get_base_name(job)
    if "name" in overrides:
        return name
    # The choice of a config group, such as optim=sgd, is not a resolved setting.
    resolved = flatten_settings(job.spec.model_dump())
    values = {key: resolved.get(key, value) for key, value in overrides.items()}
    settings = {k: v for k, v in values.items() if k.startswith(_NAMING_PREFIXES) and v != name}
    return append_settings_to_name(name, settings)


def append_settings_to_name(name: str, settings: Params) -> str:
    """Return `name` followed by the first few `settings`, with keys shortened where unambiguous."""
    shown = dict(list(redact_tree(settings).items())[:_MAX_SETTINGS_IN_NAME])
    short_keys = {key: key.removesuffix("._target_").rpartition(".")[2] for key in shown}
    short_key_counts = Counter(short_keys.values())
    parts = [name]
    for key, value in shown.items():
        label = short_keys[key] if short_key_counts[short_keys[key]] == 1 else key
        parts.append(f"{label}={format_short_value(value)[:_MAX_VALUE_LENGTH_IN_NAME]}")
    return " ".join(parts)


def _add_best_prefix(metrics: dict[str, float]) -> dict[str, float]:
    return {names.BEST_PREFIX + name: value for name, value in metrics.items()}
