"""The `cluster` settings. Values used in scripts, IAM policies or names must match a pattern."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from orchestrator.errors import InputError
from orchestrator.spec.base import (
    FrozenModel,
    NonEmptyStr,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

_BUCKET_PATTERN = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
_NAME_PATTERN = r"[a-z][a-z0-9-]{0,23}"
_NAME_RULE = "up to 24 lowercase letters, digits and -, starting with a letter"
_MIN_PREFIX_LENGTH = 16


def _require_pattern(pattern: str, description: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {description}")
        return text

    return AfterValidator(validate_text)


def _validate_address_range(text: str) -> str:
    try:
        network = ipaddress.IPv4Network(text, strict=False)
    except ValueError:
        raise ValueError("must be an IPv4 address, or a range such as 203.0.113.0/24") from None
    if network.prefixlen < _MIN_PREFIX_LENGTH:
        raise ValueError(f"must be no wider than /{_MIN_PREFIX_LENGTH}, to limit who can connect")
    return str(network)


def validate_cluster_name(name: str) -> str:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InputError(f"Invalid cluster name {name!r}: it must be {_NAME_RULE}.")
    return name


AddressRange = Annotated[NonEmptyStr, AfterValidator(_validate_address_range)]
_ClusterName = Annotated[NonEmptyStr, _require_pattern(_NAME_PATTERN, _NAME_RULE)]
_Region = Annotated[
    NonEmptyStr, _require_pattern(r"[a-z]+(-[a-z]+)+-\d+", "a region, such as us-east-1")
]
_InstanceType = Annotated[
    NonEmptyStr, _require_pattern(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type, such as g5.xlarge")
]
_ImageId = Annotated[
    NonEmptyStr, _require_pattern(r"ami-[0-9a-f]+", "an AMI id, such as ami-0abc1234")
]
_SubnetId = Annotated[NonEmptyStr, _require_pattern(r"subnet-[0-9a-f]+", "a subnet id")]
_BucketName = Annotated[
    NonEmptyStr, _require_pattern(_BUCKET_PATTERN, "a bucket name, without s3://")
]
# The characters *, ? and $ are excluded because they would widen an IAM policy.
_ReadableS3Uri = Annotated[
    NonEmptyStr,
    _require_pattern(rf"s3://{_BUCKET_PATTERN}(/[^*?$]{{0,200}})?", "s3://BUCKET/PREFIX"),
]
_UserName = Annotated[NonEmptyStr, _require_pattern(r"[a-z_][a-z0-9_-]*", "a user name")]
_HttpOrigin = Annotated[NonEmptyStr, _require_pattern(r"http://[\w.:\[\]-]+", "http://HOST[:PORT]")]


class NodeSpec(FrozenModel):
    type: _InstanceType
    disk_gb: Annotated[PositiveInt, Field(ge=30, le=16_000)]
    image: _ImageId | None
    usd_per_hour: PositiveFloat | None


class ClusterSpec(FrozenModel):
    name: _ClusterName
    region: _Region | None
    budget_usd: PositiveFloat
    max_hours: Annotated[PositiveFloat, Field(le=24 * 365)]
    idle_minutes: PositiveFloat
    save_minutes: PositiveFloat
    max_workers: Annotated[PositiveInt, Field(le=500)]
    market: Literal["spot_or_on_demand", "spot", "on_demand"]
    head: NodeSpec
    worker: NodeSpec
    worker_idle_minutes: PositiveFloat
    disk_usd_per_gb_month: PositiveFloat | None
    address_usd_per_hour: NonNegativeFloat
    bucket: _BucketName | None
    read: Annotated[tuple[_ReadableS3Uri, ...], Field(max_length=8)]
    subnets: Annotated[tuple[_SubnetId, ...], Field(max_length=8)]
    ssh_from: AddressRange | None
    ssh_user: _UserName
    metadata_endpoint: _HttpOrigin
