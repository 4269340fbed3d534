"""The entry point that Ray Jobs runs on the head node: `python -m orchestrator.cli.job`.

It copies the job's log and exit record to the results location, so that they outlive the cluster.
"""

import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.commands.execute_job import execute_job
from orchestrator.console.display import ProgressDisplay
from orchestrator.errors import StorageError
from orchestrator.redaction import redact
from orchestrator.startup import enable_fast_startup
from orchestrator.tracking.remote_journals import JobExitRecord, JobFiles

_LOG_UPLOAD_INTERVAL_SECONDS = 30


class _JobDisplay(ProgressDisplay):
    def on_run_url(self, url: str) -> None:
        """Print `url`, unless it is for the head node's local store, which users cannot open."""
        if urlsplit(url).hostname != "127.0.0.1":
            self.log_info(url)


def main(key: str, location: str, ray_job_id: str) -> int:
    """Execute the journal `key` that is stored at `location`, and return the exit status."""
    enable_fast_startup()
    # Exit at once on SIGTERM, until the driver installs the handler that saves a checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job_files, display = JobFiles(location, key, ray_job_id), _JobDisplay()
    upload_lock, job_finished = threading.Lock(), threading.Event()

    def upload_log() -> None:
        with upload_lock, suppress(OSError, StorageError):
            job_files.write_log(Path("/dev/stdout").read_bytes())  # Ray redirects it to a file.

    def upload_log_periodically() -> None:
        while not job_finished.wait(_LOG_UPLOAD_INTERVAL_SECONDS):
            upload_log()

    threading.Thread(target=upload_log_periodically, daemon=True).start()
    try:
        exit_record = execute_job(key, location, ray_job_id, display)
    except Exception as error:
        display.log_info(redact(traceback.format_exc()))
        exit_record = JobExitRecord("failed", redact(f"{type(error).__name__}: {error}"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job_finished.set()
    if exit_record.error:
        display.log_info(f"Error: {exit_record.error}")
    else:
        display.log_info(f"Job exited with status: {exit_record.status}")
    upload_log()
    with suppress(StorageError):  # The log already reports the storage failure.
        job_files.write_exit_record(exit_record)
    return 0 if exit_record.status == "finished" else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
