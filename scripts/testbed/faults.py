"""Injectable faults.

Each function injects its fault, does the repair that an operator would, and returns whether it
found a target.
"""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import boto3
import psutil

from testbed.cluster import BUCKET, NamespaceCluster, NamespaceNode, run_ip_command
from testbed.servers import ServerProcess
from testbed.workload import WorkloadUnderTest

_NODE_TIMEOUT_SECONDS = 25  # after this, the testbed's Ray marks an unreachable node as dead


@dataclass
class FaultContext:
    workload: WorkloadUnderTest
    cluster: NamespaceCluster
    mlflow_server: ServerProcess | None
    rng: random.Random

    def wait_for_busy_node(self) -> NamespaceNode | None:
        """Return a random node that is training, or None if the workload ends first."""
        while self.workload.is_running:
            if busy_nodes := [node for node in self.cluster.workers if _find_workers(node)]:
                return self.rng.choice(busy_nodes)
            time.sleep(0.1)
        return None


def _find_workers(node: NamespaceNode) -> list[psutil.Process]:
    return node.find_processes("ray::TrainingWorker.") + node.find_processes(
        "ray::RayTrainWorker.__ray_call"
    )


def _build_signal_fault(signal_number: int) -> Callable[[FaultContext], bool]:
    def inject(context: FaultContext) -> bool:
        os.killpg(context.workload.process.pid, signal_number)
        context.workload.resume()
        return True

    return inject


def _kill_driver_and_exporter(context: FaultContext) -> bool:
    """Kill the exporter process too, so that no record is exported and no run is closed."""
    context.workload.kill_all()
    context.workload.resume()
    return True


def _truncate_checkpoint(context: FaultContext) -> bool:
    """Kill the driver, and truncate its latest checkpoint."""
    context.workload.kill_all()
    s3, journal = boto3.client("s3"), context.workload.journal
    prefix = f"runs/{journal and journal.key}/checkpoints/"
    objects = s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
    for entry in objects[-1:]:
        content = s3.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read()
        s3.put_object(Bucket=BUCKET, Key=entry["Key"], Body=content[: len(content) // 2])
    context.workload.resume()
    return bool(objects)


def _build_node_fault(
    apply_fault: Callable[[FaultContext, NamespaceNode], None],
) -> Callable[[FaultContext], bool]:
    def inject(context: FaultContext) -> bool:
        if node := context.wait_for_busy_node():
            apply_fault(context, node)
            context.cluster.restart_dead_workers()
        return node is not None

    return inject


def _kill_worker(context: FaultContext, node: NamespaceNode) -> None:
    for worker in node.find_processes("ray::TrainingWorker") + node.find_processes(
        "ray::RayTrainWorker"
    ):
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def _drain_node(context: FaultContext, node: NamespaceNode) -> None:
    node.drain()
    while node.is_running:
        time.sleep(0.2)


def _partition_briefly(context: FaultContext, node: NamespaceNode) -> None:
    node.disconnect()
    time.sleep(context.rng.uniform(1, 5))
    node.reconnect()


def _partition_past_timeout(context: FaultContext, node: NamespaceNode) -> None:
    """Reconnect the node only after the cluster has marked it as dead."""
    node.disconnect()
    time.sleep(_NODE_TIMEOUT_SECONDS)
    node.reconnect()
    time.sleep(3)
    node.kill()


def _build_outage_fault(
    get_server: Callable[[FaultContext], ServerProcess], is_hang: bool
) -> Callable[[FaultContext], bool]:
    def inject(context: FaultContext) -> bool:
        server = get_server(context)
        server.send_signal(signal.SIGSTOP) if is_hang else run_ip_command(
            f"addr delete {server.host}/32 dev lo"
        )
        time.sleep(context.rng.uniform(2, 5))
        server.send_signal(signal.SIGCONT) if is_hang else run_ip_command(
            f"addr add {server.host}/32 dev lo"
        )
        return True

    return inject


DRIVER_FAULTS = {
    "driver killed": _build_signal_fault(signal.SIGKILL),
    "driver gets SIGTERM": _build_signal_fault(signal.SIGTERM),
    "driver gets Ctrl-C": _build_signal_fault(signal.SIGINT),
    "driver and exporter killed": _kill_driver_and_exporter,
    "checkpoint truncated": _truncate_checkpoint,
    "MLflow unreachable": _build_outage_fault(lambda context: context.mlflow_server, is_hang=False),
    "MLflow hangs": _build_outage_fault(lambda context: context.mlflow_server, is_hang=True),
    "S3 unreachable": _build_outage_fault(lambda context: context.cluster.s3, is_hang=False),
    "S3 hangs": _build_outage_fault(lambda context: context.cluster.s3, is_hang=True),
}
NODE_FAULTS = {
    "worker killed": _build_node_fault(_kill_worker),
    "node killed": _build_node_fault(lambda context, node: node.kill()),
    "node drained": _build_node_fault(_drain_node),
    "partition, short": _build_node_fault(_partition_briefly),
    "partition, long": _build_node_fault(_partition_past_timeout),
}
