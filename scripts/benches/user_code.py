"""Rows U1 and U2: an unchanged Lightning project, against stock Lightning and Ray Tune."""

import os
import statistics
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from measurement import (
    ORCHESTRATOR,
    PEERS,
    CommandMeasurement,
    measure_command,
    print_header,
    print_row,
)

_SEEDS = (0, 1, 2)
_RUN_EPOCHS, _TRIAL_EPOCHS, _TRIAL_COUNT = 6, 3, 32
_RUN_TARGET, _SWEEP_TARGET = 1.5, 2


def compare_user_project(mnist: Path, scratch: Path) -> None:
    print_header("Row", "Work", "orchestrator", "Stock", "Speed-up", "Target")
    compare_single_run(mnist, _RUN_EPOCHS, _SEEDS)
    compare_sweep(mnist, _TRIAL_EPOCHS, _TRIAL_COUNT)


def compare_single_run(mnist: Path, epochs: int, seeds: Sequence[int]) -> None:
    core_count = min(8, os.cpu_count() or 1)
    num_workers = min(
        sorted({0, core_count // 2, core_count}),
        key=lambda count: _measure_stock(mnist, [1e-3], 2, 0, count).seconds_per_epoch,
    )
    pairs = [
        (
            _measure_orchestrator(mnist, [1e-3], epochs, seed),
            _measure_stock(mnist, [1e-3], epochs, seed, num_workers),
        )
        for seed in seeds
    ]
    work = f"One run, per epoch; stock has no logger and `num_workers={num_workers}`"
    _print_comparison("U1", work, pairs, attrgetter("seconds_per_epoch"), _RUN_TARGET)


def compare_sweep(mnist: Path, epochs: int, trial_count: int) -> None:
    """Measure each side once. Trials occupy every core, so loader workers would not help stock."""
    rates = np.geomspace(1e-4, 1e-2, trial_count).round(7).tolist()
    pair = (
        _measure_orchestrator(mnist, rates, epochs, 0),
        _measure_stock(mnist, rates, epochs, 0, 0),
    )
    work = f"{trial_count} trials of {epochs} epochs; stock is Ray Tune"
    _print_comparison("U2", work, [pair], attrgetter("seconds"), _SWEEP_TARGET)


def _measure_orchestrator(
    mnist: Path, rates: list[float], epochs: int, seed: int
) -> CommandMeasurement:
    # The project is copied into the command's working directory, where a user's code would be.
    copy_project = ["sh", "-c", 'cp "$0" . && exec "$@"', PEERS / "user_project.py"]
    overrides = [
        "model._target_=user_project.Classifier",
        f"model.lr={','.join(map(str, rates))}",
        "data._target_=user_project.MnistData",
        f"data.directory={mnist}",
        f"train.epochs={epochs}",
        f"seed={seed}",
    ]
    command = "sweep" if len(rates) > 1 else "train"
    return measure_command([*copy_project, *ORCHESTRATOR, command, "--json", *overrides])


def _measure_stock(
    mnist: Path, rates: list[float], epochs: int, seed: int, num_workers: int
) -> CommandMeasurement:
    options = ["--epochs", epochs, "--seed", seed, "--num-workers", num_workers, "--lr", *rates]
    return measure_command([sys.executable, PEERS / "stock_user_project.py", mnist, *options])


def _print_comparison(
    row_name: str,
    work: str,
    pairs: list[tuple[CommandMeasurement, CommandMeasurement]],
    get_seconds: Callable[[CommandMeasurement], float],
    target: float,
) -> None:
    seconds, cells = [], []
    for runs in zip(*pairs, strict=True):
        seconds.append(statistics.median(map(get_seconds, runs)))
        accuracy = statistics.median(run.result["metrics"]["val_acc"] for run in runs)
        peak_gigabytes = max(run.peak_bytes for run in runs) / 1e9
        cells.append(f"{seconds[-1]:#.3g} s, {accuracy:.2%}, {peak_gigabytes:.1f} GB")
    print_row(row_name, work, *cells, f"{seconds[1] / seconds[0]:.2f}x", f"{target:g}x")
