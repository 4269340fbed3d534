"""Measures the time and memory of a command, run from an empty directory."""

import json
import math
import os
import shlex
import site
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ORCHESTRATOR = [sys.executable, "-m", "orchestrator"]
PEERS = Path(__file__).resolve().parent / "peers"
INSTRUMENTED = [sys.executable, "-P", PEERS.parent / "benches" / "instrumented.py"]
_SAMPLE_INTERVAL_SECONDS = 1
# These settings and the ray_bootstrap_config.yaml below keep the peers' Ray off the network.
_OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "",
    "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class CommandError(SystemExit):
    """A command failed or timed out. Unless caught, it prints the command's output and exits."""


@dataclass(frozen=True)
class CommandMeasurement:
    seconds: float
    peak_bytes: int
    root_process_peak_bytes: int  # without its children
    stdout: str
    stderr_lines: list[tuple[float, str]]  # each line, with the seconds since the start

    @property
    def result(self) -> Any:
        """The JSON value on the last line of standard output."""
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def stderr(self) -> str:
        return "".join(line for _, line in self.stderr_lines)

    @property
    def seconds_per_epoch(self) -> float:
        end_times = [seconds for seconds, line in self.stderr_lines if line.startswith("epoch ")]
        return (end_times[-1] - end_times[0]) / (len(end_times) - 1)


def measure_command(
    command: Sequence[object],
    expected_status: int = 0,
    home: Path | None = None,
    *,
    environment: Mapping[str, str] | None = None,
    deadline: float = math.inf,
    sample_memory: bool = True,
) -> CommandMeasurement:
    """Run `command` with a new store and a cold data cache, unless `home` is given.

    Raise CommandError if it exits without `expected_status`, or runs past `deadline` on
    `time.monotonic`.
    """
    if time.monotonic() > deadline:
        raise CommandError("Not started, because the timeout has expired.")
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stdout:
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        homes = {"HOME": directory, "ORCHESTRATOR_HOME": str(home or directory)}
        overrides = homes | {"PYTHONUSERBASE": site.getuserbase(), **(environment or {})}
        start, peak, root_peak, stderr_lines = time.perf_counter(), 0, 0, []
        process = psutil.Popen(
            list(map(str, command)),
            cwd=directory,
            env=os.environ | _OFFLINE_ENVIRONMENT | overrides,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        lines = ((time.perf_counter() - start, line) for line in process.stderr)
        stderr_reader = threading.Thread(target=stderr_lines.extend, args=[lines], daemon=True)
        stderr_reader.start()
        while process.poll() is None:
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(_SAMPLE_INTERVAL_SECONDS)
                break
            if time.monotonic() > deadline:
                stderr_lines.append((time.perf_counter() - start, "Killed at the timeout.\n"))
                _kill_process_tree(process)
            sizes = _sample_memory(process) if sample_memory else []
            peak, root_peak = max(peak, sum(sizes)), max([root_peak, *sizes[:1]])
        seconds = time.perf_counter() - start
        stderr_reader.join(1)
        stdout.seek(0)
        run = CommandMeasurement(seconds, peak, root_peak, stdout.read(), stderr_lines)
        if process.returncode != expected_status:
            raise CommandError(
                f"{run.stderr}{run.stdout}\n"
                f"Exit status {process.returncode}: {shlex.join(process.args)}"
            )
        return run


def get_median_seconds(runs: Sequence[CommandMeasurement]) -> float:
    return statistics.median(run.seconds for run in runs)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def _kill_process_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def _sample_memory(process: psutil.Process) -> list[int]:
    """Return the bytes used by `process` and by each descendant, as PSS where it is available."""
    sizes = []
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            usage = member.memory_full_info()
            sizes.append(getattr(usage, "pss", usage.rss))
    return sizes
