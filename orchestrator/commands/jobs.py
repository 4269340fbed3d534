"""The `jobs list`, `jobs logs` and `jobs stop` commands, and the wait for a job's result."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator.clusters.backend import open_backend
from orchestrator.commands.runs import get_run
from orchestrator.driver.results import RunResult
from orchestrator.errors import ClusterTerminatedError, InputError, JobError, StorageError
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import redact
from orchestrator.remote.submissions import (
    RAY_METADATA_KEY,
    ClusterReference,
    JobSubmission,
    load_local_submissions,
    parse_submission,
    select_submission,
)
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.remote_journals import STOPPED_BEFORE_TRAINING, JobExitRecord, JobFiles

if TYPE_CHECKING:
    from orchestrator.remote.ray_jobs import RayJobClient

_ACTIVE_STATUSES = ("pending", "running")
_RAY_PREAMBLE_END = "Running entrypoint for job "  # starts Ray's last line before the job's output
_POLL_INTERVAL_SECONDS = 0.5
_MAX_LOG_BYTES_PER_SECOND = 200_000  # Ray returns the complete log for each request
_MAX_CONNECTION_ATTEMPTS = 5
_RECONNECT_DELAY_SECONDS = 2
_NODE_SETUP_HINT = (
    "The job left no exit record. The head needs write access to checkpoint.path, and the nodes "
    "need orchestrator's dependencies, with `python` on their PATH. Build their image from "
    "deploy/Dockerfile, or submit with --install."
)


@dataclass(frozen=True)
class JobInfo:
    submission: JobSubmission
    # A run status, or "pending", "lost" (its cluster terminated) or "unknown" (it is unreachable).
    status: str

    @property
    def id(self) -> str:
        """The job's id, which is also the id of its run or sweep."""
        return self.submission.key

    def to_json(self) -> dict[str, Any]:
        job = self.submission
        return {
            "id": job.key,
            "kind": job.kind,
            "name": job.name,
            "status": self.status,
            "submitted": datetime.fromtimestamp(job.submit_time).astimezone().isoformat(),
            "cluster": job.cluster,
            "address": job.address,
            "results": job.location,
            "ray_id": job.ray_id,
        }


def list_submissions(
    cluster: str | None, address: str | None, reporter: ProgressReporter
) -> list[JobSubmission]:
    """Return the latest submission of each run, newest first.

    With `cluster` or `address`, return all jobs of that cluster; otherwise those of this machine.
    """
    jobs = load_local_submissions()
    if cluster or address:
        jobs = [job for job in jobs if cluster and job.cluster == cluster]
        reference = ClusterReference(cluster=cluster, address=address)
        with suppress(ClusterTerminatedError), _connect(reference, reporter) as client:
            records = (
                (ray_job.metadata or {}).get(RAY_METADATA_KEY) for ray_job in client.list_jobs()
            )
            jobs += [parse_submission(record) for record in records if record]
        if address:  # the submitter's address for the cluster may not work on this machine
            jobs = [job.model_copy(update={"address": address}) for job in jobs]
    latest_by_key = {job.key: job for job in sorted(jobs, key=lambda job: job.submit_time)}
    return sorted(latest_by_key.values(), key=lambda job: -job.submit_time)


def find_submission(
    job_id: str, cluster: str | None, address: str | None, reporter: ProgressReporter
) -> JobSubmission:
    return select_submission(list_submissions(cluster, address, reporter), job_id)


def describe_jobs(jobs: list[JobSubmission], reporter: ProgressReporter) -> list[JobInfo]:
    """Return the status of each job, with one connection per cluster for jobs still unfinished."""
    statuses: dict[str, str] = {}
    for location, group in _group_jobs(jobs, lambda job: job.location).items():
        try:
            exit_records = {job.key: _open_job_files(job).read_exit_record() for job in group}
            statuses |= {key: record.status for key, record in exit_records.items() if record}
        except StorageError as error:
            reporter.log_info(f"Cannot read the status of the jobs in {location}. {error}")
            statuses |= {job.key: "unknown" for job in group}
    unfinished_jobs = [job for job in jobs if job.key not in statuses]
    for reference, group in _group_jobs(unfinished_jobs, lambda job: job.cluster_reference).items():
        try:
            with _connect(reference, reporter) as client:
                statuses |= {job.key: _fetch_status(client, job) for job in group}
        except ClusterTerminatedError:
            statuses |= {job.key: "lost" for job in group}
        except InputError as error:
            reporter.log_info(str(error))
    return [JobInfo(job, statuses.get(job.key, "unknown")) for job in jobs]


