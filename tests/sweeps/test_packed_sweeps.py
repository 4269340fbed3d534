"""End-to-end sweeps with packs, in the driver process and on Ray."""

import errno
import json
import os
import signal
import sys

import pytest

import orchestrator
from orchestrator.tracking import tracker
from support.commands import read_until, run_cli_json, start_cli, wait_until
from support.fitting import run_fit
from support.processes import ProcessTracker
from support.stores import find_child_runs, get_metric_curve, open_mlflow_client, parse_run_id

SMALL_RUN = ("model.hidden=[16]", "train.epochs=9", "compute.device=cpu")
LR_SEARCH = ("optim.lr=tag(log,interval(1e-5,1e-1))", "sweep.sampler=random")


@pytest.mark.parametrize("address", ["null", pytest.param("local", marks=pytest.mark.ray)])
def test_pack_members_are_tracked_as_ordinary_trials(address):
    packing = "sweep.trials=36", "sweep.pack=18", f"compute.address={address}"
    result = run_cli_json("sweep", *SMALL_RUN, *LR_SEARCH, *packing)
    trials, best, client = result["trials"], result["best"], open_mlflow_client()
    assert [trial["number"] for trial in trials] == list(range(1, 37))
    assert {trial["epochs"] for trial in trials if trial["status"] == "pruned"} == {1, 3}
    assert 2 <= sum(trial["status"] == "finished" for trial in trials) <= 8
    runs = {run.info.run_id: run for run in find_child_runs(client, result["run_id"])}
    for trial in trials:
        run = runs[trial["run_id"]]
        assert (run.info.status, run.data.tags["run.pack"]) == ("FINISHED", "18")
        assert float(run.data.params["optim.lr"]) == trial["params"]["optim.lr"]
        assert len(get_metric_curve(client, trial["run_id"], "val_acc")) == trial["epochs"]
        assert len(client.list_artifacts(trial["run_id"], "bundle")) == 3
    single_run = run_fit(*SMALL_RUN, f"optim.lr={best['params']['optim.lr']}")
    losses = [loss for _, loss in get_metric_curve(client, best["run_id"], "val_loss")]
    assert losses == pytest.approx(single_run.get_curve("val_loss"), rel=1e-2)
    assert orchestrator.runs(result["run_id"]).to_json() == result


@pytest.mark.ray
def test_lost_worker_fails_whole_pack_without_retries_and_sigint_saves_next_pack():
    processes = ProcessTracker()
    overrides = (*SMALL_RUN, "train.epochs=100000", "seed=range(0,6)", "sweep.pack=3")
    overrides += ("sweep.parallel=3", "compute.address=local", "compute.retries=0")

    def count_validated_trials():
        runs = find_child_runs(open_mlflow_client(), run_id)
        return sum("val_acc" in run.data.metrics for run in runs)

    with start_cli("sweep", *overrides, "--json", env=processes.environment) as driver:
        run_id = parse_run_id(read_until(driver, "http://"))
        wait_until(lambda: count_validated_trials() == 3)
        (worker,) = (
            process
            for process in processes.list_processes()
            if process.cmdline()[0].startswith("ray::TrainingWorker")
        )
        worker.kill()
        wait_until(lambda: count_validated_trials() == 6)
        os.killpg(driver.pid, signal.SIGINT)
        trials = json.loads(driver.communicate()[0])["trials"]
    assert [trial["status"] for trial in trials] == ["failed"] * 3 + ["interrupted"] * 3
    assert all(trial["model"] for trial in trials[3:])


def test_long_sweep_runs_in_process_without_ray_and_stops_at_target(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    overrides = [*SMALL_RUN, *LR_SEARCH, "sweep.trials=5000", "sweep.pack=8", "sweep.stop_at=0.9"]
    result = orchestrator.sweep([*overrides, "train.epochs=100"], quiet=True)
    assert (result.status, result.reason) == ("finished", "a trial reached sweep.stop_at")
    assert (result.best.status, len(result.trials)) == ("finished", 8)
    assert result.best.epochs < 10
    assert result.metrics["val_acc"] >= 0.9
    assert "test_acc" in result.metrics


def test_bundle_write_error_fails_run_and_sweep(monkeypatch):
    def raise_disk_full(directory, files):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tracker, "write_directory_atomically", raise_disk_full)
    search = [*LR_SEARCH, "sweep.trials=600", "sweep.pack=6"]
    for command, overrides in ((orchestrator.train, []), (orchestrator.sweep, search)):
        result, client = command([*SMALL_RUN, *overrides], quiet=True), open_mlflow_client()
        assert result.status == "failed"
        assert "No space left on device" in result.reason
        runs = [client.get_run(result.run_id), *find_child_runs(client, result.run_id)]
        assert {run.info.status for run in runs} == {"FAILED"}
    assert len(result.trials) < 30
    assert {trial.status for trial in result.trials} == {"failed"}
