"""The status of a cluster, combined from EC2 and from the head's last published status."""

from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.control_channel import (
    HEAD_STATUS_TIMEOUT_SECONDS,
    HeadStatus,
    S3ControlChannel,
)
from orchestrator.clusters.aws.instances import Ec2Instance, list_instances, merge_instance_history
from orchestrator.clusters.aws.record import ClusterRecord

HEAD_LAUNCH_TIMEOUT_SECONDS = 300  # from storing the cluster record until EC2 lists the head

ClusterState = Literal["starting", "ready", "silent", "ending", "ended"]


@dataclass(frozen=True)
class ClusterStatus:
    cluster: ClusterRecord
    state: ClusterState
    reason: str  # why the cluster terminated, or its current error
    nodes: list[Ec2Instance]  # including terminated instances
    jobs: int
    hours_left: float

    @property
    def name(self) -> str:
        return self.cluster.name

    @property
    def usd_so_far(self) -> float:
        """An upper bound on the cost of all instances so far."""
        return sum(node.compute_max_cost(self.cluster) for node in self.nodes)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "region": self.cluster.region,
            "state": self.state,
            "reason": self.reason,
            "nodes": [node.model_dump() for node in self.nodes],
            "jobs": self.jobs,
            "usd_so_far": self.usd_so_far,
            "budget_usd": self.cluster.settings.budget_usd,
            "hours_left": self.hours_left,
            "results": self.cluster.results,
        }


def fetch_cluster_status(account: AwsAccount, cluster: ClusterRecord) -> ClusterStatus:
    channel, now = S3ControlChannel(cluster), account.get_current_time()
    head_status, instances = channel.find_status(), list_instances(account, cluster.resource_names)
    state, reason = _infer_state(cluster, head_status, instances, now)
    if log_keys := channel.list_failure_logs():
        reason = f"{reason} A node failed: see {cluster.control_uri}/{log_keys[-1]}".strip()
    history = merge_instance_history(head_status.instances if head_status else {}, instances)
    return ClusterStatus(
        cluster,
        state,
        reason,
        nodes=list(history.values()),
        jobs=head_status.job_count if head_status and state != "ended" else 0,
        hours_left=0 if state in ("ending", "ended") else max(0, cluster.deadline - now) / 3600,
    )


def _infer_state(
    cluster: ClusterRecord, head_status: HeadStatus | None, instances: list[Ec2Instance], now: float
) -> tuple[ClusterState, str]:
    """Return the state of `cluster`, and a sentence that explains it."""
    has_head = any(instance.role == "head" and instance.is_active for instance in instances)
    if head_status is None and (has_head or now - cluster.start_time < HEAD_LAUNCH_TIMEOUT_SECONDS):
        return "starting", ""
    if head_status is None or head_status.shutdown_reason or not has_head:
        inferred = "it reached its deadline" if now > cluster.deadline else "its head was lost"
        reason = (head_status and head_status.shutdown_reason) or inferred
        return "ending" if instances else "ended", f"{reason[0].upper()}{reason[1:]}."
    if head_status.phase == "starting":
        return "starting", ""
    if (status_age_seconds := now - head_status.time) > HEAD_STATUS_TIMEOUT_SECONDS:
        return "silent", f"Its head has not reported for {status_age_seconds / 60:.0f} min."
    return "ready", head_status.autoscaler_error
