import boto3
import pytest

AWS_PACKAGE = "orchestrator.clusters.aws"


@pytest.fixture(scope="session")
def aws_server():
    pytest.importorskip("ray")
    from testbed.aws.server import AwsEmulator

    with AwsEmulator() as emulator:
        yield emulator


@pytest.fixture
def use_emulator(monkeypatch):
    """Return a function that points boto3 at an emulator, with only the policy of deploy/aws."""
    from ray.autoscaler._private.aws import config, utils

    def configure_environment(emulator):
        for name, value in emulator.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"{AWS_PACKAGE}.parameter_store._NAME_REUSE_DELAY_SECONDS", 0)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
        for cache in (utils.resource_cache, utils.client_cache, config._get_subnets_or_die):
            cache.cache_clear()
        return emulator

    return configure_environment


@pytest.fixture
def aws(aws_server, use_emulator, fresh_home, monkeypatch):
    """Return the emulator with an empty account, whose instances never boot."""
    for constant in ("_LISTING_DELAY_SECONDS", "_POLL_INTERVAL_SECONDS"):
        monkeypatch.setattr(f"{AWS_PACKAGE}.instances.{constant}", 0)
    monkeypatch.setattr(f"{AWS_PACKAGE}.security_group.CHECK_IP_URL", f"{aws_server.uri}/checkip")
    aws_server.reset_account()
    return use_emulator(aws_server)
