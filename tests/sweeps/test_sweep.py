"""End-to-end sweeps on a private Ray instance."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

import orchestrator
from orchestrator.storage.local import get_home_directory
from support.commands import CLI_COMMAND, read_until, run_cli, run_cli_json, start_cli, wait_until
from support.fitting import run_fit
from support.processes import ProcessTracker
from support.stores import find_child_runs, get_metric_curve, open_mlflow_client, parse_run_id

pytestmark = pytest.mark.ray
ON_RAY = "compute.address=local"
ENDLESS_SWEEP = ("sweep", "train.epochs=100000", "seed=1,2,3", "compute.device=cpu", "--json")


def count_validated_trials(run_id):
    runs = find_child_runs(open_mlflow_client(), run_id)
    return sum("val_acc" in run.data.metrics for run in runs)


def is_training(process):
    with suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::TrainingWorker.poll_events")


def test_grid_sweep_continues_after_failed_and_diverged_trials():
    fixed = ("optim=sgd", "train.epochs=3", "model.dropout=0.1", "compute.device=cpu")
    space = ("optim.lr=0.01,0.2,1e6", "model.output=softmax,sigmoid")
    result = run_cli_json("sweep", *fixed, *space, ON_RAY)
    trials, best, client = result["trials"], result["best"], open_mlflow_client()
    expected_statuses = ["finished", "failed", "finished", "failed", "diverged", "failed"]
    assert [trial["status"] for trial in trials] == expected_statuses
    assert "needs two classes" in trials[1]["reason"]
    assert best["params"] == {"optim.lr": 0.2, "model.output": "softmax"}
    assert [trial for trial in trials if "test_acc" in trial["metrics"]] == [best]

    child_ids = [run.info.run_id for run in find_child_runs(client, result["run_id"])]
    assert sorted(child_ids) == sorted(trial["run_id"] for trial in trials)
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
    losses = [loss for _, loss in get_metric_curve(client, best["run_id"], "val_loss")]
    assert losses == run_fit(*fixed, "optim.lr=0.2").get_curve("val_loss")

    assert run_cli_json("runs", result["run_id"][:8]) == result
    assert str(orchestrator.load(result["run_id"]).folder) == best["model"]
    assert {run.run_id for run in orchestrator.runs()}.isdisjoint(child_ids)


def test_sequential_asha_sweep_prunes_and_is_reproducible_in_one_process():
    overrides = ["train.epochs=9", "sweep.trials=12", "optim.lr=tag(log,interval(1e-6,1e-2))"]
    overrides += ["sweep.parallel=1", ON_RAY]
    first, second = (orchestrator.sweep(overrides) for _ in range(2))
    pruned = [trial for trial in first.trials if trial.status == "pruned"]
    assert len(first.trials) == 12
    assert len(pruned) >= 4
    assert {trial.epochs for trial in pruned} <= {1, 3}
    assert first.best.metrics["val_acc"] > 0.9
    expected = [(trial.params, trial.metrics) for trial in first.trials]
    assert [(trial.params, trial.metrics) for trial in second.trials] == expected


@pytest.mark.usefixtures("project")
def test_lightning_module_sweep_minimizes_validation_loss_by_default():
    overrides = ("experiment=line", "model.optimizer.lr=0.0001,0.05")
    result = run_cli_json("sweep", "--config-dir", "configs", *overrides)
    best = result["best"]
    assert best["params"] == {"model.optimizer.lr": 0.05}
    assert [trial for trial in result["trials"] if "test_mse" in trial["metrics"]] == [best]
    assert run_cli_json("runs", result["run_id"])["best"]["run_id"] == best["run_id"]


def test_sweep_reports_reasons_if_no_trial_succeeds():
    stderr = run_cli("sweep", "optim=sgd", "optim.lr=1e6,1e7", status=1).stderr
    assert "No trial succeeded: 2 diverged" in stderr
    assert "Lower optim.lr" in stderr


def test_time_limit_finishes_sweep_and_tests_best_trial():
    process = run_cli(*ENDLESS_SWEEP, "sweep.max_minutes=0.25", "sweep.parallel=1")
    result = json.loads(process.stdout)
    assert (result["status"], len(result["trials"])) == ("finished", 1)
    assert "test_acc" in result["best"]["metrics"]


def test_exhausted_retries_fail_one_trial_and_sigterm_saves_next_trial():
    processes, overrides = ProcessTracker(), ("sweep.parallel=1", "compute.retries=1")
    with start_cli(*ENDLESS_SWEEP, *overrides, env=processes.environment) as driver:
        run_id = parse_run_id(read_until(driver, "http://"))
        wait_until(lambda: count_validated_trials(run_id))
        for expected_message in ("(1 of 1)", "compute.retries=1 is used up"):
            wait_until(lambda: [p.kill() for p in processes.list_processes() if is_training(p)])
            read_until(driver, expected_message)
        wait_until(lambda: count_validated_trials(run_id) == 2)
        os.killpg(driver.pid, signal.SIGTERM)
        result = json.loads(driver.communicate()[0])
    assert (driver.returncode, result["status"]) == (130, "interrupted")
    assert [trial["status"] for trial in result["trials"]] == ["failed", "interrupted"]
    assert result["best"]["model"]
    assert list((get_home_directory() / "runs" / run_id / "checkpoints" / "1").iterdir())
    children = find_child_runs(open_mlflow_client(), run_id)
    assert sorted(run.info.status for run in children) == ["FAILED", "KILLED"]
    assert not processes.list_processes()


def test_sigkill_leaves_no_process_and_no_running_mlflow_run():
    processes = ProcessTracker()
    with start_cli(*ENDLESS_SWEEP, env=processes.environment) as driver:
        run_id = parse_run_id(read_until(driver, "http://"))
        wait_until(lambda: count_validated_trials(run_id))
        driver.kill()
        # Ray's two agents try to report the node's death for a minute before they exit.
        wait_until(lambda: len(processes.list_processes()) <= 2)
        for agent in processes.list_processes():
            assert "Agent" in agent.cmdline()[0]
            agent.kill()
    client = open_mlflow_client()
    runs = [client.get_run(run_id), *find_child_runs(client, run_id)]
    assert {run.info.status for run in runs} == {"KILLED"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_command_uses_only_loopback_and_leaves_no_process_or_file(command, tmp_path, fresh_home):
    processes, trace_path, user_home = ProcessTracker(), tmp_path / "sockets", tmp_path / "user"
    user_home.mkdir()
    # A user's machine lacks these variables, which would also disable MLflow's telemetry.
    test_prefixes = ("MLFLOW_", "AWS_", "PYTEST_", "CI")
    environment = {
        k: v for k, v in processes.environment.items() if not k.startswith(test_prefixes)
    }
    syscalls = "bind,connect,sendto,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace_path, "-e", syscalls]
    overrides = ["seed=1,2", "compute.workers=2"] if command == "sweep" else []
    subprocess.run(
        [*strace, *CLI_COMMAND, command, "train.epochs=2", *overrides],
        env=environment | {"HOME": str(user_home)},
        cwd=user_home,
        check=True,
    )
    calls = [
        (line, ip_address(match[1].removeprefix("::ffff:")))
        for line in trace_path.read_text().splitlines()
        if (match := re.search(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', line))
    ]
    assert not [line for line, address in calls if not address.is_loopback or "htons(53)" in line]
    assert calls or command == "train"
    assert not processes.list_processes()
    assert {path.name for path in user_home.iterdir()} <= {".cache", ".config"}  # Matplotlib's
