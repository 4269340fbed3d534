"""Plots of one run: metric curves, the confusion matrix and misclassified samples."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import date, timedelta

import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image

from orchestrator.data.manifest import Manifest
from orchestrator.data.tables.schema import CategoryColumn, ColumnEncoding, DateColumn
from orchestrator.inference.results import Evaluation
from orchestrator.inference.scoring import Misclassification
from orchestrator.plots.figures import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    TEXT_COLOR,
    add_axes,
    create_figure,
    format_metric_axis,
    plot_table,
    render_png,
    truncate_text,
)
from orchestrator.spec.objective import Objective, find_metric, format_metric
from orchestrator.tracking.history import MetricCurves

_SUBPLOT_WIDTH_INCHES = 5.0
_MAX_CURVE_MARKERS = 30
_MAX_CONFUSION_MATRIX_CLASSES = 20
_MAX_TABLE_COLUMNS = 8
_TILES_PER_ROW = 8
_TILE_INCHES, _TILE_GAP_INCHES, _CAPTION_INCHES = 1.2, 0.15, 0.62


def plot_curves(
    title: str, curves: MetricCurves, objective: Objective, best_position: int, unit: str
) -> bytes:
    """Plot training against validation `curves`, and mark the saved weights at `best_position`.

    `unit` is "epoch" or "step", the unit of `best_position` and of the x axis.
    """
    candidates = (
        find_metric("val_loss", curves),
        objective.find_monitored_metric(curves),
        find_metric("val_acc", curves),
    )
    metrics = [metric for metric in dict.fromkeys(candidates) if metric]
    figure = create_figure(title, _SUBPLOT_WIDTH_INCHES * max(2, len(metrics)), 4.2)
    for index, metric in enumerate(metrics):
        left = index * _SUBPLOT_WIDTH_INCHES
        right = (len(metrics) - index - 1) * _SUBPLOT_WIDTH_INCHES
        axes = add_axes(figure, left + 0.7, 0.55, right + 0.2)
        for name, color in ((_find_training_metric(metric, curves), BLUE), (metric, ORANGE)):
            if name:
                steps = sorted(curves[name])
                values = [curves[name][step] for step in steps]
                marker = "." if len(steps) <= _MAX_CURVE_MARKERS else ""
                axes.plot(steps, values, color=color, marker=marker, label=name)
        axes.axvline(best_position, color=GRAY, linestyle="--", linewidth=1)
        best_value = curves[metric].get(best_position, math.nan)
        best_point = best_position, best_value
        axes.plot(*best_point, "o", color=TEXT_COLOR, fillstyle="none", markersize=9, label="saved")
        suffix = f": {format_metric(metric, best_value)}" if math.isfinite(best_value) else ""
        axes.set(title=f"{metric} at the best {unit}, {best_position}{suffix}", xlabel=unit)
        axes.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        format_metric_axis(axes.yaxis, metric, max(curves[metric].values()))
        axes.legend()
    return render_png(figure)


def plot_confusion_matrix(evaluation: Evaluation, split: str) -> bytes:
    """Plot the confusion matrix. With many classes, merge all but the most confused into one."""
    confusion, class_count = evaluation.confusion, len(evaluation.classes)
    error_counts = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    plotted = np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CONFUSION_MATRIX_CLASSES])
    labels = [truncate_text(evaluation.classes[index], 20) for index in plotted]
    membership = (plotted[:, None] == np.arange(class_count)).astype(int)
    subtitle = "Shaded by fraction of the row"
    if class_count > len(plotted):
        labels.append("(others)")
        membership = np.vstack([membership, 1 - membership.sum(0)])
        subtitle += f"; the {len(plotted)} most confused of {class_count:,} classes"
    counts = membership @ confusion @ membership.T
    row_fractions = counts / counts.sum(1, keepdims=True).clip(1)

    label_length = max(map(len, labels))
    rotates_labels = label_length * len(labels) > 40
    left, bottom = 0.5 + 0.09 * label_length, 0.6 + (0.07 * label_length if rotates_labels else 0)
    side = max(4.6, 0.42 * len(labels))
    title = (
        f"{evaluation.correct:,} of {evaluation.total:,} correct on the {split} split "
        f"({evaluation.accuracy:.2%})"
    )
    figure = create_figure(title, left + side + 0.3, bottom + side + 0.8)
    axes = add_axes(figure, left, bottom, 0.3)
    # The square root makes fractions of a few percent visible.
    axes.pcolormesh(np.sqrt(row_fractions), cmap="Blues", vmin=0, vmax=1)
    font_size = 14 if len(labels) < 5 else 8.5
    for row, column in zip(*counts.nonzero(), strict=True):
        color = "white" if row_fractions[row, column] > 0.35 else TEXT_COLOR
        x, y, text = column + 0.5, row + 0.5, f"{counts[row, column]:,}"
        axes.text(x, y, text, color=color, size=font_size, ha="center", va="center")
    centers = np.arange(len(labels)) + 0.5
    rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if rotates_labels else {}
    axes.set_xticks(centers, labels, minor=False, **rotation)
    axes.set_yticks(centers, labels)
    axes.set(xlabel="predicted", ylabel="true", ylim=(len(labels), 0))
    axes.set_title(subtitle, size=9)
    return render_png(figure)


def plot_misclassifications(
    samples: Sequence[Misclassification], origins: Sequence[str], manifest: Manifest, split: str
) -> bytes:
    """Plot `samples` as an image mosaic or a table. `origins` are their file names or rows."""
    title = f"The most confident misclassifications on the {split} split"
    preprocessing, classes = manifest.preprocessing, manifest.classes
    if preprocessing.pixel_max and preprocessing.shape[0] in (1, 3):
        return _plot_mosaic(title, samples, origins, manifest, preprocessing.pixel_max)
    columns = preprocessing.table.columns[:_MAX_TABLE_COLUMNS] if preprocessing.table else ()
    rows = [
        [
            origin,
            classes[sample.true_class],
            classes[sample.predicted_class],
            f"{sample.confidence:.1%}",
            *_decode_cells(_denormalize_inputs(sample, manifest), columns),
        ]
        for sample, origin in zip(samples, origins, strict=True)
    ]
    headers = ["sample", "true", "predicted", "confidence", *(column.name for column in columns)]
    return plot_table(title, headers, rows)


def _find_training_metric(validation_metric: str, curves: MetricCurves) -> str | None:
    """Return the training counterpart of `validation_metric`, under any common naming scheme."""
    if not (match := re.fullmatch(r"(?i)val(?:id|idation)?[_/ .-](.+)", validation_metric)):
        return None
    pattern = rf"(?i)(train(ing)?[_/ .-])?{re.escape(match[1])}(_epoch|_step)?"
    return min((name for name in curves if re.fullmatch(pattern, name)), default=None)


def _plot_mosaic(
    title: str,
    samples: Sequence[Misclassification],
    origins: Sequence[str],
    manifest: Manifest,
    pixel_max: float,
) -> bytes:
    cell_width, cell_height = _TILE_INCHES + _TILE_GAP_INCHES, _TILE_INCHES + _CAPTION_INCHES
    height = 0.5 + math.ceil(len(samples) / _TILES_PER_ROW) * cell_height
    figure = create_figure(title, _TILES_PER_ROW * cell_width + _TILE_GAP_INCHES, height)
    tile_pixels, inches = round(_TILE_INCHES * figure.dpi), figure.dpi_scale_trans
    overlays = []
    for index, (sample, origin) in enumerate(zip(samples, origins, strict=True)):
        row, column = divmod(index, _TILES_PER_ROW)
        left, top = _TILE_GAP_INCHES + column * cell_width, 0.5 + row * cell_height
        values = _denormalize_inputs(sample, manifest) * (255 / pixel_max)
        pixels = values.round().clip(0, 255).astype(np.uint8)
        image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])
        resampling = Image.Resampling.NEAREST if image.height < 48 else Image.Resampling.BICUBIC
        position = round(left * figure.dpi), round(top * figure.dpi)
        overlays.append((image.resize((tile_pixels, tile_pixels), resampling), position))

        predicted_class = truncate_text(manifest.classes[sample.predicted_class], 11)
        true_class = truncate_text(manifest.classes[sample.true_class], 15)
        prediction = f"{predicted_class} ({sample.confidence:.0%})"
        details = f"true: {true_class}\n{truncate_text(origin, 21)}"
        tile_bottom = height - top - _TILE_INCHES
        figure.text(left, tile_bottom - 0.15, prediction, color=RED, size=8.5, transform=inches)
        figure.text(left, tile_bottom - 0.21, details, size=7.5, va="top", transform=inches)
    return render_png(figure, overlays)


def _denormalize_inputs(sample: Misclassification, manifest: Manifest) -> np.ndarray:
    mean, std = manifest.preprocessing.mean, manifest.preprocessing.std
    return np.asarray((sample.inputs.T * std + mean).T)


def _decode_cells(features: np.ndarray, columns: Sequence[ColumnEncoding]) -> Iterator[str]:
    """Yield the value of each of `columns`, reconstructed from the encoded `features`."""
    for column in columns:
        encoded, features = features[: column.width], features[column.width :]
        if isinstance(column, CategoryColumn):
            active_bits = np.flatnonzero(encoded > 0.5)
            code = int((2**active_bits).sum() if column.binary else (active_bits + 1).sum())
            yield column.values[code - 1] if code else "(other)"
        elif column.missing_fraction and encoded[-1] > 0.5:
            yield ""
        else:
            value = float(encoded[0]) * column.scale.std + column.scale.mean
            if isinstance(column, DateColumn):
                yield str(date(1970, 1, 1) + timedelta(value + 0.01))
            else:  # Round to the precision that float32 preserves.
                decimals = 5 - math.ceil(math.log10(column.scale.std))
                yield f"{'≈' if decimals < 0 else ''}{round(value, decimals) + 0.0:.12g}"
