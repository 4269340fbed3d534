"""Waiting for nodes on Ray's real autoscaler, with a provider that starts nodes as processes."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.commands import run_cli
from support.processes import ProcessTracker

pytestmark = pytest.mark.ray
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
HEAD_ID = "f" * 51 + "00000"
COMMAND_STAGES = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)
AUTOSCALING_CONFIG = {
    "cluster_name": "test",
    "max_workers": 1,
    "provider": {"type": "external", "module": PROVIDER, "disable_node_updaters": True}
    | {"disable_launch_config_check": True},
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "idle_timeout_minutes": 5,
    **{f"{stage}_commands": [] for stage in COMMAND_STAGES},
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "small": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1},
    },
}


@pytest.fixture(scope="module")
def cluster_environment(tmp_path_factory):
    """Start a head node with no CPUs, and yield the environment that connects to it."""
    home, tracker = tmp_path_factory.mktemp("head"), ProcessTracker()
    port = 6379  # The fake provider supports only the default port.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "scaling.yaml").write_text(json.dumps(AUTOSCALING_CONFIG))
    token = {"RAY_AUTH_TOKEN": "0" * 64}
    head_env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null"}
    head_env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "HOME": str(home)}
    head_env |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "PYTHONUNBUFFERED": "1"}
    head_env |= dict.fromkeys(
        ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID
    )
    command = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--head",
        "--block",
        f"--port={port}",
    ]
    command += ["--node-ip-address=127.0.0.1", "--num-cpus=0", "--include-dashboard=false"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temp_directory,
        subprocess.Popen(
            [*command, f"--autoscaling-config={home}/scaling.yaml", f"--temp-dir={temp_directory}"],
            env=tracker.environment | token | head_env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as head,
    ):
        try:
            assert any("--block" in line for line in head.stdout)
            yield tracker.environment | token | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            while processes := tracker.list_processes():
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def test_request_beyond_autoscaler_limit_fails(cluster_environment):
    stderr = run_cli("train", "compute.workers=2", env=cluster_environment, status=2).stderr
    assert "needs 2 x 1 core, but Ray can schedule 0 workers" in stderr
    assert "The autoscaler's limits do not allow enough nodes" in stderr


def test_sweep_waits_for_autoscaler_to_add_node(cluster_environment):
    stderr = run_cli("sweep", "train.epochs=1", "seed=1,2", env=cluster_environment).stderr
    assert "Waiting up to 10 min for the autoscaler to add nodes" in stderr
    assert "2 finished" in stderr
