"""The journal: an append-only log of everything that a run or sweep has done.

Both the export to MLflow and `resume` read it. It is the only record of which metric points were
logged and which trials were sampled, pruned and completed, so MLflow and a resumed sweep cannot
disagree after a crash. A resume appends to the same journal.

A journal is a directory, named by its run key. Runs have keys that are independent of their MLflow
ids, because MLflow may be unreachable when a run starts. The directory contains:

- `records.jsonl`: a header, then one record per line (see `records`).
- `receipts-*.jsonl`: the export log of one tracking store, with each run's MLflow id and the byte
  offsets that the export has reached.
- `pending.json`: the export destination. It exists until every record has been exported.
- `followed.json`: the replica that another machine writes. It exists until all of it is pulled.
- `adopted`: a marker that another machine may have exported some of the records.
"""

import hashlib
import heapq
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self

from filelock import BaseFileLock, FileLock

from orchestrator.errors import TrackingError
from orchestrator.storage.local import (
    LocalObjectStore,
    ensure_home_subdirectory,
    get_home_directory,
)
from orchestrator.tracking.records import (
    ArtifactRecord,
    JournalRecord,
    JsonObject,
    decode_operation,
    encode_record,
)

FORMAT_VERSION = 1
LockName = Literal["command", "export", "replica", "pull", "bundles"]
# The lock files' names are shared with running processes of earlier versions.
_LOCK_FILE_STEMS = {"export": "writer", "replica": "mirror", "pull": "follower"}


class JournalDestination(NamedTuple):
    """The contents of `pending.json`."""

    store_name: str  # contains no password
    experiment: str
    replica_location: str | None = None
    is_remote: bool = False  # another machine writes the journal, and its runs may still be open

    def to_json(self) -> JsonObject:
        return dict(zip(("store", "experiment", "mirror", "is_foreign"), self, strict=True))

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        is_remote = fields.get("is_foreign", False)
        return cls(fields["store"], fields["experiment"], fields.get("mirror"), is_remote)


