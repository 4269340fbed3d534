"""Parsing of an AWS request into its caller and the permissions that IAM would evaluate."""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.iam.models import iam_backends
from werkzeug import Request

_CREDENTIAL_SCOPE = re.compile(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)/")
_S3_VERBS = {"HEAD": "Get", "POST": "Put"}
_BUCKET_ACTIONS = {"Get": "ListBucket", "Put": "CreateBucket", "Delete": "DeleteBucket"}
_BUCKET_SUBRESOURCES = {
    "publicAccessBlock": "BucketPublicAccessBlock",
    "lifecycle": "LifecycleConfiguration",
}


class IamPermission(NamedTuple):
    action: str
    resource: str
    context: dict[str, str]  # the values of IAM's condition keys


@dataclass
class AwsApiCall:
    principal: str  # the access key id, which in this emulator is a role or user name
    region: str
    service: str
    operation: str
    parameters: dict
    required_permissions: list[IamPermission] = field(default_factory=list)

    @property
    def action(self) -> str:
        return f"{self.service}:{self.operation}"


def parse_api_call(request: Request) -> AwsApiCall | None:
    """Parse a signed `request`. Return None for an unsigned one."""
    scope = _CREDENTIAL_SCOPE.search(request.headers.get("Authorization", ""))
    if scope is None:
        return None
    principal, region, service = scope.groups()
    if service == "s3":
        operation, resource = _parse_s3_request(request)
        context = {"s3:prefix": request.args.get("prefix", "")}
        permissions = [IamPermission(f"s3:{operation}", resource, context)]
        return AwsApiCall(
            principal, region, service, operation, {"path": request.path}, permissions
        )
    if target := request.headers.get("X-Amz-Target"):
        operation, parameters = target.rpartition(".")[2], json.loads(request.data)
    else:
        operation, parameters = request.form["Action"], request.form.to_dict()
    call = AwsApiCall(principal, region, service, operation, parameters)
    call.required_permissions = _list_permissions(call)
    return call


def _list_permissions(call: AwsApiCall) -> list[IamPermission]:
    match call.service:
        case "ec2":
            return _list_ec2_permissions(call)
        case "iam":
            return _list_iam_permissions(call)
        case "ssm":
            name = call.parameters.get("Name") or call.parameters.get("Path", "")
            owner = "" if name.startswith("/aws/") else DEFAULT_ACCOUNT_ID
            arn = f"arn:aws:ssm:{call.region}:{owner}:parameter{name}"
            return [IamPermission(call.action, arn, {})]
        case "sts":
            return []
    return [IamPermission(call.action, "*", {})]


def _parse_s3_request(request: Request) -> tuple[str, str]:
    """Return the IAM action name and the resource ARN of `request`."""
    bucket, _, key = request.path[1:].partition("/")
    verb = _S3_VERBS.get(request.method, request.method.title())
    if key:
        is_abort = verb == "Delete" and "uploadId" in request.args
        action = "AbortMultipartUpload" if is_abort else f"{verb}Object"
        return action, f"arn:aws:s3:::{bucket}/{key}"
    subresource = next(filter(None, map(_BUCKET_SUBRESOURCES.get, request.args)), None)
    action = f"{verb}{subresource}" if subresource else _BUCKET_ACTIONS[verb]
    return action, f"arn:aws:s3:::{bucket}"


