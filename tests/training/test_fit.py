"""`fit` trains, stops and reports as the settings request."""

import math
import os
import shutil

import pytest
import torch

from orchestrator.errors import ConfigError
from orchestrator.inference.model import Model
from orchestrator.protocol import TrainingStartedEvent, ValidationEvent
from orchestrator.training.preflight import build_components
from support.fitting import build_job, run_fit

SHORT_RUN = ("experiment=digits", "train.epochs=3")


@pytest.mark.parametrize(
    "settings",
    [
        "optim=sgd optim.lr=0.1",
        "optim=nesterov optim.lr=0.03",
        "optim=adam",
        "optim=adamw optim.schedule=one_cycle optim.lr=0.01",
        "optim=rmsprop optim.schedule=step",
        "optim=adadelta optim.lr=1",
        "optim=muon optim.lr=0.01",
        "model=whitened model.channels=[16,32] optim=muon optim.lr=0.01",
        "model=cnn",
        "model=cnn compute.precision=bf16 train.clip_norm=1 train.label_smoothing=0.1",
    ],
)
def test_optimizer_and_model_reach_accuracy_threshold(settings):
    outcome = run_fit(*SHORT_RUN, *settings.split()).result
    assert outcome.status == "finished", outcome.traceback
    assert outcome.best.metrics["val_acc"] > 0.8


def test_equal_seeds_give_identical_results():
    stochastic = (*SHORT_RUN, "model=cnn", "model.dropout=0.3", "data.augment.rotation=10")
    first, repeated, other = (run_fit(*stochastic, f"seed={seed}") for seed in (0, 0, 1))
    assert first.result.bundle == repeated.result.bundle
    losses = first.get_curve("train_loss")
    assert repeated.get_curve("train_loss") == losses != other.get_curve("train_loss")


def test_bundle_has_weights_of_best_epoch(tmp_path):
    run = run_fit("experiment=digits", "optim.lr=0.1", "train.monitor=val_loss", "train.patience=3")
    losses = run.get_curve("val_loss")
    assert run.result.best.epoch == losses.index(min(losses)) + 1 == len(losses) - 3
    saved = Model(run.save(tmp_path / "bundle")).score(*run.job.data.load_arrays("val"))
    assert saved.loss == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "metric", "is_reached"),
    [
        ("train.stop_at_accuracy=0.93", "val_acc", lambda value: value >= 0.93),
        ("train.stop_at_loss=0.3", "val_loss", lambda value: value <= 0.3),
        ("train.stop_at_train_loss=0.3", "train_loss", lambda value: value <= 0.3),
    ],
)
def test_training_stops_at_first_epoch_that_reaches_target(setting, metric, is_reached):
    run = run_fit("experiment=digits", setting)
    *before, last = run.get_curve(metric)
    assert is_reached(last)
    assert before
    assert not any(map(is_reached, before))
    assert run.result.status == "finished"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("train.steps=100", list(range(10, 101, 10))),
        ("train.steps=25 train.reports=2", [12, 24, 25]),
        ("train.steps=3", [1, 2, 3]),
        ("train.steps=9 train.reports=2 train.accumulate=3", [4, 8, 9]),
    ],
)
def test_step_limited_run_validates_at_expected_steps(settings, expected):
    run = run_fit("experiment=digits", *settings.split())
    assert [validation.step for validation in run.validations] == expected


def test_gradient_accumulation_matches_larger_batch():
    settings = ("optim=sgd", "train.epochs=1", "data.train_limit=1024")
    full_batch = run_fit(*settings, "data.batch_size=64")
    accumulated = run_fit(*settings, "data.batch_size=32", "train.accumulate=2")
    torch.testing.assert_close(accumulated.weights, full_batch.weights)


@pytest.mark.parametrize(
    "settings",
    [
        "optim=adamw optim.schedule=one_cycle model.dropout=0.2",
        "model=cnn compute.precision=bf16 data.augment.mixup=0.2",
        "optim=adam optim.beta2=0.9 optim.eps=1e-4 train.clip_norm=0.5 train.accumulate=3",
        "optim=muon optim.decay_biases=false",
        "optim=nesterov optim.warmup=0.2 train.steps=300 train.reports=2 data.batch_size=8",
    ],
)
def test_builtin_step_is_bitwise_identical_to_lightning_step(settings):
    builtin = run_fit(*SHORT_RUN, *settings.split())
    callback = "callbacks.idle._target_=pytorch_lightning.Callback"
    by_lightning = run_fit(*SHORT_RUN, *settings.split(), callback)
    assert [(v.step, v.epoch, v.metrics) for v in builtin.validations] == [
        (v.step, v.epoch, v.metrics) for v in by_lightning.validations
    ]
    torch.testing.assert_close(builtin.weights, by_lightning.weights, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["rmsprop optim.beta2=0.9", "adadelta optim.eps=1e-4"])
