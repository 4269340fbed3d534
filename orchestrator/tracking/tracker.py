"""The tracking interface of a command. Calls append to the journal and never wait for MLflow."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from orchestrator.errors import StorageError
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import redact, redact_tree
from orchestrator.spec.run import RunSpec, RunStatus
from orchestrator.storage.local import (
    get_home_directory,
    translate_os_errors,
    write_directory_atomically,
)
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory, MetricCurves, read_metric_curves
from orchestrator.tracking.journal import (
    Journal,
    JournalDestination,
    append_record,
    compute_bundle_hash,
    open_for_append,
)
from orchestrator.tracking.mlflow.exporter_client import ExporterClient
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import (
    ArtifactRecord,
    CloseRunRecord,
    ComparisonRecord,
    DatasetInfo,
    DatasetsRecord,
    JournalRecord,
    MetricsRecord,
    OpenRunRecord,
    ReopenRunRecord,
    StateRecord,
    TagsRecord,
    TrialComparison,
    get_time_ms,
)
from orchestrator.tracking.replica import JournalReplica, ResumedElsewhereError


class Tracker:
    """The writer of one journal: a new one, or `journal` for a resume.

    The constructor takes the command lock and starts the exporter process, which opens the store
    in the background. In each method, `key` is the key of the run, trial or sweep to log to.
    """

    def __init__(
        self, spec: RunSpec, reporter: ProgressReporter, journal: Journal | None = None
    ) -> None:
        self.store = TrackingStore.from_uri(spec.tracking.uri)
        self._spec, self._reporter = spec, reporter
        self._is_new_journal = journal is None
        self._journal = journal = journal or Journal.create()
        journal.command_lock.acquire()
        self.key = journal.key  # of the top-level run or sweep
        self.history = JournalHistory(journal)
        self._replica = JournalReplica(journal, spec.checkpoint.path)
        is_pending = journal.pending_path.exists()
        self._previous_destination = journal.read_destination() if is_pending else None
        journal.write_destination(
            JournalDestination(self.store.name, spec.tracking.experiment, spec.checkpoint.path)
        )
        self._file = open_for_append(journal.records_path)
        self._append_lock = threading.Lock()
        # One thread writes artifacts and close records in order, so no trial waits for the disk.
        self._writer = ThreadPoolExecutor(1)
        self._artifact_errors: dict[str, str] = {}  # by run key
        self._journal_error: StorageError | None = None
        self._has_opened_run = False
        self._stop_heartbeat = threading.Event()
        self.exporter = ExporterClient(journal, self.store, reporter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_heartbeat.set()
        self._writer.shutdown()
        with self._append_lock:
            self._file.close()
        if not self._has_opened_run:
            self._roll_back()
            return
        try:
            self._replica.flush_journal()
        except StorageError as error:
            self._reporter.log_info(f"The journal's replica is out of date. {error}")
        finally:
            self._journal.command_lock.release(force=True)
        with self._reporter.track_task("Writing to MLflow"):
            self.exporter.finish(self._spec.tracking.wait_seconds)
        if self._journal.pending_path.exists():
            self._reporter.log_info(
                f"The export to {self.store} is incomplete. The results are on disk, and a "
                "background process retries for up to an hour. After that, run `orchestrator sync`."
            )

    def check_destinations(self) -> None:
        """Raise before training starts if the tracking store or checkpoint.path is unusable."""
        self.exporter.wait_until_connected()
        if self._spec.checkpoint.path:
            self._replica.flush_journal()

    def open_run(
        self,
        key: str,
        name: str,
        params: dict[str, str],
        tags: dict[str, str],
        parent_key: str | None,
    ) -> None:
        """Open a run, or reopen it with its original params, which are immutable in MLflow."""
        if key in self.history.runs:
            self._append(ReopenRunRecord(key, get_time_ms()))
        else:
            params, tags = redact_tree(params), redact_tree(tags)
            self._append(OpenRunRecord(key, get_time_ms(), redact(name), params, tags, parent_key))
        if not self._has_opened_run:
            self._has_opened_run = True
            self._journal.remote_source_path.unlink(missing_ok=True)
            self.exporter.request_export()
            threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def close_run(
        self,
        key: str,
        status: RunStatus,
        tags: dict[str, str],
        state_record: StateRecord | None = None,
    ) -> None:
        """Close a run, and append `state_record` atomically with the close record.

        The record follows the pending artifact writes, so a crash cannot leave a finished run
        without its bundle. If a write failed, the run is closed as failed, without `state_record`.
        """
        if key == self.key:
            self._stop_heartbeat.set()
        record = CloseRunRecord(key, get_time_ms(), status, redact_tree(tags), state_record)

        def append_close_record() -> None:
            if error := self.get_write_error(key):
                self._append(
                    CloseRunRecord(key, record.time_ms, "failed", {names.REASON_TAG: error})
                )
            else:
                self._append(record)

        self._writer.submit(append_close_record)

    def log_metric_point(
        self, key: str, metrics: dict[str, float], step: int, point_id: tuple[str, int]
    ) -> None:
        """Log a point on a curve. `point_id` is its series name and its number in that series."""
        self._append(MetricsRecord(key, get_time_ms(), metrics, step, point_id))

    def log_scalar_metrics(self, key: str, metrics: dict[str, float], step: int) -> None:
        self._append(MetricsRecord(key, get_time_ms(), metrics, step))

    def log_tags(self, key: str, tags: dict[str, str]) -> None:
        self._append(TagsRecord(key, get_time_ms(), redact_tree(tags)))

    def log_datasets(self, key: str, datasets: list[DatasetInfo]) -> None:
        redacted = [DatasetInfo(*redact_tree(dataset)) for dataset in datasets]
        self._append(DatasetsRecord(key, get_time_ms(), redacted))

    def log_comparison(self, key: str, comparison: TrialComparison) -> None:
        redacted = TrialComparison(*redact_tree(comparison))
        self._append(ComparisonRecord(key, get_time_ms(), redacted))

    def log_artifact(self, key: str, path: Path) -> None:
        """Log a file or directory in the home directory. It must exist until it is exported."""
        relative_path = str(path.relative_to(get_home_directory()))
        self._append(ArtifactRecord(key, get_time_ms(), relative_path))
        if self._spec.checkpoint.path and path.name == names.BUNDLE_ARTIFACT:
            self.log_tags(key, {names.BUNDLE_TAG: compute_bundle_hash(path)})

    def save_artifact(self, key: str, path: Path, content: str | dict[str, bytes]) -> None:
        """Write a text file, or a directory's files by name, in the background, and then log it."""

        def write_artifact() -> None:
            try:
                with translate_os_errors("write", path):
                    if isinstance(content, str):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_text(content, encoding="utf-8")
                    else:
                        write_directory_atomically(path, content)
            except StorageError as error:
                self._artifact_errors[key] = str(error)
            else:
                self.log_artifact(key, path)

        self._writer.submit(write_artifact)

    def append_state_record(self, record: StateRecord) -> None:
        """Append a record for `resume` to read. It is not redacted, so it must hold no secret."""
        self._append(record)

    def read_metric_curves(self, keys: list[str]) -> dict[str, MetricCurves]:
        return read_metric_curves(self._journal, keys)

    def wait_for_artifacts(self) -> None:
        """Wait for the pending artifact writes, and raise StorageError if any write failed."""
        self._writer.submit(lambda: None).result()
        self.raise_write_error()
        self.exporter.request_export()  # upload the artifacts during the test evaluation

    def run_after_pending_writes(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the writer thread, after the pending artifacts and close records."""
        self._writer.submit(callback)

    def flush_journal(self) -> None:
        """Make the journal durable. Call this before each checkpoint, which must not be ahead."""
        self.raise_write_error()
        try:
            self._replica.flush_journal()
        except ResumedElsewhereError as error:
            self._journal_error = error
            raise

    def get_write_error(self, key: str) -> str | None:
        """Return the error from writing the run's artifacts, or the top-level run's journal."""
        if self._journal_error and key == self.key:
            return str(self._journal_error)
        return self._artifact_errors.get(key)

    def raise_write_error(self) -> None:
        """Raise StorageError if a record or an artifact of any run could not be written."""
        if self._journal_error:
            raise self._journal_error
        if self._artifact_errors:
            raise StorageError(next(iter(self._artifact_errors.values())))

    def _roll_back(self) -> None:
        """Undo the constructor's changes, for a command that failed before opening a run."""
        self.exporter.kill()
        if self._is_new_journal:
            self._journal.delete()
        elif self._previous_destination:
            self._journal.write_destination(self._previous_destination)
        else:
            self._journal.pending_path.unlink(missing_ok=True)
        self._journal.command_lock.release(force=True)

    def _append(self, record: JournalRecord) -> None:
        """Append `record`. After a failed append, drop all records, so the journal has no gap."""
        with self._append_lock:
            if self._journal_error or self._file.closed:
                return
            try:
                with translate_os_errors("write", self._journal.records_path):
                    append_record(self._file, record)
            except StorageError as error:
                self._journal_error = error

    def _send_heartbeats(self) -> None:
        while not self._stop_heartbeat.is_set():
            time_ms = get_time_ms()
            self._append(TagsRecord(self.key, time_ms, {names.HEARTBEAT_TAG: str(time_ms)}))
            # The exporter also updates the replica, but a slow MLflow server may block it.
            with suppress(StorageError):
                self.flush_journal()
            self._stop_heartbeat.wait(names.HEARTBEAT_INTERVAL_SECONDS)
