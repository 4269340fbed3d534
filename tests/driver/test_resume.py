"""`resume` produces the same MLflow records as an uninterrupted command."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import uuid

import pytest
from testbed.mlflow_snapshot import diff_snapshots, snapshot_experiment

import orchestrator
from orchestrator.tracking import names, replica
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.exporter_client import ExporterClient
from orchestrator.tracking.mlflow.store import TrackingStore
from support.commands import read_until, run_cli, run_cli_json, start_cli, wait_until
from support.stores import get_metric_curve, open_mlflow_client, parse_run_id

RUN = ["train.epochs=6", "data.train_limit=200", "model.dropout=0.2", "checkpoint.every_epochs=1"]
RUN += ["name=digits"]
SWEEP = [*RUN, "optim.lr=tag(log,interval(1e-4,1e-1))", "sweep.trials=16", "sweep.pack=auto"]
SWEEP += ["sweep.grace=1", "sweep.reduction=2", "compute.device=cpu"]
USER_MODULE = ["model._target_=stateful.Module", "data._target_=stateful.Data"]
ENDLESS = ["train.epochs=100000", "checkpoint.every_epochs=100000"]


def run_in_new_experiment(command, overrides):
    """Call `command` with `overrides`, and return its result and its experiment's name."""
    experiment = uuid.uuid4().hex
    return command([*overrides, f"tracking.experiment={experiment}"]), experiment


def take_snapshot(experiment):
    return snapshot_experiment(TrackingStore.from_uri(None).uri, experiment)


def replace_in_file(path, old, new):
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


@pytest.fixture(scope="module")
def reference_snapshot():
    """Return the MLflow records of `RUN` without any interruption."""
    return take_snapshot(run_in_new_experiment(orchestrator.train, RUN)[1])


def test_run_resumes_after_crash_and_corrupt_checkpoint(
    reference_snapshot, crash_after, common_home, capsys
):
    crash_after(7)
    run, experiment = run_in_new_experiment(orchestrator.train, RUN)
    assert orchestrator.runs(run.key).status == "interrupted"
    _, latest = sorted(common_home.glob(f"runs/{run.key}/checkpoints/0/*"))
    latest.write_bytes(latest.read_bytes()[:-9])
    resumed = orchestrator.resume(run.key[:8])
    assert re.search("is damaged.*Resuming after", capsys.readouterr().err, re.S)
    assert (resumed.run_id, resumed.status, resumed.epochs) == (run.key, "finished", 6)
    assert not diff_snapshots(take_snapshot(experiment), reference_snapshot)
    assert orchestrator.resume(run).metrics == resumed.metrics
    assert "finished already" in capsys.readouterr().err


