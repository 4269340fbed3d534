"""Resuming `fit` from any checkpoint gives bitwise the same result as an uninterrupted run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.protocol import MessageEvent, ProgressEvent, ValidationEvent
from orchestrator.training.checkpointing.state import deserialize_checkpoint
from orchestrator.training.step import module
from support.fitting import assert_resume_matches, run_fit, run_packed_fit

SAVE_EVERY_STEP = ("checkpoint.every_seconds=0", "train.epochs=3")
SMALL_RUN = (*SAVE_EVERY_STEP, "data.train_limit=50", "data.batch_size=8", "model.hidden=[16]")
USER_PROJECT = (*SAVE_EVERY_STEP, "model._target_=stateful.Module", "data._target_=stateful.Data")
CALLBACK = "callbacks.it._target_=lightning.pytorch.callbacks."


@pytest.fixture(autouse=True)
def use_short_chunks(monkeypatch):
    monkeypatch.setattr(module, "MAX_CHUNK_LENGTH", 3)


def assert_checkpoints_resume_exactly(*overrides, stride=1):
    uninterrupted = run_fit(*overrides)
    assert uninterrupted.result.status == "finished", uninterrupted.result.reason
    assert len(uninterrupted.checkpoints) >= 5
    for checkpoint in uninterrupted.checkpoints[::stride]:
        resumed = run_fit(*overrides, checkpoint=checkpoint)
        assert_resume_matches(resumed, uninterrupted)
        assert resumed.validations[-1].number == uninterrupted.validations[-1].number


@pytest.mark.parametrize(
    "overrides",
    [
        "model.dropout=0.3 optim.schedule=one_cycle",
        "model=cnn model.channels=[4] optim=nesterov data.augment.shift=1 data.augment.mixup=1",
        "train.steps=23 train.reports=3 model.dropout=0.2 optim=rmsprop",
        "train.accumulate=2 model.dropout=0.2 optim.schedule=cosine",
        "train.accumulate=2 train.steps=11 train.reports=3 optim.warmup=0.3",
        "train.epochs=30 train.patience=2 optim.lr=0.5 train.monitor=val_loss",
        "compute.precision=bf16 model.dropout=0.2",
        "optim=muon model.hidden=[300,8] optim.schedule=linear",
        "optim=muon model.dropout=0.2 callbacks.idle._target_=pytorch_lightning.Callback",
    ],
)
def test_classifier_resume_is_bitwise_identical(overrides):
    assert_checkpoints_resume_exactly(*SMALL_RUN, *overrides.split(), stride=2)


@pytest.mark.parametrize(
    "overrides",
    [
        "model.dropout=0.3 data.noise=0.1",
        "data.noise=0.1 data.loader_generator=true train.accumulate=2",
        "model.dropout=0.3 train.steps=11 train.reports=4",
        "model.dropout=0.3 data.tensors=true data.workers=1",
        "model._target_=stateful.ManualOptimization",
        f"{CALLBACK}EarlyStopping callbacks.it.monitor=seen callbacks.it.patience=2 train.epochs=9",
        f"{CALLBACK}EMAWeightAveraging callbacks.it.decay=0.9",
    ],
)
def test_user_module_resume_is_bitwise_identical(project, overrides):
    assert_checkpoints_resume_exactly(*USER_PROJECT, *overrides.split())


@pytest.mark.parametrize(
    "network", ["uncapturable.Counting", "stackable.FunctionalDropout model.dropout=0.3"]
)
def test_user_network_resume_restores_attributes_and_rng_state(project, network):
    assert_checkpoints_resume_exactly(
        *SMALL_RUN[:-1], *f"model._target_={network}".split(), stride=2
    )


def test_user_loader_with_workers_resumes_exactly(project):
    assert_checkpoints_resume_exactly(*USER_PROJECT, "data.noise=0.1", "data.workers=1", stride=4)


def test_user_module_on_builtin_data_resumes_exactly(project):
    small = [setting for setting in SMALL_RUN if not setting.startswith("model")]
    assert_checkpoints_resume_exactly(*small, "model._target_=autoencoder.Autoencoder", stride=3)


def test_pack_resumes_exactly_after_trials_diverge_or_are_pruned():
    members = ["optim.lr=1e30", "seed=1 model.dropout=0.5", "optim.lr=0.01", "seed=2"]
    members = [
        [*SMALL_RUN, "model=cnn", "model.channels=[4]", *overrides.split()] for overrides in members
    ]

    def prune(number, event):
        is_due = number == 2 and isinstance(event, ValidationEvent) and event.number == 2
        return "pruned" if is_due else None

    uninterrupted = run_packed_fit(members, prune)
    statuses = [run.result.status for run in uninterrupted]
    assert statuses == ["diverged", "finished", "pruned", "finished"]
    for checkpoint in [*uninterrupted[0].checkpoints, *uninterrupted[1].checkpoints]:
        for resumed, expected in zip(
            run_packed_fit(members, prune, checkpoint), uninterrupted, strict=True
        ):
            if resumed.result or expected.result.status == "finished":
                assert_resume_matches(resumed, expected)


@settings(max_examples=12, suppress_health_check=["function_scoped_fixture"])
@given(
    batch_size=st.integers(3, 20),
    accumulate=st.integers(1, 3),
    events_per_run=st.lists(st.integers(1, 6), min_size=1, max_size=4),
)
def test_repeated_interruptions_neither_lose_nor_repeat_validations(
    batch_size, accumulate, events_per_run
):
    overrides = (*SMALL_RUN, f"data.batch_size={batch_size}", f"train.accumulate={accumulate}")
    overrides += ("model.dropout=0.2", "optim.schedule=cosine")
    checkpoint, validations = None, []
    for event_limit in [*events_per_run, 10**6]:
        events = []

        def interrupt_at_limit(event, events=events, event_limit=event_limit):
            events += [event] * isinstance(event, ProgressEvent | ValidationEvent)
            return "interrupted" if len(events) >= event_limit else None

        run = run_fit(*overrides, on_event=interrupt_at_limit, checkpoint=checkpoint)
        validations += run.validations
        if run.result.status == "finished":
            break
        checkpoint = run.checkpoints[-1]
    uninterrupted = run_fit(*overrides)
    assert [v.metrics for v in validations] == [v.metrics for v in uninterrupted.validations]
    assert run.result.bundle == uninterrupted.result.bundle


def test_checkpoint_count_follows_every_epochs_and_keep():
    assert len(run_fit("train.epochs=7", "checkpoint.every_epochs=2").checkpoints) == 3
    assert not run_fit(*SMALL_RUN, "checkpoint.keep=0").checkpoints


def test_checkpoint_omits_hyperparameters(project):
    run = run_fit(*USER_PROJECT, "train.epochs=1")
    checkpoint = deserialize_checkpoint(run.checkpoints[0], run.job)["lightning"]
    assert "state_dict" in checkpoint
    assert not checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}


def test_unpicklable_state_is_reported_once_and_training_continues(project):
    with (project / "stateful.py").open("a") as code:
        code.write("\nModule.on_save_checkpoint = lambda self, state: state.update(f=lambda: 0)\n")
    run = run_fit(*USER_PROJECT)
    (message,) = [event.message for event in run.events if isinstance(event, MessageEvent)]
    assert (run.result.status, run.checkpoints) == ("finished", [])
    assert "cannot be pickled" in message
