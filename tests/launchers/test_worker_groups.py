"""Commands under injected faults, on a head and two worker nodes that share no disk."""

import os
import random
import subprocess
import sys

import pytest
from testbed.cluster import BUCKET, start_ray_cluster
from testbed.faults import DRIVER_FAULTS, NODE_FAULTS, FaultContext
from testbed.mlflow_snapshot import diff_snapshots, snapshot_experiment
from testbed.workload import WorkloadUnderTest

from orchestrator.tracking.mlflow.store import TrackingStore
from support.commands import find_free_port, run_cli, run_cli_json
from support.fitting import run_fit
from support.stores import find_child_runs, open_mlflow_client

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(os.getuid() != 0, reason="only root can join network namespaces"),
]
USER_CODE = ("model._target_=stateful.Module", "data._target_=stateful.Data", "train.epochs=2")
SHUT_DOWN_PENDING_GROUP = """
import asyncio

import ray

from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.launchers.worker_group import WorkerGroup


def print_placement_group_states():
    print({group["state"] for group in ray.util.placement_group_table().values()})


async def main():
    group = WorkerGroup(ResourceAllocation(1, 1, 0, world_size=3), {})
    startup = asyncio.create_task(group.start())
    await asyncio.sleep(0)
    print_placement_group_states()
    startup.cancel()
    group.shutdown()
    print_placement_group_states()


ray.init()
asyncio.run(main())
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with start_ray_cluster() as ray_cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in ray_cluster.environ.items():
            patch.setenv(name, value)
        yield ray_cluster


def snapshot_workload(workload):
    return snapshot_experiment(TrackingStore.from_uri(None).uri, workload.experiment)


def test_ddp_trials_match_single_process_and_rank_error_is_not_retried(cluster, project):
    os.chdir(project.rename(cluster.head.home / "project"))
    result = run_cli_json("sweep", *USER_CODE, "compute.workers=2", "model.fails_on_rank=5,6,1")
    *finished_trials, failed_trial = result["trials"]
    expected_loss = pytest.approx(run_fit(*USER_CODE).result.best.metrics["val_loss"], 1e-5)
    assert [trial["metrics"]["val_loss"] for trial in finished_trials] == [expected_loss] * 2
    assert failed_trial["status"] == "failed"
    assert failed_trial["reason"] == "ValueError: injected failure"
    trial_runs = find_child_runs(open_mlflow_client(), result["run_id"])
    assert [run.data.tags["run.workers"] for run in trial_runs] == ["2"] * 3
    for node in cluster.workers:
        assert [path.name for path in node.home.glob("cache/code-*/*.py")] == ["stateful.py"]


def test_ddp_run_survives_drain_and_killed_rank_then_resumes_on_one_worker(cluster, tmp_path):
    overrides = ["train.epochs=40", "data.train_limit=301", "data.batch_size=6", "optim=nesterov"]
    overrides += ["optim.lr=0.002", "name=digits"]
    checkpointing = [f"checkpoint.path=s3://{BUCKET}/runs", "checkpoint.every_seconds=0.5"]
    arguments = ["train", *overrides, *checkpointing, "compute.workers=2"]
    workload = WorkloadUnderTest(arguments, tmp_path)
    context = FaultContext(workload, cluster, None, random.Random(0))
    for fault in ("node drained", "worker killed"):
        workload.wait_for_points(workload.point_count + 5)
        assert NODE_FAULTS[fault](context)
    workload.wait_for_points(workload.point_count + 3)
    workload.process.terminate()
    assert workload.process.wait() == 130
    assert "being drained" in workload.log_file.read_text()
    assert workload.log_file.read_text().count("from its last checkpoint (1 of 3)") == 1
    assert not cluster.head.find_processes("ray::PlacementGroupCleaner")

    one_worker = "compute.workers=1", f"compute.address={cluster.address}"
    result = run_cli_json("resume", workload.journal.key, *one_worker)
    losses = snapshot_workload(workload)["digits: val_loss"]
    assert [step for step, _ in losses] == list(range(1, 41))
    reference = run_fit(*overrides)
    assert [loss for _, loss in losses] == pytest.approx(reference.get_curve("val_loss"), rel=1e-3)
    assert result["status"] == "finished"
    for node in cluster.workers:
        assert (node.home / "cache" / reference.job.data.directory.name).is_dir()


def test_packed_sweep_survives_killed_driver_and_node(cluster, tmp_path):
    arguments = ["sweep", "optim.lr=0.1,0.03,0.01,0.003", "sweep.pack=2", "train.epochs=30"]
    arguments += ["data.batch_size=16", "model.dropout=0.2", "checkpoint.every_seconds=0.5"]
    (reference := WorkloadUnderTest(arguments, tmp_path)).wait_for_result()
    workload = WorkloadUnderTest(arguments, tmp_path)
    for fault in ("driver and exporter killed", "node killed"):
        workload.wait_for_points(workload.point_count + 30)
        context = FaultContext(workload, cluster, None, random.Random(0))
        assert (DRIVER_FAULTS | NODE_FAULTS)[fault](context)
    workload.wait_for_result()
    assert not diff_snapshots(snapshot_workload(workload), snapshot_workload(reference))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("compute.workers=3", "3 x 1 core, but Ray can schedule 2 workers: 3 nodes with 2 cores"),
        ("compute.workers=3 compute.wait_minutes=0.02", "Not enough nodes started within 0.02 min"),
    ],
)
def test_request_beyond_cluster_capacity_fails(cluster, overrides, expected):
    assert expected in run_cli("train", *overrides.split(), status=2).stderr


def test_shutdown_of_pending_group_removes_placement_group(cluster):
    command = [sys.executable, "-c", SHUT_DOWN_PENDING_GROUP]
    process = subprocess.run(command, capture_output=True, text=True)
    states_before, states_after = process.stdout.splitlines()
    assert ("PENDING" in states_before, states_after) == (True, "{'REMOVED'}")


def test_wrong_auth_token_is_rejected(cluster):
    process = run_cli("sweep", env=os.environ | {"RAY_AUTH_TOKEN": "1" * 64}, status=2)
    assert "RAY_AUTH_TOKEN" in process.stderr


def test_unreachable_cluster_address_is_rejected():
    process = run_cli("sweep", f"compute.address=127.0.0.1:{find_free_port()}", status=2)
    assert "Cannot use the Ray cluster" in process.stderr
