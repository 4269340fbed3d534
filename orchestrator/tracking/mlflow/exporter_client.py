"""The command's side of the pipes to its exporter process."""

import io
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict, cast

from orchestrator.errors import TrackingError
from orchestrator.progress import ProgressReporter
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.store import TrackingStore

_EXPORTER_MODULE = "orchestrator.tracking.mlflow.exporter_process"
_SERVER_CONNECT_WAIT_SECONDS = 1
_OUTAGE_WAIT_SECONDS = 1


class ExporterStatus(TypedDict, total=False):
    """A status message from an exporter. Each message has only the keys that changed."""

    is_connecting: bool  # MLflow has been imported
    experiment_id: str
    run_ids: dict[str, str]  # new MLflow run ids, by run key
    export_error: str | None  # the cause if the last attempt failed, and None if it succeeded
    rejection: str  # the error message for a failure that is not an outage
    fallback_warning: str  # why a SQLite store is written through MLflow's client
    has_exited: bool


StatusCallback = Callable[[ExporterStatus], None]


class ExporterClient:
    """A handle to the exporter process of `journal`, which the constructor starts."""

    def __init__(self, journal: Journal, store: TrackingStore, reporter: ProgressReporter) -> None:
        self.run_ids = journal.read_run_ids(store.name)
        self._store = store
        self._reporter = reporter
        self._url_callbacks: dict[str, Callable[[str], None]] = {}
        self._status: ExporterStatus = {}
        self._status_changed = threading.Condition()
        self._is_reporting = self._has_reported_error = self._has_reported_fallback = False
        with (journal.directory / "writer.log").open("wb") as log_file:
            self._process = subprocess.Popen(
                # -P keeps the working directory off sys.path, where it could shadow a library.
                [sys.executable, "-P", "-m", _EXPORTER_MODULE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,  # a reader of an inherited stderr would wait for this process
                bufsize=0,
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
        assert self._process.stdin is not None
        self._stdin = self._process.stdin
        # The URI may contain a password, so it is not a command-line argument.
        self._send_line(json.dumps({"key": journal.key, "uri": store.uri}))
        threading.Thread(target=self._read_statuses, daemon=True).start()

    def wait_until_connected(self) -> None:
        """Raise TrackingError if the store rejects the exporter. An outage is not an error."""
        self._wait_for_status("is_connecting")
        timeout_seconds = None if self._store.is_sqlite else _SERVER_CONNECT_WAIT_SECONDS
        self._wait_for_status("experiment_id", "export_error", timeout_seconds=timeout_seconds)
        status = self._status
        if "experiment_id" not in status and ("rejection" in status or "has_exited" in status):
            default_message = f"Cannot open {self._store}: the exporter process exited."
            raise TrackingError(status.get("rejection", default_message))
        self._is_reporting = True
        self._handle_status({})

    def request_export(self) -> None:
        """Make the exporter send the new records now, instead of at its next interval."""
        self._send_line("")

    def finish(self, timeout_seconds: float) -> None:
        """Signal the end of the command, and wait up to `timeout_seconds` for the final export.

        For a SQLite store, the timeout applies only once an export attempt has failed.
        """
        self._stdin.close()
        if self._store.is_sqlite:
            self._wait_for_status("export_error")
        if self._status.get("export_error"):
            timeout_seconds = min(timeout_seconds, _OUTAGE_WAIT_SECONDS)
        self._wait_for_status(timeout_seconds=timeout_seconds)
        self._is_reporting = False

    def kill(self) -> None:
        self._process.kill()
        self._stdin.close()
        self._wait_for_status()

    def get_run_url(self, key: str) -> str | None:
        """Return the run's URL in the MLflow UI, or None if it has not been exported yet."""
        run_id, experiment_id = self.run_ids.get(key), self._status.get("experiment_id")
        return self._store.build_ui_url(experiment_id, run_id) if run_id and experiment_id else None

    def get_trials_url(self, key: str) -> str | None:
        """Return the URL of the sweep's saved view, or None if it has not been exported yet."""
        if not self.get_run_url(key):
            return None
        return self._store.build_ui_url(self._status["experiment_id"], view=self.run_ids[key])

    def on_run_url(self, key: str, callback: Callable[[str], None]) -> None:
        """Call `callback` with the run's URL once it is known, possibly on another thread."""
        with self._status_changed:
            self._url_callbacks[key] = callback
        self.request_export()
        self._handle_status({})

    def _send_line(self, line: str) -> None:
        with suppress(BrokenPipeError, ValueError):  # the process has exited, or stdin is closed
            self._stdin.write(line.encode() + b"\n")

    def _wait_for_status(self, *keys: str, timeout_seconds: float | None = None) -> None:
        """Wait until one of the status `keys` has a true value, or the process has exited."""
        with self._status_changed:
            self._status_changed.wait_for(
                lambda: any(self._status.get(key) for key in (*keys, "has_exited")), timeout_seconds
            )

    def _read_statuses(self) -> None:
        with io.BufferedReader(cast(io.RawIOBase, self._process.stdout)) as lines:
            for line in lines:
                self._handle_status(json.loads(line))
        self._process.wait()
        self._handle_status({"has_exited": True})

    def _handle_status(self, status: ExporterStatus) -> None:
        with self._status_changed:
            self.run_ids |= status.pop("run_ids", {})
            self._status.update(status)
            self._status_changed.notify_all()
            if self._is_reporting:
                self._report_status()

    def _report_status(self) -> None:
        if (warning := self._status.get("fallback_warning")) and not self._has_reported_fallback:
            self._has_reported_fallback = True
            self._reporter.log_info(warning)
        if (error := self._status.get("export_error")) and not self._has_reported_error:
            self._reporter.log_info(
                f"Cannot write to {self._store}: {error}. Results are kept on disk."
            )
        self._has_reported_error = bool(error)  # report the next outage too
        for key in list(self._url_callbacks):
            if url := self.get_run_url(key):
                self._url_callbacks.pop(key)(url)
