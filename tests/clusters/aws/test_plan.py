"""`cluster plan`, and the validation of cluster settings."""

import boto3
import pytest
from botocore.validate import validate_parameters
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, cluster_plan
from orchestrator.config.resolution import compose_cluster, compose_run
from support.aws import make_fault
from support.commands import run_cli, run_cli_json

GPU_SPOT_QUOTA, GPU_ON_DEMAND_QUOTA, STANDARD_QUOTA = "L-3819A6DF", "L-DB2E81BA", "L-1216C47A"


def test_plan_computes_worst_case_cost_with_read_only_calls(aws):
    plan = run_cli_json("cluster", "plan", "cluster=aws", "cluster.budget_usd=20")
    disk_usd_per_hour = (100 + 4 * 150) * 0.08 / (28 * 24)
    expected_usd_per_hour = 0.192 + 4 * 0.526 + disk_usd_per_hour + 5 * 0.005
    assert plan["max_usd_per_hour"] == pytest.approx(expected_usd_per_hour)
    assert plan["max_hours"] == pytest.approx(20 / expected_usd_per_hour)
    assert "S3 storage" in plan["not_covered"]
    assert all(call.operation.startswith(("Get", "Describe", "List")) for call in aws.calls)
    assert not aws.denials


def test_plan_prints_cost_and_resources(aws):
    stdout = run_cli("cluster", "plan", "lab", "cluster.budget_usd=20").stdout
    assert "$2.40 an hour, with disks and addresses, for 8 h 19 min: $20.00" in stdout
    assert "orchestrator-lab-TIME-worker" in stdout


@pytest.mark.parametrize(
    ("preset", "gpu_count"), [("aws", 1), ("aws_cpu", None), ("aws_multi_gpu", 4)]
)
def test_preset_is_secure_and_valid_for_ray_and_ec2(aws, preset, gpu_count):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = cluster_plan([f"cluster={preset}"]).to_json()["ray_config"]
    validate_config(prepare_config(config))
    shape = boto3.client("ec2").meta.service_model.operation_model("RunInstances").input_shape
    node_types = config["available_node_types"]
    head, worker = (node_types[role]["node_config"] for role in ("head", "worker"))
    for node_config in (head, worker):
        node_config.pop("SubnetIds")
        validate_parameters(node_config | {"MinCount": 1, "MaxCount": 1}, shape)
        assert node_config["MetadataOptions"]["HttpTokens"] == "required"
        assert node_config["InstanceInitiatedShutdownBehavior"] == "terminate"
        volumes = [mapping["Ebs"] for mapping in node_config["BlockDeviceMappings"]]
        assert all(volume["Encrypted"] and volume["DeleteOnTermination"] for volume in volumes)
        assert len(node_config["UserData"]) < 16_000
    assert node_types["worker"]["resources"].get("GPU") == gpu_count
    assert "InstanceMarketOptions" in worker
    assert "InstanceMarketOptions" not in head
    assert (head["ImageId"] != worker["ImageId"]) == bool(gpu_count)


def test_lifetime_never_exceeds_budget_or_max_hours(aws):
    base = cluster_plan().cluster

    @given(st.floats(1, 10_000), st.floats(0.5, 1000), st.integers(1, 500))
    def check_lifetime(budget_usd, max_hours, max_workers):
        limits = {"budget_usd": budget_usd, "max_hours": max_hours, "max_workers": max_workers}
        cluster = base.model_copy(update={"settings": base.settings.model_copy(update=limits)})
        lifetime_hours = (cluster.deadline + 120 - cluster.start_time) / 3600
        usd_per_hour = base.head.usd_per_hour + max_workers * base.worker.usd_per_hour
        assert lifetime_hours <= max_hours
        assert lifetime_hours * usd_per_hour <= budget_usd + 1e-9

    check_lifetime()


def test_burstable_instance_uses_standard_cpu_credits(aws):
    config = cluster_plan(["cluster.head.type=t3.large"]).to_json()["ray_config"]
    head = config["available_node_types"]["head"]["node_config"]
    assert head["CreditSpecification"] == {"CpuCredits": "standard"}


def test_unknown_prices_must_be_configured(aws):
    assert cluster_plan(["cluster.worker.usd_per_hour=0.1"]).cluster.worker.usd_per_hour > 0.526
    del aws.prices["g4dn.xlarge"]
    with pytest.raises(InputError, match=r"cluster.worker.usd_per_hour \(an hour of g4dn") as error:
        cluster_plan()
    assert "cluster.head" not in str(error.value)
    aws.faults.append(make_fault("GetProducts", "AccessDeniedException"))
    with pytest.raises(InputError, match=r"(?s)AccessDenied.*head.*worker.*disk_usd_per_gb_month"):
        cluster_plan()
    prices = "head.usd_per_hour=1", "worker.usd_per_hour=2", "disk_usd_per_gb_month=0.672"
    plan = cluster_plan([f"cluster.{price}" for price in prices])
    assert plan.max_usd_per_hour == pytest.approx(1 + 8 + 0.7 + 0.025)


