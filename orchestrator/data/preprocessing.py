"""Fitting of `Preprocessing` on the training rows, and its application to new tables and arrays."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.data.manifest import FaintSampleKind, Preprocessing
from orchestrator.errors import DataError
from orchestrator.spec.data import DataSpec

if TYPE_CHECKING:
    from orchestrator.data.tables.table import Table

_CHUNK_BYTES = 2**22
_ONE_WITH_TOLERANCE = 1.001
# A fractional image with no value above this is not taken for one in the range 0 to 255.
_MAX_OVERSHOOT = 16


def fit_preprocessing(
    features: "np.ndarray | Table",
    rows: np.ndarray,
    spec: DataSpec,
    target: str,
    pixel_max: float | None,
) -> tuple[np.ndarray, Preprocessing]:
    """Return all `features` as an array, and their preprocessing, fitted on `rows` only.

    `target` is the label column of a table. If `pixel_max` is None, it is inferred from the values.
    """
    encoding = None
    if not isinstance(features, np.ndarray):
        # Imported here, so that other formats do not load pandas and PyArrow.
        from orchestrator.data.tables.encoding import encode_table, fit_encoding

        encoding = fit_encoding(features, rows, target, spec.columns)
        features = encode_table(features, encoding)
    pixel_max = pixel_max or _infer_pixel_max(features)
    if pixel_max is not None and spec.normalize == "unit":
        mean, std = [0.0], [pixel_max]
    elif pixel_max is None and encoding is not None:  # the encoding has standardized the columns
        mean, std = [0.0], [1.0]
    else:
        mean, std = compute_moments(features, rows)
    return features, Preprocessing(
        shape=features.shape[1:],
        mean=tuple(mean),
        std=tuple(std),
        pixel_max=pixel_max,
        resize=spec.resize,
        table=encoding,
        faint_samples="none" if pixel_max in (None, 1) else classify_faint_samples(features, rows),
    )


def compute_moments(features: np.ndarray, rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation of each channel or feature over `rows`."""
    channels = features.shape[1]
    # Shift by the first sample, or a large mean would cancel out a small variance.
    shift = features[rows[0]].reshape(channels, -1).mean(1, dtype=np.float64)
    sums, square_sums = np.zeros(channels), np.zeros(channels)
    for chunk in iter_chunks(features, rows):
        shifted = chunk.reshape(len(chunk), channels, -1) - shift[:, None]
        sums += shifted.sum((0, 2))
        square_sums += np.einsum("ncp,ncp->c", shifted, shifted)
    count = len(rows) * features[0].size // channels
    std = np.sqrt(np.maximum(square_sums / count - (sums / count) ** 2, 0))
    return (shift + sums / count).tolist(), np.where(std > 1e-6, std, 1.0).tolist()


def classify_faint_samples(images: np.ndarray, rows: np.ndarray) -> FaintSampleKind:
    """Return which kind of image among `rows` could be mistaken for one scaled from 0 to 1."""
    maxima = images.max((1, 2, 3))[rows]
    faint_rows = rows[(maxima > 0) & (maxima <= _ONE_WITH_TOLERANCE)]
    if not len(faint_rows):
        return "none"
    flat_images = images[faint_rows].reshape(len(faint_rows), -1)
    return "whole" if _is_integer_valued(flat_images).all() else "any"


