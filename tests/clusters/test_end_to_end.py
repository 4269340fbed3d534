"""Emulated clusters that boot from their user data, with Ray's autoscaler, sshd and IAM."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import requests
from testbed.servers import ServerProcess

import orchestrator
from orchestrator.progress import ProgressReporter
from support.aws import is_spot_request, list_resources, list_running_instances, make_fault
from support.commands import read_until, run_cli, start_cli, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]
THROTTLED_MODEL_SOURCE = """
import os, time
from torch import nn

class Net(nn.Linear):
    def __init__(self, in_features, num_classes, throttle_file):
        super().__init__(in_features, num_classes)
        self.throttle_file = throttle_file

    def forward(self, rows):
        time.sleep(0.1 * os.path.exists(self.throttle_file))
        return super().forward(rows)
"""


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    """Return the user's working directory, which is hidden from the nodes."""
    directory = tmp_path_factory.mktemp("user")
    (directory / "throttled.py").write_text(THROTTLED_MODEL_SOURCE)
    rows = (f"{n % 7},{n % 11},{'yes' if n % 7 > n % 11 else 'no'}\n" for n in range(300))
    (directory / "churn.csv").write_text("a,b,left\n" + "".join(rows))
    return directory


@pytest.fixture(scope="module")
def emulated_cloud(user_directory):
    if os.getuid() or not (shutil.which("ip") and Path("/usr/sbin/sshd").exists()):
        pytest.skip("requires root, iproute2 and sshd")
    from testbed.aws.instances import start_emulated_cloud

    with start_emulated_cloud([user_directory]) as cloud:
        yield cloud


@pytest.fixture
def cloud(emulated_cloud, user_directory, use_emulator, monkeypatch):
    monkeypatch.chdir(user_directory)
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(user_directory / "home"))
    use_emulator(emulated_cloud.aws).reset_middleware()
    yield emulated_cloud
    print(*(instance.read_log() for instance in emulated_cloud.instances))
    assert not emulated_cloud.aws.denials


@pytest.fixture
def throttle_file(tmp_path):
    """Create a file that slows training down for as long as it exists."""
    (tmp_path / "throttle").touch()
    return tmp_path / "throttle"


def boot_cluster(*overrides):
    from testbed.aws.instances import EMULATOR_OVERRIDES

    defaults = ["cluster.name=lab", "cluster.max_workers=2", "cluster.worker_idle_minutes=0.2"]
    return orchestrator.cluster_up([*EMULATOR_OVERRIDES, *defaults, *overrides], yes=True)


def build_run_overrides(throttle_file):
    data = ["data=table", "data.path=churn.csv", "data.target=left"]
    model = ["model._target_=throttled.Net", f"model.throttle_file={throttle_file}"]
    return [*data, *model, "compute.threads=1", "train.epochs=300"]


def test_job_by_address_with_mlflow_server_detaches_and_stops(
    cloud, throttle_file, tmp_path, monkeypatch
):
    from orchestrator.clusters.aws.backend import AwsBackend

    results_override = f"checkpoint.path={boot_cluster().cluster.results}"
    with (
        AwsBackend("lab").open_dashboard(ProgressReporter()) as (address, token),
        ServerProcess("mlflow", tmp_path / "mlflow", cloud.aws.host) as server,
    ):
        assert requests.get(f"{address}/api/jobs/", timeout=10).status_code == 401
        head_ip = list_running_instances(cloud.aws)[0]["PublicIpAddress"]
        with pytest.raises(requests.ConnectionError):
            requests.get(f"http://{head_ip}:8265", timeout=10)
        assert "RAY_AUTH_TOKEN" in run_cli("jobs", "list", "--address", address, status=2).stderr

        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        tracking_override = f"tracking.uri={server.uri}"
        overrides = [*build_run_overrides(throttle_file), results_override, tracking_override]
        with start_cli("submit", "--address", address, "train", *overrides) as process:
            assert "is not uploaded" in read_until(process, "model.throttle_file")
            job_id = re.search(r"Submitted (\w+)", read_until(process, "Submitted"))[1]
            read_until(process, "epoch 1 ")
            process.send_signal(signal.SIGINT)
            assert "The job is still running." in process.communicate()[1]
        assert process.returncode == 130
        assert re.search(f"{job_id} .* running", run_cli("jobs", "list").stdout)
        assert f"{job_id} is interrupted. To resume:" in run_cli("jobs", "stop", job_id).stdout
        headers = {"authorization": f"Bearer {token}"}
        assert token not in requests.get(f"{address}/api/jobs/", headers=headers, timeout=10).text

        monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "colleague"))
        (run,) = orchestrator.runs(overrides=[tracking_override])
        assert (run.key[:8], run.status) == (job_id, "interrupted")
        model = orchestrator.load(run.run_id, [tracking_override], trust=True)
        assert model.classes == ("no", "yes")
    wait_until(lambda: not cloud.list_running("worker"))


