"""Runs the MLflow UI as a subprocess on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.polling import wait_until
from orchestrator.redaction import redact
from orchestrator.storage.local import ensure_home_subdirectory
from orchestrator.tracking.mlflow.store import (
    DISABLE_TELEMETRY_ENV,
    TrackingStore,
    read_ui_port,
    save_ui_port,
)

_HOST = "127.0.0.1"
_PORT_SEARCH_COUNT = 20
_STARTUP_TIMEOUT_SECONDS = 120


@contextmanager
def run_ui_server(store: TrackingStore, port: int | None) -> Iterator["subprocess.Popen[bytes]"]:
    """Yield the server process once it is healthy, and kill it when the block exits.

    If `port` is None, use the last port or the next free one after it.
    """
    port = _find_free_port(port)
    # With one worker and no job runner, it starts in half the time and uses a fifth of the memory.
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    variables = DISABLE_TELEMETRY_ENV | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # other users could read a command-line argument
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": store.artifact_root or "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",  # otherwise its chat panel could run commands
    }
    with tempfile.TemporaryFile("w+") as log_file:
        server = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port), "--no-serve-artifacts"],
            env=os.environ | variables,
            cwd=ensure_home_subdirectory(),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            has_responded = wait_until(
                lambda: _is_healthy(port) or server.poll() is not None, _STARTUP_TIMEOUT_SECONDS
            )
            if not has_responded or server.returncode is not None:
                log_file.seek(0)
                raise OrchestratorError(redact(f"MLflow did not start:\n{log_file.read()[-1500:]}"))
            save_ui_port(port)
            yield server
        finally:
            # Kill the process group, because `mlflow server` runs the web server as a child.
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _find_free_port(requested_port: int | None) -> int:
    first_port = requested_port or read_ui_port()
    port_count = 1 if requested_port else _PORT_SEARCH_COUNT
    for port in range(first_port, min(65536, first_port + port_count)):
        with suppress(OSError), socket.create_server((_HOST, port)):
            return port
    raise InputError(f"Port {first_port} is in use or not allowed. Choose another with --port.")


def _is_healthy(port: int) -> bool:
    with (
        suppress(OSError, HTTPException),
        closing(HTTPConnection(_HOST, port, timeout=5)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
