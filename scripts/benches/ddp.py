"""Times a step of two DDP workers against torchrun, and the time to their first step."""

import math
import statistics
import sys
from pathlib import Path

from measurement import (
    ORCHESTRATOR,
    PEERS,
    CommandMeasurement,
    measure_command,
    print_header,
    print_row,
)
from testbed.cluster import BUCKET, start_ray_cluster

from benches.tasks import write_task
from orchestrator.config.resolution import compose_run
from orchestrator.patching import patch_environment

_SAMPLE_COUNT = 10_000
_BASE_OVERRIDES = (
    f"data.train_limit={_SAMPLE_COUNT} data.val_size=64 compute.precision=32 train.epochs=6"
)
_NETWORKS = {
    "784-128-64-10, batch 16": "experiment=mnist_mlp_small train.epochs=4 "
    "train.stop_at_accuracy=null",
    "784-512-512-10, batch 128": "experiment=mnist_mlp train.epochs=12",
    "A CNN of 16 and 32 filters, batch 128": "data=mnist model=cnn model.channels=[16,32] "
    "model.dropout=0 data.batch_size=128",
}
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
_FIRST_STEP = [*ORCHESTRATOR, "train", "compute.workers=2", "train.steps=2", "train.reports=2"]


def measure_step_time(mnist: Path, scratch: Path) -> None:
    print_header("Network on MNIST", "orchestrator", "torchrun", "Difference")
    for name, settings in _NETWORKS.items():
        overrides = [*_BASE_OVERRIDES.split(), *settings.split(), f"data.path={mnist}"]
        task = write_task(overrides, False, scratch)
        batches_per_epoch = math.ceil(_SAMPLE_COUNT / compose_run(overrides).data.batch_size)
        commands = [
            [*ORCHESTRATOR, "train", *overrides, "compute.workers=2"],
            [*_TORCHRUN, "--master-addr=127.0.0.1", PEERS / "bare_ddp.py", task],
        ]
        with patch_environment({"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}):
            rounds = [
                [measure_command(command).seconds_per_epoch for command in commands]
                for _ in range(3)
            ]
        ours, peer = (
            1000 * statistics.median(times) / batches_per_epoch
            for times in zip(*rounds, strict=True)
        )
        print_row(name, f"{ours:.2f} ms", f"{peer:.2f} ms", f"{ours / peer - 1:+.1%}")


def measure_time_to_first_step(scratch: Path) -> None:
    print_header("Two workers", "orchestrator", "A bare Ray Train job")
    bare = [sys.executable, PEERS / "bare_ray_train.py"]
    with patch_environment({"RAY_ADDRESS": "local"}):
        _print_times("On a local Ray", [*bare, scratch])
    interface = {"GLOO_SOCKET_IFNAME": "eth0"}  # the peer does not detect the interface
    with (
        patch_environment(interface),
        start_ray_cluster() as cluster,
        patch_environment(cluster.environ),
    ):
        _print_times("On two nodes", [*bare, f"s3://{BUCKET}/bare"])


def _print_times(label: str, peer: list[object]) -> None:
    rounds = [
        (
            _get_first_step_seconds(measure_command(_FIRST_STEP)),
            _get_first_step_seconds(measure_command(peer)),
        )
        for _ in range(2)
    ]
    print_row(label, *(f"{statistics.median(times):.1f} s" for times in zip(*rounds, strict=True)))


def _get_first_step_seconds(run: CommandMeasurement) -> float:
    return next(
        seconds for seconds, line in run.stderr_lines if "step 1 " in line or "epoch 1" in line
    )
