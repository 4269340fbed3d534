import gc
import os
import shutil
from pathlib import Path

import pytest
import requests
from testbed.servers import DUMMY_AWS_ENV, ServerProcess

from support.isolation import isolate_network

pytest.register_assert_rewrite("support.fitting")
gc.set_threshold(100_000)  # matches the CLI
IS_NETWORK_ISOLATED = isolate_network()
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
# These start servers or many commands. With the tests that start Ray, they are `make test-slow`.
SLOW_PATHS = (
    "clusters/",
    "commands/test_ui",
    "docs/",
    "driver/test_resume",
    "exports/test_executorch",
    "launchers/test_autoscaling",
    "launchers/test_worker_groups",
    "remote/",
    "sweeps/test_packed_sweeps",
    "sweeps/test_sweep",
    "tracking/test_server",
    "training/test_ddp_parity",
    "training/test_recipes",
    "usercode/test_lightning_projects",
    "usercode/test_networks",
)

for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(
    DUMMY_AWS_ENV,
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
)


def pytest_configure():
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests. Files that start Ray come first, or one would run alone at the end."""
    ray_files = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in ray_files)
    for item in items:
        if item.get_closest_marker("ray") or item.nodeid.removeprefix("tests/").startswith(
            SLOW_PATHS
        ):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray"):
        pytest.importorskip("ray")
        if not IS_NETWORK_ISOLATED:
            pytest.skip("Ray is tested only in a network namespace, and none can be created here")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def common_home(tmp_path_factory):
    """Share one home directory between tests, because creating a store takes seconds."""
    directory = tmp_path_factory.mktemp("home")
    os.environ["ORCHESTRATOR_HOME"] = str(directory)
    return directory


@pytest.fixture
def fresh_home(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs MNIST, Titanic and the photos in ../shared/data, which is missing")
    return SHARED_DATA


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Change to a working directory that holds a copy of the sample user project."""
    source = Path(__file__).parent / "usercode" / "project"
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    directory = shutil.copytree(source, tmp_path / "project", ignore=ignore_bytecode)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with ServerProcess("s3", tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Reset moto's server, and return an S3 client for it."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.uri)
    requests.post(f"{s3_server.uri}/moto-api/reset", timeout=30)
    return boto3.Session().client("s3")
