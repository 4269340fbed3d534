"""Tests that a trial has the same results in a pack as in a single run."""

import pytest
import torch

from orchestrator.inference.model import Model
from orchestrator.protocol import (
    JobResult,
    MessageEvent,
    ProgressEvent,
    StepChangedEvent,
    ValidationEvent,
)
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.step.step import TrainingStep
from support.fitting import assert_resume_matches, run_fit, run_packed_fit

BASE_OVERRIDES = (
    "experiment=digits",
    "train.epochs=2",
    "data.train_limit=300",
    "model.hidden=[16]",
)
MEMBERS = (
    "optim.lr=0.003 optim.momentum=0.5",
    "optim.lr=0.001 optim.momentum=0.9 optim.weight_decay=0.1 optim.beta2=0.9 optim.eps=1e-5",
    "optim.lr=0.002 optim.momentum=0.7 optim.weight_decay=0.01 seed=7",
)


def train_pack(shared_overrides, members, **options):
    return run_packed_fit(
        [[*BASE_OVERRIDES, *shared_overrides.split(), *member.split()] for member in members],
        **options,
    )


def assert_runs_close(packed, single, tolerance=1e-4):
    assert packed.result.status == single.result.status, packed.result.traceback
    for actual, expected in zip(packed.validations, single.validations, strict=True):
        assert (actual.step, actual.rates["lr"]) == (expected.step, expected.rates["lr"])
        for name in ("train_loss", "val_loss"):
            assert actual.metrics[name] == pytest.approx(expected.metrics[name], rel=tolerance)
        assert actual.metrics["train_acc"] == pytest.approx(expected.metrics["train_acc"], abs=0.01)
    torch.testing.assert_close(packed.weights, single.weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "shared_overrides",
    [
        *(
            f"optim={name}"
            for name in ("sgd", "nesterov", "adam", "adamw", "rmsprop", "adadelta", "muon")
        ),
        "model.dropout=0.4 model.hidden=[300,16] optim=sgd train.clip_norm=1 train.accumulate=2",
        "optim=adamw optim.schedule=one_cycle optim.decay_biases=false train.clip_norm=0.5",
        "train.steps=13 train.reports=3 train.label_smoothing=0.1 train.class_weights={3:4}",
        "model=cnn model.channels=[4,8] optim=nesterov data.augment.shift=1 data.augment.mixup=0.3",
        "optim=sgd data.augment.cutmix=1 train.class_weights=balanced train.label_smoothing=0.1",
        "model=cnn model.channels=[4] model.batch_norm=false optim=sgd",
    ],
)
def test_pack_member_matches_single_run(shared_overrides):
    for packed, member in zip(train_pack(shared_overrides, MEMBERS), MEMBERS, strict=True):
        assert_runs_close(
            packed, run_fit(*BASE_OVERRIDES, *shared_overrides.split(), *member.split())
        )


def test_removing_members_does_not_affect_remaining_members():
    members = ("optim.lr=1e30", "seed=1", "seed=2 optim.lr=0.05", "optim.momentum=0.5")

    def prune(number, event):
        return "pruned" if number == 1 and isinstance(event, ValidationEvent) else None

    shared_overrides = "optim=nesterov optim.lr=0.01 train.epochs=6 train.stop_at_accuracy=0.6"
    runs = train_pack(shared_overrides, members, on_event=prune)
    assert [run.result.status for run in runs] == ["diverged", "pruned", "finished", "finished"]
    assert [len(run.validations) for run in runs[:2]] == [0, 1]
    assert 1 < len(runs[2].validations) < len(runs[3].validations)
    for run, member in zip(runs[2:], members[2:], strict=True):
        assert_runs_close(run, run_fit(*BASE_OVERRIDES, *shared_overrides.split(), *member.split()))


