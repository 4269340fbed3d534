"""The export procedure: convert, check parity, quantize, check accuracy, and only then write."""

import io
import logging
import re
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np
import torch

from orchestrator.errors import ExportError, OrchestratorError
from orchestrator.exports.backend import DISABLE_ORT_TELEMETRY_ENV, ExportBackend, RuntimeFunction
from orchestrator.exports.destination import ExportDestination
from orchestrator.exports.result import Export, ExportFormat, ExportMetrics, QuantizationReport
from orchestrator.exports.samples import ExportSamples
from orchestrator.exports.signature import RuntimeInputs
from orchestrator.inference.model import Model, create_nonfinite_output_error
from orchestrator.patching import patch_environment
from orchestrator.progress import ProgressReporter
from orchestrator.usercode.importing import activate_snapshot

PARITY_TOLERANCE = 1e-3  # Rounding error stays well below this probability difference.
_WARN_ACCURACY_LOSS, _MAX_ACCURACY_LOSS = 0.01, 0.05
# Disagreement with `predict` is also limited, because a weak model has little accuracy to lose.
_WARN_DISAGREEMENT, _MAX_DISAGREEMENT = 0.1, 0.25
_MIN_AFFECTED_SAMPLES = 3  # In a small test split, one or two samples are noise.
_MIN_TIMING_RUNS, _MAX_TIMING_RUNS, _TIMING_BUDGET_SECONDS = 5, 200, 0.25
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")
_MAX_CAUSE_LENGTH = 300
_USER_CODE_HINT = (
    " torch.export must be able to trace your network: it supports neither branches on tensor "
    "values nor NumPy calls."
)


def write_verified_export(
    model: Model,
    destination: ExportDestination,
    samples: ExportSamples,
    calibration: ExportSamples | None,
    reporter: ProgressReporter,
) -> Export:
    """Convert `model`, check it on `samples`, and write it to `destination` if it passes.

    Quantize to int8 if `calibration` is not None. `model` must be on the CPU.
    """

    @contextmanager
    def run_stage(label: str) -> Iterator[None]:
        with (
            reporter.track_task(label),
            patch_environment(DISABLE_ORT_TELEMETRY_ENV),
            _suppress_library_output(),
            activate_snapshot(model.code),
            _translate_export_errors(label, _USER_CODE_HINT if model.code else ""),
        ):
            yield

    with run_stage("Predicting"):
        expected = model.predict_probabilities(samples.features)
    if not np.isfinite(expected).all():
        raise create_nonfinite_output_error(samples.description)
    with run_stage(f"Converting to {destination.format}"):
        backend = _create_backend(destination.format, model)
        example = samples.select_rows(np.arange(1)).to_pipeline_input(model.preprocessing)
        content = backend.convert_float32(example)
    with run_stage(f"Checking in {backend.runtime}"):
        metrics = _measure_export(backend, content, samples, expected)
    _check_output_parity(metrics, backend.runtime)

    quantization, int8_warnings = None, []
    if calibration is not None:
        float32_metrics = metrics
        with run_stage("Quantizing to int8"):
            inputs = calibration.to_pipeline_input(model.preprocessing)
            boundaries = range(backend.batch_size, len(inputs), backend.batch_size)
            content = backend.quantize_int8(np.split(inputs, boundaries))
        with run_stage(f"Checking int8 in {backend.runtime}"):
            metrics = _measure_export(backend, content, samples, expected)
        assert metrics.accuracy is not None
        assert float32_metrics.accuracy is not None
        accuracy_change = metrics.accuracy - float32_metrics.accuracy
        quantization = QuantizationReport(calibration.source, float32_metrics, accuracy_change)
        int8_warnings = check_quantization_loss(metrics, quantization, len(samples))
    destination.write_atomically(content)
    for warning in int8_warnings:
        reporter.log_info(f"Warning: {warning}")
    return Export(
        **vars(metrics),
        path=destination.path,
        format=destination.format,
        runtime=backend.runtime,
        checked_on=samples.source,
        int8=quantization,
        warnings=tuple(int8_warnings),
    )


