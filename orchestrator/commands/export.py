"""The `export` command: selects validation and calibration samples, and runs the exporter."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.commands.evaluate import (
    DATA_OVERRIDE_KEYS,
    EvaluationSetup,
    load_evaluation_setup,
)
from orchestrator.commands.invocation import Invocation
from orchestrator.commands.load import check_override_keys
from orchestrator.data.discovery import detect_layout
from orchestrator.data.preparation import select_split_files
from orchestrator.errors import DataError
from orchestrator.exports.destination import ExportDestination
from orchestrator.exports.result import Export
from orchestrator.progress import ProgressReporter

if TYPE_CHECKING:
    from orchestrator.exports.samples import ExportSamples

# Few samples suffice to check output parity, but measuring int8's accuracy loss takes many.
_PARITY_SAMPLE_COUNT = 500
_ACCURACY_SAMPLE_COUNT = 2000
_CALIBRATION_SAMPLE_COUNT = 128


def export_model(
    model: str | Path,
    invocation: Invocation,
    reporter: ProgressReporter,
    *,
    format: str | None,
    out: str | Path | None,
    int8: bool,
    trust: bool,
) -> Export:
    """Write `model` to `out` as an ONNX or ExecuTorch file, if its output matches `predict`."""
    check_override_keys(invocation, ("tracking.uri", *DATA_OVERRIDE_KEYS))
    destination = ExportDestination.from_options(format, out, int8)
    # The exported file runs on the CPU, and a GPU's rounding error exceeds the parity tolerance.
    cpu_invocation = replace(invocation, overrides=[*invocation.overrides, "compute.device=cpu"])
    setup = load_evaluation_setup(model, cpu_invocation, reporter, trust)
    with reporter.track_task("Selecting samples"):
        if setup.data_path_override is None:
            samples, calibration = _sample_training_data(setup, int8, reporter)
        else:
            samples, calibration = _sample_path(setup, setup.data_path_override, int8, reporter)
    from orchestrator.exports.exporter import write_verified_export

    return write_verified_export(setup.model, destination, samples, calibration, reporter)


def _sample_training_data(
    setup: EvaluationSetup, int8: bool, reporter: ProgressReporter
) -> tuple["ExportSamples", "ExportSamples | None"]:
    """Return held-out samples and, if `int8`, calibration samples from the model's own splits."""
    from orchestrator.exports.samples import ExportSampler, generate_synthetic_samples

    try:
        data = setup.load_training_data(reporter)
    except DataError as error:
        if int8:
            raise DataError(
                f"--int8 needs real samples for calibration and evaluation. {error}"
            ) from None
        reporter.log_info(f"{error}\nChecking the export on synthetic samples instead.")
        return generate_synthetic_samples(setup.preprocessing, _PARITY_SAMPLE_COUNT), None
    sampler = ExportSampler(setup.model, setup.data_spec, reporter)
    held_out = sampler.sample_split(
        data,
        "test" if data.manifest.get_sample_count("test") else "val",
        _ACCURACY_SAMPLE_COUNT if int8 else _PARITY_SAMPLE_COUNT,
    )
    calibration = sampler.sample_split(data, "train", _CALIBRATION_SAMPLE_COUNT) if int8 else None
    return held_out, calibration


def _sample_path(
    setup: EvaluationSetup, path: str, int8: bool, reporter: ProgressReporter
) -> tuple["ExportSamples", "ExportSamples | None"]:
    """Return held-out samples and, if `int8`, calibration samples from the data at `path`."""
    from orchestrator.exports.samples import ExportSampler

    sampler = ExportSampler(setup.model, setup.data_spec, reporter)
    test_files = select_split_files(path, "test")
    setup.warn_if_training_data(test_files, reporter)
    if not int8:
        return sampler.sample_files(test_files, _PARITY_SAMPLE_COUNT), None
    train_files = detect_layout(path).splits.get("train", test_files)
    if train_files == test_files:
        return sampler.sample_disjoint(
            test_files, _ACCURACY_SAMPLE_COUNT, _CALIBRATION_SAMPLE_COUNT
        )
    return (
        sampler.sample_files(test_files, _ACCURACY_SAMPLE_COUNT),
        sampler.sample_files(train_files, _CALIBRATION_SAMPLE_COUNT),
    )
