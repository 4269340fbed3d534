"""Exports a journal to MLflow in batches. Every step is idempotent, so any step can be retried."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal, Self

from filelock import Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from orchestrator.errors import StorageError, TrackingError
from orchestrator.storage.local import get_home_directory
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.journal import (
    Journal,
    append_json_line,
    append_record,
    open_for_append,
    read_json_lines,
)
from orchestrator.tracking.mlflow import views
from orchestrator.tracking.mlflow.client_sink import ClientSink
from orchestrator.tracking.mlflow.exporter_client import StatusCallback
from orchestrator.tracking.mlflow.mlflow_compat import UnsupportedSchemaError
from orchestrator.tracking.mlflow.sink import MlflowSink, group_run_updates
from orchestrator.tracking.mlflow.sqlite_sink import SqliteSink
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import (
    ArtifactRecord,
    CloseRunRecord,
    ComparisonRecord,
    JsonObject,
    OperationRecord,
    decode_operation,
)
from orchestrator.tracking.replica import JournalReplica, ResumedElsewhereError

# Run updates and artifacts are exported independently, each with its own journal offset. The
# values are stored in the export log.
_Stream = Literal["facts", "files"]
_UPDATES: _Stream = "facts"
_ARTIFACTS: _Stream = "files"
_RECORDS_PER_BATCH = 10_000
_COMMAND_LOCK_TIMEOUT_SECONDS = 0.5


class JournalExporter:
    """The one exporter of `journal`. Use it only inside `store.open_client()`.

    The constructor waits up to `lock_timeout` seconds for another exporter of the journal to exit.
    It raises FileNotFoundError if the journal is no longer pending for `store`. `on_status`
    receives the experiment id, each new run id, and any fallback to MLflow's client.
    """

    def __init__(
        self,
        journal: Journal,
        store: TrackingStore,
        on_status: StatusCallback,
        lock_timeout: float = -1,
    ) -> None:
        journal.check_version()
        self._journal, self._on_status = journal, on_status
        destination, self._client = journal.read_destination(), MlflowClient(store.uri)
        if destination.store_name != store.name:
            raise FileNotFoundError(f"The journal {journal.key} is now destined for another store.")
        self._experiment_id = get_or_create_experiment(self._client, destination.experiment, store)
        on_status({"experiment_id": self._experiment_id})
        self._replica = JournalReplica(journal, destination.replica_location)
        self._is_remote = destination.is_remote
        sqlite_sink = self._open_sqlite_sink(store)
        self._lock = journal.create_lock("export", lock_timeout)
        self._lock.acquire()
        log_path = journal.get_export_log_path(store.name)
        runs_may_exist = log_path.exists() or journal.adopted_path.exists()
        self._sink: MlflowSink = sqlite_sink or ClientSink(
            store, self._client, self._experiment_id, runs_may_exist
        )
        self._log = _ExportLog(log_path)
        self._upload_executor = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        self._last_upload_error: BaseException | None = None
        on_status({"run_ids": self.run_ids})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._upload_executor.shutdown()
        self._log.close()
        self._lock.release()

    @property
    def run_ids(self) -> dict[str, str]:
        """The MLflow ids of the runs that have been created, by run key."""
        return self._log.run_ids

    def export_new_records(self) -> None:
        """Export the new records. Artifacts upload in the background, so they delay no metric."""
        if self._upload is None or self._upload.done():
            self._last_upload_error = self._upload.exception() if self._upload else None
            self._upload = self._start_upload()
        self._export_stream(_UPDATES, self._write_updates)
        if self._last_upload_error:
            raise self._last_upload_error

    def finish_export(self) -> None:
        """Export everything after the command has ended, unless a resume has taken the journal."""
        journal = self._journal
        with suppress(Timeout):
            with journal.create_lock("command", _COMMAND_LOCK_TIMEOUT_SECONDS):
                if not self._is_remote:
                    _close_orphaned_runs(journal)
                exported_size = journal.records_path.stat().st_size
            self._export_stream(_UPDATES, self._write_updates)
            self._start_upload().result()
            with journal.create_lock("command", _COMMAND_LOCK_TIMEOUT_SECONDS):
                if journal.records_path.stat().st_size == exported_size:
                    journal.pending_path.unlink(missing_ok=True)

    def _open_sqlite_sink(self, store: TrackingStore) -> SqliteSink | None:
        if (path := store.sqlite_path) is None:
            return None
        artifact_location = self._client.get_experiment(self._experiment_id).artifact_location
        try:
            return SqliteSink(path, self._experiment_id, artifact_location)
        except UnsupportedSchemaError as error:
            message = f"Writing to {store} through MLflow's client, which is slower than SQL"
            self._on_status({"fallback_warning": f"{message}: {error}."})
            return None

    def _start_upload(self) -> Future[None]:
        return self._upload_executor.submit(self._export_stream, _ARTIFACTS, self._upload_artifacts)

    def _export_stream(
        self, stream: _Stream, export_batch: Callable[[list[OperationRecord]], None]
    ) -> None:
        while batch := list(islice(self._read_operations(stream), _RECORDS_PER_BATCH)):
            if self._flush_replica():
                export_batch([record for record, _ in batch if record])
            self._log.record_offset(stream, batch[-1][1])

    def _read_operations(self, stream: _Stream) -> Iterator[tuple[OperationRecord | None, int]]:
        """Yield each unexported line's operation, if it has one, with the line's end offset."""
        lines = read_json_lines(self._journal.records_path, self._log.offsets[stream])
        for fields, end_offset in lines:
            record = decode_operation(fields)
            is_upload = stream == _ARTIFACTS and isinstance(record, ArtifactRecord)
            if record and is_upload and record.run_key not in self.run_ids:
                return  # the artifact must wait until its run has been created
            yield record, end_offset

    def _flush_replica(self) -> bool:
        """Make the records durable, so that a resume knows of every point that MLflow has.

        Return False if another machine has resumed the run. Other failures do not stop the export.
        """
        try:
            self._replica.flush_journal()
        except StorageError as error:
            return not isinstance(error, ResumedElsewhereError)
        return True

    def _write_updates(self, records: list[OperationRecord]) -> None:
        self._sink.write_updates(group_run_updates(records), self.run_ids, self._add_run_ids)
        for record in records:
            if isinstance(record, ComparisonRecord):
                tags = views.build_comparison_tags(self.run_ids[record.run_key], record.comparison)
                for name, value in tags.items():
                    self._client.set_experiment_tag(self._experiment_id, name, value)

    def _add_run_ids(self, run_ids: dict[str, str]) -> None:
        self._on_status({"run_ids": run_ids})  # first, because the append fails on a full disk
        self._log.record_run_ids(run_ids)

    def _upload_artifacts(self, records: list[OperationRecord]) -> None:
        # A file that was logged several times is uploaded once.
        artifacts = dict.fromkeys(
            (self.run_ids[record.run_key], get_home_directory() / record.path)
            for record in records
            if isinstance(record, ArtifactRecord)
        )
        self._sink.upload_artifacts([(run_id, path) for run_id, path in artifacts if path.exists()])


class _ExportLog:
    """The durable progress of one journal's export to one store."""

    def __init__(self, path: Path) -> None:
        self.run_ids: dict[str, str] = {}
        self.offsets = {_UPDATES: 0, _ARTIFACTS: 0}
        self._path = path
        self._lock = threading.Lock()
        self._file: BinaryIO | None = open_for_append(path)
        for entry, _ in read_json_lines(path):
            self.run_ids |= entry.get("run_ids", {})
            self.offsets |= entry.get("offsets", {})
            if "files_again_from" in entry:  # from `Journal.rewind_artifact_export`
                self.offsets[_ARTIFACTS] = min(self.offsets[_ARTIFACTS], entry["files_again_from"])

    def record_run_ids(self, run_ids: dict[str, str]) -> None:
        self.run_ids |= run_ids
        self._append({"run_ids": run_ids})

    def record_offset(self, stream: _Stream, offset: int) -> None:
        self.offsets[stream] = offset
        self._append({"offsets": {stream: offset}})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _append(self, entry: JsonObject) -> None:
        with self._lock:
            if self._file is None:  # the last append failed, and its run ids may be lost
                self._file = open_for_append(self._path)
                entry = entry | {"run_ids": self.run_ids}
            file, self._file = self._file, None
            append_json_line(file, entry)
            self._file = file


def get_or_create_experiment(client: MlflowClient, name: str, store: TrackingStore) -> str:
    """Return the id of the experiment `name`. Raise TrackingError if it has been deleted."""
    if client.get_experiment_by_name(name) is None:
        try:
            tags = names.EXPERIMENT_TAGS | views.build_overview_tags()
            return client.create_experiment(name, store.artifact_root, tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # created by a concurrent command
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage == "deleted":
        raise TrackingError(
            f"The MLflow experiment {name} was deleted. Restore it with `mlflow experiments "
            "restore`, or choose another with tracking.experiment=NAME."
        )
    return str(experiment.experiment_id)


def _close_orphaned_runs(journal: Journal) -> None:
    """Close, as interrupted, the runs that a killed command left open."""
    tags = {names.REASON_TAG: "The command was killed."}
    with open_for_append(journal.records_path) as file:
        for key, run in JournalHistory(journal).runs.items():
            if run.close_record is None:
                append_record(file, CloseRunRecord(key, run.last_record_ms, "interrupted", tags))