def test_sweep_survives_spot_interruption_and_cluster_loss(
    cloud, throttle_file, user_directory, monkeypatch
):
    overrides = [*build_run_overrides(throttle_file), "optim.lr=0.003,0.01,0.03", "sweep.pack=off"]
    checkpoint_overrides = ["checkpoint.every_seconds=2", "checkpoint.every_epochs=1"]
    boot_cluster()
    job = orchestrator.submit("sweep", overrides + checkpoint_overrides, cluster="lab", wait=False)

    def count_started_trials():
        return sum(trial.epochs > 0 for trial in orchestrator.runs(job.id).trials)

    wait_until(lambda: "Sweeping" in orchestrator.job_log(job), 180)
    wait_until(lambda: any(run.key == job.id for run in orchestrator.runs()))
    wait_until(lambda: count_started_trials() == 2)
    interrupted_worker, other_worker = cloud.list_running("worker")
    assert interrupted_worker.is_spot
    assert other_worker.is_spot

    cloud.aws.faults.append(
        make_fault("RunInstances", "InsufficientInstanceCapacity", condition=is_spot_request)
    )
    interrupted_worker.send_spot_notice()
    wait_until(lambda: not interrupted_worker.is_running)
    wait_until(lambda: [node.is_spot for node in cloud.list_running("worker")] == [True, False])
    log = wait_until(lambda: "on demand instead." in (log := orchestrator.job_log(job)) and log)
    assert "Restarting its job from its last checkpoint" in log
    assert "AWS has no spot m3.medium capacity" in log
    assert "was lost" not in log

    cloud.list_running("head")[0].kill()
    wait_until(lambda: orchestrator.jobs(limit=1)[0].status == "lost")
    throttle_file.unlink()
    model_file = user_directory / "throttled.py"
    model_file.write_text(THROTTLED_MODEL_SOURCE + "\nraise SystemExit('edited after submission')")
    monkeypatch.setattr("orchestrator.tracking.replica._LIVENESS_TIMEOUT_SECONDS", 0)
    boot_cluster("cluster.idle_minutes=0.2")
    result = orchestrator.submit("resume", [job.id[:8]], cluster="lab")

    model_file.write_text(THROTTLED_MODEL_SOURCE)
    expected = orchestrator.sweep([*overrides, "compute.address=local"], quiet=True)
    assert (result.status, result.key, result.metrics) == ("finished", job.id, expected.metrics)
    assert [trial.metrics for trial in result.trials] == [
        trial.metrics for trial in expected.trials
    ]

    wait_until(lambda: not any(instance.is_running for instance in cloud.instances))
    status = orchestrator.cluster_status("lab")
    assert (status.state, status.reason) == ("ended", "It was idle for 0.2 min.")
    assert 0 < status.usd_so_far < 0.1
    assert "already completed" not in orchestrator.job_log(job.id)
    assert orchestrator.job_log(job.id).endswith("Job exited with status: finished\n")
    assert orchestrator.evaluate(job.id, quiet=True).accuracy == expected.metrics["test_acc"]
    orchestrator.cluster_down("lab")
    assert list_resources(cloud.aws) == []