def test_finished_run_extends_with_saved_settings_and_new_checkpoint_path(
    reference_snapshot, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("RATE", "0.2")
    dropout = "model.dropout='${oc.decode:${oc.env:RATE}}'"
    run, experiment = run_in_new_experiment(orchestrator.train, [*RUN, dropout, "train.epochs=2"])
    monkeypatch.setenv("RATE", "0.7")
    other_store = f"tracking.uri=sqlite:///{tmp_path}/other.db"
    with pytest.raises(orchestrator.InputError, match="nowhere"):
        orchestrator.resume(run, ["train.epochs=6", "data.path=nowhere", other_store])
    extended = orchestrator.resume(run, ["train.epochs=6", f"checkpoint.path={tmp_path}"])
    assert "Resuming after step 8" in capsys.readouterr().err
    differences = diff_snapshots(take_snapshot(experiment), reference_snapshot)
    assert all(line.split(": ")[1].startswith(("best_", "test_")) for line in differences)
    assert extended.metrics["test_loss"] == reference_snapshot["digits: test_loss"][0][1]
    assert orchestrator.runs(run.run_id).metrics == extended.metrics


def test_sweep_matches_reference_after_repeated_crashes(crash_after):
    reference, reference_experiment = run_in_new_experiment(orchestrator.sweep, SWEEP)
    assert {trial.status for trial in reference.trials} == {"finished", "pruned"}
    rng = random.Random(0)
    crash_after(40)
    sweep, experiment = run_in_new_experiment(orchestrator.sweep, SWEEP)
    resume_count = 0
    while sweep.status != "finished":
        crash_after(rng.randrange(20, 70))
        sweep = orchestrator.resume(sweep)
        resume_count += 1
    assert resume_count >= 3
    assert not diff_snapshots(take_snapshot(experiment), take_snapshot(reference_experiment))
    masked_ids = {"run_id": 0, "key": 0, "model": 0}
    expected = [trial.to_json() | masked_ids for trial in reference.trials]
    assert [trial.to_json() | masked_ids for trial in sweep.trials] == expected


def test_grid_extends_with_new_points_after_config_files_are_deleted(tmp_path):
    config_dir = tmp_path / "conf"
    (config_dir / "experiment").mkdir(parents=True)
    (config_dir / "experiment/grid.yaml").write_text(
        "# @package _global_\ntrain: {epochs: 1}\n"
        "sweep: {trials: 3, sampler: grid, space: {optim: 'sgd,adam', seed: 'range(3)'}}"
    )
    sweep = orchestrator.sweep(["experiment=grid"], config_dir=config_dir)
    shutil.rmtree(config_dir)
    extended = orchestrator.resume(sweep, ["sweep.trials=6"])
    assert [t.run_id for t in extended.trials[:3]] == [t.run_id for t in sweep.trials]
    assert len({str(trial.params) for trial in extended.trials}) == len(extended.trials) == 6
    assert {trial.epochs for trial in orchestrator.runs(extended.run_id).trials} == {1}
    for run, override, expected in [
        (sweep, "sweep.trials=5", "sweep.trials=5 must be at least 6"),
        (sweep, "train.epochs=9", "cannot change train.epochs"),
        (sweep.trials[0], "sweep.trials=9", f"Resume its sweep: .* {sweep.run_id[:8]}"),
    ]:
        with pytest.raises(orchestrator.InputError, match=expected):
            orchestrator.resume(run, [override])


def test_resume_rejects_changed_data_and_accepts_moved_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    csv_text = "x,y\n" + "".join(f"{index / 7},{index % 2}\n" for index in range(60))
    (tmp_path / "a.csv").write_text(csv_text)
    run = orchestrator.train(["data=table", "data.path=a.csv", "data.target=y", "train.epochs=1"])
    (tmp_path / "a.csv").write_text(csv_text.replace("1.0,", "1.5,"))
    (other_directory := tmp_path / "other").mkdir()
    (other_directory / "b.csv").write_text(csv_text)
    monkeypatch.chdir(other_directory)
    for override, expected in [
        ("train.epochs=2", r"a\.csv has changed"),
        ("optim.lr=1", "cannot change optim.lr"),
        ("train.epoch=2", "Did you mean train.epochs"),
        ("train.epochs=2,3", "several values"),
    ]:
        with pytest.raises(orchestrator.InputError, match=expected):
            orchestrator.resume(run, [override])
    assert open_mlflow_client().get_run(run.run_id).info.status == "FINISHED"
    assert orchestrator.resume(run, ["train.epochs=2", "data.path=b.csv"]).epochs == 2


def test_resume_uses_saved_code_unless_new_code_and_requires_secrets_again(project, common_home):
    source_file, secret = project / "stateful.py", "model.api_key=hunter2"
    replace_in_file(source_file, "fails_on_rank=None", "fails_on_rank=0, api_key=''")
    run = orchestrator.train([*USER_MODULE, "train.epochs=3", "checkpoint.every_epochs=1", secret])
    assert run.reason == "ValueError: injected failure"
    replace_in_file(source_file, "fails_on_rank=0", "fails_on_rank=9")
    with pytest.raises(orchestrator.InputError, match=r"model\.api_key held a secret"):
        orchestrator.resume(run)
    assert orchestrator.resume(run, [secret]).reason == run.reason
    assert orchestrator.resume(run, [secret], new_code=True).status == "finished"
    curve = get_metric_curve(open_mlflow_client(), run.run_id, "val_loss")
    assert [step for step, _ in curve] == [3, 7, 11]
    files = [path for path in common_home.glob(f"*/{run.key}/**/*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_run_resumes_on_another_machine_from_s3(
    reference_snapshot, s3, crash_after, tmp_path, monkeypatch
):
    s3.create_bucket(Bucket="lab")
    checkpoint_path = "checkpoint.path=s3://lab/runs"
    crash_after(7)

    def kill_exporter(exporter, timeout_seconds):
        exporter.request_export()
        (run_id,) = wait_until(lambda: list(exporter.run_ids.values()))
        wait_until(lambda: names.CHECKPOINTS_TAG in open_mlflow_client().get_run(run_id).data.tags)
        exporter.kill()

    with monkeypatch.context() as patch:  # a lost machine does not close its MLflow run
        patch.setattr(ExporterClient, "finish", kill_exporter)
        run, experiment = run_in_new_experiment(orchestrator.train, [*RUN, checkpoint_path])
    original_home = os.environ["ORCHESTRATOR_HOME"]
    tracking_uri = f"tracking.uri={TrackingStore.from_uri(None).uri}"
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path))
    with pytest.raises(orchestrator.InputError, match=f"add {checkpoint_path}"):
        orchestrator.resume(run.key, [tracking_uri])
    with pytest.raises(orchestrator.InputError, match="running on another machine"):
        orchestrator.resume(run.key[:8], [checkpoint_path])
    monkeypatch.setattr(replica, "_LIVENESS_TIMEOUT_SECONDS", 0)
    assert orchestrator.resume(run.key[:8], [checkpoint_path]).status == "finished"
    assert not diff_snapshots(take_snapshot(experiment), reference_snapshot)

    monkeypatch.setenv("ORCHESTRATOR_HOME", original_home)
    monkeypatch.setattr(names, "HEARTBEAT_TIMEOUT_SECONDS", 0)
    with monkeypatch.context() as patch:  # simulate a machine that has the store but no journal
        patch.setattr(Journal, "list_pending", list)
        assert orchestrator.runs(run.key).status == "interrupted"
        assert orchestrator.sync().closed == [run.key]
    assert open_mlflow_client().get_run(run.key).info.status == "KILLED"

    open_mlflow_client().set_terminated(run.key)
    orchestrator.sync()  # the original machine is back, and must not export its stale journal
    assert open_mlflow_client().get_run(run.key).info.status == "FINISHED"
    assert not Journal(run.key).pending_path.exists()


