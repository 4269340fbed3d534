"""`cluster up`, `status` and `down`, through Ray's own bootstrap and node provider."""

import base64
import io
import json
import re
import time
import zipfile

import pytest
from testbed.aws.api_calls import AwsApiCall, IamPermission
from testbed.aws.iam import POLICY_TEMPLATE_PATH, find_denial, render_template_policy

import orchestrator
from orchestrator import InputError
from orchestrator.clusters.aws import instances
from orchestrator.clusters.aws.account import AwsAccount
from orchestrator.clusters.aws.control_channel import HeadStatus, S3ControlChannel
from orchestrator.clusters.aws.parameter_store import get_secret
from orchestrator.clusters.aws.security_group import authorize_ssh
from support.aws import list_resources, list_running_instances, make_fault, start_cluster
from support.commands import run_cli

BUCKET = "orchestrator-123456789012-us-east-1"
MAX_MANAGED_POLICY_LENGTH = 6144


@pytest.fixture
def cluster(aws):
    return start_cluster().cluster


def tear_down_cluster():
    return orchestrator.cluster_down("lab", quiet=True)


def open_bootstrap_archive(cluster):
    return zipfile.ZipFile(io.BytesIO(S3ControlChannel(cluster).find_bootstrap_archive()))


def read_head_user_data(aws):
    (head,) = list_running_instances(aws)
    response = aws.create_client("ec2").describe_instance_attribute(
        InstanceId=head["InstanceId"], Attribute="userData"
    )
    return base64.b64decode(response["UserData"]["Value"]).decode()


def test_up_requires_confirmation(aws):
    stderr = run_cli("cluster", "up", input="y\n", status=2).stderr
    assert "at most" in stderr
    assert "add --yes" in stderr
    with pytest.raises(InputError, match=r"up to \$10\.00"):
        orchestrator.cluster_up()
    assert list_resources(aws) == []
    assert aws.create_client("s3").list_buckets()["Buckets"] == []


def test_created_resources_are_private_and_contain_no_secrets(aws, cluster):
    account = AwsAccount(None)
    authorize_ssh(account, cluster)
    ec2, (head,) = aws.create_client("ec2"), list_running_instances(aws)
    (group,) = ec2.describe_security_groups(GroupNames=[cluster.unique_name])["SecurityGroups"]
    assert [attached["GroupId"] for attached in head["SecurityGroups"]] == [group["GroupId"]]
    open_ports = {
        (rule.get("FromPort"), ip_range["CidrIp"])
        for rule in group["IpPermissions"]
        for ip_range in rule["IpRanges"]
    }
    assert open_ports == {(22, "127.0.0.1/32")}
    blocks = aws.create_client("s3").get_public_access_block(Bucket=BUCKET)
    assert all(blocks["PublicAccessBlockConfiguration"].values())

    archive = open_bootstrap_archive(cluster)
    node_inputs = [
        read_head_user_data(aws),
        *(archive.read(n).decode() for n in archive.namelist()),
    ]
    for secret_name in ("token", "ssh-key"):
        secret_fragment = get_secret(account, cluster.resource_names, secret_name)[40:60]
        assert not any(secret_fragment in text for text in node_inputs)
    assert not aws.denials


def test_bootstrap_archive_has_entry_point_and_requirements(aws, cluster):
    archive, user_data = open_bootstrap_archive(cluster), read_head_user_data(aws)
    assert f"export DEADLINE={cluster.deadline}\n" in user_data
    node_package = re.search(r"python -m (orchestrator\S+)", user_data)[1].replace(".", "/")
    expected_files = {f"{node_package}/__main__.py", f"{node_package}/boot.sh"}
    assert expected_files | {"orchestrator/conf/cluster/aws.yaml"} < set(archive.namelist())
    for name in ("torch", "tenacity"):
        assert f"\n{name}" in archive.read("requirements.txt").decode()
        assert f"\n{name}==" in archive.read("constraints.txt").decode()


def test_stored_cluster_record_and_head_status_keep_format_1_keys(aws, cluster):
    parameter = aws.create_client("ssm").get_parameter(Name="/orchestrator/clusters/lab")
    record = json.loads(parameter["Parameter"]["Value"])
    assert record["started"] == cluster.start_time
    assert {"type", "machine_usd_per_hour"} < record["worker"].keys()
    (node,) = orchestrator.cluster_status("lab").to_json()["nodes"]
    assert {"started", "seen"} < node.keys()
    stored_status = {"time": 1.0, "phase": "ready", "reason": "a", "problem": "b", "address": "c"}
    stored_status |= {"host_keys": ["d"], "jobs": 2, "machines": {node["id"]: node}}
    status = HeadStatus.model_validate_json(json.dumps(stored_status))
    assert json.loads(status.model_dump_json()) == stored_status


