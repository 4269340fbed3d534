"""A replica of a journal and its artifacts at checkpoint.path, from which any machine can resume.

The records are stored as immutable segments, each named by its byte offset in the journal. Two
machines that append at the same offset therefore conflict, and the later one stops.
"""

import json
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from orchestrator.errors import InputError, StorageError
from orchestrator.progress import ProgressReporter
from orchestrator.storage.local import (
    LocalObjectStore,
    flush_to_disk,
    get_home_directory,
    translate_os_errors,
)
from orchestrator.storage.object_store import ObjectStore, open_object_store
from orchestrator.tracking.journal import Journal, compute_short_hash
from orchestrator.tracking.names import BUNDLE_ARTIFACT, HEARTBEAT_INTERVAL_SECONDS
from orchestrator.tracking.records import (
    ArtifactRecord,
    CloseRunRecord,
    OpenRunRecord,
    OperationRecord,
    PlanRecord,
    ReopenRunRecord,
    decode_operation,
    decode_record,
)

_MAX_CONCURRENT_TRANSFERS = 16
_LIVENESS_TIMEOUT_SECONDS = 4 * HEARTBEAT_INTERVAL_SECONDS


class ResumedElsewhereError(StorageError):
    """Another machine has resumed the run and now owns its replica."""


class JournalReplica:
    """The replica of `journal` under `location`. With no location, nothing is replicated."""

    def __init__(self, journal: Journal, location: str | None) -> None:
        self._journal = journal
        self._location = location
        self._local_store = LocalObjectStore(journal.directory)
        # This local file holds the number of journal bytes that the replica is known to have.
        self._offset_file_name = f"mirrored-{compute_short_hash(location or '')}"

    @cached_property
    def _remote_store(self) -> ObjectStore:
        assert self._location is not None
        return open_object_store(f"{self._location}/{self._journal.key}")

    def flush_journal(self) -> None:
        """Sync the journal to disk, and upload its new records and artifacts to the replica."""
        with translate_os_errors("write", self._journal.records_path):
            flush_to_disk(self._journal.records_path)
        if self._location:
            with self._journal.create_lock("replica"):
                while not self._push_segment():
                    pass

    def restore_journal(self) -> None:
        """Replace the local journal with the replica if the replica has records that it lacks.

        Raise InputError if the run is still active on the machine that wrote them.
        """
        if not self._location:
            return
        journal, remote_store = self._journal, self._remote_store
        records_path = journal.records_path
        with journal.create_lock("replica"):
            content = self._read_segments(remote_store.list_keys("journal"))
            is_behind = not (
                records_path.exists() and records_path.read_bytes().startswith(content)
            )
            if is_behind or journal.remote_source_path.exists():
                self._check_run_inactive(content)
            if is_behind:
                self._download_files(remote_store.list_keys("runs"), ProgressReporter())
                journal.reset_export_logs()
                self._local_store.write(records_path.name, content)
            self._write_replicated_offset(len(content))

    def pull_new_records(self, reporter: ProgressReporter) -> bool:
        """Append the replica's new records, and download their artifacts except trial bundles.

        Return False if the local journal has records that the replica lacks, or if both are empty.
        """
        journal = self._journal
        with journal.create_lock("replica"):
            offset = self._read_replicated_offset()
            local_content = self._read_complete_lines(0) if journal.records_path.exists() else b""
            first_key, keys = _get_segment_key(offset), self._remote_store.list_keys("journal")
            new_content = self._read_segments([key for key in keys if key >= first_key])
            has_diverged = not new_content.startswith(local_content[offset:])
            if has_diverged or not (local_content or new_content):
                return False
            if new_content:
                self._download_artifacts(new_content, reporter)
                content = local_content[:offset] + new_content
                self._local_store.write(journal.records_path.name, content)
                self._write_replicated_offset(offset + len(new_content))
        return True

    def download_missing_files(self, reporter: ProgressReporter) -> list[str]:
        """Download the files that `pull_new_records` skipped, and return their relative paths."""
        keys = self._remote_store.list_keys("runs")
        missing_keys = [key for key in keys if not (get_home_directory() / key).exists()]
        self._download_files(missing_keys, reporter)
        return missing_keys

    def _push_segment(self) -> bool:
        """Upload the new records. Return False if some remain, after an interrupted upload."""
        offset = self._read_replicated_offset()
        key, segment = _get_segment_key(offset), self._read_complete_lines(offset)
        # Check before uploading any artifact, which would overwrite the other machine's.
        if self._remote_store.exists(key):
            self._check_no_conflict(segment, self._remote_store.read(key))
        if not segment:
            return True
        paths = {get_home_directory() / record.path for record in _find_artifact_records(segment)}
        files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
        with ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS) as executor:
            list(executor.map(self._upload_file, filter(Path.exists, files)))
        stored_segment = self._remote_store.put_if_absent(key, segment)
        self._check_no_conflict(segment, stored_segment)
        self._write_replicated_offset(offset + len(stored_segment))
        return stored_segment == segment

    def _check_no_conflict(self, local_segment: bytes, stored_segment: bytes) -> None:
        if not local_segment.startswith(stored_segment):
            raise ResumedElsewhereError(
                f"The run was resumed from {self._location} on another machine."
            )

    def _check_run_inactive(self, content: bytes) -> None:
        """Raise InputError if the run in the journal `content` is open and recently active."""
        records = [decode_record(json.loads(line)) for line in content.splitlines()]
        if records and isinstance(records[-1], PlanRecord) and records[-1].job:
            return  # `submit` has made this check
        is_open, last_record_ms = False, 0
        for record in records:
            if isinstance(record, OperationRecord) and record.run_key == self._journal.key:
                last_record_ms = record.time_ms
                if isinstance(record, OpenRunRecord | ReopenRunRecord | CloseRunRecord):
                    is_open = not isinstance(record, CloseRunRecord)
        idle_seconds = time.time() - last_record_ms / 1000
        if is_open and idle_seconds < _LIVENESS_TIMEOUT_SECONDS:
            raise InputError(
                f"Run {self._journal.key[:8]} was running on another machine "
                f"{max(0, idle_seconds):.0f} s ago. Stop it there. If that machine is gone, try "
                f"again in {_LIVENESS_TIMEOUT_SECONDS - idle_seconds:.0f} s."
            )

    def _download_artifacts(self, content: bytes, reporter: ProgressReporter) -> None:
        """Download the artifacts that the records in `content` name, except trial bundles."""
        required_paths, deferred_paths = set[str](), set[str]()
        for record in _find_artifact_records(content):
            is_trial = record.run_key != self._journal.key
            is_deferred = is_trial and record.path.endswith(f"/{BUNDLE_ARTIFACT}")
            (deferred_paths if is_deferred else required_paths).add(record.path)
        keys = self._remote_store.list_keys("runs") if required_paths or deferred_paths else []
        # A resumed trial's bundle supersedes the local one.
        outdated_paths = deferred_paths - required_paths
        for key in keys:
            if key.rpartition("/")[0] in outdated_paths and _is_run_file_key(key):
                shutil.rmtree((get_home_directory() / key).parent, ignore_errors=True)
        required_keys = [key for key in keys if required_paths & {key, key.rpartition("/")[0]}]
        self._download_files(required_keys, reporter)

    def _download_files(self, keys: list[str], reporter: ProgressReporter) -> None:
        if not keys:
            return
        label = f"Fetching the files of {self._journal.key[:8]}"
        with (
            reporter.track_task(label, len(keys)) as advance,
            ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS) as executor,
        ):
            for _ in executor.map(self._download_file, keys):
                advance(1)

    def _download_file(self, key: str) -> None:
        if _is_run_file_key(key):
            LocalObjectStore(get_home_directory()).write(key, self._remote_store.read(key))

    def _upload_file(self, path: Path) -> None:
        key = path.relative_to(get_home_directory()).as_posix()
        self._remote_store.write(key, LocalObjectStore(get_home_directory()).read(key))

    def _read_segments(self, keys: list[str]) -> bytes:
        with ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS) as executor:
            return b"".join(executor.map(self._remote_store.read, keys))

    def _read_complete_lines(self, offset: int) -> bytes:
        with self._journal.records_path.open("rb") as file:
            file.seek(offset)
            content = file.read()
        return content[: content.rfind(b"\n") + 1]

    def _read_replicated_offset(self) -> int:
        with suppress(FileNotFoundError):
            return int((self._journal.directory / self._offset_file_name).read_bytes())
        return 0

    def _write_replicated_offset(self, offset: int) -> None:
        self._local_store.write(self._offset_file_name, b"%d" % offset)


def _find_artifact_records(content: bytes) -> Iterator[ArtifactRecord]:
    # Filter before parsing, because most lines are metric points and this precedes each checkpoint.
    lines = (line for line in content.splitlines() if b'"file"' in line)
    records = (decode_operation(json.loads(line)) for line in lines)
    return (record for record in records if isinstance(record, ArtifactRecord))


def _get_segment_key(offset: int) -> str:
    return f"journal/{offset:012}.jsonl"


def _is_run_file_key(key: str) -> bool:
    """Return True if `key` is inside a run directory. A replica must not write anywhere else."""
    return re.fullmatch(r"runs/[0-9a-f]{32}(/\w[\w.-]*){1,2}", key) is not None
