"""A user's `nn.Module` is checked, trained, saved with its code, and loaded only if trusted."""

import json
import shutil

import numpy as np
import pytest

import orchestrator
from orchestrator.errors import BundleError, ConfigError
from support.commands import run_cli, run_cli_json
from support.fitting import run_fit
from support.stores import open_mlflow_client

pytestmark = pytest.mark.usefixtures("project")
NET = ("model._target_=nets.Net", "train.epochs=2")
IMAGES = np.random.default_rng(0).integers(0, 17, (4, 8, 8))


def test_network_receives_data_sizes_and_only_its_arguments():
    result = run_cli_json("train", "experiment=digits", *NET, "model.width=50", "model.target=x")
    assert result["metrics"]["test_acc"] > 0.8
    params = open_mlflow_client().get_run(result["run_id"]).data.params
    assert {key: value for key, value in params.items() if key.startswith("model.")} == {
        "model._target_": "nets.Net",
        "model.width": "50",
        "model.target": "x",
    }
    assert orchestrator.load(result["run_id"]).network.hidden.weight.shape == (50, 64)


def test_batch_norm_network_skips_last_batch_of_one_sample():
    run = run_fit(
        "model._target_=nets.build_batch_norm_network", "data.train_limit=65", "train.epochs=2"
    )
    assert (run.result.status, run.validations[-1].step) == ("finished", 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "nets.Net model.widht=3",
            "model.widht is not an argument of nets.Net. Did you mean width",
        ),
        ("nets.build_linear", "nets.build_linear needs output_size. Set model.output_size."),
        ("nets.Nett", "nets has no Nett. Did you mean Net?"),
        ("net.Net", "there is no module net in"),
        ("parts.activaton.f", "Did you mean activation?"),
        ("parts.activation", "is not a class or a function"),
        ("Net", "such as mine.Net"),
        ("nets.Broken", "raised ValueError at nets.py:"),
        ("nets.build_linear model.output_size=7", "shape (3, 7); expected one logit per class"),
        (
            "nets.build_linear model.output_size=10 model.input_size=5",
            "Given a batch of shape (3, 1, 8, 8)",
        ),
        ("nets.build_linear model.output_size=10 model.softmax=true", "Remove its softmax"),
        ("nets.Net train.monitor=val_f1", "not a metric of this run"),
        ("nets.Net data._target_=regression.Line", "need your own LightningModule"),
        ("collections.Counter", "must return a torch.nn.Module"),
        ("nets.Net model.width=1000000000000", "does not fit in memory"),
    ],
)
def test_invalid_network_raises_config_error_in_preflight(settings, expected):
    with pytest.raises(ConfigError) as error:
        orchestrator.train(f"model._target_={settings}", quiet=True)
    assert expected in str(error.value)


def test_out_of_memory_error_names_batch_size_setting():
    outcome = run_fit("model._target_=nets.RunsOutOfMemory").result
    assert outcome.status == "failed"
    assert "Out of memory. Lower data.batch_size from 64" in outcome.reason


def test_bundle_uses_code_snapshot_when_source_changes_or_is_absent(project, tmp_path, monkeypatch):
    result = orchestrator.train(NET, quiet=True)
    before = orchestrator.load(result).predict(IMAGES)
    (project / "parts/activation.py").write_text("def activate(values):\n    return -values\n")
    changed = orchestrator.train(NET, quiet=True)
    assert orchestrator.load(changed).predict(IMAGES) != before
    assert orchestrator.load(result).predict(IMAGES) == before
    for directory in (project, tmp_path):
        evaluation = run_cli_json("evaluate", result.run_id, cwd=directory)
        assert evaluation["loss"] == pytest.approx(result.metrics["test_loss"])


def test_external_bundle_runs_code_only_with_trust(project, tmp_path):
    marker = tmp_path / "imported"
    with (project / "nets.py").open("a") as source:
        source.write(f"\nopen({str(marker)!r}, 'w').close()\n")
    bundle = run_fit(*NET).save(tmp_path / "external")
    marker.unlink()
    assert "add --trust" in run_cli("evaluate", bundle, status=2).stderr
    assert not marker.exists()
    shutil.rmtree(project / "parts")
    assert run_cli_json("evaluate", bundle, "--trust")["accuracy"] > 0.5


@pytest.mark.parametrize(
    "model",
    [
        {"_target_": "pathlib.Path.touch", "_args_": ["ran"]},
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "nets.Broken"}]},
        {"_target_": "torch.nn.modules.module.torch.load", "f": "weights.pkl"},
        {"_target_": "timm.create_model", "model_name": "hf-hub:someone/net"},
        {"_target_": "timm.create_model", "_args_": ["resnet18", True]},
    ],
)
def test_unlisted_target_in_bundle_metadata_requires_trust(model, tmp_path):
    bundle = run_fit("train.steps=1").save(tmp_path / "bundle")
    metadata = json.loads((bundle / "bundle.json").read_text())
    (bundle / "bundle.json").write_text(json.dumps(metadata | {"model": model}))
    with pytest.raises(BundleError, match="trust"):
        orchestrator.load(bundle)


def test_allowlisted_layers_load_without_trust(tmp_path):
    layers = "[{_target_:torch.nn.Flatten},{_target_:torch.nn.Linear,out_features:10}]"
    run = run_fit("model._target_=torch.nn.Sequential", f"model._args_={layers}", "train.epochs=1")
    assert len(orchestrator.load(run.save(tmp_path / "bundle")).predict(IMAGES)) == 4


def test_secret_argument_is_not_printed_or_stored(fresh_home):
    process = run_cli("train", *NET, "model.api_key=hunter2hunter2")
    assert "hunter2" not in process.stderr
    files = [file for file in fresh_home.rglob("*") if file.is_file()]
    assert not [file for file in files if b"hunter2" in file.read_bytes()]


def test_callback_can_monitor_builtin_metrics():
    early_stopping = (
        "_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_loss,min_delta:9"
    )
    run = run_fit(f"callbacks.stop={{{early_stopping},patience:2}}")
    assert (run.result.status, len(run.validations)) == ("finished", 3)
