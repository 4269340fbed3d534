"""`jobs logs --follow` over an unreliable connection, and for jobs that leave no exit record."""

from types import SimpleNamespace

import pytest

from orchestrator.commands import jobs
from orchestrator.errors import ClusterError, JobError
from orchestrator.progress import ProgressReporter
from orchestrator.remote.submissions import ClusterReference, JobSubmission
from orchestrator.tracking.remote_journals import JobExitRecord, JobFiles

RAY_PREAMBLE = "Setting up the runtime environment\nRunning entrypoint for job 1: python\n"


class ScriptedJobClient:
    """A fake `RayJobClient`. Each event is log text, an error, an exit record or an exit code."""

    def __init__(self, job, events):
        self.events, self._log = list(events), RAY_PREAMBLE
        self._files = JobFiles(job.location, job.key, job.ray_id)

    def get_job_details(self, job_id):
        event, status = self.events.pop(0), "RUNNING"
        if event is None:
            return None
        if isinstance(event, Exception):
            raise event
        if isinstance(event, int):
            return SimpleNamespace(status=SimpleNamespace(value="FAILED"), driver_exit_code=event)
        if isinstance(event, JobExitRecord):
            self._files.write_log(f"{self._log}last\n".encode())
            self._files.write_exit_record(event)
            status = "SUCCEEDED"
        else:
            self._log += event
        return SimpleNamespace(status=SimpleNamespace(value=status))

    def get_job_log(self, job_id):
        return self._log


@pytest.fixture
def follow_events(tmp_path, monkeypatch):
    ray_jobs = pytest.importorskip("orchestrator.remote.ray_jobs")
    monkeypatch.setattr(jobs, "_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(jobs, "_RECONNECT_DELAY_SECONDS", 0)
    reference = ClusterReference(address="http://head:8265")
    job = JobSubmission.create("ab" * 16, "run", "digits", str(tmp_path), reference)

    def follow_log(*events):
        client, printed = ScriptedJobClient(job, events), []
        monkeypatch.setattr(ray_jobs, "RayJobClient", lambda address: client)
        return jobs.follow_job_log(job, ProgressReporter(), printed.append), printed

    return follow_log


def test_follow_reconnects_and_prints_each_line_once(follow_events):
    outage, finished = [ClusterError("Connection reset.")] * 4, JobExitRecord("finished")
    exit_record, printed = follow_events(*outage, "first\nsec", *outage, "ond\n", *outage, finished)
    assert (exit_record, printed) == (finished, ["first", "second", "last"])


def test_follow_gives_up_after_consecutive_connection_errors(follow_events):
    with pytest.raises(JobError, match=r"(?s)Connection reset.*may still be running"):
        follow_events(*[ClusterError("Connection reset.")] * 5)


def test_follow_reports_job_unknown_to_cluster_as_lost(follow_events):
    with pytest.raises(JobError, match=r"(?s)lost with its cluster.*To resume"):
        follow_events("first\n", None)


@pytest.mark.parametrize(
    ("exit_code", "expected_cause", "has_hint"),
    [(1, "Cannot start", True), (127, "Cannot start", True), (-9, "killed by signal 9", False)],
)
def test_setup_hint_depends_on_exit_code(follow_events, exit_code, expected_cause, has_hint):
    exit_record, _ = follow_events("Cannot start\n", exit_code)
    assert exit_record.status == "failed"
    assert expected_cause in exit_record.error
    assert ("--install" in exit_record.error) == has_hint