def _list_iam_permissions(call: AwsApiCall) -> list[IamPermission]:
    iam, parameters = iam_backends[DEFAULT_ACCOUNT_ID]["aws"], call.parameters
    arn_prefix = f"arn:aws:iam::{DEFAULT_ACCOUNT_ID}"
    if service := parameters.get("AWSServiceName"):
        arn = f"{arn_prefix}:role/aws-service-role/{service}/name"
        return [IamPermission(call.action, arn, {"iam:AWSServiceName": service})]
    kind = "InstanceProfile" if "InstanceProfileName" in parameters else "Role"
    if (name := parameters.get(f"{kind}Name")) is None:
        return [IamPermission(call.action, parameters.get("PolicyArn", "*"), {})]
    entities = list((iam.roles if kind == "Role" else iam.instance_profiles).values())
    entity = next((candidate for candidate in entities if candidate.name == name), None)
    path = entity.path if entity else parameters.get("Path", "/")
    arn = f"{arn_prefix}:{'role' if kind == 'Role' else 'instance-profile'}{path}{name}"
    current_boundary = getattr(entity, "permissions_boundary_arn", "")
    boundary = parameters.get("PermissionsBoundary") or current_boundary
    permissions = [IamPermission(call.action, arn, {"iam:PermissionsBoundary": boundary})]
    if "Tags.member.1.Key" in parameters:
        permissions.append(IamPermission(f"iam:Tag{kind}", arn, {}))
    return permissions


def _list_ec2_permissions(call: AwsApiCall) -> list[IamPermission]:
    parameters, action = call.parameters, call.action
    if call.operation.startswith("Describe"):
        return [IamPermission(action, "*", {})]
    ec2 = ec2_backends[DEFAULT_ACCOUNT_ID][call.region]

    def require_existing(
        resource_type: str, name: str, owner: str = DEFAULT_ACCOUNT_ID
    ) -> IamPermission:
        key_pair = ec2.key_pairs.get(name)
        tags = ec2.tags.get(key_pair.id if key_pair else name, {})
        context = {f"aws:ResourceTag/{key}": value for key, value in tags.items()}
        arn = f"arn:aws:ec2:{call.region}:{owner}:{resource_type}/{name}"
        return IamPermission(action, arn, context)

    def require_referenced(parameter_prefix: str, resource_type: str) -> list[IamPermission]:
        names = (value for key, value in parameters.items() if key.startswith(parameter_prefix))
        return [require_existing(resource_type, name) for name in names]

    def require_new(resource_type: str) -> list[IamPermission]:
        arn = f"arn:aws:ec2:{call.region}:{DEFAULT_ACCOUNT_ID}:{resource_type}/*"
        tags = _parse_request_tags(parameters, resource_type)
        context = tags | {"ec2:InstanceType": parameters.get("InstanceType")}
        tagging = IamPermission("ec2:CreateTags", arn, {"ec2:CreateAction": call.operation})
        return [IamPermission(action, arn, context), *([tagging] if tags else [])]

    if call.operation == "CreateSecurityGroup":
        return require_new("security-group") + require_referenced("VpcId", "vpc")
    if call.operation == "ImportKeyPair":
        return require_new("key-pair")
    permissions = [
        *require_referenced("InstanceId", "instance"),
        *require_referenced("KeyName", "key-pair"),
        *require_referenced("GroupId", "security-group"),
        *require_referenced("SecurityGroupId", "security-group"),
    ]
    if call.operation == "RunInstances":
        for resource_type in ("instance", "volume", "network-interface"):
            permissions += require_new(resource_type)
        permissions += require_referenced("SubnetId", "subnet")
        permissions.append(require_existing("image", parameters["ImageId"], owner=""))
        if profile_name := parameters.get("IamInstanceProfile.Name"):
            role = (
                iam_backends[DEFAULT_ACCOUNT_ID]["aws"].get_instance_profile(profile_name).roles[0]
            )
            context = {"iam:PassedToService": "ec2.amazonaws.com"}
            permissions.append(IamPermission("iam:PassRole", role.arn, context))
    return permissions or [IamPermission(action, "*", {})]


def _parse_request_tags(parameters: dict, resource_type: str) -> dict[str, str]:
    """Return the aws:RequestTag condition keys from the TagSpecifications for `resource_type`."""
    prefixes = tuple(
        key.removesuffix("ResourceType")
        for key, value in parameters.items()
        if value == resource_type
    )
    return {
        f"aws:RequestTag/{value}": parameters[key.removesuffix("Key") + "Value"]
        for key, value in parameters.items()
        if key.startswith(prefixes) and key.endswith(".Key")
    }
