"""Tests the capture of the step: by tracing on a CPU, on the meta device, and on a GPU."""

import importlib.util

import pytest
import torch

from orchestrator.data.batches import ArrayBatchSource, BatchPlan, Normalizer
from orchestrator.protocol import StepChangedEvent, ValidationEvent
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.loaders import PreparedDataLoaders
from orchestrator.training.loss import ClassificationLoss, TrainMetricAccumulator
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.step.feed import DeviceFeed
from orchestrator.training.step.learner import Learner
from orchestrator.training.step.networks import SingleNetwork
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.step.step import StepTimeline, TrainingStep
from orchestrator.training.step.traits import build_seeded_network, observe_step
from support.fitting import assert_resume_matches, build_job, run_fit, run_packed_fit
from support.tracing import TraceRecorder, enable_replay, override_plan

# 8 full batches and a smaller one in each epoch.
BASE_OVERRIDES = (
    "data.train_limit=70 data.batch_size=8 data.val_size=20 model.hidden=[8] train.epochs=2"
)
CNN = "model=cnn model.channels=[4]"
# These cases cover every optimizer, schedule and augmentation.
OVERRIDE_CASES = [
    "optim=sgd optim.schedule=cosine data.augment.flip=true model.dropout=0.3",
    "optim=nesterov optim.schedule=one_cycle optim.weight_decay=0.1 data.augment.rotation=20",
    "optim=adam optim.schedule=step data.augment.zoom=0.2 data.augment.shift=1 train.clip_norm=1",
    f"optim=adamw optim.decay_biases=false optim.schedule=linear data.augment.crop=0.5 {CNN}",
    "optim=rmsprop optim.momentum=0.5 optim.warmup=0.5 data.augment.cutout=2 train.accumulate=2",
    "optim=adadelta data.augment.mixup=1 data.augment.cutmix=1 train.label_smoothing=0.1",
    f"optim=muon optim.warmup=0.2 train.class_weights=balanced train.label_smoothing=0.1 {CNN}",
]
SINGLE, PACK = [""], ["model.dropout=0.2", "seed=1 optim.lr=0.002 model.dropout=0"]
parametrize_members = pytest.mark.parametrize("members", [SINGLE, PACK], ids=["single", "pack"])


def train_members(overrides, members=SINGLE, **options):
    return run_packed_fit(
        [f"{BASE_OVERRIDES} {overrides} {member}".split() for member in members], **options
    )


def get_step_changes(run):
    return [event for event in run.events if isinstance(event, StepChangedEvent)]


def assert_identical(actual, expected):
    for run, expected_run in zip(actual, expected, strict=True):
        assert run.result.status == "finished", run.result.traceback
        assert len(run.validations) == len(expected_run.validations)
        assert_resume_matches(run, expected_run)


@parametrize_members
@pytest.mark.parametrize("overrides", OVERRIDE_CASES)
def test_replay_is_bitwise_identical_to_eager_step(monkeypatch, overrides, members):
    overrides += " compute.device=cpu"
    eager = train_members(overrides, members)
    recorder = enable_replay(monkeypatch)
    replayed = train_members(overrides, members)
    name = "stacked+cuda_graph" if members is PACK else "cuda_graph"
    assert get_step_changes(replayed[0]) == [StepChangedEvent(name, ())]
    assert recorder.replay_count >= 5
    assert_identical(replayed, eager)


@parametrize_members
@pytest.mark.parametrize("precision", ["32", "16"])
@pytest.mark.parametrize("overrides", OVERRIDE_CASES)
def test_step_runs_on_meta_device(monkeypatch, overrides, precision, members):
    """Use the meta device, which raises on a host read, a data-dependent shape or a CPU tensor."""
    device = torch.device("meta")
    jobs = [build_job(*f"{BASE_OVERRIDES} {overrides} {member}".split()) for member in members]
    specs, manifest, spec = [job.spec for job in jobs], jobs[0].manifest, jobs[0].spec
    networks = [build_seeded_network(member, manifest) for member in specs]
    group = (
        NetworkStack(networks, spec.optim, device)
        if members is PACK
        else SingleNetwork(networks[0].to(device), spec.optim)
    )
    monkeypatch.setattr("orchestrator.training.plan._AUTOCAST_DTYPES", {})  # meta has no autocast
    plan = ExecutionPlan(device, precision, 1, uses_builtin_step=True)
    learner = Learner(
        group, specs, ClassificationLoss(spec.train, manifest).to(device), plan, Communicator()
    )
    source = ArrayBatchSource(
        *jobs[0].data.load_arrays("train"), Normalizer(manifest.preprocessing, device)
    )
    source.features, source.labels = source.features.to(device), source.labels.to(device)
    batch_plan, seeds = BatchPlan(70, 8, spec.data.augment, 0), sorted({s.seed for s in specs})
    learner.allocate_tables(batch_plan.batches_per_epoch, seeds)
    feed = DeviceFeed(source, batch_plan, seeds, 10, True)
    train_metrics = TrainMetricAccumulator(Communicator(), len(specs))
    step = TrainingStep([learner], feed, StepTimeline(spec.train, 9), train_metrics, 2, device)
    step.run(range(2))
    assert train_metrics.total_batch_count == 2
    assert all(tensor.is_meta for tensor in step.get_state_tensors())


