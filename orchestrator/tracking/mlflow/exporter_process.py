"""The background process that exports one command's journal while the command appends to it.

It is a process, not a thread, for three reasons. MLflow's imports and queries never hold the
training loop's GIL. It opens the store while the command imports PyTorch. And it can outlive the
command, to close a killed command's runs or to finish with a slow or unavailable server.

Standard input carries one JSON line of settings, then a byte for each request to export without
delay. End of file means that the command has ended. Standard output carries one ExporterStatus per
line, as JSON.
"""

import gc
import json
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

from filelock import Timeout

from orchestrator.errors import TrackingError
from orchestrator.tracking.journal import Journal, encode_json_line
from orchestrator.tracking.mlflow.exporter_client import ExporterStatus, StatusCallback
from orchestrator.tracking.mlflow.store import TrackingStore, describe_store_error, is_outage

_EXPORT_INTERVAL_SECONDS = 1.0
_REPLICATED_EXPORT_INTERVAL_SECONDS = 10.0  # each batch also creates an object in S3
_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS = 0.5, 15
_RETRY_TIMEOUT_SECONDS = 3600


def main() -> None:
    gc.set_threshold(100_000)  # otherwise garbage collection takes a third of MLflow's import time
    # Ray Jobs and systemd send SIGTERM to all of a command's processes, before it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open(0, "rb", buffering=0, closefd=False) as stdin:  # `select` needs the rest unread
        settings = json.loads(stdin.readline())
    journal, store = Journal(settings["key"]), TrackingStore(settings["uri"])
    # Redirect library output to standard error, so that it cannot corrupt the status messages.
    status_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send_status(status: ExporterStatus) -> None:
        with suppress(BrokenPipeError):  # the command has ended
            status_pipe.write(encode_json_line(dict(status)))
            status_pipe.flush()

    try:
        with store.open_client():
            if not _export_until_command_ends(journal, store, send_status):
                _retry_final_export(journal, store, send_status)
    except TrackingError as error:
        send_status({"rejection": str(error)})


def _export_until_command_ends(
    journal: Journal, store: TrackingStore, send_status: StatusCallback
) -> bool:
    """Export periodically and on request. Return True if the final export succeeded."""
    from orchestrator.tracking.mlflow.exporter import JournalExporter

    is_replicated = journal.read_destination().replica_location is not None
    interval = _REPLICATED_EXPORT_INTERVAL_SECONDS if is_replicated else _EXPORT_INTERVAL_SECONDS
    with ExitStack() as stack:

        @cache  # an exception is not cached, so a failed connection is retried
        def get_exporter() -> JournalExporter:
            return stack.enter_context(JournalExporter(journal, store, send_status))

        send_status({"is_connecting": True})
        _try_step(get_exporter, store, send_status)
        # Export nothing before the first request: the command may still fail and roll back.
        timeout_seconds = None
        while _wait_for_request(timeout_seconds):
            timeout_seconds = interval
            _try_step(lambda: get_exporter().export_new_records(), store, send_status)
        return _try_step(lambda: get_exporter().finish_export(), store, send_status)


def _retry_final_export(
    journal: Journal, store: TrackingStore, send_status: StatusCallback
) -> None:
    """Retry with backoff. Between attempts the journal is unlocked, for `sync` or a resume."""
    from tenacity import Retrying, retry_if_not_result, stop_before_delay, wait_exponential

    from orchestrator.tracking.mlflow.exporter import JournalExporter

    def finish_export() -> None:
        with (
            suppress(Timeout, FileNotFoundError),  # another exporter has taken over
            JournalExporter(journal, store, send_status, lock_timeout=0) as exporter,
        ):
            exporter.finish_export()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(_MIN_RETRY_DELAY_SECONDS)  # the caller's attempt has just failed
    retry = Retrying(
        retry=retry_if_not_result(bool),
        wait=wait_exponential(2 * _MIN_RETRY_DELAY_SECONDS, max=_MAX_RETRY_DELAY_SECONDS),
        stop=stop_before_delay(_RETRY_TIMEOUT_SECONDS),
        retry_error_callback=lambda state: False,  # the journal stays pending, for `sync`
    )
    retry(lambda: not journal.pending_path.exists() or _try_step(finish_export, store, send_status))


def _wait_for_request(timeout_seconds: float | None) -> bool:
    """Wait for an export request or the timeout. Return False if the command has ended."""
    readable, _, _ = select.select([0], [], [], timeout_seconds)
    return not readable or os.read(0, 4096) != b""


def _try_step(
    step: Callable[[], object], store: TrackingStore, send_status: StatusCallback
) -> bool:
    """Run `step`, report its outcome to the command, and return True if it succeeded."""
    try:
        step()
    except Exception as error:  # every failure can be retried, since the journal keeps the records
        status: ExporterStatus = {"export_error": describe_store_error(error)}
        if not is_outage(error):
            status["rejection"] = str(store.to_tracking_error(error))
        send_status(status)
        return False
    send_status({"export_error": None})
    return True


if __name__ == "__main__":
    main()
    os._exit(0)  # the command is waiting, and interpreter teardown is slow with MLflow loaded
