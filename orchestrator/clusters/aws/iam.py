"""The least-privilege IAM roles of a cluster's head and workers, and their instance profiles."""

import json
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from orchestrator.clusters.aws.account import (
    ACCESS_DENIED_CODES,
    AwsAccount,
    retry_with_backoff,
    suppress_error_codes,
)
from orchestrator.clusters.aws.control_channel import HEAD_STATUS_KEY, LOGS_PREFIX
from orchestrator.clusters.aws.record import (
    CLUSTER_TAG_KEY,
    NODE_ROLES,
    ClusterRecord,
    NodeRole,
    ResourceNames,
)
from orchestrator.errors import ConfigError
from orchestrator.remote.submissions import UPLOADS_PREFIX

BOUNDARY_POLICY_NAME = "orchestrator-node-boundary"  # defined in deploy/aws/policy.yaml
_INLINE_POLICY_NAME = "orchestrator"
_NO_SUCH_ENTITY = "NoSuchEntity"
_TRUST_POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"Service": "ec2.amazonaws.com"},
            "Action": "sts:AssumeRole",
        }
    ],
}

_PolicyStatement = dict[str, Any]


def create_roles(account: AwsAccount, cluster: ClusterRecord, security_group_id: str) -> None:
    """Create a role and an instance profile of the same name for the head and for the workers."""
    iam, names = account.get_client("iam"), cluster.resource_names
    path_and_tags = {"Path": names.role_path, "Tags": names.tags}
    boundary_policy = _find_boundary_policy(account)
    boundary = {"PermissionsBoundary": boundary_policy["Arn"]} if boundary_policy else {}
    for role in NODE_ROLES:
        name = cluster.get_iam_role_name(role)
        policy = json.dumps(_build_policy(role, cluster, security_group_id))
        iam.create_role(
            RoleName=name,
            AssumeRolePolicyDocument=json.dumps(_TRUST_POLICY),
            **path_and_tags,
            **boundary,
        )
        iam.create_instance_profile(InstanceProfileName=name, **path_and_tags)
        for request in (
            partial(iam.put_role_policy, PolicyName=_INLINE_POLICY_NAME, PolicyDocument=policy),
            partial(iam.add_role_to_instance_profile, InstanceProfileName=name),
        ):
            retry_with_backoff(partial(request, RoleName=name), _NO_SUCH_ENTITY)
    if "spot" in cluster.settings.market:
        # An account's first spot request creates this role, which the head has no permission for.
        with suppress_error_codes("InvalidInput", "EntityAlreadyExists", *ACCESS_DENIED_CODES):
            iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")


def delete_roles(account: AwsAccount, names: ResourceNames) -> list[str]:
    """Delete the cluster's instance profiles and roles, and return the roles' descriptions."""
    iam, path = account.get_client("iam"), names.role_path
    exact_path = f"[?Path=='{path}']"
    for profile in account.list_items(
        "iam", "list_instance_profiles", f"InstanceProfiles{exact_path}", PathPrefix=path
    ):
        query = {"InstanceProfileName": profile["InstanceProfileName"]}
        with suppress_error_codes(_NO_SUCH_ENTITY):
            for role in profile["Roles"]:
                iam.remove_role_from_instance_profile(**query, RoleName=role["RoleName"])
            retry_with_backoff(partial(iam.delete_instance_profile, **query), "DeleteConflict")
    role_names = account.list_items(
        "iam", "list_roles", f"Roles{exact_path}.RoleName", PathPrefix=path
    )
    for role_name in role_names:
        with suppress_error_codes(_NO_SUCH_ENTITY):
            _delete_role(account, role_name)
    return [f"role {role_name}" for role_name in role_names]


def check_permissions_boundary(account: AwsAccount, cluster: ClusterRecord) -> None:
    """Raise `ConfigError` if the permissions boundary denies nodes a bucket that they need."""
    if not (boundary_policy := _find_boundary_policy(account)):
        return
    response = account.get_client("iam").get_policy_version(
        PolicyArn=boundary_policy["Arn"], VersionId=boundary_policy["DefaultVersionId"]
    )
    statements = response["PolicyVersion"]["Document"]["Statement"]
    required_access = [("cluster.bucket", "s3:PutObject", cluster.bucket)]
    required_access += [("cluster.read", "s3:GetObject", uri) for uri in cluster.settings.read]
    for setting, action, uri in required_access:
        object_arn = f"{_format_s3_arn(cluster, uri)}/file"
        if not any(
            _matches_any(action, statement.get("Action"))
            and _matches_any(object_arn, statement.get("Resource"))
            for statement in statements
        ):
            raise ConfigError(
                f"{setting}: the IAM policy {BOUNDARY_POLICY_NAME} denies nodes access to {uri}. "
                f"It allows buckets named orchestrator-{account.id}-*, and read access to the "
                "DataBucket of its CloudFormation stack."
            )


def _delete_role(account: AwsAccount, role_name: str) -> None:
    """Delete `role_name` and its policies, including any that the organization attached."""
    iam, query = account.get_client("iam"), {"RoleName": role_name}
    for policy_name in account.list_items("iam", "list_role_policies", "PolicyNames", **query):
        iam.delete_role_policy(**query, PolicyName=policy_name)
    for policy_arn in account.list_items(
        "iam", "list_attached_role_policies", "AttachedPolicies[].PolicyArn", **query
    ):
        iam.detach_role_policy(**query, PolicyArn=policy_arn)
    retry_with_backoff(partial(iam.delete_role, **query), "DeleteConflict")


