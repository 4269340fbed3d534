"""A user's Lightning project trains, tests and sweeps unchanged."""

import sys
from functools import partial

import pytest
import torch

import orchestrator
from orchestrator.errors import BundleError, ConfigError
from support.commands import run_cli_json
from support.stores import get_metric_curve, open_mlflow_client

pytestmark = pytest.mark.usefixtures("project")
AUTOENCODER = ["model._target_=autoencoder.Autoencoder", "train.epochs=3"]


def train_regression(*overrides):
    return orchestrator.train(["experiment=line", *overrides], config_dir="configs")


def get_logged_steps(result, name):
    return [step for step, _ in get_metric_curve(open_mlflow_client(), result.run_id, name)]


def test_regression_matches_stock_lightning(project, monkeypatch):
    result = train_regression("callbacks.steps={_target_:regression.StepCountWriter,file:steps}")
    assert (result.status, result.epochs) == ("finished", 6), result.reason
    assert (project / "steps").read_text() == "60"

    monkeypatch.syspath_prepend(project)
    import lightning
    import regression

    del sys.modules["regression"]
    lightning.seed_everything(0)
    stock_module = regression.Regression(torch.nn.Linear(3, 1), partial(torch.optim.SGD, lr=0.05))
    logger = lightning.pytorch.loggers.logger.DummyLogger()
    trainer = lightning.Trainer(max_epochs=6, logger=logger, enable_checkpointing=False)
    trainer.fit(stock_module, regression.Line())
    torch.testing.assert_close(
        orchestrator.load(result).network.state_dict(), stock_module.state_dict()
    )
    assert result.metrics["test_mse"] == trainer.test(stock_module, regression.Line())[0]["mse"]

    for name in ("train/loss", "val/loss", "val/fit ___", "size", "batches_per_second"):
        assert get_logged_steps(result, name) == [9, 19, 29, 39, 49, 59]
    params = open_mlflow_client().get_run(result.run_id).data.params
    assert params["model.optimizer.lr"] == "0.05"
    assert not [key for key in params if key.startswith("optim")]
    with pytest.raises(BundleError, match="your own loaders"):
        orchestrator.load(result).predict([[1, 2, 3]])


def test_monitored_metric_selects_saved_weights():
    result = train_regression("train.monitor=size", "train.mode=min", "train.patience=2")
    assert (result.epochs, result.reason) == (3, "no better size since epoch 1")
    assert orchestrator.load(result).network.net.weight.norm() == result.metrics["size"]


@pytest.mark.parametrize("validate", ["true", "false"])
def test_step_limit_spans_loader_epochs(validate):
    monitored = "val/loss" if validate == "true" else "size"
    objective = (f"train.monitor={monitored}", "train.mode=max")
    result = train_regression(
        "train.steps=35", "train.reports=3", f"data.validate={validate}", *objective
    )
    assert result.status == "finished", result.reason
    assert get_logged_steps(result, "epoch") == [11, 23, 34]


def test_stock_lightning_callbacks_run(common_home):
    target_prefix = "_target_:lightning.pytorch.callbacks"
    result = train_regression(
        f"callbacks.save={{{target_prefix}.ModelCheckpoint,monitor:val/loss}}",
        f"callbacks.rate={{{target_prefix}.LearningRateMonitor,logging_interval:epoch}}",
        f"callbacks.bar={{{target_prefix}.RichProgressBar}}",
        "callbacks.off=null",
    )
    assert len(get_metric_curve(open_mlflow_client(), result.run_id, "lr-SGD")) == 6
    assert len(list(result.model.parent.rglob("epoch=*.ckpt"))) == 1


def test_missing_metric_fails_and_nonfinite_metric_diverges():
    assert "val/loss" in train_regression("train.monitor=val/mse").reason
    assert train_regression("model.optimizer.lr=1e9").status == "diverged"


def test_autoencoder_trains_on_builtin_data():
    result = orchestrator.train(AUTOENCODER)
    losses = [loss for _, loss in get_metric_curve(open_mlflow_client(), result.run_id, "val_loss")]
    assert losses == sorted(losses, reverse=True)
    assert result.metrics["test_loss"] == pytest.approx(losses[-1], rel=0.2)
    with pytest.raises(BundleError, match="not a classifier"):
        orchestrator.evaluate(result)


def test_module_with_dataloader_hooks_requires_data_own():
    overrides = [
        "model._target_=autoencoder.AutoencoderWithLoaders",
        "model.in_features=5",
        "train.epochs=2",
    ]
    assert orchestrator.train([*overrides, "data=own"]).metrics.keys() == {"train_loss", "val_loss"}
    with pytest.raises(ConfigError, match="Add data=own"):
        orchestrator.train(overrides)


@pytest.mark.parametrize(
    ("command", "settings", "expected"),
    [
        ("train", "optim.lr=0.1", "optim.lr would have no effect"),
        ("sweep", "", "optim.lr would have no effect"),
        ("train", "train.monitor=size", "train.mode=min or max"),
        ("train", "train.monitor=test_loss", "cannot be a test metric"),
        ("train", "data._target_=regression.Line data.size=1", "data.size is not an argument"),
        ("train", "callbacks.x._target_=torch.nn.ReLU", "is not a Lightning Callback"),
    ],
)
def test_invalid_settings_raise_config_error(command, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        getattr(orchestrator, command)([*AUTOENCODER, "model.in_features=64", *settings.split()])


@pytest.mark.ray
def test_sweep_minimizes_custom_metric():
    objective = ("train.monitor=size", "train.mode=min")
    expected_lr = 0.0001  # which has the smaller size and the higher loss
    space = ("experiment=line", "model.optimizer.lr=0.0001,0.05")
    result = run_cli_json("sweep", "--config-dir", "configs", *space, *objective)
    assert result["best"]["params"] == {"model.optimizer.lr": expected_lr}
    assert [trial for trial in result["trials"] if "test_mse" in trial["metrics"]] == [
        result["best"]
    ]
    assert run_cli_json("runs", result["run_id"])["best"]["run_id"] == result["best"]["run_id"]
