"""Data augmentation of image batches, with separate random parameters for each image.

The host samples the parameters. Applying them uses only tensor operations of fixed shapes, so it
can be captured in a CUDA graph.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from orchestrator.spec.data import AugmentSpec

_MAX_CROP_ASPECT_RATIO = 4 / 3
# The columns of an image's parameters. A box is (top, left, bottom, right).
_WARP, _FLIP, _CUTOUT, _CUTMIX, _MIXUP = slice(0, 6), 6, slice(7, 11), slice(11, 15), 15
PARAMETER_COUNT = 16


def sample_augmentation(
    spec: AugmentSpec, rng: np.random.Generator, image_count: int, image_shape: Sequence[int]
) -> np.ndarray:
    """Return a row of float32 parameters for each image of a batch."""
    size = height, width = image_shape[-2:]
    parameters = np.zeros((image_count, PARAMETER_COUNT), np.float32)
    if _needs_warp(spec):
        parameters[:, _WARP] = _sample_warps(spec, rng, image_count, height, width).reshape(-1, 6)
    elif spec.flip:
        parameters[:, _FLIP] = rng.random(image_count) < 0.5
    if spec.cutout:
        parameters[:, _CUTOUT] = _build_boxes(rng.integers(0, size, (image_count, 2)), spec.cutout)
    if spec.cutmix and not (spec.mixup and rng.random() < 0.5):
        sides = np.sqrt(rng.beta(spec.cutmix, spec.cutmix, (image_count, 1))) * size
        parameters[:, _CUTMIX] = _build_boxes(rng.integers(0, size, (image_count, 2)), sides)
    elif spec.mixup:
        parameters[:, _MIXUP] = rng.beta(spec.mixup, spec.mixup, image_count)
    return parameters


def transform_images(
    images: torch.Tensor, spec: AugmentSpec, parameters: torch.Tensor
) -> torch.Tensor:
    """Apply the augmentations that leave the labels unchanged."""
    if _needs_warp(spec):
        images = _warp_images(images, parameters[:, _WARP].unflatten(1, (2, 3)))
    elif spec.flip:
        images = torch.where(parameters[:, _FLIP, None, None, None] > 0, images.flip(3), images)
    if spec.cutout:
        images = images.masked_fill(_build_masks(images, parameters[:, _CUTOUT]), 0)
    return images


def augment_batch(
    images: torch.Tensor,
    labels: torch.Tensor,
    class_count: int,
    spec: AugmentSpec,
    parameters: torch.Tensor,
    batch_size: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Transform `images`, and mix each with its predecessor if `spec` has mixup or cutmix.

    The labels of mixed images are each class's fraction of the pixels. With `batch_size`,
    `images` contains several batches, and each is mixed within itself.
    """

    def roll_batches(samples: torch.Tensor) -> torch.Tensor:
        batches: torch.Tensor = samples.unflatten(0, (-1, batch_size or len(samples)))
        return batches.roll(1, 1).flatten(0, 1)

    images = transform_images(images, spec, parameters)
    if not spec.mixes_samples:
        return images, labels
    # A batch uses one of the two; the other's parameters are zero.
    weights = parameters[:, _MIXUP, None, None, None]
    if spec.cutmix:
        weights = weights + _build_masks(images, parameters[:, _CUTMIX])
    one_hot = (labels[:, None] == torch.arange(class_count, device=labels.device)).float()
    return (
        images.lerp(roll_batches(images), weights),
        one_hot.lerp(roll_batches(one_hot), weights.mean((2, 3))),
    )


def compute_crop_box(
    draws: Sequence[float], min_area: float, width: int, height: int
) -> tuple[float, float, float, float]:
    """Return the left, top, width and height of a random crop.

    `draws` are four uniform samples from 0 to 1: for area, aspect ratio, left and top. `min_area`
    is the lower bound of the sampled area, as a fraction of the image.
    """
    area = width * height * (min_area + (1 - min_area) * draws[0])
    aspect_ratio = _MAX_CROP_ASPECT_RATIO ** (2 * draws[1] - 1)
    box_width, box_height = math.sqrt(area * aspect_ratio), math.sqrt(area / aspect_ratio)
    # Shrink an oversized box instead of clipping it, to keep its aspect ratio.
    scale = min(1, width / box_width, height / box_height)
    box_width, box_height = min(width, box_width * scale), min(height, box_height * scale)
    return (width - box_width) * draws[2], (height - box_height) * draws[3], box_width, box_height


def _needs_warp(spec: AugmentSpec) -> bool:
    return bool(spec.rotation or spec.zoom or spec.shift or spec.crop)


def _sample_warps(
    spec: AugmentSpec, rng: np.random.Generator, count: int, height: int, width: int
) -> np.ndarray:
    """Return a 2x3 affine matrix for each of `count` images."""
    angle = np.deg2rad(rng.uniform(-spec.rotation, spec.rotation, count))
    scale = 1 / rng.uniform(1 - spec.zoom, 1 + spec.zoom, count)
    mirror = rng.choice([-1, 1], count) if spec.flip else np.ones(count)
    shift_x, shift_y = rng.integers(-spec.shift, spec.shift + 1, (2, count))
    cos, sin = np.cos(angle) * scale, np.sin(angle) * scale
    # Maps output to input coordinates, which range from -1 to 1 along both axes.
    warps = np.array(
        [
            [cos * mirror, -sin * height / width, 2 * shift_x / width],
            [sin * mirror * width / height, cos, 2 * shift_y / height],
        ],
        dtype=np.float32,
    ).transpose(2, 0, 1)
    if spec.crop:
        draws = rng.random((count, 4)).tolist()
        boxes = [compute_crop_box(image_draws, spec.crop, width, height) for image_draws in draws]
        corner, size = np.array(boxes).reshape(count, 2, 2).transpose(1, 0, 2) / (width, height)
        warps *= size[:, :, None]
        warps[:, :, 2] += 2 * corner + size - 1
    return warps


def _warp_images(images: torch.Tensor, warps: torch.Tensor) -> torch.Tensor:
    height, width = images.shape[2:]
    # Broadcasting is several times as fast as affine_grid's matrix product.
    x, y = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
        for side in (width, height)
    )
    by_column = warps[:, :, :1] * x + warps[:, :, 2:]
    grid = by_column[:, :, None, :] + (warps[:, :, 1:2] * y)[:, :, :, None]
    # Clamping repeats the edge pixels, as padding_mode="border" would if MPS had it.
    for axis, side in enumerate((width, height)):
        grid[:, axis].clamp_(1 / side - 1, 1 - 1 / side)
    return functional.grid_sample(images, grid.permute(0, 2, 3, 1), align_corners=False)


def _build_boxes(centers: np.ndarray, sides: np.ndarray | int) -> np.ndarray:
    corners = centers - np.divide(sides, 2)
    return np.concatenate([corners, corners + sides], 1)


def _build_masks(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Return a mask of each image's box, which may extend past the image's edges."""
    height, width = images.shape[2:]
    coordinates = torch.arange(max(height, width), device=images.device)
    inside = (boxes[:, :2, None] <= coordinates) & (coordinates < boxes[:, 2:, None])
    return (inside[:, 0, :height, None] & inside[:, 1, None, :width])[:, None]