def raise_out_of_memory(*arguments):
    raise torch.OutOfMemoryError


class FaultyRecorder(TraceRecorder):
    def __init__(self, fault):
        super().__init__()
        self._fault = fault

    def record(self, function):
        if self._fault == "backward raises":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Learner, "update_weights", raise_out_of_memory)
                function()
        replay = super().record(function)
        if self._fault == "capture raises":
            raise RuntimeError("operation not permitted when stream is capturing")

        def faulty_replay():
            for _ in range({"does nothing": 0, "runs twice": 2}.get(self._fault, 1)):
                replay()
            if self._fault == "replay raises":
                raise RuntimeError("launch failure")

        return faulty_replay


@parametrize_members
@pytest.mark.parametrize(
    "fault", ["does nothing", "runs twice", "capture raises", "backward raises", "replay raises"]
)
def test_wrong_replay_falls_back_once_with_state_restored(monkeypatch, fault, members):
    overrides = "model.dropout=0.3 data.train_limit=140 train.epochs=1 compute.device=cpu"
    eager = train_members(overrides, members)
    enable_replay(monkeypatch, FaultyRecorder(fault))
    runs = train_members(overrides, members)
    (change,) = get_step_changes(runs[-1])
    assert change.step == ("stacked" if members is PACK else "eager")
    assert change.fallbacks[0].startswith("Training without a CUDA graph: ")
    assert_identical(runs, eager)


def test_learning_rate_fixed_in_recording_is_detected(monkeypatch):
    step, rates = Learner.update_weights, iter(torch.linspace(0.1, 0.01, 100).tolist())
    monkeypatch.setattr(
        Learner, "update_weights", lambda self, lr: step(self, torch.full_like(lr, next(rates)))
    )
    enable_replay(monkeypatch)
    monkeypatch.setattr("orchestrator.training.step.capture._NOISE_TOLERANCE", 1)
    (change,) = get_step_changes(train_members("optim=sgd compute.device=cpu")[0])
    assert "its replay differs from the eager step" in change.fallbacks[0]


def test_replay_of_host_fed_batches_matches_device_fed_eager_step(monkeypatch):
    overrides = "data.augment.shift=1 data.augment.mixup=1 compute.device=cpu"
    eager = train_members(overrides, PACK)
    monkeypatch.setattr(PreparedDataLoaders, "get_resident_samples", lambda self: None)
    recorder = enable_replay(monkeypatch)
    assert_identical(train_members(overrides, PACK), eager)
    assert recorder.replay_count >= 10


def test_replayed_pack_is_recaptured_after_pruning_and_resumes_exactly(monkeypatch):
    def prune(number, event):
        return "pruned" if number == 0 and isinstance(event, ValidationEvent) else None

    overrides = "train.epochs=3 checkpoint.every_epochs=1 compute.device=cpu"
    eager = train_members(overrides, PACK, on_event=prune)
    enable_replay(monkeypatch)
    replayed = train_members(overrides, PACK, on_event=prune)
    assert_identical(replayed[1:], eager[1:])
    assert_resume_matches(
        train_members(overrides, PACK, checkpoint=replayed[1].checkpoints[0])[1], eager[1]
    )