@pytest.mark.parametrize(
    ("quotas", "market", "expected_error"),
    [
        (
            {GPU_SPOT_QUOTA: 0, GPU_ON_DEMAND_QUOTA: 0},
            "spot_or_on_demand",
            f"too low for one g4dn.*{GPU_SPOT_QUOTA}",
        ),
        ({GPU_SPOT_QUOTA: 0}, "spot", "too low for one g4dn.xlarge, which has 4 vCPUs"),
        ({STANDARD_QUOTA: 2}, "spot", "too low for one m6i.xlarge"),
    ],
)
def test_quota_below_one_node_is_rejected(aws, quotas, market, expected_error):
    aws.quotas |= quotas
    with pytest.raises(InputError, match=f"(?s){expected_error}"):
        cluster_plan([f"cluster.market={market}"])


@pytest.mark.parametrize(
    ("quotas", "expected_warning"),
    [
        ({GPU_SPOT_QUOTA: 0}, f"Your spot quota {GPU_SPOT_QUOTA} is 0 vCPUs"),
        ({GPU_SPOT_QUOTA: 4, GPU_ON_DEMAND_QUOTA: 4}, "allow 2 of the 4 workers"),
        ({GPU_SPOT_QUOTA: None}, "unchecked"),
    ],
)
def test_limiting_or_unknown_quota_gives_warning(aws, quotas, expected_warning):
    aws.quotas |= quotas
    assert expected_warning in " ".join(cluster_plan().notes)


@pytest.mark.parametrize(
    ("operation", "error_code", "expected_error"),
    [
        ("GetCallerIdentity", "ExpiredToken", "credentials have expired"),
        ("GetCallerIdentity", "InvalidClientTokenId", "rejected your credentials"),
        ("DescribeSubnets", "UnauthorizedOperation", "DescribeSubnets.*deploy/aws/policy.yaml"),
        ("GetParameter", "ParameterNotFound", "no current image.*cluster.head.image="),
    ],
)
def test_aws_errors_are_translated(aws, operation, error_code, expected_error):
    aws.faults.append(make_fault(operation, error_code))
    with pytest.raises(InputError, match=expected_error):
        cluster_plan()


def test_throttled_request_is_retried(aws):
    aws.faults.append(make_fault("DescribeSubnets", "RequestLimitExceeded", max_count=1))
    assert cluster_plan().cluster.head.subnets


def test_missing_credentials_and_region_are_reported(aws, monkeypatch, tmp_path):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    stderr = run_cli("cluster", "plan", status=2).stderr
    assert stderr.startswith("Error: No AWS credentials were found. Log in with")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(InputError, match=r"cluster\.region=us-east-1"):
        cluster_plan()


@pytest.mark.parametrize(
    ("override", "expected_error"),
    [
        ("cluster.budget_usd=0.2", r"too short.*cluster.budget_usd to 0.6\d, or lower"),
        ("cluster.max_hours=0.1", r"too short.*cluster.max_hours to 0.2\d\.$"),
        ("cluster.worker.type=g4dn.huge", "g4dn.huge is not offered in us-east-1"),
        ("cluster.worker.type=c7g.large", "c7g.large is not x86-64"),
        ("cluster.worker.image=ami-0123456789abcdef0", "has no image ami-0123456789abcdef0"),
        ("cluster.subnets=[subnet-0123]", "subnet-0123 must be in an availability zone of us-east"),
        ("cluster.read=[s3://payroll]", "cluster.read: the IAM policy .* access to s3://payroll"),
        ("cluster.bucket=payroll", "cluster.bucket: the IAM policy"),
    ],
)
def test_infeasible_settings_are_rejected(aws, override, expected_error):
    with pytest.raises(InputError, match=expected_error):
        cluster_plan([override])


def test_bucket_without_public_access_block_is_rejected(aws):
    aws.create_client("s3").create_bucket(Bucket="orchestrator-123456789012-us-east-1")
    with pytest.raises(InputError, match="may be public"):
        cluster_plan()


@pytest.mark.parametrize(
    ("override", "expected_error"),
    [
        ("cluster.name='a;reboot'", "lowercase letters"),
        ("cluster.name='lab\n'", "lowercase letters"),
        ("cluster.ssh_user='-oProxyCommand=x'", "must be a user name"),
        ("cluster.ssh_from=0.0.0.0/0", "no wider than /16"),
        ("cluster.read=['s3://data/*']", "s3://BUCKET/PREFIX"),
        ("cluster.metadata_endpoint='http://x/$(id)'", "http://HOST"),
        ("cluster.budget_usd=null", "must be a number"),
        ("cluster.budget_usd=inf", "finite"),
        ("cluster.max_hours=0", "greater than 0"),
        ("cluster.budget=5", "Did you mean cluster.budget_usd"),
        ("cluster.max_workers=1,2", "several values"),
        ("cluster=aws_gpus", "Did you mean"),
        ("optim.lr=1", "not a setting of a cluster"),
    ],
)
def test_invalid_settings_are_rejected(override, expected_error):
    with pytest.raises(InputError, match=expected_error):
        compose_cluster([override])


def test_user_preset_extends_built_in_preset(tmp_path):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster" / "team.yaml").write_text("defaults: [aws_cpu]\nname: team\n")
    settings = compose_cluster(["cluster=team", "cluster.max_workers=9"], tmp_path)
    assert (settings.name, settings.worker.type, settings.max_workers) == ("team", "c6i.4xlarge", 9)


@pytest.mark.parametrize("override", ["cluster=aws", "cluster.name=lab"])
def test_run_config_rejects_cluster_settings(override):
    with pytest.raises(InputError, match="use `orchestrator submit`"):
        compose_run([override])