def test_bundle_holds_best_epoch_of_member_with_any_dropout(tmp_path):
    members = ("model.dropout=0 optim.lr=0.1", "model.dropout=0.5", "model.dropout=0.1")
    runs = train_pack("train.epochs=30 train.monitor=val_loss", members)
    assert runs[0].result.best.epoch < 30
    for number, run in enumerate(runs):
        saved = Model(run.save(tmp_path / str(number))).score(*run.job.data.load_arrays("val"))
        assert saved.loss == pytest.approx(min(run.get_curve("val_loss")), rel=1e-4)


def test_dropout_is_independent_of_other_members():
    first = train_pack("", ("model.dropout=0.3", "model.dropout=0.6 seed=3"))
    second = train_pack("", ("model.dropout=0", "optim.lr=0.1", "model.dropout=0.3"))
    assert_runs_close(first[0], second[2])
    assert_runs_close(second[0], run_fit(*BASE_OVERRIDES))


def test_seeds_draw_different_dropout_masks_in_one_pack(monkeypatch):
    keys, call = [], NetworkStack.__call__

    def record_keys(self, features, member_keys=None, is_shared=True):
        keys.extend([member_keys] * (not is_shared))
        return call(self, features, member_keys, is_shared)

    monkeypatch.setattr(NetworkStack, "__call__", record_keys)
    train_pack("model.dropout=0.5", ("seed=1", "seed=2", "seed=1 optim.lr=0.1"))
    first, second, third = torch.cat(keys, 1)
    assert first.equal(third)
    assert (first == second).float().mean() < 0.01


def test_networks_of_different_shapes_share_batches_and_match_single_runs():
    members = (
        "model.hidden=[8]",
        "model.hidden=[9,9] optim=sgd model.dropout=0.5",
        "model.hidden=[8] seed=2",
    )

    def prune(number, event):
        return "pruned" if number == 0 and isinstance(event, ValidationEvent) else None

    runs = train_pack("train.epochs=3 checkpoint.every_epochs=1", members, on_event=prune)
    assert [run.events[0].step.split("+")[0] for run in runs[::2]] == ["stacked"] * 2
    for run, member in zip(runs[1:], members[1:], strict=True):
        assert_runs_close(run, run_fit(*BASE_OVERRIDES, "train.epochs=3", *member.split()))
    checkpoint = runs[2].checkpoints[0]
    resumed = train_pack("train.epochs=3", members, checkpoint=checkpoint)
    for run, expected_run in zip(resumed[1:], runs[1:], strict=True):
        assert_resume_matches(run, expected_run)


@pytest.mark.parametrize(
    "members",
    [
        ("model.hidden=[16]", "model.hidden=[16,16] model.dropout=0.5"),
        ("model.dropout=0.2", "model.dropout=0.33"),
    ],
)
def test_unpruned_member_keeps_dropout_and_resumes_exactly(members):
    def prune(number, event):
        return "pruned" if number == 0 and isinstance(event, ValidationEvent) else None

    unpruned = train_pack("train.epochs=3 checkpoint.every_epochs=1", members, on_event=prune)[1]
    assert_runs_close(unpruned, run_fit(*BASE_OVERRIDES, "train.epochs=3", *members[1].split()))
    resumed = train_pack("train.epochs=3", members, checkpoint=unpruned.checkpoints[0])[1]
    assert_resume_matches(resumed, unpruned)


@pytest.mark.parametrize(
    "network", ["nets.build_batch_norm_network", "uncapturable.ModifiesInputs"]
)
def test_lazy_and_input_modifying_networks_share_batches(project, network):
    members = [
        (f"model._target_={network}", f"optim={name}", *BASE_OVERRIDES[1:3])
        for name in ("sgd", "adam")
    ]
    for run, overrides in zip(run_packed_fit(members), members, strict=True):
        assert_runs_close(run, run_fit(*overrides))