@parametrize_members
@pytest.mark.parametrize("optimizer", ["adam", "nesterov", "muon"])
def test_fp16_skips_overflowed_steps_and_lowers_loss_scale(monkeypatch, optimizer, members):
    overrides = f"optim={optimizer} optim.weight_decay=0.1 compute.device=cpu train.reports=1"
    initial_runs = train_members(
        f"{overrides} train.steps=1 optim.lr=1e-30",
        [member + " optim.lr=1e-30" for member in members],
    )
    fp32_runs = train_members(f"{overrides} train.steps=60", members)
    override_plan(monkeypatch, precision="16")
    monkeypatch.setattr("orchestrator.training.step.optimizer._INITIAL_LOSS_SCALE", 2.0**23)
    for skipped, initial_run in zip(
        train_members(f"{overrides} train.steps=2", members), initial_runs, strict=True
    ):
        torch.testing.assert_close(skipped.weights, initial_run.weights, rtol=0, atol=1e-20)
    for run, expected_run, initial_run in zip(
        train_members(f"{overrides} train.steps=60", members), fp32_runs, initial_runs, strict=True
    ):
        assert run.get_curve("val_loss")[0] < initial_run.get_curve("val_loss")[0]
        assert run.get_curve("val_loss") == pytest.approx(
            expected_run.get_curve("val_loss"), rel=0.1
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Base", None),
        ("ReadsScalar", "aten._local_scalar_dense moves data"),
        ("MasksByValue", "aten.index moves data"),
        ("AssignsByMask", "aten.index_put_ moves data"),
        ("UsesHostRng", "it draws random numbers on the host"),
        ("Counting", "its forward pass changes the Python attribute call_count"),
        ("ReplacesBuffer", "its forward pass replaces a buffer"),
    ],
)
def test_capture_incompatibility_of_user_network_is_reported(project, name, expected):
    incompatibility = observe_user_network(project, name, (1, 8, 8)).capture_incompatibility
    assert incompatibility == expected or incompatibility.startswith(expected)


def test_activation_checkpointing_and_layout_limits_are_detected(project):
    assert observe_user_network(project, "RecomputesDropout", (64,)).recomputes_dropout
    traits = observe_user_network(project, "ViewsFeatureMap", (3, 8, 8))
    assert (traits.accepts_channels_last, traits.recomputes_dropout) == (False, False)


def observe_user_network(project, name, shape):
    spec = importlib.util.spec_from_file_location("observed", project / "uncapturable.py")
    spec.loader.exec_module(networks := importlib.util.module_from_spec(spec))
    return observe_step(getattr(networks, name)(), shape, torch.device("cpu"), checks_capture=True)


@pytest.mark.gpu
@parametrize_members
@pytest.mark.parametrize("overrides", OVERRIDE_CASES)
def test_cuda_graph_is_bitwise_identical_to_eager_step(overrides, members):
    overrides += " compute.device=cuda train.epochs=6 checkpoint.every_epochs=2"
    replayed = train_members(overrides, members)
    assert get_step_changes(replayed[0])[-1].step.endswith("cuda_graph")
    assert_identical(replayed, train_members(f"{overrides} compute.cuda_graphs=false", members))
    resumed = train_members(overrides, members, checkpoint=replayed[0].checkpoints[0])
    assert_resume_matches(resumed[-1], replayed[-1])


@pytest.mark.gpu
@parametrize_members
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_cuda_step_never_synchronizes_within_epoch(monkeypatch, precision, members):
    run_block = TrainingStep.run_block

    def run_without_synchronization(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_block(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    overrides = (
        f"{OVERRIDE_CASES[-1]} compute.device=cuda compute.precision={precision} train.epochs=6"
    )
    train_members(overrides, members)  # uploads the dropout table, once for the process
    monkeypatch.setattr(TrainingStep, "run_block", run_without_synchronization)
    for run in train_members(overrides, members):
        assert run.result.status == "finished", run.result.traceback
        assert get_step_changes(run)[-1].fallbacks == ()


@pytest.mark.gpu
def test_uncapturable_user_network_trains_eagerly_on_gpu(project):
    run = run_fit(
        "model._target_=uncapturable.ReadsScalar", "compute.device=cuda", "train.epochs=2"
    )
    assert run.result.status == "finished", run.result.traceback
    assert [change.step for change in get_step_changes(run)] == ["eager"]


@pytest.mark.gpu
def test_aborted_cuda_capture_falls_back_and_leaves_generator_usable(monkeypatch):
    run_block, overrides = TrainingStep.run_block, "compute.device=cuda train.epochs=4"
    eager = train_members(f"{overrides} compute.cuda_graphs=false")

    def run_and_synchronize(*arguments):
        run_block(*arguments)
        torch.cuda.current_stream().synchronize()

    monkeypatch.setattr(TrainingStep, "run_block", run_and_synchronize)
    runs = train_members(overrides)
    assert [change.step for change in get_step_changes(runs[0])] == ["eager"]
    assert_identical(runs, eager)
    assert torch.rand(4, device="cuda").max() < 1
