"""Listing and terminating a cluster's EC2 instances, which are found by tag."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.exceptions import ClientError
from pydantic import ConfigDict, Field

from orchestrator.clusters.aws.account import AwsAccount, retry_with_backoff
from orchestrator.clusters.aws.record import ClusterRecord, NodeRole, ResourceNames
from orchestrator.errors import CloudError
from orchestrator.formatting import format_list
from orchestrator.polling import wait_until
from orchestrator.spec.base import FrozenModel

_NON_TERMINATED_STATES = ["pending", "running", "shutting-down", "stopping", "stopped"]
_MIN_BILLED_SECONDS = 60
_TERMINATION_TIMEOUT_SECONDS = 900  # a GPU instance takes minutes to terminate
_LISTING_DELAY_SECONDS = 5  # a new instance may be absent from DescribeInstances for this long
_POLL_INTERVAL_SECONDS = 1
_CONSOLE_LINE_COUNT = 30


class Ec2Instance(FrozenModel):
    """An instance, as stored in the head's status and printed by `cluster status --json`."""

    model_config = ConfigDict(validate_by_name=True)

    id: str
    role: NodeRole
    type: str
    is_spot: bool
    state: str
    public_address: str | None
    launch_time: float = Field(alias="started")
    last_seen_time: float = Field(alias="seen")  # when it was last listed, and so still billed

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")

    def compute_max_cost(self, cluster: ClusterRecord) -> float:
        """Return the cost so far in USD, at the on-demand price even for a spot instance."""
        billed_seconds = max(_MIN_BILLED_SECONDS, self.last_seen_time - self.launch_time)
        return cluster.get_node_type(self.role).usd_per_hour * billed_seconds / 3600


def list_instances(account: AwsAccount, names: ResourceNames) -> list[Ec2Instance]:
    """Return the cluster's non-terminated instances, oldest first."""
    filters = [names.tag_filter, {"Name": "instance-state-name", "Values": _NON_TERMINATED_STATES}]
    descriptions = account.list_items(
        "ec2", "describe_instances", "Reservations[].Instances[]", Filters=filters
    )
    instances = (_parse_instance(item, account.get_current_time()) for item in descriptions)
    return sorted(instances, key=lambda instance: instance.launch_time)


def find_active_head(account: AwsAccount, names: ResourceNames) -> Ec2Instance | None:
    instances = list_instances(account, names)
    return next((node for node in instances if node.role == "head" and node.is_active), None)


def merge_instance_history(
    history: Mapping[str, Ec2Instance], current_instances: list[Ec2Instance]
) -> dict[str, Ec2Instance]:
    """Update `history` with `current_instances`, and mark all other instances as terminated.

    The head keeps this history for the cost, because EC2 lists a terminated instance for an hour.
    """
    terminated = {
        instance_id: instance.model_copy(update={"state": "terminated"})
        for instance_id, instance in history.items()
    }
    return terminated | {instance.id: instance for instance in current_instances}


def terminate_instances(account: AwsAccount, instances: list[Ec2Instance]) -> None:
    if instance_ids := [instance.id for instance in instances if instance.state != "shutting-down"]:
        request = partial(account.get_client("ec2").terminate_instances, InstanceIds=instance_ids)
        retry_with_backoff(request, "InvalidInstanceID.NotFound")


def terminate_cluster_instances(
    account: AwsAccount, names: ResourceNames, may_be_launching: bool
) -> list[str]:
    """Terminate the cluster's instances, wait until EC2 lists none, and return their descriptions.

    If `may_be_launching` is true, also wait for instances that EC2 does not list yet.
    """
    terminated_ids: dict[str, None] = {}
    remaining: list[Ec2Instance] = []
    listing_complete_time = time.monotonic() + (_LISTING_DELAY_SECONDS if may_be_launching else 0)

    def terminate_remaining() -> bool:
        nonlocal remaining, listing_complete_time
        remaining = list_instances(account, names)
        terminate_instances(account, remaining)
        if any(instance.id not in terminated_ids for instance in remaining):
            listing_complete_time = time.monotonic() + _LISTING_DELAY_SECONDS
        terminated_ids.update(dict.fromkeys(instance.id for instance in remaining))
        return not remaining and time.monotonic() >= listing_complete_time

    if not wait_until(terminate_remaining, _TERMINATION_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS):
        states = format_list(f"{instance.id} ({instance.state})" for instance in remaining)
        raise CloudError(f"EC2 still lists {states}. Run `orchestrator cluster down` again.")
    return [f"instance {instance_id}" for instance_id in terminated_ids]


def get_termination_diagnostics(account: AwsAccount, instance: Ec2Instance) -> str:
    """Return EC2's state reason and console output for an `instance` that uploaded no log."""
    lines = []
    with suppress(ClientError):
        reasons = "Reservations[].Instances[].StateReason.Message"
        lines += account.list_items("ec2", "describe_instances", reasons, InstanceIds=[instance.id])
        console = account.get_client("ec2").get_console_output(InstanceId=instance.id)
        lines += console.get("Output", "").splitlines()[-_CONSOLE_LINE_COUNT:]
    command = f"aws ec2 get-console-output --instance-id {instance.id}"
    return "\n".join([*lines, f"The console output can take minutes to appear: {command}"])


def _parse_instance(description: dict[str, Any], now: float) -> Ec2Instance:
    is_head = {"Key": "ray-node-type", "Value": "head"} in description["Tags"]
    return Ec2Instance(
        id=description["InstanceId"],
        role="head" if is_head else "worker",
        type=description["InstanceType"],
        is_spot=description.get("InstanceLifecycle") == "spot",
        state=description["State"]["Name"],
        public_address=description.get("PublicIpAddress"),
        launch_time=description["LaunchTime"].timestamp(),
        last_seen_time=now,
    )