def test_unfused_update_rules_match_torch_optimizers(optimizer):
    settings = (
        *SHORT_RUN,
        *f"optim={optimizer} optim.momentum=0.5 optim.weight_decay=0.01".split(),
    )
    by_torch = run_fit(*settings, "callbacks.idle._target_=pytorch_lightning.Callback")
    torch.testing.assert_close(run_fit(*settings).weights, by_torch.weights, rtol=0, atol=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_network_matches_eager_weights():
    settings = ("optim=sgd", "train.epochs=1", "data.train_limit=512", "model.hidden=[8]")
    compiled = run_fit(*settings, "compute.compile=true")
    assert compiled.events[0].step == "compiled"
    torch.testing.assert_close(compiled.weights, run_fit(*settings).weights)


def test_clip_norm_bounds_update_size():
    one_step = ("optim=sgd", "train.steps=1")
    start = run_fit(*one_step, "optim.lr=1e-30").weights
    end = run_fit(*one_step, "optim.lr=1", "train.clip_norm=0.01").weights
    update_norm = torch.cat([(end[name] - start[name]).flatten() for name in start]).norm()
    assert update_norm.item() == pytest.approx(0.01, rel=1e-3)


def test_weight_decay_reduces_weight_norm():
    plain, decayed = (run_fit(*SHORT_RUN, f"optim.weight_decay={decay}") for decay in (0, 0.05))
    assert decayed.weights["1.weight"].norm() < plain.weights["1.weight"].norm() * 0.8


def test_upweighted_class_is_predicted_most(tmp_path):
    run = run_fit("train.steps=10", "train.reports=1", "train.class_weights={8:50}")
    evaluation = Model(run.save(tmp_path / "bundle")).score(*run.job.data.load_arrays("val"))
    assert evaluation.confusion.sum(0).argmax() == 8


def test_cosine_schedule_sets_reported_learning_rate():
    rates = [v.rates["lr"] for v in run_fit("train.epochs=4", "optim.schedule=cosine").validations]
    assert rates == sorted(rates, reverse=True)
    assert rates[1] == pytest.approx(0.0005, rel=0.05)


def test_pruned_run_keeps_best_weights():
    run = run_fit(
        *SHORT_RUN, on_event=lambda event: "pruned" if isinstance(event, ValidationEvent) else None
    )
    assert (run.result.status, len(run.validations)) == ("pruned", 1)
    assert run.weights


def test_failed_run_keeps_best_weights():
    def fail_in_second_epoch(event):
        if isinstance(event, ValidationEvent) and event.epoch == 2:
            raise RuntimeError("boom")

    run = run_fit(*SHORT_RUN, on_event=fail_in_second_epoch)
    assert (run.result.status, run.result.reason) == ("failed", "RuntimeError: boom")
    assert run.weights


@pytest.mark.parametrize("settings", ["optim=sgd optim.lr=1e6", "optim=adam optim.lr=3"])
def test_diverged_run_stops_with_learning_rate_hint(settings):
    run = run_fit("train.epochs=100", *settings.split())
    assert run.result.status == "diverged"
    assert "Lower optim.lr" in run.result.reason
    assert len(run.validations) < 50


def test_fit_restores_lightning_seed_variables(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    run_fit("train.steps=1")
    assert (os.environ["PL_GLOBAL_SEED"], os.environ.get("PL_SEED_WORKERS")) == ("7", None)


def test_slow_run_is_not_marked_diverged():
    run = run_fit("optim=sgd", "optim.lr=1e-6", "train.epochs=15")
    assert run.get_curve("val_loss")[-1] == pytest.approx(math.log(10), abs=0.05)
    assert run.result.status == "finished"


def test_small_network_uses_one_thread_and_fp32():
    started = run_fit("train.steps=1", "compute.device=cpu").events[0]
    assert started == TrainingStartedEvent(
        "cpu", "32", 1, 64 * 128 + 128 + 128 * 64 + 64 + 64 * 10 + 10
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("model.output=sigmoid", "needs two classes"),
        ("model=cnn model.channels=[4,4,4,4]", "is empty after convolution"),
        ("model.hidden=[100000,100000]", "the limit is"),
        ("train.class_weights={cat:2}", "not a class"),
    ],
)
def test_build_components_rejects_settings_incompatible_with_data(settings, expected):
    job = build_job(*settings.split())
    with pytest.raises(ConfigError, match=expected):
        build_components(job.spec, job.data.manifest)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_gpu_run_is_deterministic_and_bundle_runs_on_cpu(precision, tmp_path):
    settings = (*SHORT_RUN, "model=cnn", "data.augment.shift=1", f"compute.precision={precision}")
    settings += ("compute.device=cuda",)
    run = run_fit(*settings)
    assert run.events[0].device == "cuda"
    assert run.get_curve("val_loss") == run_fit(*settings).get_curve("val_loss")
    on_cpu = Model(run.save(tmp_path / "bundle"), "cpu").score(*run.job.data.load_arrays("val"))
    assert on_cpu.loss == pytest.approx(run.result.best.metrics["val_loss"], rel=1e-2)