def _find_boundary_policy(account: AwsAccount) -> dict[str, Any] | None:
    """Find the permissions boundary, which keeps a user from creating an administrator role."""
    arn = f"arn:{account.partition}:iam::{account.id}:policy/{BOUNDARY_POLICY_NAME}"
    with suppress_error_codes(_NO_SUCH_ENTITY, *ACCESS_DENIED_CODES):
        return dict(account.get_client("iam").get_policy(PolicyArn=arn)["Policy"])
    return None


def _matches_any(text: str, patterns: str | list[str] | None) -> bool:
    pattern_list = [patterns] if isinstance(patterns, str) else patterns or []
    return any(fnmatchcase(text, pattern) for pattern in pattern_list)


def _build_policy(role: NodeRole, cluster: ClusterRecord, security_group_id: str) -> dict[str, Any]:
    names = cluster.resource_names
    control_arn = _format_s3_arn(cluster, cluster.control_uri)
    results_arn = _format_s3_arn(cluster, cluster.results)
    parameters = [names.get_secret_parameter("token")]
    if role == "head":
        parameters.append(names.get_secret_parameter("mlflow"))
    parameter_arns = [_format_arn(cluster, "ssm", f"parameter{name}") for name in parameters]
    statements = [
        _allow_actions(["ssm:GetParameter"], parameter_arns),
        _allow_actions(["s3:GetObject"], [f"{control_arn}/*", f"{results_arn}/{UPLOADS_PREFIX}/*"]),
        _allow_actions(["s3:PutObject"], [f"{control_arn}/{LOGS_PREFIX}/*"]),
    ]
    for uri in cluster.settings.read:
        statements.append(_allow_actions(["s3:GetObject"], [f"{_format_s3_arn(cluster, uri)}/*"]))
        statements.append(_allow_listing(cluster, uri))
    if role == "head":
        read_write = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        statements += [
            _allow_actions(["s3:PutObject"], [f"{control_arn}/{HEAD_STATUS_KEY}"]),
            _allow_actions(read_write, [f"{results_arn}/*"]),
            _allow_listing(cluster, cluster.results),
            _allow_listing(cluster, cluster.control_uri),
            *_allow_autoscaling(cluster, security_group_id),
        ]
    return {"Version": "2012-10-17", "Statement": statements}


def _allow_autoscaling(cluster: ClusterRecord, security_group_id: str) -> list[_PolicyStatement]:
    """Allow only workers of the approved type, with the tag by which `cluster down` finds them."""

    def format_ec2_arns(*resources: str) -> list[str]:
        return [_format_arn(cluster, "ec2", resource) for resource in resources]

    worker, instance_arns = cluster.worker, format_ec2_arns("instance/*")
    launch_arns = format_ec2_arns(
        *("volume/*", "network-interface/*", "spot-instances-request/*"),
        f"security-group/{security_group_id}",
        *(f"subnet/{subnet_id}" for subnet_id in worker.subnets),
    )
    launch_arns.append(f"arn:{cluster.partition}:ec2:{cluster.region}:*:image/{worker.image}")
    is_approved_worker = {
        f"aws:RequestTag/{CLUSTER_TAG_KEY}": cluster.name,
        "ec2:InstanceType": worker.instance_type,
    }
    is_in_cluster = {f"aws:ResourceTag/{CLUSTER_TAG_KEY}": cluster.name}
    is_launching = {"ec2:CreateAction": "RunInstances"}
    role_path = cluster.resource_names.role_path + cluster.get_iam_role_name("worker")
    role_arn = f"arn:{cluster.partition}:iam::{cluster.account}:role{role_path}"
    return [
        _allow_actions(["ec2:DescribeInstances"], ["*"]),
        _allow_actions(["ec2:RunInstances"], instance_arns, is_approved_worker),
        _allow_actions(["ec2:RunInstances"], launch_arns),
        _allow_actions(["ec2:CreateTags"], format_ec2_arns("*/*"), is_launching),
        _allow_actions(["ec2:TerminateInstances"], instance_arns, is_in_cluster),
        _allow_actions(["iam:PassRole"], [role_arn], {"iam:PassedToService": "ec2.amazonaws.com"}),
    ]


def _allow_listing(cluster: ClusterRecord, uri: str) -> _PolicyStatement:
    bucket, _, prefix = uri.removeprefix("s3://").rstrip("/").partition("/")
    condition = {"Condition": {"StringLike": {"s3:prefix": f"{prefix}/*"}}} if prefix else {}
    return _allow_actions(["s3:ListBucket"], [_format_s3_arn(cluster, bucket)]) | condition


def _allow_actions(
    actions: list[str], resources: list[str], string_equals: dict[str, str] | None = None
) -> _PolicyStatement:
    condition = {"Condition": {"StringEquals": string_equals}} if string_equals else {}
    return {"Effect": "Allow", "Action": actions, "Resource": resources} | condition


def _format_s3_arn(cluster: ClusterRecord, uri: str) -> str:
    return f"arn:{cluster.partition}:s3:::{uri.removeprefix('s3://').rstrip('/')}"


def _format_arn(cluster: ClusterRecord, service: str, resource: str) -> str:
    return f"arn:{cluster.partition}:{service}:{cluster.region}:{cluster.account}:{resource}"
