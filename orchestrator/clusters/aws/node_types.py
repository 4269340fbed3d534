"""Resolution of node settings to a region's subnets, instance types and images."""

from typing import Any

from orchestrator.clusters.aws.account import AwsAccount, suppress_error_codes
from orchestrator.clusters.aws.prices import PriceLookup
from orchestrator.clusters.aws.record import NodeRole, NodeType
from orchestrator.errors import ConfigError
from orchestrator.formatting import format_list
from orchestrator.spec.cluster import ClusterSpec, NodeSpec

# Public SSM parameters with the current Amazon Linux 2023 image, without and with NVIDIA's driver.
CPU_IMAGE_PARAMETER = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-x86_64"
GPU_IMAGE_PARAMETER = (
    "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-amazon-linux-2023"
    "/latest/ami-id"
)
_INVALID_IMAGE_CODES = (
    "InvalidAMIID.NotFound",
    "InvalidAMIID.Malformed",
    "InvalidAMIID.Unavailable",
)

_Ec2Description = dict[str, Any]


def find_subnets(account: AwsAccount, settings: ClusterSpec) -> list[_Ec2Description]:
    """Return the subnets in `settings`, or else those of the default VPC.

    They must be public, because nodes download packages and the budget excludes a NAT gateway.
    """
    filter_name = "subnet-id" if settings.subnets else "default-for-az"
    filters = [{"Name": filter_name, "Values": list(settings.subnets or ["true"])}]
    subnets = [
        subnet
        for subnet in account.list_items("ec2", "describe_subnets", "Subnets", Filters=filters)
        if subnet["MapPublicIpOnLaunch"]
        and subnet["State"] == "available"
        and subnet["AvailabilityZone"][:-1] == account.region  # Local Zones have different prices
    ]
    if unusable_ids := sorted(set(settings.subnets) - {subnet["SubnetId"] for subnet in subnets}):
        raise ConfigError(
            f"cluster.subnets: {format_list(unusable_ids)} must be in an availability zone of "
            f"{account.region}, and assign public IP addresses."
        )
    if not subnets:
        raise ConfigError(
            f"{account.region} has no default VPC. List public subnets in cluster.subnets=[ID], "
            "or run `aws ec2 create-default-vpc`."
        )
    vpc_ids = sorted({subnet["VpcId"] for subnet in subnets})
    if len(vpc_ids) > 1:
        raise ConfigError(f"cluster.subnets must be in one VPC, but span {format_list(vpc_ids)}.")
    tenancies = account.list_items("ec2", "describe_vpcs", "Vpcs[].InstanceTenancy", VpcIds=vpc_ids)
    if tenancies != ["default"]:
        raise ConfigError(
            f"cluster.subnets: {vpc_ids[0]} has dedicated tenancy, which costs more than the list "
            "price. Use subnets of another VPC."
        )
    return subnets


def resolve_node_type(
    account: AwsAccount,
    settings: ClusterSpec,
    role: NodeRole,
    subnets: list[_Ec2Description],
    prices: PriceLookup,
) -> NodeType:
    """Build the node type for `role`. Its `usd_per_hour` still excludes disks and the address."""
    node, setting = getattr(settings, role), f"cluster.{role}"
    zones = account.list_items(
        "ec2",
        "describe_instance_type_offerings",
        "InstanceTypeOfferings[].Location",
        LocationType="availability-zone",
        Filters=[{"Name": "instance-type", "Values": [node.type]}],
    )
    subnet_ids = sorted(
        subnet["SubnetId"] for subnet in subnets if subnet["AvailabilityZone"] in zones
    )
    if not subnet_ids:
        scope = "the zones of cluster.subnets" if zones else account.region
        raise ConfigError(
            f"{setting}.type={node.type} is not offered in {scope}. Choose another instance type."
        )
    (description,) = account.list_items(
        "ec2", "describe_instance_types", "InstanceTypes", InstanceTypes=[node.type]
    )
    if "x86_64" not in description["ProcessorInfo"]["SupportedArchitectures"]:
        raise ConfigError(f"{setting}.type={node.type} is not x86-64. Choose an x86-64 type.")
    gpus = description.get("GpuInfo", {}).get("Gpus", ())
    gpu_count = sum(gpu["Count"] for gpu in gpus if gpu["Manufacturer"] == "NVIDIA")
    image_parameter = GPU_IMAGE_PARAMETER if gpu_count else CPU_IMAGE_PARAMETER
    image = _find_image(account, node, setting, image_parameter)
    price = prices.get_instance_price(node.type, node.usd_per_hour, f"{setting}.usd_per_hour")
    return NodeType(
        instance_type=node.type,
        cpus=description["VCpuInfo"]["DefaultVCpus"],
        gpus=gpu_count,
        memory_mib=description["MemoryInfo"]["SizeInMiB"],
        is_burstable=description.get("BurstablePerformanceSupported", False),
        image=image["ImageId"],
        disks=_get_disk_sizes(image, node, setting),
        subnets=tuple(subnet_ids),
        instance_usd_per_hour=price,
        usd_per_hour=price,
    )


def _find_image(
    account: AwsAccount, node: NodeSpec, setting: str, image_parameter: str
) -> _Ec2Description:
    image_id = node.image
    if image_id is None:
        with suppress_error_codes("ParameterNotFound"):
            response = account.get_client("ssm").get_parameter(Name=image_parameter)
            image_id = response["Parameter"]["Value"]
    images = []
    if image_id:
        with suppress_error_codes(*_INVALID_IMAGE_CODES):
            images = account.get_client("ec2").describe_images(ImageIds=[image_id])["Images"]
    if not images:
        missing = f"image {node.image}" if node.image else f"current image at {image_parameter}"
        raise ConfigError(f"{account.region} has no {missing}. Set {setting}.image=ami-...")
    image: _Ec2Description = images[0]
    is_licensed = image.get("UsageOperation", "RunInstances") != "RunInstances"
    if (is_licensed or image.get("ProductCodes")) and not node.usd_per_hour:
        raise ConfigError(
            f"{setting}.image={image_id} may have a license fee. Set {setting}.usd_per_hour to the "
            "total hourly price."
        )
    return image


def _get_disk_sizes(image: _Ec2Description, node: NodeSpec, setting: str) -> dict[str, int]:
    sizes_gb = {
        mapping["DeviceName"]: mapping["Ebs"]["VolumeSize"]
        for mapping in image["BlockDeviceMappings"]
        if "Ebs" in mapping
    }
    if (min_root_gb := sizes_gb.get(image["RootDeviceName"], 0)) > node.disk_gb:
        raise ConfigError(
            f"{setting}.disk_gb={node.disk_gb} must be at least {min_root_gb}, the image's size."
        )
    return sizes_gb | {image["RootDeviceName"]: node.disk_gb}
