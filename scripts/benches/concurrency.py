"""Row B1: the default thread count against one thread, on a busy and on an idle machine."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measurement import ORCHESTRATOR, measure_command, print_header, print_row

from benches.peers import SEEDS

# The work, the number of simultaneous runs, and the limit on the ratio of the times.
_CASES = (("Two `mnist_mlp` runs at once", 2, 1.2), ("One `mnist_mlp` run alone", 1, 1.0))


def compare_concurrent_runs(mnist: Path, scratch_directory: Path) -> None:
    print_header("Row", "Work", "Default", "`compute.threads=1`", "Ratio", "Target")
    base = ["experiment=mnist_mlp", f"data.path={mnist}", "compute.device=cpu"]
    for work, run_count, max_ratio in _CASES:
        times = [
            [
                _time_runs([*base, f"seed={seed}", *threads], run_count)
                for threads in ([], ["compute.threads=1"])
            ]
            for seed in SEEDS
        ]
        default, one_thread = map(statistics.median, zip(*times, strict=True))
        ratio = default / one_thread
        print_row(
            *("B1", work, f"{default:.1f} s", f"{one_thread:.1f} s"),
            f"**{ratio:.2f}x**" if ratio <= max_ratio else f"{ratio:.2f}x",
            f"At most {max_ratio:g}x",
        )


def _time_runs(overrides: list[str], run_count: int) -> float:
    """Start `run_count` identical commands together, and return the slowest one's seconds."""
    commands = [[*ORCHESTRATOR, "train", *overrides]] * run_count
    with ThreadPoolExecutor(run_count) as executor:
        return max(run.seconds for run in executor.map(measure_command, commands))
