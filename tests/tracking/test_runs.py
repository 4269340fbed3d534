"""What `train` stores in MLflow, for each way that a run can end."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

import orchestrator
from orchestrator.training.step.module import StepClassifier
from support.commands import read_until, run_cli, run_cli_json, start_cli, wait_until
from support.processes import ProcessTracker
from support.stores import get_metric_curve, open_mlflow_client, parse_run_id

ENDLESS_TRAIN_COMMAND = ("train", "experiment=digits", "train.epochs=100000", "--json")


def test_run_stores_metrics_config_and_provenance(tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Start", "--allow-empty"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    process = run_cli("train", "experiment=digits", "train.epochs=3", "--json", cwd=tmp_path)
    assert process.stderr.endswith("at that address.\n")  # no library prints anything after that
    result, client = json.loads(process.stdout), open_mlflow_client()
    run_id = result["run_id"]
    run = client.get_run(run_id)
    assert list(tmp_path.iterdir()) == [tmp_path / ".git"]
    assert re.search(r"^epoch 3  val \d+/270 \(\d\d\.\d\d%\)  loss 0\.\d{3}$", process.stderr, re.M)
    assert (result["status"], result["epochs"], run.info.status) == ("finished", 3, "FINISHED")
    assert set(result["metrics"]) == {
        f"{split}_{name}" for split in ("train", "val", "test") for name in ("loss", "acc")
    }
    assert run.data.metrics["test_acc"] == result["metrics"]["test_acc"]
    for name in ("train_loss", "train_acc", "val_loss", "val_acc", "samples_per_second"):
        assert [step for step, _ in get_metric_curve(client, run_id, name)] == [1, 2, 3]
    assert (run.data.params["optim.lr"], run.data.params["model.hidden"]) == ("0.003", "[128]")
    assert run.data.tags["command"] == "orchestrator train experiment=digits train.epochs=3"
    assert run.data.tags["mlflow.source.git.commit"] == commit
    assert {"version.torch", "data.fingerprint"} <= run.data.tags.keys()
    config = Path(client.download_artifacts(run_id, "config.yaml", str(tmp_path)))
    assert yaml.safe_load(config.read_text())["train"]["epochs"] == 3
    assert len(client.list_artifacts(run_id, "bundle")) == 3

    assert run_cli_json("runs", run_id[:8]) == result
    assert run_id[:8] in run_cli("runs").stdout


def test_exception_fails_run_and_stores_traceback(monkeypatch):
    monkeypatch.setattr(StepClassifier, "forward", lambda self, features: 1 / 0)
    result = orchestrator.train(["experiment=digits"], quiet=True)
    assert (result.status, result.reason) == ("failed", "ZeroDivisionError: division by zero")
    assert open_mlflow_client().get_run(result.run_id).info.status == "FAILED"
    artifacts = open_mlflow_client().list_artifacts(result.run_id)
    assert "traceback.txt" in [file.path for file in artifacts]


def test_diverged_run_exits_with_status_1():
    result = run_cli_json("train", "optim=sgd", "optim.lr=1e6", status=1)
    assert result["status"] == orchestrator.runs(result["run_id"]).status == "diverged"
    assert "test_acc" not in result["metrics"]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"]
)
def test_interrupted_run_reports_status_and_keeps_best_weights(signal_number):
    with start_cli(*ENDLESS_TRAIN_COMMAND) as command:
        read_until(command, "epoch 2 ")
        os.killpg(command.pid, signal_number)
        stdout, stderr = command.communicate()
    result = json.loads(stdout)
    assert (command.returncode, result["status"]) == (130, "interrupted")
    assert "Traceback" not in stderr
    assert open_mlflow_client().get_run(result["run_id"]).info.status == "KILLED"
    curve = get_metric_curve(open_mlflow_client(), result["run_id"], "val_acc")
    assert len(curve) == result["epochs"]
    assert len(orchestrator.load(result["run_id"]).classes) == 10


def test_killed_run_keeps_curve_and_is_closed():
    processes = ProcessTracker()
    with start_cli(*ENDLESS_TRAIN_COMMAND, env=processes.environment) as command:
        run_id = parse_run_id(read_until(command, "http://"))
        for _ in range(5):
            read_until(command, "epoch ")
        command.kill()
        wait_until(lambda: not processes.list_processes())
    assert open_mlflow_client().get_run(run_id).info.status == "KILLED"
    assert len(get_metric_curve(open_mlflow_client(), run_id, "val_acc")) >= 5


def test_concurrent_commands_on_new_store_export_everything(fresh_home):
    commands = [start_cli("train", "train.epochs=4", f"seed={seed}", "--json") for seed in range(4)]
    run_ids = [json.loads(command.communicate()[0])["run_id"] for command in commands]
    assert sorted(run.run_id for run in orchestrator.runs()) == sorted(run_ids)
    for run_id in run_ids:
        assert open_mlflow_client().get_run(run_id).info.status == "FINISHED"
        assert len(get_metric_curve(open_mlflow_client(), run_id, "val_acc")) == 4
    assert not list(fresh_home.glob("journals/*/pending.json"))


@pytest.mark.parametrize("prefix", ["ffffffffffff", "' OR '1'='1", "%"])
def test_unknown_id_raises(prefix):
    with pytest.raises(orchestrator.InputError, match="No run's id starts with"):
        orchestrator.runs(prefix)
