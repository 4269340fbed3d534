"""The code that runs on a node: the boot script, the spot notice check and the head supervisor."""

import os
import shutil
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
from testbed.aws.metadata import create_metadata_server

from orchestrator import cluster_plan
from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.control_channel import S3ControlChannel
from orchestrator.clusters.aws.node.metadata import InstanceMetadataClient
from orchestrator.clusters.aws.ray_config import build_user_data
from orchestrator.errors import ClusterError
from support.aws import make_fault, start_cluster
from support.commands import wait_until


def shift_deadline(cluster, remaining_seconds):
    """Return a copy of `cluster` whose deadline is `remaining_seconds` from now."""
    offset_seconds = time.time() + remaining_seconds - cluster.deadline
    return cluster.model_copy(update={"start_time": int(cluster.start_time + offset_seconds)})


@pytest.fixture
def boot_worker(aws, tmp_path):
    """Return a function that runs a worker's user data with a stub `uv`, and gives the deadline."""
    if os.getuid() or not shutil.which("unshare"):
        pytest.skip("requires root and unshare, to isolate the boot script")
    cluster, processes = cluster_plan().cluster, []

    def run_user_data(remaining_seconds, uv_script):
        user_data = build_user_data(shift_deadline(cluster, remaining_seconds), "worker")
        (tmp_path / "user-data").write_text(user_data)
        for name, script in (("poweroff", "date +%s >>/opt/power-off-times"), ("uv", uv_script)):
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "lib").mkdir()
        init_script = (
            f"mount --bind {tmp_path} /opt && mount --bind /opt/lib /var/lib && sh /opt/user-data"
        )
        unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        variables = {"PATH": f"/opt:{os.defpath}"}
        processes.append(subprocess.Popen([*unshare, "sh", "-c", init_script], env=variables))
        return int(time.time() + remaining_seconds)

    yield run_user_data
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("uv_script", "remaining_seconds"), [("sleep 600", 2), ("exit 1", 2), ("true", -100)]
)
def test_node_powers_off_at_deadline_regardless_of_installation(
    boot_worker, tmp_path, uv_script, remaining_seconds
):
    deadline, times_file = boot_worker(remaining_seconds, uv_script), tmp_path / "power-off-times"
    power_off_times = wait_until(lambda: times_file.exists() and times_file.read_text(), 30)
    assert int(power_off_times.split()[0]) >= deadline - 1
    reboot_script = tmp_path / "lib/cloud/scripts/per-boot/orchestrator"
    wait_until(lambda: os.access(reboot_script, os.X_OK))
    assert reboot_script.read_text().endswith('instance)" != "" ] || poweroff\n')


def test_spot_notice_is_read_through_imdsv2(tmp_path):
    with create_metadata_server(tmp_path, port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        metadata = InstanceMetadataClient(f"http://127.0.0.1:{server.server_port}")
        assert not metadata.has_spot_interruption_notice()
        (tmp_path / "spot").mkdir()
        (tmp_path / "spot" / "instance-action").write_text('{"action": "terminate"}')
        assert metadata.has_spot_interruption_notice()
        metadata._session.headers["X-aws-ec2-metadata-token"] = "expired"
        assert [metadata.has_spot_interruption_notice() for _ in range(2)] == [False, True]
        server.shutdown()
    assert not metadata.has_spot_interruption_notice()


class FakeJobClient:
    def __init__(self, *active_job_ids, is_unreachable=False):
        self.active_job_ids, self.last_stop_time = list(active_job_ids), None
        self._is_unreachable = is_unreachable

    def list_active_job_ids(self):
        if self._is_unreachable:
            raise ClusterError("The dashboard is down.")
        return list(self.active_job_ids)

    def stop_job(self, job_id):
        self.last_stop_time = time.time()
        self.active_job_ids.remove(job_id)


@pytest.fixture
def run_supervisor(aws, monkeypatch):
    """Return a function that runs `HeadSupervisor` without Ray, and gives its final status."""
    from orchestrator.clusters.aws.node import head

    monkeypatch.setattr(head, "_POLL_INTERVAL_SECONDS", 0.05)
    ray_process = SimpleNamespace(poll=lambda: None, kill=lambda: None)
    node = SimpleNamespace(address="172.31.0.1", token="", start_head=lambda config: ray_process)

    def run_until_shutdown(cluster, client):
        monkeypatch.setattr(head, "RayJobClient", lambda *_: client)
        head.HeadSupervisor(cluster, AwsAccount(None), node).run(None)
        aws.faults.clear()
        return S3ControlChannel(cluster).find_status()

    return run_until_shutdown


def test_head_stops_jobs_at_drain_deadline(run_supervisor):
    cluster = shift_deadline(start_cluster("cluster.idle_minutes=0.001").cluster, 182)
    client = FakeJobClient("a", "b")
    status = run_supervisor(cluster, client)
    assert (status.phase, status.shutdown_reason) == ("ended", "it reached its deadline")
    assert client.active_job_ids == []
    assert cluster.deadline - 180 <= client.last_stop_time < cluster.deadline - 150


def test_head_counts_as_idle_while_dashboard_and_aws_fail(aws, run_supervisor):
    cluster = start_cluster("cluster.idle_minutes=0.005").cluster
    aws.faults += [
        make_fault("ListBucket", "AccessDenied"),
        make_fault("DescribeInstances", "AuthFailure"),
    ]
    status = run_supervisor(cluster, FakeJobClient(is_unreachable=True))
    assert status.shutdown_reason == "it was idle for 0.005 min"


def test_head_shuts_down_on_end_command(run_supervisor):
    cluster, client = start_cluster().cluster, FakeJobClient("a")
    S3ControlChannel(cluster).send_command("end")
    status = run_supervisor(cluster, client)
    assert (status.shutdown_reason, client.active_job_ids) == ("it received a shutdown command", [])
