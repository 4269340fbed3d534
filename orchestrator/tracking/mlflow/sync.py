"""Exports the journals that outages and crashes left pending, and closes stale runs."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from filelock import Timeout

from orchestrator.progress import DeduplicatingReporter, ProgressReporter
from orchestrator.tracking import names
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.exporter_client import ExporterStatus, StatusCallback
from orchestrator.tracking.mlflow.queries import find_stale_runs
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import get_time_ms


@dataclass
class SyncResult:
    """The result of `sync`. The fields are the keys of `sync --json`."""

    run_ids: list[str] = field(default_factory=list)  # the runs in the exported journals
    in_use: int = 0  # the number of journals whose command is still running
    other_stores: list[str] = field(default_factory=list)  # other stores with pending journals
    closed: list[str] = field(default_factory=list)  # the ids of the stale runs that were closed


def export_pending_journals(
    store: TrackingStore, lock_timeout: float = -1, reporter: ProgressReporter | None = None
) -> SyncResult:
    """Export the journals that are pending for `store`.

    Those of other stores are only listed, because a journal does not hold its store's password.
    Wait up to `lock_timeout` seconds for each journal that another process is exporting; a
    negative value waits indefinitely. A fallback to MLflow's client is logged once to `reporter`.
    """
    result, warnings = SyncResult(), DeduplicatingReporter(reporter or ProgressReporter())

    def report_fallback(status: ExporterStatus) -> None:
        if warning := status.get("fallback_warning"):
            warnings.log_info(warning)

    for journal in Journal.list_pending():
        try:
            is_remote = journal.read_destination().is_remote
            with nullcontext() if is_remote else journal.create_lock("command", timeout=0):
                store_name = journal.read_destination().store_name
            if store_name == store.name:
                # A remote journal's other exporter is a call like this one, and finishes soon.
                timeout = -1 if is_remote else lock_timeout
                result.run_ids += _export_journal(journal, store, report_fallback, timeout)
            elif store_name not in result.other_stores:
                result.other_stores.append(store_name)
        except Timeout:
            result.in_use += 1
        except FileNotFoundError:  # its exporter process has finished since the listing
            continue
    return result


def close_stale_runs(store: TrackingStore) -> list[str]:
    """Close the runs whose machine and journal are gone, and return their ids.

    A resume reopens them.
    """
    with store.open_client() as client:
        run_ids = find_stale_runs(client)
        for run_id in run_ids:
            client.set_tag(run_id, names.STATUS_TAG, "interrupted")
            client.set_tag(run_id, names.REASON_TAG, names.HEARTBEAT_TIMEOUT_REASON)
            client.set_terminated(run_id, names.MLFLOW_STATUS["interrupted"], get_time_ms())
    return run_ids


def _export_journal(
    journal: Journal, store: TrackingStore, on_status: StatusCallback, lock_timeout: float
) -> list[str]:
    with store.open_client():
        from orchestrator.tracking.mlflow.exporter import JournalExporter

        try:
            with JournalExporter(journal, store, on_status, lock_timeout) as exporter:
                exporter.finish_export()
        except (Timeout, FileNotFoundError):  # another exporter has the journal, or has finished it
            return []
    return list(exporter.run_ids.values())