def get_job_log(job: JobSubmission, reporter: ProgressReporter) -> str:
    """Return the log from the cluster while `job` is active, and otherwise its stored copy."""
    files = _open_job_files(job)
    if not files.read_exit_record():
        with suppress(ClusterTerminatedError), _connect(job.cluster_reference, reporter) as client:
            if _fetch_status(client, job) in _ACTIVE_STATUSES:
                log = _strip_ray_preamble(client.get_job_log(job.ray_id))
                return log or "The job has not started.\n"
    return _strip_ray_preamble(files.read_log()) or "The job left no log.\n"


def stop_job(job: JobSubmission, reporter: ProgressReporter) -> JobInfo:
    """Stop `job`, and wait until it has checkpointed and exited."""

    def stop_if_active() -> bool:
        if is_active := _fetch_status(client, job) in _ACTIVE_STATUSES:
            client.stop_job(job.ray_id)
        return is_active

    if not _open_job_files(job).read_exit_record():
        with (
            suppress(ClusterTerminatedError),
            _connect(job.cluster_reference, reporter) as client,
            reporter.track_task("Checkpointing"),
        ):
            wait_until(lambda: not stop_if_active(), interval_seconds=_POLL_INTERVAL_SECONDS)
    return describe_jobs([job], reporter)[0]


def follow_job_log(
    job: JobSubmission, reporter: ProgressReporter, print_lines: Callable[[str], None]
) -> JobExitRecord:
    """Pass new log lines to `print_lines` until `job` exits, reconnecting if necessary."""
    return _JobLogFollower(job, reporter, print_lines).follow()


def get_job_result(
    job: JobSubmission, exit_record: JobExitRecord, store: TrackingStore, reporter: ProgressReporter
) -> RunResult:
    """Sync the results of `job` into `store` and return them. Raise `JobError` if it has none."""
    if exit_record.status == "interrupted":
        reporter.log_info(f"{_describe_interruption(job)} {format_resume_hint(job)}")
        if exit_record.error:
            raise JobError(exit_record.error)
    if exit_record.error:
        raise JobError(f"The job failed: {exit_record.error}\n{format_resume_hint(job)}")
    return get_run(job.key, store, reporter)


def format_resume_hint(job: JobSubmission) -> str:
    option = f"--cluster {job.cluster}" if job.cluster else f"--address {job.address}"
    return f"To resume: orchestrator submit {option} resume {job.short_id}"


