"""Times data loading and preparation at several sizes."""

import math
import statistics
import sys
from pathlib import Path

from loky import cpu_count
from measurement import ORCHESTRATOR, PEERS, measure_command, print_header, print_row

from benches import generated

# The allocator settings that training uses.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20)}


def time_loaders(overrides: list[str], splits: str, deadline: float = math.inf) -> list[dict]:
    """Time the streamed loaders for the comma-separated `splits`; see time_loaders.py."""
    script = Path(__file__).with_name("time_loaders.py")
    command = [sys.executable, "-P", script, splits, *overrides]
    return measure_command(
        command, environment=_KEEP_FREED_MEMORY, deadline=deadline, sample_memory=False
    ).result


def measure_loading(scratch: Path) -> None:
    print_header("JPEGs", "orchestrator", "ImageFolder", "Speed-up")
    for width, quality in ((500, 93), (500, 75), (1000, 85)):
        directory = generated.write_photos(scratch / f"{width}-{quality}", 2560, 10, width, quality)
        stock = [sys.executable, PEERS / "stock_loading.py", directory]
        core_count = cpu_count()
        worker_count = max(
            (core_count, core_count + 1, 2 * core_count),
            key=lambda count: measure_command([*stock, count]).result,
        )
        overrides = [f"data.path={directory}", "data.batch_size=64", "compute.device=cpu"]
        rounds = [
            (
                time_loaders(overrides, "train")[0]["samples_per_second"],
                measure_command([*stock, worker_count]).result,
            )
            for _ in range(3)
        ]
        rate, stock_rate = map(statistics.median, zip(*rounds, strict=True))
        size = statistics.mean(file.stat().st_size for file in directory.glob("*/*"))
        print_row(
            f"{width}x{width * 3 // 4}, {size / 1000:.0f} kB",
            f"{rate:,.0f}/s",
            f"{stock_rate:,.0f}/s, {worker_count} workers",
            f"**{rate / stock_rate:.1f}x**",
        )


def measure_scaling(scratch: Path) -> None:
    def measure_row(work: str, *arguments: object) -> None:
        run = measure_command([*ORCHESTRATOR, *arguments])
        print_row(work, f"{run.seconds:.0f} s", f"{run.peak_bytes / 1e9:.2f} GB")

    print_header("Work", "Time", "Peak memory")
    small = generated.write_photos(scratch / "small", 60_000, 10, 32)
    measure_row("`data` on 60,000 JPEGs of 32x24", "data", f"data.path={small}")
    for row_count in (100_000, 1_000_000):
        table = generated.write_table(scratch / "table.csv", row_count)
        measure_row(
            f"`data` on a CSV of {row_count:,} rows and 50 columns", "data", f"data.path={table}"
        )
    streamed = "train data=image_folder data.image_size=64 data.augment.crop=0.5 model.hidden=[8]"
    streamed += " data.batch_size=128 data.val_size=1000 data.test_size=0"
    for count, class_count, work, length in (
        (20_000, 10, "A streamed epoch of", "train.epochs=1"),
        (200_000, 10, "A streamed epoch of", "train.epochs=1"),
        (1_300_000, 1000, "Listing, splitting and a first step on", "train.steps=1"),
    ):
        directory = generated.write_photos(scratch / str(count), count, class_count, 160)
        measure_row(
            f"{work} {count:,} JPEGs of 160x120",
            *streamed.split(),
            length,
            f"data.path={directory}",
        )
