"""The choice of launcher, in the cases that start no Ray."""

import random
from types import SimpleNamespace

import pytest

from orchestrator.config.resolution import compose_run
from orchestrator.errors import ConfigError
from orchestrator.launchers import factory
from orchestrator.launchers.local import LocalLauncher
from orchestrator.progress import ProgressReporter


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(factory, "find_spec", lambda name: None)


@pytest.mark.parametrize(
    ("overrides", "is_sweep", "expected"),
    [
        ([], False, None),
        ([], True, "127.0.0.1:1"),
        (["compute.workers=2"], False, "127.0.0.1:1"),
        (["compute.address=local"], False, "local"),
    ],
)
def test_ray_address_variable_applies_to_sweeps_and_ddp(monkeypatch, overrides, is_sweep, expected):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    compute = compose_run(overrides).compute
    assert factory.get_cluster_address(compute, is_sweep=is_sweep) == expected


@pytest.mark.usefixtures("without_ray")
def test_sweep_falls_back_to_local_launcher_without_ray():
    def choose_ray(allocation, gpu_count):
        return SimpleNamespace(uses_ray=True, uses_gpu=False)

    spec = compose_run([])
    with factory.open_launcher(spec, ProgressReporter(), choose_placement=choose_ray) as launcher:
        assert isinstance(launcher, LocalLauncher)


@pytest.mark.usefixtures("without_ray")
def test_ddp_without_ray_raises():
    spec = compose_run(["compute.workers=2"])
    with (
        pytest.raises(ConfigError, match="require Ray"),
        factory.open_launcher(spec, ProgressReporter()),
    ):
        pass


def test_local_launcher_restores_rng_state():
    with factory.open_launcher(compose_run([]), ProgressReporter()):
        state = random.getstate()
        random.seed(1)
    assert random.getstate() == state
