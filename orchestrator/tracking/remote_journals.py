"""Journals that a cluster job writes: published to their replica, and pulled back from it."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from filelock import Timeout

from orchestrator.progress import ProgressReporter
from orchestrator.storage.local import ensure_home_subdirectory, translate_os_errors
from orchestrator.storage.object_store import open_object_store
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.journal import (
    Journal,
    JournalDestination,
    append_record,
    encode_json_line,
    find_journal_files,
    open_for_append,
)
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import PlanRecord, StateRecord
from orchestrator.tracking.replica import JournalReplica

_ABANDON_TIMEOUT_SECONDS = 24 * 3600  # stop pulling a journal that has been idle for this long


@dataclass(frozen=True)
class JobExitRecord:
    """The last file that a job writes next to its journal's replica. The fields are its keys."""

    status: str
    error: str = ""  # set if the job ended without a run result
    is_delivered: bool = False  # to the tracking store in the job's plan


STOPPED_BEFORE_TRAINING = JobExitRecord(
    "interrupted", "The job was stopped before training started."
)


class JobFiles:
    """The log and exit record of the job `job_id`, stored with the replica of the journal `key`."""

    def __init__(self, location: str, key: str, job_id: str) -> None:
        self._store = open_object_store(f"{location}/{key}/jobs")
        self._log_key, self._exit_record_key = f"{job_id}.log", f"{job_id}.json"

    def read_exit_record(self) -> JobExitRecord | None:
        if not self._store.exists(self._exit_record_key):
            return None
        return JobExitRecord(**json.loads(self._store.read(self._exit_record_key)))

    def write_exit_record(self, record: JobExitRecord) -> None:
        self._store.write(self._exit_record_key, encode_json_line(asdict(record)))

    def read_log(self) -> str:
        if not self._store.exists(self._log_key):
            return ""
        return self._store.read(self._log_key).decode(errors="replace")

    def write_log(self, content: bytes) -> None:
        self._store.write(self._log_key, content)


@dataclass(frozen=True)
class _RemoteSource:
    """The contents of `followed.json`."""

    location: str  # of the replica
    store_name: str  # the tracking store that this machine exports the records to
    has_ended: bool = False  # only the trial bundles remain to be downloaded


def publish_journal(
    journal: Journal,
    state_records: Iterable[StateRecord],
    location: str,
    store: TrackingStore,
) -> None:
    """Append `state_records` and upload the journal to `location`, for a job to continue.

    The caller must hold the command lock. Afterwards, only the job may append.
    """
    path = journal.records_path
    with translate_os_errors("write", path), open_for_append(path) as file:
        for record in state_records:
            append_record(file, record)
    JournalReplica(journal, location).flush_journal()
    _write_remote_source(journal, _RemoteSource(location, store.name))


def register_remote_journals(location: str, store: TrackingStore) -> None:
    """Mark every journal at `location` for pulling, unless it is destined for another store."""
    for key in filter(names.is_run_key, open_object_store(location).list_directories("")):
        journal = Journal(ensure_home_subdirectory("journals", key).name)
        destination = _read_remote_source(journal) or (
            journal.pending_path.exists() and journal.read_destination()
        )
        if not destination or destination.store_name == store.name:
            _write_remote_source(journal, _RemoteSource(location, store.name))


def list_remote_journals() -> Iterator[tuple[Journal, str]]:
    """Yield each journal that is marked for pulling, with the location of its replica."""
    for path in find_journal_files("followed.json"):
        if source := _read_remote_source(journal := Journal(path.parent.name)):
            yield journal, source.location


def pull_remote_journal(
    journal: Journal, reporter: ProgressReporter, include_trial_bundles: bool
) -> None:
    """Download the new records and artifacts of `journal`, and mark them for export.

    This waits for any concurrent pull. Trial bundles are optional because they may be gigabytes.
    """
    with journal.create_lock("pull"):
        source = _read_remote_source(journal) if _is_unlocked(journal) else None
        if source and not source.has_ended:
            _pull_records(journal, source, reporter)
    if not include_trial_bundles or not (source := _read_remote_source(journal)):
        return
    with journal.create_lock("bundles"):
        downloaded = JournalReplica(journal, source.location).download_missing_files(reporter)
    with journal.create_lock("pull"):
        if _is_unlocked(journal) and _read_remote_source(journal) == source:
            if downloaded:
                journal.rewind_artifact_export(source.store_name, downloaded)
                _pull_records(journal, source, reporter)
            if source.has_ended:
                journal.remote_source_path.unlink(missing_ok=True)


def _pull_records(journal: Journal, source: _RemoteSource, reporter: ProgressReporter) -> None:
    replica = JournalReplica(journal, source.location)
    history = JournalHistory(journal) if replica.pull_new_records(reporter) else None
    if history is None or not (plans := history.get_state_records(PlanRecord)):
        journal.remote_source_path.unlink()  # the replica has diverged, or the run never started
        return
    plan, job, run = plans[-1], plans[-1].job, history.runs.get(journal.key)
    job_files = JobFiles(source.location, journal.key, job.job_id) if job else None
    exit_record = job_files.read_exit_record() if job_files else None
    if exit_record:  # the job may have appended records since the first pull
        replica.pull_new_records(reporter)
        run = JournalHistory(journal).runs.get(journal.key)
    last_active = max(job.submit_time if job else 0, run.last_record_ms / 1000 if run else 0)
    idle_seconds = time.time() - last_active
    has_ended = bool(exit_record if job else run and run.close_record)
    # If the remote machine exports to the same server, take over only after it has stopped, since
    # two concurrent exporters could each create the same run.
    shares_store = plan.store_name == source.store_name and TrackingStore(plan.store_name).is_shared
    has_stopped = has_ended or idle_seconds > names.HEARTBEAT_TIMEOUT_SECONDS
    is_exported = exit_record is not None and exit_record.is_delivered
    if run and (not shares_store or (has_stopped and not is_exported)):
        if shares_store:
            journal.adopted_path.touch()
        experiment = plan.settings["tracking.experiment"]
        journal.write_destination(JournalDestination(source.store_name, experiment, is_remote=True))
    if has_ended or idle_seconds > _ABANDON_TIMEOUT_SECONDS:
        _write_remote_source(journal, replace(source, has_ended=True))


def _is_unlocked(journal: Journal) -> bool:
    """Return True if no process holds the command lock of `journal`."""
    with suppress(Timeout), journal.create_lock("command", timeout=0.5):
        return True
    return False


def _read_remote_source(journal: Journal) -> _RemoteSource | None:
    with suppress(FileNotFoundError):
        fields = json.loads(journal.remote_source_path.read_bytes())
        return _RemoteSource(fields["location"], fields["store"], fields.get("is_over", False))
    return None


def _write_remote_source(journal: Journal, source: _RemoteSource) -> None:
    fields = {"location": source.location, "store": source.store_name, "is_over": source.has_ended}
    journal.write_json(journal.remote_source_path, fields)
