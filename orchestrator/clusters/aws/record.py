"""The stored record of a cluster: its node types, prices, deadline and resource names."""

from typing import Literal

from pydantic import ConfigDict, Field

from orchestrator.spec.base import FrozenModel
from orchestrator.spec.cluster import ClusterSpec

FORMAT_VERSION = 1
CLUSTER_TAG_KEY = "orchestrator:cluster"  # on each resource; the value is the cluster's name
RECORD_PARAMETER_PATH = "/orchestrator/clusters"
DASHBOARD_PORT = 8265
GCS_PORT = 6379
_POWER_OFF_SECONDS = 120  # billed, and therefore deducted from the lifetime

NodeRole = Literal["head", "worker"]
NODE_ROLES: tuple[NodeRole, ...] = ("head", "worker")
SecretName = Literal["token", "ssh-key", "mlflow"]
SECRET_NAMES: tuple[SecretName, ...] = ("token", "ssh-key", "mlflow")


class NodeType(FrozenModel):
    """The instance type, image, disks and price of the head or of each worker."""

    model_config = ConfigDict(validate_by_name=True)

    instance_type: str = Field(alias="type")
    cpus: int
    gpus: int
    memory_mib: int
    is_burstable: bool
    image: str
    disks: dict[str, int]  # size in GB by device name
    subnets: tuple[str, ...]
    instance_usd_per_hour: float = Field(alias="machine_usd_per_hour")  # on demand
    usd_per_hour: float  # including the disks and the public IP address

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


class ResourceNames(FrozenModel):
    """Names derived from the cluster's name, so that `cluster down` works without the record."""

    name: str
    region: str

    @property
    def record_parameter(self) -> str:
        return f"{RECORD_PARAMETER_PATH}/{self.name}"

    @property
    def tags(self) -> list[dict[str, str]]:
        return [{"Key": CLUSTER_TAG_KEY, "Value": self.name}]

    @property
    def tag_filter(self) -> dict[str, object]:
        """An EC2 filter that matches the cluster's resources."""
        return {"Name": f"tag:{CLUSTER_TAG_KEY}", "Values": [self.name]}

    @property
    def role_path(self) -> str:
        """The IAM path of the roles. It includes the region, because IAM is global."""
        return f"/orchestrator/{self.region}/{self.name}/"

    def get_secret_parameter(self, secret_name: SecretName) -> str:
        return f"/orchestrator/secrets/{self.name}/{secret_name}"


class ClusterRecord(FrozenModel):
    """A cluster as the user approved it, stored in Parameter Store and in the bootstrap archive.

    The lifetime is fixed at launch from the worst-case cost, so that each node enforces the
    deadline independently. Metering actual spend would allow longer runs, but would fail if the
    metering process died.
    """

    model_config = ConfigDict(validate_by_name=True)

    format_version: int = FORMAT_VERSION
    settings: ClusterSpec
    partition: str
    account: str
    region: str
    bucket: str
    vpc: str
    head: NodeType
    worker: NodeType
    start_time: int = Field(alias="started")  # Unix time by AWS's clock

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def resource_names(self) -> ResourceNames:
        return ResourceNames(name=self.name, region=self.region)

    @property
    def unique_name(self) -> str:
        """A name that changes with each launch, because AWS briefly resolves deleted names."""
        return f"orchestrator-{self.name}-{self.start_time}"

    @property
    def max_usd_per_hour(self) -> float:
        return self.head.usd_per_hour + self.settings.max_workers * self.worker.usd_per_hour

    @property
    def max_hours(self) -> float:
        return min(self.settings.max_hours, self.settings.budget_usd / self.max_usd_per_hour)

    @property
    def deadline(self) -> int:
        """The Unix time at which each node powers itself off."""
        return self.start_time + int(3600 * self.max_hours) - _POWER_OFF_SECONDS

    @property
    def drain_deadline(self) -> float:
        """The Unix time at which the head stops the jobs, so that they checkpoint by `deadline`."""
        return self.deadline - 60 * self.settings.save_minutes

    @property
    def control_prefix(self) -> str:
        """The key prefix of this launch's bootstrap archive, status, commands and logs."""
        return f"clusters/{self.name}-{self.start_time}"

    @property
    def control_uri(self) -> str:
        return f"s3://{self.bucket}/{self.control_prefix}"

    @property
    def results(self) -> str:
        """The S3 URI under which jobs store their results."""
        return get_results_uri(self.bucket)

    def get_node_type(self, role: NodeRole) -> NodeType:
        return self.head if role == "head" else self.worker

    def get_iam_role_name(self, role: NodeRole) -> str:
        """Return the name of both the IAM role and the instance profile for `role`."""
        return f"{self.unique_name}-{role}"


def get_results_uri(bucket: str) -> str:
    return f"s3://{bucket}/results"
