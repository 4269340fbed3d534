"""Measures the per-trial speed-up of packs on one core, beside the cost model's estimate."""

import time
from dataclasses import replace
from pathlib import Path

from measurement import print_header, print_row

from orchestrator.config.resolution import compose_run
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import prepare_job
from orchestrator.patching import patch_environment
from orchestrator.protocol import TrainingJob
from orchestrator.training.cost import estimate_trial_cost

_PACK_SIZES = (4, 16, 64, 256)
_MAX_SECONDS = 8  # a pack with a longer estimate is skipped


def measure_pack_speedups(titanic: Path, mnist: Path, scratch: Path) -> None:
    print_header("Network", "Alone", *(f"Pack of {size}" for size in _PACK_SIZES))
    mnist_overrides = f"data.path={mnist} data.val_size=500 train.reports=1"
    for name, settings in {
        "`titanic`": f"experiment=titanic data.path={titanic} train.epochs=50",
        "`digits`": "experiment=digits",
        "A CNN of 4 and 8 filters on `digits`": "model=cnn model.channels=[4,8] model.hidden=[] "
        "train.epochs=5",
        "`mnist_mlp_small`": f"experiment=mnist_mlp_small {mnist_overrides} train.steps=300",
        "`mnist_mlp`": f"experiment=mnist_mlp {mnist_overrides} train.steps=60",
    }.items():
        with patch_environment({"ORCHESTRATOR_HOME": str(scratch)}):
            job = prepare_job(compose_run([*settings.split(), "compute.threads=1"]), RunListener())
            single_seconds, cost = (
                min(_time_pack(job, 1) for _ in range(3)),
                estimate_trial_cost(job),
            )
            cells = [
                f"{single_seconds * size / _time_pack(job, size):.1f}x "
                f"({cost.single_seconds * size / expected:.1f})"
                if (expected := cost.stack_seconds + size * cost.member_seconds) < _MAX_SECONDS
                else ""
                for size in _PACK_SIZES
            ]
        print_row(name, f"{single_seconds:.2f} s ({cost.single_seconds:.2f})", *cells)


def _time_pack(job: TrainingJob, size: int) -> float:
    from orchestrator.training.fit import fit

    start = time.perf_counter()
    results = fit(tuple(replace(job, number=number) for number in range(size)), lambda events: {})
    assert {result.status for result in results.values()} == {"finished"}
    return time.perf_counter() - start
