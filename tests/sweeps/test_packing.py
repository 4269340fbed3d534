"""The grouping of trials into packs, and the placement of a sweep."""

import gc
from pathlib import Path

import pytest
import torch

from orchestrator.config.composer import ConfigComposer
from orchestrator.config.resolution import compose_sweep
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import InputCache, prepare_job
from orchestrator.errors import ConfigError
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.sweeps.packing import PackPlanner
from orchestrator.sweeps.placement import SweepPlacement, choose_placement
from orchestrator.sweeps.sampling import TrialSampler
from orchestrator.sweeps.trials import TrialJobFactory
from orchestrator.training.cost import estimate_trial_cost
from orchestrator.training.step.stack import NetworkStack
from support.fitting import build_job, run_fit, run_packed_fit

TINY = "model.hidden=[8] data.batch_size=16 compute.device=cpu"
LR_SPACE = "optim.lr=tag(log,interval(1e-4,1e-1))"
RANDOM = f"{TINY} {LR_SPACE} sweep.sampler=random sweep.pruner=none"
ON_GPU = f"{RANDOM} compute.device=auto"
ONE_CORE = ResourceAllocation(1, 1, 0)
ONE_GPU = ResourceAllocation(1, 1, 1)
SMALL_GPU = ResourceAllocation(1, 1, 1, device_memory_bytes=6e8)


def prepare_sweep(overrides):
    """Return the config and the job factory of the space-separated `overrides`."""
    config = compose_sweep(overrides.split())
    inputs = InputCache(config.base_spec, RunListener())
    prepare_job(config.base_spec, RunListener(), inputs)
    return config, TrialJobFactory(config, inputs)


def plan_pack_sizes(overrides, allocation=ONE_CORE):
    """Return the sizes of the packs that the first trials of a sweep form."""
    config, factory = prepare_sweep(overrides)
    sampler = TrialSampler(config.search, config.base_spec)
    planner = PackPlanner(config.search, config.base_spec, allocation)
    jobs = [factory.create_job(*sampler.ask())]
    sample_count = min(planner.choose_sample_count(jobs[0]), config.search.trial_count)
    jobs += [factory.create_job(*sampler.ask()) for _ in range(sample_count - 1)]
    return [len(pack) for pack in planner.split_into_packs(jobs)]


def plan_placement(overrides, gpu_count):
    """Return the placement of a sweep on a machine with four cores and `gpu_count` GPUs."""
    config, factory = prepare_sweep(overrides)
    allocation = ResourceAllocation(1, 4, min(1, gpu_count))
    jobs = factory.create_example_jobs()
    return choose_placement(config.search, config.base_spec, jobs, allocation, gpu_count)


@pytest.mark.parametrize(
    ("overrides", "allocation", "expected_sizes"),
    [
        (f"{RANDOM} sweep.trials=40 model.dropout=0,0.5 seed=1,2", ONE_CORE, [40]),
        (f"{RANDOM} sweep.trials=40", ResourceAllocation(2, 1, 0), [20]),
        (f"{RANDOM} sweep.trials=3", ONE_CORE, [1]),
        (f"{RANDOM} sweep.trials=40 sweep.parallel=10", ONE_CORE, [10]),
        (f"{RANDOM} sweep.trials=40 sweep.pack=off", ONE_CORE, [1]),
        (f"{RANDOM} sweep.trials=40 compute.compile=true", ONE_CORE, [1]),
        (f"{RANDOM} sweep.trials=40 model.hidden=[1024,1024]", ONE_CORE, [1]),
        (f"{RANDOM} sweep.trials=40 model.hidden=[1024,1024] sweep.pack=3", ONE_CORE, [3]),
        (f"{RANDOM} sweep.trials=40 train.label_smoothing=interval(0,0.2)", ONE_CORE, [1]),
        (f"{RANDOM} sweep.trials=40 compute.device=auto", ONE_GPU, [40]),
        (f"{ON_GPU} sweep.trials=64 model.hidden=[512,512]", ONE_GPU, [64]),
        (f"{ON_GPU} sweep.trials=64 model.hidden=[512,512]", SMALL_GPU, [17]),
        (f"{ON_GPU} sweep.trials=64 model=cnn", ONE_GPU, [32, 32]),
        (f"{ON_GPU} sweep.trials=20 model.hidden=[8],[16],[8,8] optim=sgd,adam", ONE_GPU, [20]),
        (f"{ON_GPU} sweep.trials=20 model.hidden=[16000,16000]", ONE_GPU, [1]),
        (f"{TINY} {LR_SPACE} sweep.trials=200", ONE_CORE, [40]),
        (f"{TINY} seed=range(0,10) optim=sgd,adam", ONE_CORE, [10, 10]),
    ],
)
def test_pack_size_depends_on_settings_and_allocation(overrides, allocation, expected_sizes):
    assert plan_pack_sizes(overrides, allocation) == expected_sizes


def test_pack_size_is_limited_by_memory():
    def get_size(memory_bytes):
        allocation = ResourceAllocation(1, 1, 0, memory_bytes)
        return plan_pack_sizes(f"{RANDOM} sweep.trials=100", allocation)[0]

    assert get_size(2**20) == 1 < get_size(2**24) < get_size(2**25) < get_size(2**30) == 100


