"""The main process of a head or worker node. When it exits, boot.sh powers the instance off."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.control_channel import S3ControlChannel
from orchestrator.clusters.aws.node.metadata import InstanceMetadataClient
from orchestrator.clusters.aws.node.ray_node import RayNode
from orchestrator.clusters.aws.record import ClusterRecord

_SPOT_POLL_INTERVAL_SECONDS = 2


def main(role: str) -> int:
    bootstrap_directory = Path.home() / "bootstrap"
    cluster = ClusterRecord.model_validate_json((bootstrap_directory / "cluster.json").read_bytes())
    account = AwsAccount(cluster.region)
    metadata = InstanceMetadataClient(cluster.settings.metadata_endpoint)
    if role == "head":
        from orchestrator.clusters.aws.node.head import HeadSupervisor

        node = RayNode(cluster, "head", account, metadata)
        HeadSupervisor(cluster, account, node).run(bootstrap_directory / "ray.json")
        return 0
    head_address = S3ControlChannel(cluster).read_status().address
    ray_process = RayNode(cluster, "worker", account, metadata).start_worker(head_address)
    return _supervise_worker(ray_process, metadata)


def _supervise_worker(
    ray_process: subprocess.Popen[bytes], metadata: InstanceMetadataClient
) -> int:
    """Wait for `ray_process`, drain it on a spot interruption notice, and return the exit status.

    Ray also exits when the autoscaler releases the node, or when it loses the head.
    """
    while not metadata.has_spot_interruption_notice():
        with suppress(subprocess.TimeoutExpired):
            return ray_process.wait(_SPOT_POLL_INTERVAL_SECONDS)
    print("Received a spot interruption notice. Draining the node.")
    ray_process.terminate()  # Ray drains the node, so its trials checkpoint and are rescheduled
    ray_process.wait()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
