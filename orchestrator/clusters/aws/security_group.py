"""A cluster's security group, which allows traffic between its nodes and SSH from the user."""

from functools import partial
from typing import Any

import requests
from pydantic import TypeAdapter, ValidationError

from orchestrator.clusters.aws.account import AwsAccount, retry_with_backoff, suppress_error_codes
from orchestrator.clusters.aws.record import ClusterRecord, ResourceNames
from orchestrator.errors import CloudError
from orchestrator.spec.cluster import AddressRange

CHECK_IP_URL = "https://checkip.amazonaws.com"
_GROUP_NOT_FOUND = "InvalidGroup.NotFound"
_MAX_SSH_CIDRS = 8
_SSH_PORT = 22


def create_security_group(account: AwsAccount, cluster: ClusterRecord) -> str:
    """Create the security group of `cluster`, and return its id."""
    ec2 = account.get_client("ec2")
    group_id: str = ec2.create_security_group(
        GroupName=cluster.unique_name,
        Description="Nodes of an orchestrator cluster",
        VpcId=cluster.vpc,
        TagSpecifications=[{"ResourceType": "security-group", "Tags": cluster.resource_names.tags}],
    )["GroupId"]
    intra_group_rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}
    authorize = partial(ec2.authorize_security_group_ingress, GroupId=group_id)
    retry_with_backoff(partial(authorize, IpPermissions=[intra_group_rule]), _GROUP_NOT_FOUND)
    # Ray's bootstrap describes the group next, and does not retry.
    retry_with_backoff(partial(ec2.describe_security_groups, GroupIds=[group_id]), _GROUP_NOT_FOUND)
    return group_id


def authorize_ssh(account: AwsAccount, cluster: ClusterRecord) -> None:
    """Allow SSH from cluster.ssh_from, or else from this machine's current public IP address.

    This runs before each connection, because the address may change. When the group already has
    `_MAX_SSH_CIDRS` ranges, they are all revoked first.
    """
    ec2, cidr = account.get_client("ec2"), cluster.settings.ssh_from or _fetch_public_cidr()
    for group in _list_security_groups(account, cluster.resource_names):
        group_id = group["GroupId"]
        rules = [rule for rule in group["IpPermissions"] if rule.get("FromPort") == _SSH_PORT]
        allowed_cidrs = [ip_range["CidrIp"] for rule in rules for ip_range in rule["IpRanges"]]
        if cidr in allowed_cidrs:
            continue
        if len(allowed_cidrs) >= _MAX_SSH_CIDRS:
            ec2.revoke_security_group_ingress(
                GroupId=group_id, IpPermissions=[_build_ssh_rule(allowed_cidrs)]
            )
        with suppress_error_codes("InvalidPermission.Duplicate"):
            ec2.authorize_security_group_ingress(
                GroupId=group_id, IpPermissions=[_build_ssh_rule([cidr])]
            )


def delete_security_groups(account: AwsAccount, names: ResourceNames) -> list[str]:
    """Delete the cluster's security groups, and return their descriptions."""
    group_ids = [group["GroupId"] for group in _list_security_groups(account, names)]
    for group_id in group_ids:
        request = partial(account.get_client("ec2").delete_security_group, GroupId=group_id)
        with suppress_error_codes(_GROUP_NOT_FOUND):
            # A network interface outlives its instance by a few seconds.
            retry_with_backoff(request, "DependencyViolation")
    return [f"security group {group_id}" for group_id in group_ids]


def _list_security_groups(account: AwsAccount, names: ResourceNames) -> list[dict[str, Any]]:
    return account.list_items(
        "ec2", "describe_security_groups", "SecurityGroups", Filters=[names.tag_filter]
    )


def _build_ssh_rule(cidrs: list[str]) -> dict[str, Any]:
    ip_ranges = [{"CidrIp": cidr} for cidr in cidrs]
    return {"IpProtocol": "tcp", "FromPort": _SSH_PORT, "ToPort": _SSH_PORT, "IpRanges": ip_ranges}


def _fetch_public_cidr() -> str:
    try:
        with requests.Session() as session:
            session.trust_env = False  # bypass HTTP proxies, as the SSH connection will
            ip_address = session.get(CHECK_IP_URL, timeout=10).text.strip()
        return TypeAdapter(AddressRange).validate_python(f"{ip_address}/32")
    except (requests.RequestException, ValidationError):
        raise CloudError(
            f"Cannot get this machine's public IP address from {CHECK_IP_URL}. Check the "
            "connection, or start the cluster with cluster.ssh_from=ADDRESS."
        ) from None
