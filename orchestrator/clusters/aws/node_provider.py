"""Instance launches through Ray's AWS node provider: the head, and the autoscaler's workers."""

import copy
import io
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from botocore.exceptions import ClientError
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from orchestrator.clusters.aws.account import retry_with_backoff, trim_error_message
from orchestrator.errors import CloudError
from orchestrator.formatting import pluralize
from orchestrator.launchers import ray_compat
from orchestrator.launchers.autoscaling import write_autoscaler_error

_CAPACITY_ERROR_CODES = (
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity"),
    *("SpotMaxPriceTooLow", "Unsupported"),
)
_QUOTA_ERROR_CODES = ("MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "InstanceLimitExceeded")
_THROTTLING_ERROR_CODE = "RequestLimitExceeded"
# The first three mean that a new instance profile, security group or key pair has not propagated.
_TRANSIENT_ERROR_CODES = (
    *("InvalidParameterValue", "InvalidGroup.NotFound", "InvalidKeyPair.NotFound"),
    _THROTTLING_ERROR_CODE,
)
_FAILURE_COOLDOWN_SECONDS = 30
_MAX_LISTING_DELAY_SECONDS = 60
_SPOT_OPTIONS_KEY = "InstanceMarketOptions"

_RayConfig = dict[str, Any]
_RayAwsNodeProvider: Any = ray_compat.import_aws_node_provider()


class BudgetedNodeProvider(_RayAwsNodeProvider):  # type: ignore[misc]
    """Ray's AWS node provider, with an on-demand fallback and the instance limit of the budget.

    The fallback belongs here because Ray's autoscaler tries another node type only after an
    allocation times out, not when EC2 rejects it, and its status omits the cause.
    """

    def __init__(self, provider_config: _RayConfig, cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        # By default Ray does not retry, so throttling in one zone would mask capacity errors.
        ray_compat.set_ec2_launch_retries(self, provider_config["region"], max_retries=2)
        self._worker_subnet_id: str | None = None  # set while any worker exists
        self._launch_lock = threading.Lock()
        self._unlisted_launch_times: dict[str, float] = {}  # by id, until EC2 lists the instance
        self._cooldown_end_time = 0.0

    def create_node(
        self, node_config: _RayConfig, tags: dict[str, str], count: int
    ) -> dict[str, Any]:
        """Launch `count` workers, and return them by instance id.

        Raise `CloudError` if fewer are launched, because only then does the autoscaler ask again.
        """
        with self._launch_lock:
            if time.monotonic() < self._cooldown_end_time:
                raise CloudError("Waiting for the cooldown after a failed launch.")
            allowed_count = min(count, self._count_free_slots())
            instances, errors = self._launch_workers(node_config, tags, allowed_count)
            write_autoscaler_error(" ".join(errors))
            if errors and len(instances) < count:
                self._cooldown_end_time = time.monotonic() + _FAILURE_COOLDOWN_SECONDS
        if len(instances) < count:
            at_limit = "The cluster has reached cluster.max_workers or its drain deadline."
            raise CloudError(" ".join(errors) or at_limit)
        return instances

    def _launch_workers(
        self, node_config: _RayConfig, tags: dict[str, str], count: int
    ) -> tuple[dict[str, Any], list[str]]:
        """Launch up to `count` workers, spot first, and return them with any error messages."""
        market_configs = [node_config]
        if _SPOT_OPTIONS_KEY in node_config and self.provider_config["on_demand_fallback"]:
            market_configs.append(
                {key: value for key, value in node_config.items() if key != _SPOT_OPTIONS_KEY}
            )
        instances: dict[str, Any] = {}
        errors = []
        for market_config in market_configs:
            try:
                while len(instances) < count:  # EC2 may launch fewer than requested
                    config = copy.deepcopy(market_config)
                    # DDP traffic between zones could cost more than the instances.
                    if self._worker_subnet_id:
                        config["SubnetIds"] = [self._worker_subnet_id]
                    instances |= super().create_node(config, tags, count - len(instances))
                    self._worker_subnet_id = next(iter(instances.values())).subnet_id
            except NodeLaunchException as error:
                errors.append(_describe_launch_error(error, market_config))
                if error.category == _THROTTLING_ERROR_CODE:  # no reason to pay on-demand prices
                    break
        self._unlisted_launch_times |= dict.fromkeys(instances, time.monotonic())
        if errors and len(instances) == count:
            errors.append(f"Started {pluralize(count, 'worker')} on demand instead.")
        return instances, errors

    def _count_free_slots(self) -> int:
        """Return how many more instances the budget allows.

        Draining instances count, because they are still billed while the autoscaler replaces them.
        """
        if time.time() > self.provider_config["last_call"]:
            return 0
        listed_ids = set(self.non_terminated_nodes({}))
        self._unlisted_launch_times = {
            instance_id: launch_time
            for instance_id, launch_time in self._unlisted_launch_times.items()
            if instance_id not in listed_ids
            and time.monotonic() < launch_time + _MAX_LISTING_DELAY_SECONDS
        }
        instance_count = len(listed_ids) + len(self._unlisted_launch_times)
        if instance_count <= 1:  # only the head
            self._worker_subnet_id = None
        return max(0, int(self.provider_config["max_machines"]) - instance_count)


def bootstrap_ray_config(config: _RayConfig) -> _RayConfig:
    """Run Ray's checks of `config`, its subnets and its security groups, and return the result."""
    ray_compat.validate_autoscaler_config(config)
    with _suppress_output():
        return dict(_RayAwsNodeProvider.bootstrap_config(config))


def launch_head(config: _RayConfig) -> None:
    """Launch the head instance of the bootstrapped `config`, without waiting for it to boot."""
    node_config = config["available_node_types"]["head"]["node_config"]
    tags = {
        ray_tags.TAG_RAY_NODE_NAME: f"ray-{config['cluster_name']}-head",
        ray_tags.TAG_RAY_NODE_KIND: ray_tags.NODE_KIND_HEAD,
        ray_tags.TAG_RAY_USER_NODE_TYPE: "head",
        ray_tags.TAG_RAY_NODE_STATUS: ray_tags.STATUS_UP_TO_DATE,
    }

    def create_node() -> None:
        try:
            with _suppress_output():
                provider = _RayAwsNodeProvider(config["provider"], config["cluster_name"])
                provider.create_node(copy.deepcopy(node_config), tags, 1)
        except NodeLaunchException as error:
            if error.category in _CAPACITY_ERROR_CODES + _QUOTA_ERROR_CODES:
                fix = "Try again later, or choose another cluster.head.type."
                raise CloudError(f"{_describe_launch_error(error, node_config)} {fix}") from None
            response = {"Error": {"Code": error.category, "Message": error.description}}
            raise ClientError(response, "RunInstances") from None

    retry_with_backoff(create_node, *_TRANSIENT_ERROR_CODES)


def _describe_launch_error(error: NodeLaunchException, node_config: _RayConfig) -> str:
    market = "spot" if _SPOT_OPTIONS_KEY in node_config else "on-demand"
    offering = f"{market} {node_config['InstanceType']}"
    if error.category in _CAPACITY_ERROR_CODES:
        return f"AWS has no {offering} capacity."
    if error.category in _QUOTA_ERROR_CODES:
        return f"Your AWS quota allows no more {offering} instances."
    message = trim_error_message(error.description)
    return f"AWS rejected the {offering} launch ({error.category}): {message}."


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard Ray's output for each step and each failed launch attempt."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
