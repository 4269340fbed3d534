"""Running the `orchestrator` command in a subprocess, as users do."""

import json
import socket
import subprocess
import sys
import time

CLI_COMMAND = [sys.executable, "-m", "orchestrator"]


def run_cli(*arguments, status=0, **options):
    """Run the command, assert that it exits with `status`, and return the completed process."""
    process = subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options
    )
    assert process.returncode == status, process.stderr
    return process


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def start_cli(*arguments, **options):
    """Start the command in a new process group, which a test can signal as Ctrl-C does."""
    return subprocess.Popen(
        [*CLI_COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def read_until(process, text):
    """Return the next line of the standard error of `process` that contains `text`."""
    skipped_lines = []
    for line in process.stderr:
        if text in line:
            return line
        skipped_lines.append(line)
    raise AssertionError(f"Standard error ended without {text!r}:\n{''.join(skipped_lines)}")


def wait_until(condition, timeout_seconds=90):
    """Poll `condition` until it returns a true value, and return that value.

    An expensive condition is polled less often, so that it does not starve the awaited process.
    """
    deadline, cpu_start = time.monotonic() + timeout_seconds, time.process_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s."
        time.sleep(min(2, 0.1 + 8 * (time.process_time() - cpu_start)))
        cpu_start = time.process_time()
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
