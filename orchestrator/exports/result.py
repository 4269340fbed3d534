"""The result of an export. The field names are the keys of `export --json`.

The CLI imports this module for `--help`, so it must import no heavy library.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

ExportFormat = Literal["onnx", "executorch"]


@dataclass(frozen=True)
class ExportMetrics:
    """Measurements of an exported file in its runtime, relative to `predict`."""

    size_bytes: int
    latency_ms: float  # for one sample on one thread
    max_difference: float  # the maximum absolute error of any probability
    agreement: float  # the fraction of samples with the same predicted class
    accuracy: float | None  # None for synthetic samples


@dataclass(frozen=True)
class SampleSource:
    """The origin of the samples that an export was checked or calibrated on."""

    description: str
    count: int
    real: bool  # False for synthetic samples


@dataclass(frozen=True)
class QuantizationReport:
    calibrated_on: SampleSource
    float32: ExportMetrics  # of the unquantized export, on the same samples
    accuracy_change: float


@dataclass(frozen=True)
class Export(ExportMetrics):
    """An exported file and its measurements."""

    path: Path
    format: ExportFormat
    runtime: str
    checked_on: SampleSource
    int8: QuantizationReport | None
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path)}
