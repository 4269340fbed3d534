"""Tests the resolution of the `auto` settings on simulated GPUs, and `doctor --gpu`."""

from dataclasses import replace

import pytest
import torch

from orchestrator.commands import gpu_doctor
from orchestrator.errors import OrchestratorError
from orchestrator.protocol import StepChangedEvent
from orchestrator.training import session
from orchestrator.training.plan import SavedPlan, choose_plan
from orchestrator.training.preflight import build_components
from support.commands import run_cli
from support.fitting import build_job, run_fit
from support.tracing import TraceRecorder, enable_replay

P100, T4, H100 = 6, 7, 9
MEDIUM_RUN = "model.hidden=[512,512] train.epochs=500"
LARGE_RUN = "model.hidden=[2048,2048] data.batch_size=128 train.epochs=100"
LONG_RUN = f"{LARGE_RUN} train.epochs=2000000"


@pytest.fixture
def plan_on_gpu(monkeypatch):
    def choose(capability, overrides, saved=None, **changes):
        monkeypatch.setattr(
            "orchestrator.inference.device.list_available_devices", lambda: ["cuda", "cpu"]
        )
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 5))
        job = replace(build_job(*overrides.split()), **changes)
        plan = choose_plan(job, build_components(job.spec, job.manifest), 1, saved)
        return plan.device.type, plan.precision, plan.cuda_graphs, plan.compile

    return choose


@pytest.mark.parametrize(
    ("capability", "overrides", "expected"),
    [
        (H100, "", ("cpu", "32", False, False)),
        (H100, "compute.device=cuda", ("cuda", "tf32", True, False)),
        (H100, "compute.precision=16", ("cuda", "16", True, False)),
        (H100, MEDIUM_RUN, ("cuda", "tf32", True, False)),
        (T4, MEDIUM_RUN, ("cuda", "32", True, False)),
        (H100, LARGE_RUN, ("cuda", "bf16", True, False)),
        (T4, LARGE_RUN, ("cuda", "16", True, False)),
        (P100, LONG_RUN, ("cuda", "32", True, False)),
        (H100, LONG_RUN, ("cuda", "bf16", True, True)),
        (H100, f"{LONG_RUN} compute.compile=false", ("cuda", "bf16", True, False)),
        (
            H100,
            f"{LARGE_RUN} compute.precision=32 compute.cuda_graphs=false",
            ("cuda", "32", False, False),
        ),
        (
            T4,
            f"{LONG_RUN} callbacks.idle._target_=pytorch_lightning.Callback",
            ("cuda", "16", False, False),
        ),
    ],
)
def test_auto_depends_on_gpu_and_run_size(plan_on_gpu, capability, overrides, expected):
    assert plan_on_gpu(capability, overrides) == expected


def test_sweep_decides_device_for_small_trial(plan_on_gpu):
    assert plan_on_gpu(H100, "", uses_gpu=True)[0] == "cuda"


@pytest.mark.parametrize(
    ("overrides", "saved", "expected"),
    [
        (LONG_RUN, SavedPlan("cuda", "16", False), ("cuda", "16", True, False)),
        (MEDIUM_RUN, SavedPlan("cpu", "32", False), ("cpu", "32", False, False)),
        (
            f"{LARGE_RUN} compute.device=cuda",
            SavedPlan("cpu", "32", False),
            ("cuda", "bf16", True, False),
        ),
        (LARGE_RUN, SavedPlan(None, None, False), ("cuda", "32", True, False)),
    ],
)
def test_resume_keeps_device_and_precision(plan_on_gpu, monkeypatch, overrides, saved, expected):
    monkeypatch.setattr("orchestrator.training.hardware.cpu_has_bf16", lambda: False)
    assert plan_on_gpu(H100, overrides, saved) == expected


@pytest.mark.parametrize(
    ("compiled", "expected"),
    [
        (lambda network: lambda inputs: network(inputs) * 2, "its results differ"),
        (lambda network: lambda inputs: 1 / 0, "it raised ZeroDivisionError"),
    ],
)
def test_wrong_compiled_network_falls_back_to_eager(monkeypatch, compiled, expected):
    overrides = "model=cnn", "train.epochs=1", "compute.device=cpu"
    monkeypatch.setattr(torch, "compile", lambda network, **options: compiled(network))
    run = run_fit(*overrides, "compute.compile=true")
    (change,) = [event for event in run.events if isinstance(event, StepChangedEvent)]
    assert change.step == "eager"
    assert change.fallbacks[0].startswith(f"Training without torch.compile: {expected}")
    assert run.result.bundle == run_fit(*overrides).result.bundle


class NoOpRecorder(TraceRecorder):
    def record(self, function):
        return lambda: None


def test_doctor_reports_agreement_and_failed_paths(monkeypatch):
    monkeypatch.setattr(gpu_doctor, "SAMPLE_COUNTS", {"train": 260, "val": 20})
    choose_plan, path = session.choose_plan, gpu_doctor.FAST_PATHS["graph"]
    with gpu_doctor.generate_data() as data:
        comparer = gpu_doctor.FastPathComparer(data, "cpu")
        with pytest.raises(OrchestratorError, match=r"run\.step is eager"):
            comparer.compare(path)
        enable_replay(monkeypatch)
        assert "pack of 1: identical train_loss" in comparer.compare(path)
        monkeypatch.setattr(session, "choose_plan", choose_plan)
        enable_replay(monkeypatch, NoOpRecorder())
        with pytest.raises(OrchestratorError, match="its replay differs"):
            comparer.compare(path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a CUDA GPU")
def test_doctor_gpu_fails_without_gpu():
    assert "FAILED gpu      No CUDA GPU" in run_cli("doctor", "--gpu", status=1).stdout
