"""Timings and tags of a finished command, from its journal."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.tracking.journal import read_json_lines


def summarize_journal(file: Path) -> dict[str, Any]:
    """Return the `run.*` tags and the epoch times. A single run also gets its throughput."""
    tags: dict[str, dict[str, str]] = defaultdict(dict)
    validations: dict[str, list[dict[str, Any]]] = defaultdict(list)
    start_time, sample_count = math.inf, 0
    for record, _ in read_json_lines(file):
        new_tags = record.get("tags", {})
        sample_count = int(new_tags.get("data.train_samples", sample_count))
        if run_tags := {key: value for key, value in new_tags.items() if key.startswith("run.")}:
            tags[record["run"]] |= run_tags
            start_time = min(start_time, record["time"] / 1000)
        if record.get("count", [None])[0] == "validation":
            validations[record["run"]].append(record["metrics"] | {"time": record["time"] / 1000})
    intervals = [(points[0]["time"], points[-1]["time"]) for points in validations.values()]
    epoch_count = max(map(len, validations.values()))
    tag_counts = Counter(json.dumps(run_tags, sort_keys=True) for run_tags in tags.values())
    summary = {
        "tags": [json.loads(text) | {"runs": count} for text, count in tag_counts.items()],
        "epochs": epoch_count,
        "train_samples": sample_count,
        # From the first run's start to the last validation, so with any capture and compilation.
        "fit_seconds": max(end for _, end in intervals) - start_time,
        # With validation and without the first epoch. Trials that overlap in time count once.
        "seconds_per_epoch": _compute_union_length(intervals) / max(1, epoch_count - 1),
    }
    if len(validations) == 1:
        summary |= _summarize_run(*validations.values(), sample_count)
    return summary


def _summarize_run(points: list[dict[str, Any]], sample_count: int) -> dict[str, Any]:
    epoch_seconds = [sample_count / point["samples_per_second"] for point in points]
    steady_seconds = epoch_seconds[1:] or epoch_seconds
    return {
        "training_seconds": sum(epoch_seconds),
        "first_epoch_seconds": epoch_seconds[0],
        "samples_per_second": sample_count * len(steady_seconds) / sum(steady_seconds),
        "val_acc_by_epoch": [point["val_acc"] for point in points],
    }


def _compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    length, covered_until = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return length