class _JobLogFollower:
    def __init__(
        self, job: JobSubmission, reporter: ProgressReporter, print_lines: Callable[[str], None]
    ) -> None:
        self._job, self._reporter, self._print_lines = job, reporter, print_lines
        self._files = _open_job_files(job)
        self._printed_length = 0

    def follow(self) -> JobExitRecord:
        retrying = Retrying(
            retry=retry_if_exception(_is_connection_error),
            wait=wait_exponential(multiplier=_RECONNECT_DELAY_SECONDS),
            stop=stop_after_attempt(_MAX_CONNECTION_ATTEMPTS),
            reraise=True,
        )
        try:
            exit_record = wait_until(
                lambda: retrying(self._follow_connection), interval_seconds=_RECONNECT_DELAY_SECONDS
            )
        except InputError as error:
            if not (exit_record := self._print_final_log()):
                raise self._build_disconnected_error(error) from None
        assert exit_record is not None
        return exit_record

    def _follow_connection(self) -> JobExitRecord | None:
        """Follow the log over one connection, and return the job's exit record.

        Return None if the connection worked and then dropped, which resets the retry count.
        """
        if exit_record := self._print_final_log():
            return exit_record
        job, has_received_log = self._job, False
        try:
            with _connect(job.cluster_reference, self._reporter) as client:
                while (status := _fetch_status(client, job)) != "lost":
                    if status not in _ACTIVE_STATUSES and (exit_record := self._print_final_log()):
                        return exit_record
                    log, has_received_log = client.get_job_log(job.ray_id), True
                    self._print_new_lines(log)
                    time.sleep(_POLL_INTERVAL_SECONDS + len(log) / _MAX_LOG_BYTES_PER_SECOND)
        except InputError as error:
            if has_received_log and _is_connection_error(error):
                return None
            raise
        raise ClusterTerminatedError(f"{job.destination} no longer has the job.")

    def _print_final_log(self) -> JobExitRecord | None:
        """If the job has exited, print the rest of its stored log and return its exit record."""
        if exit_record := self._files.read_exit_record():
            self._print_new_lines(self._files.read_log())
        return exit_record

    def _print_new_lines(self, log: str) -> None:
        complete_lines = _strip_ray_preamble(log).rpartition("\n")[0]
        if len(complete_lines) > self._printed_length:
            self._print_lines(complete_lines[self._printed_length :].removeprefix("\n"))
            self._printed_length = len(complete_lines)

    def _build_disconnected_error(self, error: InputError) -> JobError:
        if isinstance(error, ClusterTerminatedError):
            hint = format_resume_hint(self._job)
            return JobError(f"The job was lost with its cluster. {error}\n{hint}")
        command = f"orchestrator jobs logs --follow {self._job.short_id}"
        return JobError(f"{error}\nThe job may still be running. See `{command}`.")


def _is_connection_error(error: BaseException) -> bool:
    return isinstance(error, InputError) and not isinstance(error, ClusterTerminatedError)


def _describe_interruption(job: JobSubmission) -> str:
    with suppress(InputError):
        if reason := open_backend(job.cluster_reference).get_shutdown_reason():
            return (
                f"Cluster {job.destination} stopped the job and shut down, because {reason}. "
                "Start the cluster again."
            )
    return "The job was stopped."


def _fetch_status(client: "RayJobClient", job: JobSubmission) -> str:
    """Return the status of `job` according to Ray.

    A job that was killed or never started wrote no exit record or log, so both are written here.
    """
    if not (details := client.get_job_details(job.ray_id)):
        return "lost"
    if (ray_status := details.status.value.lower()) in _ACTIVE_STATUSES:
        return ray_status
    files = _open_job_files(job)
    if not (exit_record := files.read_exit_record()):
        log = _strip_ray_preamble(client.get_job_log(job.ray_id))
        output = redact(log or details.message or "").strip()
        if ray_status == "stopped":
            exit_record = STOPPED_BEFORE_TRAINING
        else:
            error = _describe_failure(job, output, details.driver_exit_code)
            exit_record = JobExitRecord("failed", error)
        files.write_log(f"{_RAY_PREAMBLE_END}\n{output}\n".encode())
        files.write_exit_record(exit_record)
    return exit_record.status


def _describe_failure(job: JobSubmission, output: str, exit_code: int | None) -> str:
    """Explain why `job` left no exit record. `exit_code` is None if its driver never started."""
    if exit_code and exit_code < 0:
        return f"The driver was killed by signal {-exit_code}. The head may be out of memory."
    cause = output.rpartition("\n")[2].strip() or "Ray reported no cause."
    return f"{cause}\n{_NODE_SETUP_HINT}" if exit_code and not job.cluster else cause


def _strip_ray_preamble(log: str) -> str:
    _, separator, rest = log.partition(_RAY_PREAMBLE_END)
    return rest.partition("\n")[2] if separator else ""


@contextmanager
def _connect(reference: ClusterReference, reporter: ProgressReporter) -> Iterator["RayJobClient"]:
    with open_backend(reference).connect(reporter) as client:
        yield client


def _open_job_files(job: JobSubmission) -> JobFiles:
    return JobFiles(job.location, job.key, job.ray_id)


def _group_jobs[Key](
    jobs: list[JobSubmission], get_key: Callable[[JobSubmission], Key]
) -> dict[Key, list[JobSubmission]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[get_key(job)].append(job)
    return groups
