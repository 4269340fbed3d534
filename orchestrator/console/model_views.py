"""Text views of evaluations, predictions and exports."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich import filesize
from rich.console import RenderableType
from rich.table import Table

from orchestrator.console.output import add_row, create_table
from orchestrator.console.run_views import format_score
from orchestrator.formatting import pluralize

if TYPE_CHECKING:
    from orchestrator.exports.result import Export, ExportMetrics, SampleSource
    from orchestrator.inference.results import Evaluation, Prediction

_MAX_CONFUSION_MATRIX_CLASSES = 20
_MAX_CLASS_HEADERS_WIDTH = 50


def render_evaluation(evaluation: "Evaluation") -> Iterator[RenderableType]:
    top5 = f"  top-5 {evaluation.top5_accuracy:.2%}" if len(evaluation.classes) > 5 else ""
    yield f"{format_score(evaluation.correct, evaluation.total, evaluation.loss)}{top5}\n"
    table = create_table("class", ">precision", ">recall", ">F1", ">samples")
    for name, metrics in evaluation.per_class.items():
        scores = (f"{score:.3f}" for score in (metrics.precision, metrics.recall, metrics.f1))
        add_row(table, name, *scores, metrics.support)
    yield from (table, "")
    if len(evaluation.classes) > _MAX_CONFUSION_MATRIX_CLASSES:
        yield "The confusion matrix is too large to print. Use --json to get it."
    else:
        yield _render_confusion_matrix(evaluation)


def format_predictions(predictions: Sequence["Prediction"]) -> str:
    """Format `predictions` as plain lines; a Rich table of a million rows would take minutes."""
    input_width = max((len(prediction.input) for prediction in predictions), default=0)
    label_width = max((len(prediction.label) for prediction in predictions), default=0)
    return "".join(
        f"{prediction.input:<{input_width}}  {prediction.label:<{label_width}}  "
        f"{prediction.probabilities[prediction.label]:6.1%}\n"
        for prediction in predictions
    )


def render_export(export: "Export") -> Iterator[RenderableType]:
    yield f"Wrote {export.path}"
    yield f"Checked in {export.runtime} on {_format_sample_source(export.checked_on)}"
    table = create_table(
        "", ">size", ">latency", ">accuracy", ">agreement with predict", ">max difference"
    )
    if quantization := export.int8:
        yield f"Calibrated on {_format_sample_source(quantization.calibrated_on)}"
        baseline = quantization.float32
        add_row(table, "float32", *_format_export_metrics(baseline))
        add_row(table, "int8", *_format_export_metrics(export))
        add_row(
            table,
            "change",
            f"{export.size_bytes / baseline.size_bytes:.2f}x",
            f"{export.latency_ms / baseline.latency_ms:.2f}x",
            f"{quantization.accuracy_change * 100:+.2f} points",
        )
    else:
        add_row(table, "float32", *_format_export_metrics(export))
    yield from ("", table)


def _render_confusion_matrix(evaluation: "Evaluation") -> Table:
    classes = evaluation.classes
    # Label the columns by index if the class names would not fit side by side.
    uses_indices = max(map(len, classes)) * len(classes) > _MAX_CLASS_HEADERS_WIDTH
    headers = [str(index) if uses_indices else name for index, name in enumerate(classes)]
    table = create_table("true \\ predicted", *(f">{header}" for header in headers))
    for header, name, counts in zip(headers, classes, evaluation.confusion, strict=True):
        add_row(table, f"{header} {name}" if uses_indices else name, *counts)
    return table


def _format_sample_source(source: "SampleSource") -> str:
    if source.real:
        return f"{pluralize(source.count, 'sample')} of {source.description}"
    return f"{pluralize(source.count, 'synthetic sample')}: {source.description}"


def _format_export_metrics(metrics: "ExportMetrics") -> list[str]:
    return [
        filesize.decimal(metrics.size_bytes),
        f"{metrics.latency_ms:.3f} ms",
        "-" if metrics.accuracy is None else f"{metrics.accuracy:.2%}",
        f"{metrics.agreement:.2%}",
        f"{metrics.max_difference:.2g}",
    ]
