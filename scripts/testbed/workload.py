"""A run or a sweep under test, across its first command and every resume."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.tracking.journal import Journal

_TIMEOUT_SECONDS = 400
_COMMAND = [sys.executable, "-m", "orchestrator"]
_MARKER_VARIABLE = "ORCHESTRATOR_TESTBED_WORKLOAD"


class WorkloadUnderTest:
    """A workload with its own MLflow experiment, which shares this process's home directory."""

    def __init__(self, arguments: list[str], working_directory: Path) -> None:
        self.experiment = uuid.uuid4().hex
        self.log_file = working_directory / f"{self.experiment}.log"
        self.command_count = 0
        self._arguments = [*arguments, f"tracking.experiment={self.experiment}"]
        self._working_directory = working_directory
        self._journal: Journal | None = None
        self._start_command(self._arguments)

    @property
    def journal(self) -> Journal | None:
        """The journal, or None until the workload can be resumed."""
        for journal in [] if self._journal else Journal.find_by_prefix(""):
            with suppress(FileNotFoundError):
                if self.experiment.encode() in journal.records_path.read_bytes():
                    self._journal = journal
        return self._journal

    @property
    def point_count(self) -> int:
        return self.journal.records_path.read_bytes().count(b'"count": ') if self.journal else 0

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def list_processes(self) -> list[psutil.Process]:
        """List the commands, their exporter processes and any Ray processes that they started."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                processes += [process] * (
                    process.environ().get(_MARKER_VARIABLE) == self.experiment
                )
        return processes

    def kill_all(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def wait_for_points(self, point_count: int) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.is_running and self.point_count < point_count:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Timeout before {point_count} points:\n{self.log_file.read_text()[-3000:]}"
                )
            time.sleep(0.05)

    def resume(self) -> None:
        """Wait for the current command to exit, and start the next one."""
        self.process.wait(_TIMEOUT_SECONDS)
        self._start_command(["resume", self.journal.key] if self.journal else self._arguments)

    def wait_for_result(self) -> dict:
        """Return the JSON result, after all records have been exported to MLflow."""
        stdout, _ = self.process.communicate(timeout=_TIMEOUT_SECONDS)
        if self.process.returncode:
            raise RuntimeError(
                f"Exit status {self.process.returncode}:\n{self.log_file.read_text()[-3000:]}"
            )
        if self.journal.pending_path.exists():
            uri = [argument for argument in self._arguments if argument.startswith("tracking.uri")]
            subprocess.run([*_COMMAND, "sync", *uri], capture_output=True, check=True)
        return json.loads(stdout)

    def _start_command(self, arguments: list[str]) -> None:
        self.command_count += 1
        with self.log_file.open("a") as log:
            print("$", *arguments, file=log, flush=True)
            self.process = subprocess.Popen(
                [*_COMMAND, *arguments, "--json"],
                cwd=self._working_directory,
                env=os.environ | {_MARKER_VARIABLE: self.experiment, "SPT_NOENV": "1"},
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
