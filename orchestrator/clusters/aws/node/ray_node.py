"""`ray start` on one instance, as a child process."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.node.metadata import InstanceMetadataClient
from orchestrator.clusters.aws.parameter_store import get_secret
from orchestrator.clusters.aws.record import GCS_PORT, ClusterRecord, NodeRole
from orchestrator.launchers.resources import GPU_WORKERS_RESOURCE

_DRAIN_TIMEOUT_SECONDS = 110  # of the 120 that a spot interruption notice allows
_MAX_OPEN_FILES = 65536


class RayNode:
    def __init__(
        self,
        cluster: ClusterRecord,
        role: NodeRole,
        account: AwsAccount,
        metadata: InstanceMetadataClient,
    ) -> None:
        self.address = metadata.get_value("local-ipv4")
        self.token = get_secret(account, cluster.resource_names, "token") or ""
        self._cluster, self._role = cluster, role
        self._instance_id = metadata.get_value("instance-id")

    def start_head(self, autoscaling_config_file: Path) -> subprocess.Popen[bytes]:
        resources = {GPU_WORKERS_RESOURCE: 1} if self._cluster.worker.gpus else {}
        return self._start_ray(
            *("--head", f"--port={GCS_PORT}", "--dashboard-host=127.0.0.1"),
            *("--num-cpus=0", "--num-gpus=0", f"--resources={json.dumps(resources)}"),
            f"--temp-dir={Path.home() / 'ray'}",  # /tmp may be a tmpfs
            f"--autoscaling-config={autoscaling_config_file}",
        )

    def start_worker(self, head_address: str) -> subprocess.Popen[bytes]:
        worker = self._cluster.worker
        return self._start_ray(
            f"--address={head_address}:{GCS_PORT}",
            f"--num-cpus={worker.cpus}",
            f"--num-gpus={worker.gpus}",
        )

    def _start_ray(self, *options: str) -> subprocess.Popen[bytes]:
        # The token is passed in a file, because the dashboard exposes a job's environment.
        token_file = Path.home() / "token"
        token_file.touch(0o600)
        token_file.write_text(self.token)
        # Without this file, Ray queries the metadata services of other clouds.
        (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_MAX_OPEN_FILES, hard_limit), hard_limit))
        variables = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token_file),
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": self._instance_id,
            "RAY_NODE_TYPE_NAME": self._role,
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(_DRAIN_TIMEOUT_SECONDS),
            "BOTO_CREATE_MAX_RETRIES": "1",  # one attempt per zone; boto3 retries on throttling
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
        }
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        return subprocess.Popen(
            [*command, f"--node-ip-address={self.address}", *options],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
        )