def test_node_roles_have_least_privilege(cluster):
    def is_allowed(role, action, resource, context=None):
        permissions = [IamPermission(action, resource, context or {})]
        principal = cluster.get_iam_role_name(role)
        return not find_denial(AwsApiCall(principal, "us-east-1", "", "", {}, permissions))

    bucket = f"arn:aws:s3:::{BUCKET}"
    instance = "arn:aws:ec2:us-east-1:123456789012:instance/i-1"
    secrets = "arn:aws:ssm:us-east-1:123456789012:parameter/orchestrator/secrets"
    assert is_allowed("worker", "s3:GetObject", f"{bucket}/results/uploads/abc/1.jpg")
    assert not is_allowed("worker", "s3:PutObject", f"{bucket}/results/uploads/abc/1.jpg")
    assert not is_allowed("worker", "s3:GetObject", f"{bucket}/results/abc/journal/0")
    assert not is_allowed("worker", "ec2:DescribeInstances", "*")
    assert is_allowed("head", "ssm:GetParameter", f"{secrets}/lab/token")
    assert not is_allowed("head", "ssm:GetParameter", f"{secrets}/lab/ssh-key")
    assert not is_allowed("head", "ssm:GetParameter", f"{secrets}/other/token")
    assert not is_allowed("head", "s3:GetObject", "arn:aws:s3:::payroll/2026.csv")
    assert not is_allowed("head", "s3:PutObject", f"{bucket}/{cluster.control_prefix}/kit.zip")
    other_cluster = {"aws:ResourceTag/orchestrator:cluster": "other"}
    assert not is_allowed("head", "ec2:TerminateInstances", instance, other_cluster)
    approved = {"ec2:InstanceType": "g4dn.xlarge", "aws:RequestTag/orchestrator:cluster": "lab"}
    assert is_allowed("head", "ec2:RunInstances", instance, approved)
    for key in approved:
        assert not is_allowed("head", "ec2:RunInstances", instance, approved | {key: "other"})


def test_user_policy_passes_cfn_lint_and_size_limit():
    from cfnlint.api import lint_file

    assert lint_file(POLICY_TEMPLATE_PATH) == []
    policy_json = json.dumps(render_template_policy("User"), separators=(",", ":"))
    assert len(policy_json) < MAX_MANAGED_POLICY_LENGTH - 300  # leaves space for DataBucket


def test_up_is_idempotent_and_rejects_changed_settings(aws):
    first, resources = start_cluster("cluster.budget_usd=20"), list_resources(aws)
    second = start_cluster("cluster.budget_usd=20")
    assert (second.cluster, list_resources(aws)) == (first.cluster, resources)
    with pytest.raises(InputError, match=r"running with cluster\.budget_usd=20.*cluster down lab"):
        start_cluster("cluster.budget_usd=50")
    with pytest.raises(InputError, match="lab is running in us-east-1"):
        start_cluster("cluster.region=us-west-2")


@pytest.mark.parametrize(
    ("operation", "error_code", "expected_error"),
    [
        ("CreateSecurityGroup", "SecurityGroupLimitExceeded", "SecurityGroupLimitExceeded"),
        ("AddRoleToInstanceProfile", "AccessDenied", "deploy/aws/policy.yaml"),
        ("PutObject", "AccessDenied", "kit.zip"),
        ("RunInstances", "InsufficientInstanceCapacity", "no on-demand m6i.xlarge capacity"),
        ("RunInstances", "VcpuLimitExceeded", "quota allows no more on-demand m6i.xlarge"),
    ],
)
def test_failed_launch_is_rolled_back(aws, operation, error_code, expected_error):
    aws.faults.append(make_fault(operation, error_code))
    with pytest.raises(InputError, match=expected_error):
        start_cluster()
    assert list_resources(aws) == []


