"""Saving, loading and pruning of the checkpoints that jobs send to the driver.

A checkpoint is an event, and the driver stores it. The same path then serves a run, a pack and a
DDP group, and workers need no storage. The driver also flushes the journal before each write, so
a checkpoint is never ahead of the journal and a resume loses no metric point.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from orchestrator.errors import StorageError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.run import CheckpointSpec
from orchestrator.storage.checkpoints import CheckpointStore
from orchestrator.tracking.journal import get_run_directory
from orchestrator.tracking.records import PlanRecord
from orchestrator.tracking.tracker import Tracker


class CheckpointManager:
    """Writes checkpoints on a background thread, in one sequence for each `pack_id`."""

    def __init__(self, spec: CheckpointSpec, tracker: Tracker, reporter: ProgressReporter) -> None:
        self._spec, self._tracker, self._reporter = spec, tracker, reporter
        self._store = self._open_store(spec.path)
        self._pack_ids = self._store.list_pack_ids() if tracker.history.runs else set()
        # Newest first. A path that no plan has used yet may hold a copy of the previous one.
        plans = reversed(tracker.history.get_state_records(PlanRecord))
        paths = list(dict.fromkeys(plan.checkpoint_path for plan in plans))
        self._search_paths = paths if spec.path in paths else [spec.path, *paths]
        self._executor = ThreadPoolExecutor(1)
        self._unwritten: dict[int, bytes] = {}  # by pack id
        self._has_last_write_failed = False

    def load_latest(self, pack_id: int) -> bytes | None:
        """Return the newest checkpoint of `pack_id`, from any checkpoint.path that the run used."""
        for path in self._search_paths:
            content = None
            if path != self._spec.path:
                with suppress(StorageError):
                    content = self._open_store(path).load_latest(pack_id, self._reporter.log_info)
            elif pack_id in self._pack_ids:
                content = self._store.load_latest(pack_id, self._reporter.log_info)
            if content:
                return content
        return None

    def save(self, pack_id: int, content: bytes) -> None:
        """Queue `content` for writing after the pending run-close records.

        Those records belong to trials that have left the pack, and which `content` therefore
        lacks. A newer checkpoint for `pack_id` replaces an unwritten one.
        """

        def enqueue_write() -> None:
            self._unwritten[pack_id] = content
            self._executor.submit(self._write_checkpoint, pack_id)

        self._pack_ids.add(pack_id)
        self._tracker.run_after_pending_writes(enqueue_write)

    def prune(self, pack_id: int, keep: int) -> None:
        """Delete all but the last `keep` checkpoints of `pack_id`, after the pending records."""
        if pack_id in self._pack_ids:
            self._tracker.run_after_pending_writes(
                partial(self._executor.submit, self._prune_checkpoints, pack_id, keep)
            )

    def wait_for_writes(self) -> None:
        """Block until the queued artifacts and checkpoints have been written."""
        with self._reporter.track_task("Saving"):
            self._tracker.wait_for_artifacts()
            self._executor.submit(lambda: None).result()

    def _open_store(self, path: str | None) -> CheckpointStore:
        key = self._tracker.key
        return CheckpointStore(f"{path}/{key}" if path else str(get_run_directory(key)))

    def _write_checkpoint(self, pack_id: int) -> None:
        if (content := self._unwritten.pop(pack_id, None)) is None:
            return
        try:
            self._tracker.flush_journal()
            self._store.save(pack_id, content, self._spec.keep)
        except StorageError as error:
            if not self._has_last_write_failed:
                self._reporter.log_info(
                    f"Could not save a checkpoint; the last valid one is kept. {error}"
                )
            self._has_last_write_failed = True
        else:
            if self._has_last_write_failed:
                self._reporter.log_info("Checkpoints are being saved again.")
            self._has_last_write_failed = False

    def _prune_checkpoints(self, pack_id: int, keep: int) -> None:
        # An error stays in the unread future, because leftover checkpoints only cost space.
        self._tracker.flush_journal()
        self._store.prune(pack_id, keep)
