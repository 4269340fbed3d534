"""An MLflow server or moto's S3 server, in its own process group."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import requests

from orchestrator.polling import wait_until
from orchestrator.tracking.mlflow.store import DISABLE_TELEMETRY_ENV

DUMMY_AWS_ENV = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_SERVER_ENV = DISABLE_TELEMETRY_ENV | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
_MODULE_ARGUMENTS = {"mlflow": ["mlflow", "server", "--workers=1"], "s3": ["moto.server"]}
_START_TIMEOUT_SECONDS = 120


class ServerProcess:
    """A server on a free port of `host`, with `directory` as its working directory."""

    def __init__(
        self, kind: Literal["mlflow", "s3"], directory: Path, host: str = "127.0.0.1"
    ) -> None:
        with socket.create_server((host, 0)) as free_socket:
            self.port = free_socket.getsockname()[1]
        self.directory, self.host, self.uri = directory, host, f"http://{host}:{self.port}"
        self._command = [sys.executable, "-m", *_MODULE_ARGUMENTS[kind], f"--host={host}"]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.directory.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [*self._command, f"--port={self.port}"],
            cwd=self.directory,
            env=os.environ | _SERVER_ENV,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        is_ready_or_exited = wait_until(
            lambda: self._process.poll() is not None or self._is_responding(),
            _START_TIMEOUT_SECONDS,
        )
        if not is_ready_or_exited or self._process.poll() is not None:
            self.stop()
            raise RuntimeError(f"{self._command} did not start")

    def stop(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.wait()

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def _is_responding(self) -> bool:
        with suppress(requests.ConnectionError):
            requests.get(self.uri, timeout=_START_TIMEOUT_SECONDS)
            return True
        return False
