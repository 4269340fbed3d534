"""Planning of a cluster from its settings, with read-only AWS calls."""

import shutil
from dataclasses import dataclass
from typing import Any

from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.bucket import get_default_bucket, has_private_bucket
from orchestrator.clusters.aws.iam import check_permissions_boundary
from orchestrator.clusters.aws.node_types import find_subnets, resolve_node_type
from orchestrator.clusters.aws.prices import PriceLookup, fetch_spot_price
from orchestrator.clusters.aws.quotas import check_quotas
from orchestrator.clusters.aws.ray_config import build_ray_config
from orchestrator.clusters.aws.record import NODE_ROLES, SECRET_NAMES, ClusterRecord, NodeType
from orchestrator.errors import ConfigError, InputError
from orchestrator.spec.cluster import ClusterSpec

UNCAPPED_COSTS = (
    "S3 storage and requests; data transfer out of AWS, such as fetched results, or between zones "
    "or regions; taxes; and a head whose kernel hangs"
)
_MIN_USABLE_MINUTES = 10  # the head and then a worker must boot


@dataclass(frozen=True)
class ClusterPlan:
    cluster: ClusterRecord
    has_bucket: bool
    spot_usd_per_hour: float | None  # the current price of a worker instance
    notes: list[str]

    @property
    def max_usd_per_hour(self) -> float:
        return self.cluster.max_usd_per_hour

    @property
    def max_hours(self) -> float:
        return self.cluster.max_hours

    @property
    def max_usd(self) -> float:
        return min(self.max_usd_per_hour * self.max_hours, self.cluster.settings.budget_usd)

    @property
    def creates(self) -> dict[str, list[str]]:
        """The names of the resources to create besides instances, by resource type."""
        cluster, names = self.cluster, self.cluster.resource_names
        unique_name = cluster.unique_name.replace(str(cluster.start_time), "TIME")
        return {
            "bucket": [] if self.has_bucket else [cluster.bucket],
            "roles": [f"{unique_name}-{role}" for role in NODE_ROLES],
            "security group": [unique_name],
            "key pair": [unique_name],
            "parameters": [names.record_parameter, *map(names.get_secret_parameter, SECRET_NAMES)],
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.cluster.name,
            "region": self.cluster.region,
            "ray_config": build_ray_config(self.cluster, security_group_id="sg-00000000000000000"),
            "max_usd_per_hour": self.max_usd_per_hour,
            "max_hours": self.max_hours,
            "max_usd": self.max_usd,
            "not_covered": UNCAPPED_COSTS,
            "results": self.cluster.results,
            "creates": self.creates,
            "notes": self.notes,
        }


def build_cluster_plan(account: AwsAccount, settings: ClusterSpec) -> ClusterPlan:
    """Resolve `settings`, and check prices, lifetime, permissions, quotas and the bucket."""
    if not (shutil.which("ssh") and shutil.which("ssh-keygen")):
        raise InputError("Clusters require ssh and ssh-keygen on PATH. Install the OpenSSH client.")
    bucket = settings.bucket or get_default_bucket(account)
    subnets, prices = find_subnets(account, settings), PriceLookup(account)
    head, worker = (
        resolve_node_type(account, settings, role, subnets, prices) for role in NODE_ROLES
    )
    disk_price = prices.get_disk_price(settings.disk_usd_per_gb_month)
    prices.raise_if_incomplete()

    def add_disk_and_address_price(node_type: NodeType) -> NodeType:
        extra_price = sum(node_type.disks.values()) * disk_price + settings.address_usd_per_hour
        total_price = node_type.instance_usd_per_hour + extra_price
        return node_type.model_copy(update={"usd_per_hour": total_price})

    cluster = ClusterRecord(
        settings=settings,
        partition=account.partition,
        account=account.id,
        region=account.region,
        bucket=bucket,
        vpc=subnets[0]["VpcId"],
        head=add_disk_and_address_price(head),
        worker=add_disk_and_address_price(worker),
        start_time=int(account.get_current_time()),
    )
    _check_lifetime(cluster)
    check_permissions_boundary(account, cluster)
    warnings = check_quotas(account, cluster)
    uses_spot = "spot" in settings.market
    spot_price = fetch_spot_price(account, worker.instance_type) if uses_spot else None
    return ClusterPlan(cluster, has_private_bucket(account, bucket), spot_price, warnings)


def _check_lifetime(cluster: ClusterRecord) -> None:
    missing_minutes = _MIN_USABLE_MINUTES - (cluster.drain_deadline - cluster.start_time) / 60
    if missing_minutes <= 0:
        return
    required_hours = cluster.max_hours + (missing_minutes + 1) / 60
    required_usd = required_hours * cluster.max_usd_per_hour
    fixes = []
    if cluster.settings.max_hours < required_hours:
        fixes.append(f"cluster.max_hours to {required_hours + 0.005:.2f}")
    if cluster.settings.budget_usd < required_usd:
        fixes.append(
            f"cluster.budget_usd to {required_usd + 0.005:.2f}, or lower cluster.max_workers"
        )
    raise ConfigError(
        f"The cluster's lifetime would be {60 * cluster.max_hours:.0f} min, at up to "
        f"${cluster.max_usd_per_hour:.2f} an hour: too short to boot, train and checkpoint. "
        f"Raise {' and '.join(fixes)}."
    )
