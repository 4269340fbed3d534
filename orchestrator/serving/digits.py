"""Normalization of a handwritten digit to the training data's size, position and stroke width.

Strokes are rasterized on the server, so that the web page and the API share one tested code path.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from scipy import ndimage

from orchestrator.data.manifest import Preprocessing
from orchestrator.serving.stroke_mask import (
    MASK_SIZE,
    estimate_stroke_width,
    extract_stroke_mask,
    rasterize_strokes,
)

# The working resolution. It is below the mask's, so that stretching a mask leaves no gaps.
_GRID_SIZE = MASK_SIZE // 2
_MAX_IMAGE_SIZE = 64


@dataclass(frozen=True)
class _DigitStyle:
    """The geometry of a data set's digits. Lengths are fractions of the image size."""

    height: float
    width: float
    max_vertical_stretch: float  # how far a wide digit is stretched toward `height`
    deskew_fraction: float  # the fraction of the slant that is removed
    stroke_width: float
    foreground_fraction: float | None  # if set, strokes thicken to cover this part of the image
    center_of_mass: tuple[float | None, float]  # (y, x); None keeps the bounding box centered


# A bounding box of 20 out of 28 pixels, with the center of mass on the pixel with index 14.
_MNIST_STYLE = _DigitStyle(
    height=20 / 28,
    width=20 / 28,
    max_vertical_stretch=1,
    deskew_fraction=0,
    stroke_width=2.5 / 28,
    foreground_fraction=None,
    center_of_mass=(14.5 / 28, 14.5 / 28),
)
# These 8x8 digits fill the height, are nearly upright, and have similar foreground areas.
_SKLEARN_STYLE = _DigitStyle(
    height=1,
    width=5.5 / 8,
    max_vertical_stretch=2,
    deskew_fraction=0.6,
    stroke_width=1.4 / 8,
    foreground_fraction=18.5 / 64,
    center_of_mass=(None, 0.52),
)


@dataclass(frozen=True)
class DigitNormalizer:
    """Converts strokes or an image of a digit to uint8 pixels in the model's input `shape`."""

    shape: tuple[int, ...]
    style: _DigitStyle
    is_dark_on_light: bool

    @classmethod
    def create_for_model(cls, preprocessing: Preprocessing, classes: Sequence[str]) -> Self | None:
        """Return None unless `classes` are 0 to 9 and the inputs are small, square and gray."""
        shape, mean, pixel_max = preprocessing.shape, preprocessing.mean, preprocessing.pixel_max
        if pixel_max is None or len(shape) != 3 or sorted(classes) != list(string.digits):
            return None
        is_grayscale = shape[0] == 1 or mean == mean[:1] * 3
        if not is_grayscale or not shape[1] == shape[2] <= _MAX_IMAGE_SIZE:
            return None
        style = _SKLEARN_STYLE if shape[1] <= 8 else _MNIST_STYLE
        return cls(shape, style, is_dark_on_light=mean[0] > pixel_max / 2)

    def normalize_strokes(self, strokes: Sequence[np.ndarray]) -> np.ndarray:
        return self._render_mask(rasterize_strokes(strokes), stroke_width=1)

    def normalize_image(self, path: Path) -> np.ndarray:
        mask = extract_stroke_mask(path)
        return self._render_mask(mask, estimate_stroke_width(mask))

    def _render_mask(self, mask: np.ndarray, stroke_width: float) -> np.ndarray:
        """Scale, thicken, center and downsample `mask`, whose strokes have `stroke_width`."""
        style = self.style
        # Dilate thin strokes to the style's width. Thick strokes are not eroded.
        scaled_width = stroke_width * style.height * _GRID_SIZE / MASK_SIZE
        dilation = max(0, style.stroke_width * _GRID_SIZE - scaled_width)
        distance = ndimage.distance_transform_edt(~self._fit_to_grid(mask, dilation))
        fraction = style.foreground_fraction
        radius = np.quantile(distance, fraction) if fraction else dilation / 2
        coverage = (radius + 0.5 - distance).clip(distance == 0, 1)
        shift_y, shift_x = (
            0 if target is None else round(target * _GRID_SIZE - 0.5 - _compute_centroid(profile))
            for target, profile in zip(
                style.center_of_mass, (coverage.sum(1), coverage.sum(0)), strict=True
            )
        )
        image = Image.fromarray((coverage * 255).astype(np.uint8))
        centered = image.crop((-shift_x, -shift_y, _GRID_SIZE - shift_x, _GRID_SIZE - shift_y))
        pixels = np.asarray(centered.resize(list(self.shape[1:]), Image.Resampling.BOX))
        return np.broadcast_to(255 - pixels if self.is_dark_on_light else pixels, self.shape)

    def _fit_to_grid(self, mask: np.ndarray, dilation: float) -> np.ndarray:
        """Deskew `mask`, and scale it so that it fills the style's box after `dilation`."""
        style, points = self.style, np.argwhere(mask).astype(np.float64)
        y, x = (points - points.mean(0)).T
        slant = np.clip(y @ x / (y @ y + 1), -1, 1)
        points[:, 1] -= style.deskew_fraction * slant * y
        points -= points.min(0)
        extent = points.max(0) + 1
        box_size = np.array([style.height, style.width]) * _GRID_SIZE - dilation
        scale = np.minimum(box_size / extent, box_size[0] / extent.max())
        scale[0] = min(box_size[0] / extent[0], scale[0] * style.max_vertical_stretch)
        coordinates = (points + 0.5 - extent / 2) * scale + _GRID_SIZE / 2
        grid = np.zeros((_GRID_SIZE, _GRID_SIZE), bool)
        grid[tuple(coordinates.astype(int).T)] = True
        return grid


def _compute_centroid(weights: np.ndarray) -> float:
    return float(weights @ np.arange(len(weights)) / weights.sum())
