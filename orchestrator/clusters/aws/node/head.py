"""The head's supervisor, which publishes the status and shuts the cluster down."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from orchestrator.clusters.aws.account import AwsAccount, translate_aws_errors
from orchestrator.clusters.aws.control_channel import (
    HEAD_STATUS_INTERVAL_SECONDS,
    HeadStatus,
    S3ControlChannel,
)
from orchestrator.clusters.aws.instances import (
    list_instances,
    merge_instance_history,
    terminate_instances,
)
from orchestrator.clusters.aws.node.ray_node import RayNode
from orchestrator.clusters.aws.record import DASHBOARD_PORT, ClusterRecord
from orchestrator.errors import ClusterError, OrchestratorError
from orchestrator.launchers.autoscaling import read_autoscaler_error
from orchestrator.polling import wait_until
from orchestrator.remote.ray_jobs import RayJobClient

_RAY_EXITED_REASON = "Ray exited on its head"
_POLL_INTERVAL_SECONDS = 2
_RAY_START_TIMEOUT_SECONDS = 300
_WORKER_TERMINATION_SECONDS = 10  # deducted from the jobs' time to checkpoint


class HeadSupervisor:
    """The owner of Ray on the head, until the idle timeout, drain deadline or `cluster down`."""

    def __init__(self, cluster: ClusterRecord, account: AwsAccount, node: RayNode) -> None:
        self._cluster, self._account, self._node = cluster, account, node
        self._channel = S3ControlChannel(cluster)
        key_files = Path("/etc/ssh").glob("ssh_host_*_key.pub")
        host_keys = tuple(file.read_text().strip() for file in key_files)
        self._status = HeadStatus(
            time=0, phase="starting", address=node.address, host_keys=host_keys
        )

    def run(self, autoscaling_config_file: Path) -> None:
        """Run Ray until a shutdown condition, then stop the jobs and terminate the workers."""
        self._channel.publish_status(self._status)  # workers read the head's address from it
        ray_process = self._node.start_head(autoscaling_config_file)
        reason = "its head failed"
        try:
            client = self._connect(ray_process)
            reason = self._wait_for_shutdown(ray_process, client)
            print(f"Shutting down: {reason}.")
            self._stop_jobs(client, reason)
        finally:
            ray_process.kill()  # stops the autoscaler, which would replace the workers
            with _log_and_suppress_errors():
                instances = list_instances(self._account, self._cluster.resource_names)
                workers = [instance for instance in instances if instance.role == "worker"]
                terminate_instances(self._account, workers)
            self._update_status(phase="ended", shutdown_reason=reason, job_count=0)
        if reason == _RAY_EXITED_REASON:
            raise ClusterError(reason)  # a nonzero exit status makes boot.sh upload the log

    def _connect(self, ray_process: subprocess.Popen[bytes]) -> RayJobClient:
        retrying = Retrying(
            retry=retry_if_exception(
                lambda error: isinstance(error, ClusterError) and ray_process.poll() is None
            ),
            wait=wait_fixed(0.5),
            stop=stop_after_delay(_RAY_START_TIMEOUT_SECONDS),
            reraise=True,
        )
        return retrying(RayJobClient, f"http://127.0.0.1:{DASHBOARD_PORT}", self._node.token)

    def _wait_for_shutdown(self, ray_process: subprocess.Popen[bytes], client: RayJobClient) -> str:
        """Publish the status until the cluster must shut down, and return the reason.

        While neither the jobs nor the commands can be listed, the cluster counts as idle.
        """
        idle_minutes = self._cluster.settings.idle_minutes
        last_activity_time, job_count, commands = time.monotonic(), 0, dict[str, str]()

        def poll_shutdown_reason() -> str:
            nonlocal last_activity_time, job_count, commands
            if ray_process.poll() is not None:
                return _RAY_EXITED_REASON
            if time.time() >= self._cluster.drain_deadline:
                return "it reached its deadline"
            with _log_and_suppress_errors():
                if job_count := len(client.list_active_job_ids()):
                    last_activity_time = time.monotonic()
            with _log_and_suppress_errors():
                if (latest_commands := self._channel.list_commands()) != commands:
                    last_activity_time, commands = time.monotonic(), latest_commands
            if "end" in commands:
                return "it received a shutdown command"
            if time.monotonic() - last_activity_time > 60 * idle_minutes:
                return f"it was idle for {idle_minutes:g} min"
            self._update_status(
                phase="ready", job_count=job_count, autoscaler_error=read_autoscaler_error()
            )
            return ""

        return wait_until(poll_shutdown_reason, interval_seconds=_POLL_INTERVAL_SECONDS)

    def _stop_jobs(self, client: RayJobClient, reason: str) -> None:
        """Stop all jobs, and wait up to cluster.save_minutes for them to checkpoint and exit."""

        def stop_active_jobs() -> list[str | None]:
            if job_ids := client.list_active_job_ids():
                self._update_status(phase="ending", shutdown_reason=reason, job_count=len(job_ids))
            for job_id in filter(None, job_ids):
                client.stop_job(job_id)
            return job_ids

        save_seconds = 60 * self._cluster.settings.save_minutes
        available_seconds = min(save_seconds, self._cluster.deadline - time.time())
        timeout_seconds = available_seconds - _WORKER_TERMINATION_SECONDS
        with _log_and_suppress_errors():
            wait_until(lambda: not stop_active_jobs(), timeout_seconds, interval_seconds=1)

    def _update_status(self, **fields: object) -> None:
        """Set `fields` of the status, and publish it if it changed or its interval has passed."""
        status = self._status.model_copy(update=fields)
        if status == self._status and time.time() < status.time + HEAD_STATUS_INTERVAL_SECONDS:
            return
        history = status.instances
        with _log_and_suppress_errors():
            instances = list_instances(self._account, self._cluster.resource_names)
            history = merge_instance_history(history, instances)
        self._status = status.model_copy(update={"time": time.time(), "instances": history})
        with _log_and_suppress_errors():
            self._channel.publish_status(self._status)


@contextmanager
def _log_and_suppress_errors() -> Iterator[None]:
    """Keep an outage of S3, EC2 or the dashboard from stopping jobs or preventing a shutdown."""
    try:
        with translate_aws_errors():
            yield
    except OrchestratorError as error:
        print(error)
