"""Evaluation of API calls against IAM policies, following IAM's documentation.

moto's own enforcement supplies no EC2 resource ARNs or request tags, so it would deny every call
under a narrow policy.
"""

import json
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import yaml
from moto.core import DEFAULT_ACCOUNT_ID
from moto.iam.models import iam_backends

from testbed.aws.api_calls import AwsApiCall, IamPermission

USER_PRINCIPAL = "user"  # has only the user policy of deploy/aws/policy.yaml
ADMIN_PRINCIPAL = "testing"
POLICY_TEMPLATE_PATH = Path(__file__).parents[3] / "deploy" / "aws" / "policy.yaml"
_CONDITION_OPERATORS = {
    "StringEquals": lambda actual, expected: actual == expected,
    "StringEqualsIfExists": lambda actual, expected: actual in (None, expected),
    "StringLike": lambda actual, expected: actual is not None and fnmatchcase(actual, expected),
    "Null": lambda actual, expected: (actual is None) == (expected == "true"),
}


@cache
def render_template_policy(resource_name: str) -> dict:
    """Return the policy `resource_name` as CloudFormation would create it, without DataBucket."""
    resources = yaml.safe_load(POLICY_TEMPLATE_PATH.read_text())["Resources"]

    def resolve_intrinsics(node: object) -> object:
        match node:
            case {"Fn::Sub": text}:
                text = text.replace("${AWS::Partition}", "aws")
                return text.replace("${AWS::AccountId}", DEFAULT_ACCOUNT_ID)
            case {"Ref": reference}:
                policy_name = resources[reference]["Properties"]["ManagedPolicyName"]
                return f"arn:aws:iam::{DEFAULT_ACCOUNT_ID}:policy/{policy_name}"
            case dict():
                return {key: resolve_intrinsics(value) for key, value in node.items()}
            case list():
                return [resolve_intrinsics(item) for item in node if "Fn::If" not in item]
        return node

    return resolve_intrinsics(resources[resource_name]["Properties"]["PolicyDocument"])


def find_denial(call: AwsApiCall) -> str | None:
    """Describe the first required permission that the caller lacks, or return None."""
    if call.principal == ADMIN_PRINCIPAL:
        return None
    policies = _list_policies(call.principal)
    for permission in call.required_permissions:
        if not all(_is_allowed(policy, permission) for policy in policies):
            action, resource, _ = permission
            return f"{call.principal} is not authorized to perform {action} on {resource}"
    return None


def _list_policies(principal: str) -> list[dict]:
    """Return the identity policy and any permissions boundary. Each must allow a call."""
    if principal == USER_PRINCIPAL:
        return [render_template_policy("User")]
    roles = list(iam_backends[DEFAULT_ACCOUNT_ID]["aws"].roles.values())
    role = next((candidate for candidate in roles if candidate.name == principal), None)
    documents = role.policies.values() if role else ()
    statements = [statement for text in documents for statement in json.loads(text)["Statement"]]
    has_boundary = role and role.permissions_boundary_arn
    return [
        {"Statement": statements},
        *([render_template_policy("Boundary")] if has_boundary else []),
    ]


def _is_allowed(policy: dict, permission: IamPermission) -> bool:
    action, resource, context = permission
    return any(
        action in _to_list(statement["Action"])
        and any(fnmatchcase(resource, pattern) for pattern in _to_list(statement["Resource"]))
        and all(
            any(
                _CONDITION_OPERATORS[operator](context.get(key), value)
                for value in _to_list(values)
            )
            for operator, conditions in statement.get("Condition", {}).items()
            for key, values in conditions.items()
        )
        for statement in policy["Statement"]
    )


def _to_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
