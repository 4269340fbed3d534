"""Consistency and security invariants of deploy/. scripts/check-deploy runs the real tools."""

import re
import tomllib
from itertools import chain
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
RAY_CLUSTER = yaml.safe_load((ROOT / "deploy/kuberay/ray-cluster.yaml").read_text())
COMPOSE_FILE = yaml.safe_load((ROOT / "deploy/mlflow/compose.yaml").read_text())


def read_non_comment_lines(path):
    return [line for line in (ROOT / path).read_text().splitlines() if not line.startswith("#")]


PINS = dict(line.lower().split("==") for line in read_non_comment_lines("constraints.txt"))


def test_ray_cluster_version_matches_constraints():
    assert RAY_CLUSTER["spec"]["rayVersion"] == PINS["ray"]


def test_image_requirements_are_pinned_exactly_once():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in project["dependencies"] + read_non_comment_lines("deploy/mlflow/requirements.txt"):
        name = re.match(r"[\w-]+", line.lower())[0]
        assert ("==" in line) != (name in PINS or name.replace("-", "_") in PINS), line


@pytest.mark.parametrize("dockerfile", ["deploy/Dockerfile", "deploy/mlflow/Dockerfile"])
def test_dockerfile_copies_only_allowlisted_paths(dockerfile):
    copy_lines = [line for line in read_non_comment_lines(dockerfile) if line.startswith("COPY")]
    for source in chain.from_iterable(line.split()[1:-1] for line in copy_lines):
        assert (ROOT / source).exists()
        assert f"!{source}" in read_non_comment_lines(".dockerignore")


def test_worker_drain_timeout_is_within_grace_period():
    for group in RAY_CLUSTER["spec"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        variables = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
        drain_timeout_seconds = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 0 < drain_timeout_seconds < pod["terminationGracePeriodSeconds"]


def test_services_are_not_exposed_externally():
    policy = yaml.safe_load((ROOT / "deploy/kuberay/network-policy.yaml").read_text())["spec"]
    cluster_pods = {"matchLabels": {"ray.io/cluster": RAY_CLUSTER["metadata"]["name"]}}
    assert policy["podSelector"] == cluster_pods
    assert policy["ingress"] == [{"from": [{"podSelector": cluster_pods}]}]
    assert RAY_CLUSTER["spec"]["authOptions"]["mode"] == "token"
    assert RAY_CLUSTER["spec"]["headGroupSpec"]["serviceType"] == "ClusterIP"
    for service in COMPOSE_FILE["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
