import json
import sys
import time

import pytest
from benches.gpu_report import GpuCheckReport
from benches.journals import summarize_journal
from benches.peers import evaluate_targets
from benches.rows import ROWS
from benches.sides import OURS, _extrapolate_sweep
from measurement import measure_command

ROW_BY_NAME = {row.name: row for row in ROWS}


def summarize_runs(tmp_path, epoch_end_times_by_run, speeds=(100, 1000, 500)):
    records = [{"run": "a", "time": 0, "tags": {"data.train_samples": "1000"}}]
    for run, times in epoch_end_times_by_run.items():
        records.append({"run": run, "time": 500, "tags": {"run.device": "cuda"}})
        for number, (milliseconds, speed) in enumerate(zip(times, speeds, strict=True), 1):
            point = {"metrics": {"val_acc": 0.5, "samples_per_second": speed}}
            records.append(
                point | {"run": run, "time": milliseconds, "count": ["validation", number]}
            )
    file = tmp_path / "records.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return summarize_journal(file)


def test_throughput_excludes_first_epoch(tmp_path):
    summary = summarize_runs(tmp_path, {"a": [10_500, 11_600, 13_700]})
    assert summary["samples_per_second"] == pytest.approx(2000 / 3)
    assert (summary["first_epoch_seconds"], summary["training_seconds"]) == (10, 13)
    assert summary["seconds_per_epoch"] == pytest.approx(1.6)


def test_sweep_epoch_adds_sequential_trials_and_merges_packed_ones(tmp_path):
    times = {"a": [1000, 2000, 3000], "b": [1000, 2000, 3000], "c": [5000, 5500, 6000]}
    summary = summarize_runs(tmp_path, times)
    assert summary["seconds_per_epoch"] == 1.5
    assert summary["tags"] == [{"run.device": "cuda", "runs": 3}]


@pytest.mark.parametrize(
    ("name", "runs", "expected"),
    [
        ("G4", {OURS: {"petaflop": 0.3, "training_seconds": 4}}, [(0.3, True), (4, False)]),
        ("G5", {OURS: {"samples_per_second": 4000}}, [(4000, True)]),
        (
            "G5",
            {OURS: {"samples_per_second": 3000}, "stock": {"samples_per_second": 1000}},
            [(3000, False), (3, True)],
        ),
        ("G3", {OURS: {"seconds": 10}, "expert": {"seconds": 15}}, [(1.5, False)]),
    ],
)
def test_target_comparison_respects_quantity_direction(name, runs, expected):
    comparisons = evaluate_targets(ROW_BY_NAME[name], {side: [run] for side, run in runs.items()})
    assert [(comparison.value, comparison.is_met) for comparison in comparisons] == expected


def test_extrapolation_counts_start_up_once():
    measured = {"seconds": 15, "training_seconds": 10, "seconds_per_epoch": 1}
    scaled = _extrapolate_sweep(measured, run_count=16, trial_count=64)
    assert (scaled["seconds"], scaled["seconds_per_epoch"]) == (45, 4)
    assert "16 of 64" in scaled["reduced_work"]


def test_report_saves_failures_and_timeouts(tmp_path):
    report = GpuCheckReport(tmp_path / "report.json", {})
    with report.record_failure("exits"):
        measure_command([sys.executable, "-c", "raise SystemExit('no ' + 'device')"])
    with report.record_failure("hangs"):
        measure_command(
            [sys.executable, "-c", "import time; time.sleep(99)"], deadline=time.monotonic() + 1
        )
    exited, hung = json.loads(report.file.read_text())["failures"]
    assert "no device" in exited["output"]
    assert "Killed at the timeout" in hung["output"]
