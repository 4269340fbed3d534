"""Checks of a cluster against the account's EC2 vCPU quotas. A new account's GPU quota is 0."""

import re
from typing import NamedTuple

from orchestrator.clusters.aws.account import ACCESS_DENIED_CODES, AwsAccount, suppress_error_codes
from orchestrator.clusters.aws.record import ClusterRecord, NodeType
from orchestrator.errors import CloudError

# The on-demand and spot quota codes, by a pattern for the instance family.
_QUOTA_CODES = {
    r"g|gr|vt": ("L-DB2E81BA", "L-3819A6DF"),
    r"p": ("L-417A185B", "L-7212CCBC"),
    r"x": ("L-7295265B", "L-E3A00192"),
    r"[acdhimrtz]|im|is": ("L-1216C47A", "L-34B43A08"),
}


class _VcpuQuota(NamedTuple):
    market: str
    code: str
    vcpu_limit: float


def check_quotas(account: AwsAccount, cluster: ClusterRecord) -> list[str]:
    """Raise `CloudError` unless the head and one worker fit the quotas, and return any warnings.

    The account's other instances count against the same quotas, and are not considered here.
    """
    head, worker, max_workers = cluster.head, cluster.worker, cluster.settings.max_workers
    head_quota = _fetch_quota(account, head, is_spot=False)
    if head_quota and head_quota.vcpu_limit < head.cpus:
        raise CloudError(_describe_insufficient_quotas(account, head, [head_quota]))
    worker_quotas, allowed_worker_count = [], 0
    for market in ("spot", "on_demand"):
        if market not in cluster.settings.market:
            continue
        if (quota := _fetch_quota(account, worker, is_spot=market == "spot")) is None:
            return [f"AWS returned no quota for {worker.instance_type}, so it is unchecked."]
        worker_quotas.append(quota)
        head_vcpus = head.cpus if quota.code == _get_quota_code(head, is_spot=False) else 0
        allowed_worker_count += int(quota.vcpu_limit - head_vcpus) // worker.cpus
    if not allowed_worker_count:
        raise CloudError(_describe_insufficient_quotas(account, worker, worker_quotas))
    warnings = [
        f"Your {quota.market} quota {quota.code} is {quota.vcpu_limit:g} vCPUs, too few for one "
        f"{worker.instance_type}."
        for quota in worker_quotas
        if quota.vcpu_limit < worker.cpus
    ]
    if allowed_worker_count < max_workers:
        warnings.append(
            f"Your quotas allow {allowed_worker_count} of the {max_workers} workers. With "
            f"cluster.max_workers={allowed_worker_count}, the budget lasts longer."
        )
    return warnings


def _get_quota_code(node_type: NodeType, is_spot: bool) -> str | None:
    family = re.split(r"[\d-]", node_type.instance_type)[0]
    for pattern, (on_demand_code, spot_code) in _QUOTA_CODES.items():
        if re.fullmatch(pattern, family):
            return spot_code if is_spot else on_demand_code
    return None


def _fetch_quota(account: AwsAccount, node_type: NodeType, is_spot: bool) -> _VcpuQuota | None:
    if (code := _get_quota_code(node_type, is_spot)) is None:
        return None
    client, market = account.get_client("service-quotas"), "spot" if is_spot else "on-demand"
    with suppress_error_codes(*ACCESS_DENIED_CODES):
        # A quota that was never applied to the account has only its default value.
        for request in (client.get_service_quota, client.get_aws_default_service_quota):
            with suppress_error_codes("NoSuchResourceException"):
                response = request(ServiceCode="ec2", QuotaCode=code)
                return _VcpuQuota(market, code, float(response["Quota"]["Value"]))
    return None


def _describe_insufficient_quotas(
    account: AwsAccount, node_type: NodeType, quotas: list[_VcpuQuota]
) -> str:
    url = f"https://{account.region}.console.aws.amazon.com/servicequotas/home/services/ec2/quotas"
    summary = (
        f"Your AWS quota in {account.region} is too low for one {node_type.instance_type}, which "
        f"has {node_type.cpus} vCPUs. Request an increase, or choose another type or region."
    )
    details = (
        f"{quota.market}: {quota.vcpu_limit:g} vCPUs, {url}/{quota.code}" for quota in quotas
    )
    return "\n  ".join([summary, *details])