def iter_chunks(features: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `features[rows]` in chunks of bounded size, because it may not fit in memory."""
    size = max(1, _CHUNK_BYTES // features[0].nbytes)
    return (features[rows[start : start + size]] for start in range(0, len(rows), size))


def preprocess_features(
    features: "np.ndarray | Table", preprocessing: Preprocessing, source: str
) -> np.ndarray:
    """Convert `features` to the shape and scale of the training data, without normalizing them.

    `source` names the input in error messages.
    """
    if not isinstance(features, np.ndarray):
        features = _encode_table(features, preprocessing, source)
    elif preprocessing.has_columns:
        raise DataError(
            f"{source} is not a table with named columns, but the training data was. Use a table."
        )
    features = _reshape_features(features, preprocessing.shape, source)
    if features.dtype != np.uint8:
        features = features.astype(np.float32, copy=False)
        if not np.isfinite(features).all():
            raise DataError(f"{source} has values that are not finite. Replace or remove them.")
    if preprocessing.pixel_max is None or not len(features):
        return features
    return _rescale_pixels(features, preprocessing, source)


def _infer_pixel_max(features: np.ndarray) -> float | None:
    if features.ndim != 4 or features.min() < 0 or (maximum := features.max()) > 255:
        return None
    return 1.0 if maximum <= 1 else 255.0


def _encode_table(table: "Table", preprocessing: Preprocessing, source: str) -> np.ndarray:
    from orchestrator.data.tables.encoding import encode_table, infer_pixel_encoding

    encoding = preprocessing.table or infer_pixel_encoding(table)
    if encoding is None:
        raise DataError(
            f"{source} is not a table of pixels, and the model was not trained on a table. "
            "Use the format of the training data."
        )
    return encode_table(table, encoding)


def _reshape_features(features: np.ndarray, shape: tuple[int, ...], source: str) -> np.ndarray:
    """Reshape channels-last images, grayscale images without a channel axis, and flat rows."""
    actual = features.shape[1:]
    if actual == shape:
        return features
    if len(shape) == 3 and actual == (*shape[1:], shape[0]):
        return features.transpose(0, 3, 1, 2)
    if (
        actual == (math.prod(shape),)
        or (1, *actual) == shape
        or (len(shape) == 1 and math.prod(actual) == shape[0])
    ):
        return features.reshape(-1, *shape)
    alternative = ", or image files or Pillow images, which are resized" if len(shape) == 3 else ""
    raise DataError(
        f"{source} has samples of shape {actual}, but the training data had {shape}. "
        f"Give that shape{alternative}."
    )


def _rescale_pixels(images: np.ndarray, preprocessing: Preprocessing, source: str) -> np.ndarray:
    """Convert `images` between the range 0 to 1 and the range of the training pixels.

    The range of each image is detected separately, so that its prediction does not depend on the
    rest of the batch.
    """
    pixel_max = preprocessing.pixel_max or 255
    flat = images.reshape(len(images), -1)
    minima, maxima = flat.min(1).astype(np.float32), flat.max(1).astype(np.float32)
    is_integer = _is_integer_valued(flat)
    if pixel_max == 1:
        # Fractional values slightly above 1 are interpolation overshoot, not a dark 8-bit image.
        needs_scaling = (maxima > _ONE_WITH_TOLERANCE) & (is_integer | (maxima > _MAX_OVERSHOOT))
        factor = 1 / 255
    else:
        faint_kind = preprocessing.faint_samples
        occurs_in_training = (is_integer & (faint_kind == "whole")) | (faint_kind == "any")
        needs_scaling = (maxima > 0) & (maxima <= _ONE_WITH_TOLERANCE) & ~occurs_in_training
        factor = pixel_max
    factors = np.where(needs_scaling, factor, 1).astype(np.float32)
    is_out_of_range = (minima < 0) | (maxima * factors > pixel_max * _ONE_WITH_TOLERANCE)
    if is_out_of_range.any():
        index = int(is_out_of_range.argmax())
        raise DataError(
            f"{source} has values from {minima[index]:g} to {maxima[index]:g} in sample "
            f"{index + 1}, but the training pixels range from 0 to {pixel_max:g}. "
            "Give raw pixels: the model normalizes them."
        )
    return (flat * factors[:, None]).reshape(images.shape) if needs_scaling.any() else images


def _is_integer_valued(flat_images: np.ndarray) -> np.ndarray:
    if flat_images.dtype == np.uint8:
        return np.ones(len(flat_images), bool)
    return np.asarray((flat_images == flat_images.round()).all(1))
