"""Helpers for tests against the AWS emulator."""

import math

import orchestrator


def start_cluster(*overrides, name="lab"):
    """Run `cluster up` without waiting for the head, which does not boot in the plain emulator."""
    return orchestrator.cluster_up(
        [f"cluster.name={name}", *overrides], yes=True, wait=False, quiet=True
    )


def make_fault(operation, error_code, max_count=math.inf, condition=lambda call: True):
    """Return a fault that fails up to `max_count` calls of `operation` that meet `condition`."""
    failure_count = 0

    def inject_fault(call):
        nonlocal failure_count
        if call.operation == operation and condition(call) and failure_count < max_count:
            failure_count += 1
            return error_code
        return None

    return inject_fault


def is_spot_request(call):
    return "InstanceMarketOptions.MarketType" in call.parameters


def list_running_instances(aws):
    reservations = aws.create_client("ec2").describe_instances()["Reservations"]
    instances = (instance for reservation in reservations for instance in reservation["Instances"])
    return [instance for instance in instances if instance["State"]["Name"] == "running"]


def list_resources(aws):
    """Return the names of all resources that a cluster could leak, except the bucket."""
    ec2, iam, ssm = map(aws.create_client, ("ec2", "iam", "ssm"))
    groups = [group["GroupName"] for group in ec2.describe_security_groups()["SecurityGroups"]]
    roles = [role["RoleName"] for role in iam.list_roles()["Roles"]]
    profiles = iam.list_instance_profiles()["InstanceProfiles"]
    return sorted(
        [instance["InstanceId"] for instance in list_running_instances(aws)]
        + [name for name in groups if name != "default"]
        + [key_pair["KeyName"] for key_pair in ec2.describe_key_pairs()["KeyPairs"]]
        + [name for name in roles if not name.startswith("AWSServiceRole")]
        + [profile["InstanceProfileName"] for profile in profiles]
        + [parameter["Name"] for parameter in ssm.describe_parameters()["Parameters"]]
    )