@pytest.fixture
def project(monkeypatch):
    """Change to the sample user project, without copying it."""
    monkeypatch.chdir(Path(__file__).parents[1] / "usercode" / "project")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("network", "expected_sizes"),
    [
        ("Plain", [8]),
        ("FunctionalDropout", [2, 2, 2, 2]),
        ("UnregisteredTensor", [2, 2, 2, 2]),
        ("Branching", [1] * 8),
        ("UnusedWeight", [1] * 8),
    ],
)
def test_user_network_is_stacked_only_where_equivalent(network, expected_sizes):
    space = "optim.lr=0.1,0.01 model.dropout=0.1,0.5 seed=1,2 sweep.pack=8"
    assert plan_pack_sizes(f"model._target_=stackable.{network} {space}") == expected_sizes


@pytest.mark.usefixtures("project")
def test_single_incompatible_member_prevents_stacking():
    overrides = "model._target_=stackable.SeedDependentActivation seed=range(0,5) sweep.pack=8"
    assert plan_pack_sizes(overrides) == [1] * 5


@pytest.mark.usefixtures("project")
def test_cost_includes_intermediate_tensors_and_is_none_for_unsupported_layers():
    plain, pairwise, recurrent = (
        estimate_trial_cost(build_job(f"model._target_=stackable.{name}"))
        for name in ("Plain", "Pairwise", "Recurrent")
    )
    assert pairwise.member_bytes > 10 * plain.member_bytes
    assert recurrent is None


def test_finished_packs_are_garbage_collected(monkeypatch):
    monkeypatch.setattr("orchestrator.training.session._MAX_UNCOLLECTED_PARAMETERS", 0)
    gc.disable()
    try:
        for _ in range(3):
            run_packed_fit([["train.steps=1"]] * 2)
        assert sum(type(instance) is NetworkStack for instance in gc.get_objects()) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("sweep.pack=4 compute.compile=true", "sweep.pack=4 cannot be combined with"),
        ("compute.cuda_graphs=true compute.workers=2", "cuda_graphs=true cannot be combined with"),
        ("sweep.pack=4 sweep.parallel=2", "more than sweep.parallel"),
        ("sweep.stop_at=95", "val_acc ranges from 0 to 1"),
        ("sweep.pack=yes", "must be auto, off"),
    ],
)
def test_ineffective_settings_are_rejected(overrides, expected):
    with pytest.raises(ConfigError, match=expected):
        compose_sweep(overrides.split())


@pytest.mark.usefixtures("project")
def test_packed_user_network_matches_single_run():
    shared = ("model._target_=stackable.Plain", "optim=adamw", "train.epochs=1")
    members = [(*shared, f"seed={seed}") for seed in (1, 2)]
    for packed, overrides in zip(run_packed_fit(members), members, strict=True):
        torch.testing.assert_close(packed.weights, run_fit(*overrides).weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "runs_in_process"),
    [
        (f"{RANDOM} sweep.trials=200", True),
        (f"{RANDOM} sweep.trials=200 sweep.pack=off train.epochs=100", False),
        (f"{RANDOM} sweep.trials=20 model.hidden=[8],[4096,4096]", False),
        ("model._target_=stackable.Plain seed=1,2", False),
    ],
)
@pytest.mark.usefixtures("project")
def test_cpu_sweep_runs_in_process_only_if_small(overrides, runs_in_process):
    expected = SweepPlacement(uses_ray=not runs_in_process, uses_gpu=False)
    assert plan_placement(overrides, gpu_count=0) == expected


@pytest.mark.parametrize(
    ("overrides", "gpu_count", "uses_ray", "uses_gpu"),
    [
        ("sweep.trials=200", 1, False, False),
        ("sweep.trials=200 compute.cuda_graphs=true", 1, False, True),
        ("sweep.trials=64 model.hidden=[512,512]", 1, False, True),
        ("sweep.trials=64 model.hidden=[512,512]", 4, False, True),
        ("sweep.trials=64 model.hidden=[512,512] train.epochs=2000", 1, False, True),
        ("sweep.trials=64 model.hidden=[512,512] train.epochs=2000", 4, True, True),
        ("sweep.trials=8 compute.gpu_share=0.25", 1, True, True),
    ],
)
def test_placement_uses_gpu_and_ray_only_if_faster(overrides, gpu_count, uses_ray, uses_gpu):
    assert plan_placement(f"{ON_GPU} {overrides}", gpu_count) == SweepPlacement(uses_ray, uses_gpu)


@pytest.mark.parametrize(
    "fixed_overrides",
    [
        {},
        {"optim.weight_decay": "${optim.lr}"},
        {"optim": "sgd", "model.hidden.0": 5},
        {"name": "lr ${optim.lr}"},
    ],
)
def test_trial_spec_is_independent_of_earlier_trials(fixed_overrides):
    composer = ConfigComposer()
    for rate, seed in ((0.1, 1), (0.2, 2), (1, 3)):
        values = fixed_overrides | {"optim.lr": rate, "seed": seed}
        assert composer.compose_spec(values) == ConfigComposer().compose_spec(values)
