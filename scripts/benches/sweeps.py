"""Measures search quality with and without packs, and the cost of a sweep by trial count."""

import json
import statistics
from pathlib import Path

from measurement import (
    INSTRUMENTED,
    ORCHESTRATOR,
    get_median_seconds,
    measure_command,
    print_header,
    print_row,
)

_SEEDS = range(6)
_SPACE = (
    "optim.lr=tag(log,interval(1e-5,1)) optim.weight_decay=tag(log,interval(1e-6,1)) "
    "model.dropout=interval(0,0.8) train.monitor=val_loss"
)


def measure_search_quality(titanic: Path, scratch: Path) -> None:
    print_header("Data", "Packs", "Best val_loss", "Its test_acc", "Total epochs", "Time")
    for name, *settings in (
        ("titanic", f"data.path={titanic}"),
        ("digits", "model.hidden=[32]"),
    ):
        for pack in ("auto", "off"):
            command = [*ORCHESTRATOR, "sweep", "--json", f"experiment={name}", *settings]
            command += [
                *_SPACE.split(),
                "train.epochs=27",
                "sweep.trials=128",
                f"sweep.pack={pack}",
            ]
            runs = [measure_command([*command, f"seed={seed}"], home=scratch) for seed in _SEEDS]
            losses = [run.result["metrics"]["val_loss"] for run in runs]
            accuracies = [100 * run.result["metrics"]["test_acc"] for run in runs]
            epochs = [sum(trial["epochs"] for trial in run.result["trials"]) for run in runs]
            print_row(
                *(
                    f"`{name}`",
                    pack,
                    _format_mean_and_std(losses, 4),
                    f"{_format_mean_and_std(accuracies, 1)}%",
                ),
                *(f"{statistics.mean(epochs):.0f}", f"{get_median_seconds(runs):.1f} s"),
            )


def measure_trial_scaling(titanic: Path, scratch: Path) -> None:
    """Run the trials on Ray, so that the driver's time and memory exclude training."""
    print_header(
        *("Search", "Trials", "Time", "Per trial", "Driver's CPU", "Exporter's CPU"),
        *("Driver's memory", "`runs ID`"),
    )
    for name, search in (
        ("Random, no pruning", "sweep.sampler=random sweep.pruner=none"),
        ("TPE and ASHA", ""),
    ):
        for trial_count in (200, 2000):
            home = scratch / f"{len(search)}-{trial_count}"
            settings = (
                f"experiment=titanic train.epochs=50 {_SPACE} {search} sweep.trials={trial_count}"
            )
            extra_overrides = f"data.path={titanic}", "compute.address=local"
            run = measure_command(
                [*INSTRUMENTED, "sweep", "--json", *settings.split(), *extra_overrides], home=home
            )
            run_id = json.loads(run.stdout.splitlines()[0])["run_id"]
            listing = measure_command([*ORCHESTRATOR, "runs", run_id], home=home)
            print_row(
                *(name, f"{trial_count:,}", f"{run.seconds:.1f} s"),
                f"{1000 * run.seconds / trial_count:.0f} ms",
                *(f"{run.result[process]:.1f} s" for process in ("driver", "exporter")),
                *(f"{run.root_process_peak_bytes / 1e6:.0f} MB", f"{listing.seconds:.1f} s"),
            )


def _format_mean_and_std(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"
