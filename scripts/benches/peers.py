"""Compares measurements with a row's targets, and prints the table of the peers."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from measurement import print_header, print_row

from benches.rows import Row, Target
from benches.sides import OURS, Measurement, Runner

SEEDS = (0, 1, 2)
_MAX_REPEATED_SECONDS = 60  # a peer that takes longer runs once
_QUANTITY_FORMATS = {
    "seconds": "{:.1f} s",
    "seconds_per_epoch": "{:#.3g} s/epoch",
    "training_seconds": "{:.2f} s of training",
    "samples_per_second": "{:,.0f} images/s",
    "petaflop": "{:.3f} PFLOP",
}


@dataclass(frozen=True)
class Comparison:
    row: Row
    target: Target
    value: float  # the speed-up over the target's peer, or else the quantity

    @property
    def is_met(self) -> bool:
        if self.target.peer or self.target.is_rate:
            return self.value >= self.target.value
        return self.value <= self.target.value


def list_sides(row: Row) -> list[str]:
    return [OURS, *dict.fromkeys(target.peer for target in row.targets if target.peer)]


def evaluate_targets(row: Row, runs: Mapping[str, Sequence[Measurement]]) -> list[Comparison]:
    """Compare medians for each target of `row` whose sides are in `runs`."""
    comparisons = []
    for target in row.targets:
        if not (runs.get(OURS) and runs.get(target.peer or OURS)):
            continue
        value = _compute_median(runs[OURS], target.quantity)
        if target.peer:
            peer_value = _compute_median(runs[target.peer], target.quantity)
            value = value / peer_value if target.is_rate else peer_value / value
        comparisons.append(Comparison(row, target, value))
    return comparisons


def compare_rows(rows: Iterable[Row], runner: Runner) -> list[Comparison]:
    print_header("Row", "Work", "orchestrator", "Peer", "", "Speed-up", "Target")
    comparisons = []
    for row in rows:
        runs = _run_seeds(row, runner)
        for comparison in evaluate_targets(row, runs):
            _print_comparison(comparison, runs)
            comparisons.append(comparison)
    return comparisons


def _run_seeds(row: Row, runner: Runner) -> dict[str, list[Measurement]]:
    """Alternate the sides, so that a slow period of the machine affects all of them."""
    runs: dict[str, list[Measurement]] = {side: [] for side in list_sides(row)}
    is_search = "sweep.stop_at" in row.overrides  # its time depends on the seed
    for seed in SEEDS:
        for side, measurements in runs.items():
            is_slow = measurements and measurements[0]["seconds"] > _MAX_REPEATED_SECONDS
            if side == OURS or is_search or not is_slow:
                measurements.append(runner.run_side(row, side, seed))
    return runs


def _print_comparison(comparison: Comparison, runs: Mapping[str, Sequence[Measurement]]) -> None:
    row, target, value = comparison.row, comparison.target, comparison.value
    summary = _describe_runs(runs[OURS], target.quantity)
    if target.peer:
        speedup = f"**{value:.1f}x**" if comparison.is_met else f"{value:.2f}x"
        peer_summary = _describe_runs(runs[target.peer], target.quantity)
        print_row(
            row.name, row.work, summary, target.peer, peer_summary, speedup, f"{target.value:g}x"
        )
    else:
        bound = _QUANTITY_FORMATS[target.quantity].format(target.value)
        print_row(row.name, row.work, summary, "", "", "", bound)


def _compute_median(runs: Sequence[Measurement], quantity: str) -> float:
    return statistics.median(run[quantity] for run in runs)


def _describe_runs(runs: Sequence[Measurement], quantity: str) -> str:
    value = _QUANTITY_FORMATS[quantity].format(_compute_median(runs, quantity))
    accuracies = sorted({f"{100 * run['val_acc']:.1f}" for run in runs}, key=float)
    accuracy_range = accuracies[0] + f" to {accuracies[-1]}" * (len(accuracies) > 1)
    return f"{value}, {accuracy_range}%, {max(run['peak_bytes'] for run in runs) / 1e9:.1f} GB"
