"""Runs one side of a row once: orchestrator or a peer. Shared by bench and gpu-check."""

import json
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from loky import cpu_count
from measurement import ORCHESTRATOR, PEERS, CommandMeasurement, measure_command
from torch.utils.flop_counter import FlopCounterMode

from benches.journals import summarize_journal
from benches.rows import Row
from benches.tasks import write_task
from orchestrator.config.resolution import compose_run, compose_sweep
from orchestrator.models.build import build_network

OURS = "orchestrator"
_GPU_PROCESS_COUNTS = 1, 2, 4, 8, 16
_MAX_SETTING = 8  # of threads or loader workers, except for photos
_MAX_MESSAGE_LINES = 25

Measurement = dict[str, Any]  # holds `seconds`, `val_acc` and the quantities of the row's targets


@dataclass
class Runner:
    paths: dict[str, Path]
    extra_overrides: Sequence[str]
    scratch_directory: Path
    is_quick: bool = False  # apply the row's limits on the peers' work, and sample no memory
    deadline: float = math.inf  # on time.monotonic
    # A peer's calibration result, by the row's work and the peer.
    _calibrations: dict[tuple[str, str], Measurement] = field(default_factory=dict)

    def run_side(self, row: Row, side: str, seed: int) -> Measurement:
        path = self.paths[row.data]
        overrides = [*row.overrides.split(), f"data.path={path}", *self.extra_overrides]
        overrides.append(f"seed={seed}")
        if side == OURS:
            return self._run_orchestrator(row, overrides)
        if side == "cpu":
            return self._run_orchestrator(row, [*overrides, "compute.device=cpu"])
        if self.is_quick and side in row.quick_epochs:
            # Only later epochs are compared, so the calibration can serve as the measurement.
            epoch_count = row.quick_epochs[side]
            note = f"Ran {epoch_count} epochs with each setting, and reports the fastest."
            return self._calibrate(row, side, overrides, epoch_count) | {"reduced_work": note}
        return self._run_peer_with_best_setting(row, side, overrides)

    def _run_orchestrator(self, row: Row, overrides: list[str]) -> Measurement:
        command = [*ORCHESTRATOR, "sweep" if row.is_sweep else "train", "--json", *overrides]
        with tempfile.TemporaryDirectory() as home:
            run = self._measure(command, Path(home))
            result = run.result
            measurement = {"seconds": run.seconds, "peak_bytes": run.peak_bytes} | result["metrics"]
            measurement |= summarize_journal(Path(home, "journals", result["key"], "records.jsonl"))
            if any(target.quantity == "petaflop" for target in row.targets):
                sample_count = measurement["train_samples"] * measurement["epochs"]
                flop = _count_flop_per_sample(overrides, Path(result["model"]))
                measurement["petaflop"] = flop * sample_count / 1e15
        if row.is_sweep and row.quick_trials:  # to compare with the trials that a peer runs
            trials = result["trials"][: max(row.quick_trials.values())]
            measurement["trial_val_acc"] = [trial["metrics"].get("val_acc") for trial in trials]
        # The first lines say which fast paths were abandoned, and why.
        lines = [line for line in run.stderr.splitlines() if line and not line.startswith("epoch ")]
        return measurement | {"overrides": overrides, "stderr": lines[:_MAX_MESSAGE_LINES]}

    def _run_peer_with_best_setting(self, row: Row, peer: str, overrides: list[str]) -> Measurement:
        settings, calibration = self._list_settings(row, peer), {}
        if len(settings) > 1:
            if (key := (row.work, peer)) not in self._calibrations:
                self._calibrations[key] = self._calibrate(row, peer, overrides, epoch_count=2)
            settings = [self._calibrations[key]["setting"]]
            calibration = {"calibration": self._calibrations[key]["seconds_per_epoch_by_setting"]}
        max_trials = row.quick_trials.get(peer) if self.is_quick else None
        measurement = self._run_peer(row, peer, overrides, settings, max_trials) | calibration
        if max_trials and (trial_count := compose_sweep(overrides).search.trial_count) > max_trials:
            return _extrapolate_sweep(measurement, max_trials, trial_count)
        return measurement

    def _calibrate(
        self, row: Row, peer: str, overrides: list[str], epoch_count: int
    ) -> Measurement:
        overrides = [*overrides, f"train.epochs={epoch_count}"]
        return self._run_peer(row, peer, overrides, self._list_settings(row, peer))

    def _run_peer(
        self,
        row: Row,
        peer: str,
        overrides: list[str],
        settings: list[int],
        max_trials: int | None = None,
    ) -> Measurement:
        task = write_task(overrides, row.is_sweep, self.scratch_directory, max_trials)
        run = self._measure([sys.executable, PEERS / f"{peer}.py", task, *settings])
        return {"seconds": run.seconds, "peak_bytes": run.peak_bytes} | run.result

    def _list_settings(self, row: Row, peer: str) -> list[int]:
        """List the candidates: stock's loader workers, or the expert's threads or processes."""
        cores = cpu_count()
        if row.is_sweep and peer == "stock":
            return [0]
        if row.is_sweep:
            sharing_gpu = [count for count in _GPU_PROCESS_COUNTS if count <= cores]
            return sharing_gpu if self._has_gpu else [cores]
        if row.data == "photos":
            return sorted({cores * 3 // 4, cores})
        limit = min(_MAX_SETTING, cores)
        if peer == "expert":
            return [1] if self._has_gpu else sorted({1, limit})
        # Loading in the main process can win only where workers would compete with the training.
        return sorted({limit // 2, limit} | (set() if self._has_gpu else {0}))

    @cached_property
    def _has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def _measure(self, command: Sequence[object], home: Path | None = None) -> CommandMeasurement:
        return measure_command(
            command, home=home, deadline=self.deadline, sample_memory=not self.is_quick
        )


def _extrapolate_sweep(measurement: Measurement, run_count: int, trial_count: int) -> Measurement:
    factor, training_seconds = trial_count / run_count, measurement["training_seconds"]
    return measurement | {
        "measured_seconds": measurement["seconds"],
        "seconds": measurement["seconds"] + (factor - 1) * training_seconds,
        "training_seconds": factor * training_seconds,
        "seconds_per_epoch": factor * measurement["seconds_per_epoch"],
        "reduced_work": f"Ran the first {run_count} of {trial_count} trials. Its training time is "
        f"multiplied by {factor:g}, and its start-up is counted once.",
    }


def _count_flop_per_sample(overrides: list[str], bundle: Path) -> float:
    """Count the matrix and convolution work of one forward and backward pass."""
    metadata = json.loads((bundle / "bundle.json").read_bytes())
    shape, batch_size = tuple(metadata["preprocessing"]["shape"]), 2
    network = build_network(compose_run(overrides).model, shape, len(metadata["classes"]))
    with FlopCounterMode(display=False) as counter:
        network(torch.randn(batch_size, *shape)).sum().backward()
    return counter.get_total_flops() / batch_size