def test_resume_continues_failed_and_timed_out_trials(project):
    source_file = project / "stateful.py"
    replace_in_file(source_file, "fails_on_rank=None", "fails_on_rank=0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "ray", None)
        sweep = orchestrator.sweep([*USER_MODULE, "train.epochs=2", "seed=1,2"])
        assert sweep.status == "failed"
        replace_in_file(source_file, "fails_on_rank=0", "fails_on_rank=9")
        orchestrator.resume(sweep, ["sweep.max_minutes=0.0000001"], new_code=True)
        sweep = orchestrator.resume(sweep, ["sweep.max_minutes=null"])
    stored_sweep = orchestrator.runs(sweep.run_id)
    assert [(t.status, t.epochs) for t in stored_sweep.trials] == [("finished", 2)] * 2
    assert stored_sweep.metrics == sweep.best.metrics


def test_missing_checkpoint_bucket_is_rejected_before_training(s3):
    with pytest.raises(orchestrator.InputError, match="bucket does not exist"):
        orchestrator.train([*RUN, "checkpoint.path=s3://none/runs"])


def test_sigterm_to_process_group_saves_checkpoint_with_dataloader_workers(project, common_home):
    with start_cli("train", *USER_MODULE, "data.workers=1", *ENDLESS) as process:
        run_id = parse_run_id(read_until(process, "http://"))
        read_until(process, "epoch 2 ")
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
    assert process.returncode == 130
    assert list(common_home.glob(f"runs/{run_id}/checkpoints/0/*"))


def test_sigint_saves_checkpoint_and_resume_rejects_running_run():
    with start_cli("train", *ENDLESS) as process:
        run_id = parse_run_id(read_until(process, "http://"))
        read_until(process, "epoch 2 ")
        assert "still running" in run_cli("resume", run_id[:8], status=2).stderr
        os.killpg(process.pid, signal.SIGINT)
        assert f"orchestrator resume {run_id[:8]}" in process.communicate()[1]
    epoch_count = run_cli_json("runs", run_id)["epochs"]
    with start_cli("resume", run_id) as process:
        assert read_until(process, "epoch ").startswith(f"epoch {epoch_count + 1} ")
        process.terminate()
        process.communicate()
    assert process.returncode == 130


FULL_DISK_SCRIPT = """
import pathlib, subprocess, sys
import orchestrator
from orchestrator.driver.checkpoints import CheckpointManager

filler_path, original_save = pathlib.Path(sys.argv[1], "filler"), CheckpointManager.save

def save_and_fill_disk(manager, pack_id, content):
    original_save(manager, pack_id, content)
    manager.wait_for_writes()
    subprocess.run(["dd", "if=/dev/zero", f"of={filler_path}"], capture_output=True)
    CheckpointManager.save = original_save

CheckpointManager.save = save_and_fill_disk
run = orchestrator.train(sys.argv[2:])
filler_path.unlink()
print(run.status, run.reason, "|", orchestrator.resume(run).metrics["test_loss"])
"""


@pytest.mark.skipif(os.getuid() != 0 or sys.platform != "linux", reason="needs root to mount tmpfs")
def test_full_disk_fails_run_and_keeps_last_valid_checkpoint(reference_snapshot, tmp_path):
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']
    script = [sys.executable, "-c", FULL_DISK_SCRIPT, tmp_path, *RUN, "data.batch_size=64"]
    environment = os.environ | {
        "ORCHESTRATOR_HOME": str(tmp_path),
        "MLFLOW_TRACKING_URI": TrackingStore.from_uri(None).uri,
    }
    process = subprocess.run(
        [*mount, tmp_path, *script], env=environment, capture_output=True, text=True
    )
    assert process.stdout.startswith("failed Cannot write"), process.stderr
    assert "No space left on device. Free some space." in process.stdout
    assert "Resuming after step" in process.stderr
    test_loss = float(process.stdout.partition("|")[2])
    assert test_loss == reference_snapshot["digits: test_loss"][0][1]