def check_quantization_loss(
    metrics: ExportMetrics, quantization: QuantizationReport, sample_count: int
) -> list[str]:
    """Return warnings about the int8 `metrics`, or raise ExportError if the loss is too large."""
    float32 = quantization.float32
    accuracy_loss, disagreement = -quantization.accuracy_change, 1 - metrics.agreement
    summary = (
        f"int8 changes the accuracy from {float32.accuracy:.2%} to {metrics.accuracy:.2%}, and "
        f"the predicted class of {disagreement:.1%} of the samples."
    )
    for fraction, limit in (accuracy_loss, _MAX_ACCURACY_LOSS), (disagreement, _MAX_DISAGREEMENT):
        if fraction > limit and round(fraction * sample_count) >= _MIN_AFFECTED_SAMPLES:
            raise ExportError(f"{summary} No file was written. Export without --int8.")
    is_notable = accuracy_loss > _WARN_ACCURACY_LOSS or disagreement > _WARN_DISAGREEMENT
    messages = [summary] if is_notable else []
    if metrics.size_bytes >= float32.size_bytes:
        messages.append("int8 does not make this model smaller.")
    return messages


def _check_output_parity(metrics: ExportMetrics, runtime: str) -> None:
    if metrics.max_difference > PARITY_TOLERANCE:
        raise ExportError(
            f"In {runtime}, the export's probabilities differ from predict's by up to "
            f"{metrics.max_difference:.2g}, but the tolerance is {PARITY_TOLERANCE:g}. No file was "
            "written. In eval mode, a custom network must be deterministic and must process the "
            "samples of a batch independently."
        )


def _create_backend(format: ExportFormat, model: Model) -> ExportBackend:
    if format == "onnx":
        from orchestrator.exports.onnx_backend import OnnxBackend

        return OnnxBackend(model)
    from orchestrator.exports.executorch_backend import ExecuTorchBackend

    return ExecuTorchBackend(model)


def _measure_export(
    backend: ExportBackend, content: bytes, samples: ExportSamples, expected: np.ndarray
) -> ExportMetrics:
    """Run the file `content` on `samples`, and compare its probabilities with `expected`."""
    inputs = backend.build_inputs(samples)
    # The first batch has one sample, so that at least two batch sizes are tested.
    starts = [0, *range(1, len(samples), backend.batch_size)]
    batches = map(slice, starts, [*starts[1:], None])
    with backend.open_runtime(content, torch.get_num_threads()) as run_batch:
        actual = np.concatenate([run_batch(_slice_inputs(inputs, rows)) for rows in batches])
    with backend.open_runtime(content, thread_count=1) as run_batch:
        latency_seconds = _measure_median_latency(run_batch, _slice_inputs(inputs, slice(1)))
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        raise ExportError(
            f"In {backend.runtime}, the export does not return a finite probability for each "
            "sample and class. No file was written."
        )
    predicted = actual.argmax(1)
    return ExportMetrics(
        size_bytes=len(content),
        latency_ms=latency_seconds * 1000,
        max_difference=float(np.abs(actual - expected).max()),
        agreement=float((predicted == expected.argmax(1)).mean()),
        accuracy=None if samples.labels is None else float((predicted == samples.labels).mean()),
    )


def _slice_inputs(inputs: RuntimeInputs, rows: slice) -> RuntimeInputs:
    return {name: values[rows] for name, values in inputs.items()}


def _measure_median_latency(run_batch: RuntimeFunction, inputs: RuntimeInputs) -> float:
    """Return the median duration in seconds, which is insensitive to slow warm-up calls."""
    durations: list[float] = []
    while len(durations) < _MIN_TIMING_RUNS or (
        len(durations) < _MAX_TIMING_RUNS and sum(durations) < _TIMING_BUDGET_SECONDS
    ):
        start = time.perf_counter()
        run_batch(inputs)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


@contextmanager
def _suppress_library_output() -> Iterator[None]:
    """Silence Python logging, warnings and stdout, which the converters use heavily."""
    root = logging.root
    disabled_level, level, handlers = root.manager.disable, root.level, root.handlers[:]
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
        # Some converters configure the root logger, which belongs to the calling program.
        root.setLevel(level)
        root.handlers[:] = handlers


@contextmanager
def _translate_export_errors(stage: str, hint: str) -> Iterator[None]:
    """Raise any converter exception as an ExportError with the first line of its root cause."""
    try:
        yield
    except OrchestratorError:
        raise
    except Exception as error:  # The converters raise many types, with pages of text.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        first_line = _ANSI_COLOR_PATTERN.sub("", str(cause)).strip().partition("\n")[0]
        raise ExportError(
            f"{stage} failed with {type(cause).__name__}: {first_line[:_MAX_CAUSE_LENGTH]}\n"
            f"No file was written.{hint}"
        ) from error
