"""Worker launches by the autoscaler's node provider, under the head's IAM role."""

import io
import json
import pkgutil
import zipfile

import pytest

from orchestrator import InputError
from orchestrator.clusters.aws.control_channel import S3ControlChannel
from support.aws import is_spot_request, list_running_instances, make_fault, start_cluster


@pytest.fixture
def make_provider(aws, use_emulator, monkeypatch):
    """Return a factory for a cluster's node provider and a function that launches its workers."""

    def create_provider(*overrides, **provider_settings):
        cluster = start_cluster("cluster.max_workers=3", *overrides).cluster
        archive = zipfile.ZipFile(io.BytesIO(S3ControlChannel(cluster).find_bootstrap_archive()))
        config = json.loads(archive.read("ray.json"))
        use_emulator(aws)  # discards Ray's cached clients, which have the user's credentials
        monkeypatch.setattr("ray.autoscaler._private.aws.node_provider.BOTO_CREATE_MAX_RETRIES", 1)
        monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda **_: 0)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", cluster.get_iam_role_name("head"))
        provider_class = pkgutil.resolve_name(config["provider"]["module"])
        provider = provider_class(config["provider"] | provider_settings, config["cluster_name"])
        node_config = config["available_node_types"]["worker"]["node_config"]

        def launch_workers(count):
            return provider.create_node(node_config, {"ray-node-type": "worker"}, count)

        return provider, launch_workers

    return create_provider


def list_worker_markets(aws):
    _head, *workers = list_running_instances(aws)
    return [worker.get("InstanceLifecycle", "on demand") for worker in workers]


def get_subnet_ids(instances):
    return {instance.subnet_id for instance in instances.values()}


def read_autoscaler_error():
    from orchestrator.launchers import autoscaling  # imports Ray, which may be missing

    return autoscaling.read_autoscaler_error()


def test_spot_workers_are_preferred_and_terminated(aws, make_provider):
    provider, launch_workers = make_provider()
    instances = launch_workers(2)
    assert list_worker_markets(aws) == ["spot", "spot"]
    provider.terminate_nodes(list(instances))
    assert (list_worker_markets(aws), read_autoscaler_error(), aws.denials) == ([], "", [])


@pytest.mark.parametrize(
    ("error_code", "expected_message"),
    [
        ("InsufficientInstanceCapacity", "AWS has no spot g4dn.xlarge capacity"),
        ("MaxSpotInstanceCountExceeded", "Your AWS quota allows no more spot g4dn.xlarge"),
    ],
)
def test_create_node_falls_back_to_on_demand(aws, make_provider, error_code, expected_message):
    aws.faults.append(make_fault("RunInstances", error_code, condition=is_spot_request))
    _, launch_workers = make_provider()
    launch_workers(2)
    assert list_worker_markets(aws) == ["on demand", "on demand"]
    assert read_autoscaler_error().startswith(expected_message)
    assert read_autoscaler_error().endswith("on demand instead.")


@pytest.mark.parametrize(
    ("market", "error_code"),
    [("spot", "InsufficientInstanceCapacity"), ("spot_or_on_demand", "RequestLimitExceeded")],
)
def test_create_node_skips_fallback_if_disabled_or_throttled(
    aws, make_provider, market, error_code
):
    aws.faults.append(make_fault("RunInstances", error_code, condition=is_spot_request))
    _, launch_workers = make_provider(f"cluster.market={market}")
    with pytest.raises(InputError, match=r"spot g4dn\.xlarge"):
        launch_workers(1)
    call_count = len(aws.calls)
    with pytest.raises(InputError, match="cooldown after a failed launch"):
        launch_workers(1)
    assert (len(aws.calls), list_worker_markets(aws)) == (call_count, [])


def test_create_node_enforces_max_workers_before_ec2_lists_them(aws, make_provider, monkeypatch):
    provider, launch_workers = make_provider()
    head_ids = provider.non_terminated_nodes({})
    monkeypatch.setattr(type(provider).__base__, "non_terminated_nodes", lambda *_: head_ids)
    launch_workers(2)
    with pytest.raises(InputError, match=r"reached cluster\.max_workers"):
        launch_workers(2)
    assert len(list_worker_markets(aws)) == 3


def test_workers_share_one_subnet_while_any_exist(aws, make_provider):
    provider, launch_workers = make_provider()
    aws.faults.append(make_fault("RunInstances", "Unsupported", max_count=2))
    first_subnet_ids = get_subnet_ids(launch_workers(1))
    assert get_subnet_ids(launch_workers(2)) == first_subnet_ids
    provider.terminate_nodes(provider.non_terminated_nodes({"ray-node-type": "worker"}))
    provider._unlisted_launch_times.clear()
    assert get_subnet_ids(launch_workers(1)) != first_subnet_ids


def test_create_node_raises_after_drain_deadline(aws, make_provider):
    _, launch_workers = make_provider(last_call=0)
    with pytest.raises(InputError, match="drain deadline"):
        launch_workers(1)
    assert list_worker_markets(aws) == []