class Journal:
    """The files and locks of one journal directory."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.directory = get_home_directory() / "journals" / key
        self.records_path = self.directory / "records.jsonl"
        self.adopted_path = self.directory / "adopted"
        self.pending_path = self.directory / "pending.json"
        self.remote_source_path = self.directory / "followed.json"

    @classmethod
    def create(cls) -> Self:
        journal = cls(ensure_home_subdirectory("journals", uuid.uuid4().hex).name)
        journal.write_json(journal.records_path, {"format_version": FORMAT_VERSION})
        return journal

    @classmethod
    def list_pending(cls) -> list[Self]:
        """Return the journals that have not been completely exported."""
        return [cls(path.parent.name) for path in find_journal_files("pending.json")]

    @classmethod
    def list_recent(cls, max_count: int) -> list[Self]:
        paths = get_home_directory().glob("journals/*/records.jsonl")
        newest = heapq.nlargest(max_count, paths, key=os.path.getmtime)
        return [cls(path.parent.name) for path in newest]

    @classmethod
    def find_by_prefix(cls, prefix: str) -> list[Self]:
        """Return the journals whose run key or MLflow run id starts with `prefix`."""
        journals = [cls(path.parent.name) for path in find_journal_files("records.jsonl")]
        return [
            journal
            for journal in journals
            if any(run_id.startswith(prefix) for run_id in (journal.key, *journal.read_root_ids()))
        ]

    @cached_property
    def command_lock(self) -> BaseFileLock:
        """The lock that permits appending. Only a command holds it for more than a moment."""
        return self.create_lock("command", timeout=2)

    def create_lock(self, name: LockName, timeout: float = -1) -> BaseFileLock:
        """Return an unacquired file lock. A negative `timeout` waits indefinitely."""
        path = self.directory / f"{_LOCK_FILE_STEMS.get(name, name)}.lock"
        return FileLock(path, timeout, thread_local=False)

    def check_version(self) -> None:
        """Raise TrackingError if a newer version of the package wrote the journal."""
        header: JsonObject = next((fields for fields, _ in read_json_lines(self.records_path)), {})
        if (version := header.get("format_version", 0)) > FORMAT_VERSION:
            raise TrackingError(
                f"The journal {self.directory} was written by a newer orchestrator (format version "
                f"{version}; this one reads up to {FORMAT_VERSION}). Upgrade orchestrator."
            )

    def read_destination(self) -> JournalDestination:
        return JournalDestination.from_json(json.loads(self.pending_path.read_bytes()))

    def write_destination(self, destination: JournalDestination) -> None:
        self.write_json(self.pending_path, destination.to_json())

    def write_json(self, path: Path, fields: JsonObject) -> None:
        """Replace the journal's file at `path` atomically."""
        LocalObjectStore(self.directory).write(path.name, encode_json_line(fields))

    def get_export_log_path(self, store_name: str) -> Path:
        return self.directory / f"receipts-{compute_short_hash(store_name)}.jsonl"

    def read_run_ids(self, store_name: str) -> dict[str, str]:
        """Return the MLflow run ids in the store `store_name`, by run key."""
        entries = _read_run_id_entries(self.get_export_log_path(store_name))
        return {key: run_id for run_ids in entries for key, run_id in run_ids.items()}

    def reset_export_logs(self) -> None:
        """Make the next export start from the first record, which is safe: export is idempotent."""
        self.adopted_path.touch()
        for path in self.directory.glob("receipts-*"):
            path.unlink()

    def rewind_artifact_export(self, store_name: str, relative_paths: list[str]) -> None:
        """Restart the artifact export at the first record that covers one of `relative_paths`.

        The exporter skips missing files, so call this after downloading them.
        """
        artifact_paths = {*relative_paths, *(path.rpartition("/")[0] for path in relative_paths)}
        offset = 0
        for fields, end_offset in read_json_lines(self.records_path):
            record = decode_operation(fields)
            if isinstance(record, ArtifactRecord) and record.path in artifact_paths:
                break
            offset = end_offset
        log_path = self.get_export_log_path(store_name)
        with self.create_lock("export"), open_for_append(log_path) as export_log:
            append_json_line(export_log, {"files_again_from": offset})

    def delete(self) -> None:
        self.pending_path.unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def read_root_ids(self) -> Iterator[str]:
        """Yield the MLflow id of the top-level run in each store that it was exported to."""
        for path in self.directory.glob("receipts-*"):
            entries = _read_run_id_entries(path)
            yield from islice((run_ids[self.key] for run_ids in entries if self.key in run_ids), 1)


def find_journal_files(file_name: str) -> list[Path]:
    return sorted(get_home_directory().glob(f"journals/*/{file_name}"))


def get_run_directory(key: str) -> Path:
    """Return the directory of the run's artifacts and local checkpoints."""
    return get_home_directory() / "runs" / key


def compute_bundle_hash(bundle_directory: Path) -> str:
    """Hash the bundle's metadata, which distinguishes it from other bundles of the same run."""
    texts = (path.read_text("utf-8") for path in bundle_directory.glob("*.json"))
    return compute_short_hash("".join(texts))


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def open_for_append(path: Path) -> BinaryIO:
    """Open a JSON Lines file unbuffered, so that a killed process loses nothing that it wrote."""
    if path.exists():
        # Remove a partial line left by a power failure or a full disk; it would corrupt the next.
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return path.open("ab", buffering=0)


def append_record(file: BinaryIO, record: JournalRecord) -> None:
    append_json_line(file, encode_record(record))


def append_json_line(file: BinaryIO, fields: JsonObject) -> None:
    """Append `fields` to `file`. After an OSError, reopen the file with `open_for_append`."""
    remaining = encode_json_line(fields)
    while remaining:  # on a full disk the first write is short, and only the next one raises
        remaining = remaining[file.write(remaining) :]


def encode_json_line(fields: JsonObject) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def read_json_lines(path: Path, offset: int = 0) -> Iterator[tuple[JsonObject, int]]:
    """Yield each complete line from the byte `offset` on, with the offset of the line's end."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            yield json.loads(line), offset


def _read_run_id_entries(export_log_path: Path) -> Iterator[dict[str, str]]:
    for entry, _ in read_json_lines(export_log_path) if export_log_path.exists() else ():
        yield entry.get("run_ids", {})