def test_wrong_stack_is_detected_and_members_train_unstacked(monkeypatch):
    call = NetworkStack.__call__
    monkeypatch.setattr(NetworkStack, "__call__", lambda *arguments: call(*arguments).roll(1, 0))
    for run, member in zip(train_pack("", MEMBERS), MEMBERS, strict=True):
        (change,) = [event for event in run.events if isinstance(event, StepChangedEvent)]
        assert change.step == "eager"
        assert change.fallbacks[0].startswith("Training without stacking the trials: its results")
        assert run.result.bundle == run_fit(*BASE_OVERRIDES, *member.split()).result.bundle


@pytest.fixture
def limit_memory(monkeypatch):
    """Raise an out-of-memory error for more than two members, from the second epoch on."""
    run = TrainingStep.run

    def run_or_fail(self, batches, *arguments):
        if batches.start >= 5 and sum(len(learner.specs) for learner in self._learners) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        run(self, batches, *arguments)

    monkeypatch.setattr(TrainingStep, "run", run_or_fail)


@pytest.mark.usefixtures("limit_memory")
def test_pack_splits_when_out_of_memory_and_resumes_from_any_checkpoint():
    members = [f"seed={seed}" for seed in range(5)]
    shared_overrides = "train.epochs=3 checkpoint.every_epochs=1 model.dropout=0.2"
    runs = train_pack(shared_overrides, members)
    messages = [event.message for event in runs[0].events if isinstance(event, MessageEvent)]
    assert [message for message in messages if "memory" in message] == [
        f"Out of memory. Splitting its pack of {size} trials." for size in (5, 3)
    ]
    for run, member in zip(runs, members, strict=True):
        assert_runs_close(run, run_fit(*BASE_OVERRIDES, *shared_overrides.split(), member))
    for checkpoint in (checkpoint for run in runs for checkpoint in run.checkpoints):
        resumed = train_pack(shared_overrides, members, checkpoint=checkpoint)
        assert resumed[-1].result
        for run, expected_run in zip(resumed, runs, strict=True):
            if run.result:
                assert_resume_matches(run, expected_run)


@pytest.mark.usefixtures("limit_memory")
def test_interrupting_split_pack_keeps_best_weights_of_pending_members():
    def interrupt(number, event):
        return "interrupted" if isinstance(event, ValidationEvent) and event.number == 2 else None

    runs = train_pack("train.epochs=3 checkpoint.every_epochs=1", MEMBERS, on_event=interrupt)
    assert [(run.result.status, len(run.validations)) for run in runs] == [
        ("interrupted", count) for count in (2, 2, 1)
    ]
    assert all(run.weights for run in runs)


def test_interruption_keeps_best_weights_of_all_members(monkeypatch):
    monkeypatch.setattr("orchestrator.training.checkpointing.scheduler._CHECK_INTERVAL_SECONDS", 0)

    def interrupt(number, event):
        return "interrupted" if isinstance(event, ProgressEvent) and event.fraction >= 0.5 else None

    runs = train_pack("", MEMBERS, on_event=interrupt)
    assert {(run.result.status, run.result.best.epoch) for run in runs} == {("interrupted", 1)}
    assert not [event for run in runs for event in run.events if isinstance(event, JobResult)]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["false", "true"])
@pytest.mark.parametrize(
    "shared_overrides", ["optim=adamw optim.schedule=cosine", "model=cnn optim=sgd"]
)
def test_gpu_pack_member_matches_single_run(shared_overrides, graphs):
    shared_overrides += " train.epochs=6 compute.device=cuda compute.precision=32 model.dropout=0.2"

    def prune(number, event):
        is_due = number == 0 and isinstance(event, ValidationEvent) and event.epoch == 2
        return "pruned" if is_due else None

    runs = train_pack(f"{shared_overrides} compute.cuda_graphs={graphs}", MEMBERS, on_event=prune)
    for packed, member in zip(runs[1:], MEMBERS[1:], strict=True):
        assert packed.events[0].device == "cuda"
        assert_runs_close(
            packed,
            run_fit(*BASE_OVERRIDES, *shared_overrides.split(), *member.split()),
            tolerance=1e-2,
        )