def test_head_failure_and_ctrl_c_are_rolled_back(aws, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(S3ControlChannel, "read_failure_log_tail", lambda *_: "No solution found")
    with pytest.raises(InputError, match="Its log ends:\nNo solution found"):
        orchestrator.cluster_up(yes=True)
    monkeypatch.setattr(S3ControlChannel, "read_failure_log_tail", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.cluster_up(yes=True)
    assert list_resources(aws) == []


def test_eventual_consistency_errors_are_retried(aws):
    aws.faults += [
        make_fault("RunInstances", "InvalidParameterValue", max_count=8),
        make_fault("AuthorizeSecurityGroupIngress", "InvalidGroup.NotFound", max_count=1),
        make_fault("PutRolePolicy", "NoSuchEntity", max_count=1),
        make_fault("DeleteSecurityGroup", "DependencyViolation", max_count=1),
    ]
    start_cluster()
    assert len(list_running_instances(aws)) == 1
    tear_down_cluster()
    assert list_resources(aws) == []


def test_down_terminates_instance_that_ec2_lists_late(aws, cluster, monkeypatch):
    list_instances, empty_listings = instances.list_instances, [[], []]

    def list_with_delay(*arguments):
        return empty_listings.pop() if empty_listings else list_instances(*arguments)

    monkeypatch.setattr(instances, "_LISTING_DELAY_SECONDS", 0.5)
    monkeypatch.setattr(instances, "list_instances", list_with_delay)
    tear_down_cluster()
    assert list_resources(aws) == []


def test_down_fails_and_keeps_record_while_instances_remain(aws, cluster, monkeypatch):
    monkeypatch.setattr(instances, "_TERMINATION_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(instances, "terminate_instances", lambda *_: None)
    with pytest.raises(InputError, match=r"EC2 still lists i-\w+ \(running\)"):
        tear_down_cluster()
    assert cluster.resource_names.record_parameter in list_resources(aws)


def test_consistency_error_is_reported_after_retry_timeout(aws, cluster, monkeypatch):
    monkeypatch.setattr("orchestrator.clusters.aws.account._CONSISTENCY_TIMEOUT_SECONDS", 0)
    aws.faults.append(make_fault("DeleteSecurityGroup", "DependencyViolation"))
    with pytest.raises(InputError, match=r"DeleteSecurityGroup \(DependencyViolation\)"):
        tear_down_cluster()
    assert list_running_instances(aws) == []


def test_down_keeps_unrelated_resources_and_results(aws):
    ec2, iam, s3 = map(aws.create_client, ("ec2", "iam", "s3"))
    start_cluster(name="lab2")
    tags = [{"Key": "ray-cluster-name", "Value": "orchestrator-lab"}]
    ec2.run_instances(
        ImageId=next(iter(aws.images.values())),
        MinCount=1,
        MaxCount=1,
        TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
    )
    iam.create_role(RoleName="orchestrator-lab-head", AssumeRolePolicyDocument="{}")
    unrelated_resources = list_resources(aws)
    start_cluster()
    s3.put_object(Bucket=BUCKET, Key="results/kept", Body=b"")
    result = tear_down_cluster()
    assert (list_resources(aws), result.others) == (unrelated_resources, ["lab2"])
    assert s3.list_objects_v2(Bucket=BUCKET, Prefix="results/")["KeyCount"] == 1
    assert tear_down_cluster().removed == []
    assert not aws.denials


def test_head_terminated_without_log_reports_ec2_diagnostics(aws, monkeypatch):
    def terminate_head(*_):
        for head in list_running_instances(aws):
            aws.create_client("ec2").terminate_instances(InstanceIds=[head["InstanceId"]])

    monkeypatch.setattr("orchestrator.clusters.aws.lifecycle._POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(S3ControlChannel, "read_failure_log_tail", terminate_head)
    with pytest.raises(InputError, match=r"(?s)terminated during boot.*Client\.User.*get-console"):
        orchestrator.cluster_up(yes=True)
    assert (list_resources(aws), aws.denials) == ([], [])


@pytest.mark.parametrize("record_json", [None, "{}"])
def test_down_works_without_valid_record_or_bucket(aws, cluster, record_json):
    ssm, parameter = aws.create_client("ssm"), cluster.resource_names.record_parameter
    ssm.delete_parameter(Name=parameter)
    if record_json:
        ssm.put_parameter(Name=parameter, Value=record_json, Type="String")
    aws.faults.append(make_fault("ListBucket", "NoSuchBucket"))
    tear_down_cluster()
    assert list_resources(aws) == []


def test_status_bills_terminated_instances_and_detects_lost_head(aws, cluster):
    channel, (head,) = S3ControlChannel(cluster), orchestrator.cluster_status("lab").nodes
    worker = head.model_copy(
        update={"id": "i-1", "role": "worker", "last_seen_time": head.launch_time + 7200}
    )
    head_status = HeadStatus(
        time=time.time(), phase="ready", address="", host_keys=(), instances={"i-1": worker}
    )
    channel.publish_status(head_status)
    (status,) = orchestrator.cluster_status()
    assert status.state == "ready"
    assert status.usd_so_far == pytest.approx(2 * 0.5489 + 0.2089 / 60, abs=1e-3)
    assert status.hours_left == pytest.approx(cluster.max_hours - 2 / 60, abs=0.01)
    channel.publish_status(head_status.model_copy(update={"time": time.time() - 600}))
    assert orchestrator.cluster_status("lab").state == "silent"

    aws.create_client("ec2").terminate_instances(InstanceIds=[head.id])
    stdout = run_cli("cluster", "status", "lab").stdout
    assert "lab, in us-east-1: ended. Its head was lost." in stdout
    with pytest.raises(InputError, match="lab has terminated: its head was lost"):
        orchestrator.submit("train", cluster="lab", quiet=True)
    assert start_cluster().state == "starting"
    assert not [name for name in list_resources(aws) if cluster.unique_name in name]
    assert len(list_running_instances(aws)) == 1
