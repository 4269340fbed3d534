"""The Ray autoscaler config of a cluster, with every unsafe default of Ray's overridden.

Ray's bootstrap, node provider and autoscaler are used, but `ray up` is not: it needs an SSH session
from the user's machine during setup, and a private key on the head. Each node instead installs
itself from its user data, which arms the deadline first. That path also runs against moto.
"""

import platform
import shlex
from importlib import metadata
from importlib.resources import files
from typing import Any

from orchestrator.clusters.aws.control_channel import BOOTSTRAP_ARCHIVE_KEY, LOGS_PREFIX
from orchestrator.clusters.aws.record import NODE_ROLES, ClusterRecord, NodeRole

_NODE_PROVIDER_PATH = "orchestrator.clusters.aws.node_provider.BudgetedNodeProvider"
_COMMAND_STAGES = (
    *("initialization", "setup", "head_setup", "worker_setup"),
    *("head_start_ray", "worker_start_ray"),
)
_EBS_SETTINGS = {
    # gp3's free baseline. An image may specify higher values, which are billed.
    "VolumeType": "gp3",
    "Iops": 3000,
    "Throughput": 125,
    "DeleteOnTermination": True,
    "Encrypted": True,
    "KmsKeyId": "alias/aws/ebs",  # the node roles cannot use a customer-managed default key
}


def build_ray_config(cluster: ClusterRecord, security_group_id: str) -> dict[str, Any]:
    settings = cluster.settings
    return {
        "cluster_name": cluster.unique_name,
        "max_workers": settings.max_workers,
        "upscaling_speed": settings.max_workers,
        "idle_timeout_minutes": settings.worker_idle_minutes,
        "provider": {
            "type": "external",
            "module": _NODE_PROVIDER_PATH,
            "region": cluster.region,
            "cache_stopped_nodes": False,
            "disable_node_updaters": True,
            # `BudgetedNodeProvider` reads these three keys, and `cluster plan --json` prints them.
            "on_demand_fallback": settings.market == "spot_or_on_demand",
            "max_machines": 1 + settings.max_workers,
            "last_call": cluster.drain_deadline,
        },
        # Without a key path, Ray would create a key in ~/.ssh.
        "auth": {"ssh_user": settings.ssh_user, "ssh_private_key": "/dev/null"},
        "head_node_type": "head",
        "available_node_types": {
            role: {
                "resources": {"CPU": 0} if role == "head" else cluster.worker.resources,
                "min_workers": 0,
                "max_workers": 0 if role == "head" else settings.max_workers,
                "node_config": _build_node_config(cluster, role, security_group_id),
            }
            for role in NODE_ROLES
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in _COMMAND_STAGES},
    }


def build_user_data(cluster: ClusterRecord, role: NodeRole) -> str:
    """Return node/boot.sh, with its variables for `cluster` and `role` exported at the top."""
    variables = {
        "DEADLINE": cluster.deadline,
        "ROLE": role,
        "AWS_DEFAULT_REGION": cluster.region,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": cluster.settings.metadata_endpoint,
        "AWS_METADATA_SERVICE_NUM_ATTEMPTS": 5,
        "AWS_METADATA_SERVICE_TIMEOUT": 5,
        "BUCKET": cluster.bucket,
        "BOOTSTRAP_ARCHIVE_KEY": f"{cluster.control_prefix}/{BOOTSTRAP_ARCHIVE_KEY}",
        "LOGS_PREFIX": f"{cluster.control_prefix}/{LOGS_PREFIX}",
        "PYTHON_VERSION": platform.python_version(),
        "BOTO3_VERSION": metadata.version("boto3"),
    }
    exports = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    shebang, body = (files(__package__) / "node" / "boot.sh").read_text().split("\n", 1)
    return "\n".join([shebang, *exports, body])


def _build_node_config(
    cluster: ClusterRecord, role: NodeRole, security_group_id: str
) -> dict[str, Any]:
    """Return the arguments of EC2's RunInstances, plus SubnetIds, which Ray tries in order."""
    node_type, tags = cluster.get_node_type(role), cluster.resource_names.tags
    config = {
        "InstanceType": node_type.instance_type,
        "ImageId": node_type.image,
        "SubnetIds": list(node_type.subnets),
        "SecurityGroupIds": [security_group_id],
        "IamInstanceProfile": {"Name": cluster.get_iam_role_name(role)},
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "BlockDeviceMappings": [
            {"DeviceName": device, "Ebs": _EBS_SETTINGS | {"VolumeSize": size_gb}}
            for device, size_gb in node_type.disks.items()
        ],
        "InstanceInitiatedShutdownBehavior": "terminate",
        "TagSpecifications": [
            {"ResourceType": resource_type, "Tags": tags}
            for resource_type in ("instance", "volume")
        ],
        "UserData": build_user_data(cluster, role),
    }
    if node_type.is_burstable:  # in unlimited mode, a busy instance costs more than its list price
        config["CreditSpecification"] = {"CpuCredits": "standard"}
    if role == "head":
        config["KeyName"] = cluster.unique_name
    elif "spot" in cluster.settings.market:
        spot_options = {
            "SpotInstanceType": "one-time",
            "InstanceInterruptionBehavior": "terminate",
            "MaxPrice": f"{node_type.instance_usd_per_hour:.6f}",
        }
        config["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot_options}
    return config
