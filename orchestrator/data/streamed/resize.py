"""Batched crop, flip and resize of differently sized images, in a fixed number of kernels.

Resizing each image separately launches hundreds of dependent kernels per batch, and each of them
waits for the training step's kernels to free the GPU. The filter is Pillow's antialiased bilinear.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from orchestrator.data.prefetch import upload

_ALIGNMENT = 16  # of matrix dimensions, for tensor cores


class ResizeSpan(NamedTuple):
    """The part of one axis of an image that is resized, in pixels."""

    start: float
    stop: float  # below `start` for a flip
    window_start: int  # the filter reads no pixel outside this range
    window_stop: int


def resize_images(
    images: Sequence[torch.Tensor],
    spans: Sequence[tuple[ResizeSpan, ResizeSpan]],
    height: int,
    width: int,
) -> torch.Tensor:
    """Resize the vertical and horizontal `spans` of uint8 CHW `images` into one uint8 batch."""
    device, count, channels = images[0].device, len(images), len(images[0])
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    vertical, horizontal = np.array(spans, np.float64).transpose(1, 2, 0)
    row_weights = _build_weights(vertical, height, device).to(dtype)
    column_weights = _build_weights(horizontal, width, device).to(dtype)
    row_count, column_count = row_weights.shape[2], column_weights.shape[2]
    corners = np.stack([vertical[2], horizontal[2]]).astype(np.int64)
    windows = _gather_windows(images, corners, row_count, column_count).to(dtype)
    resized = row_weights.bmm(windows.view(count, row_count, channels * column_count))
    resized = resized.view(count, height * channels, column_count).bmm(column_weights.mT)
    pixels = resized.round_().clamp_(0, 255).to(torch.uint8)
    return pixels.view(count, height, channels, width).transpose(1, 2)


def _build_weights(spans: np.ndarray, output_size: int, device: torch.device) -> torch.Tensor:
    """Return each window pixel's weight in each output pixel, as [image, output, window].

    `spans` has a row for each field of `ResizeSpan` and a column for each image.
    """
    start, stop, window_start, window_stop = spans[:, :, None]
    window_size = -(-int((window_stop - window_start).max()) // _ALIGNMENT) * _ALIGNMENT
    step = (stop - start) / output_size
    radius = np.maximum(1, np.abs(step))
    inputs = window_start + np.arange(window_size) + 0.5
    inputs[inputs > window_stop] = np.inf  # padding gets no weight
    outputs = start + (np.arange(output_size) + 0.5) * step
    centers = upload((np.hstack([outputs, inputs]) / radius).astype(np.float32), device)
    distances = centers[:, :output_size, None] - centers[:, None, output_size:]
    # The triangle filter with its sign reversed, which the normalization undoes.
    weights = distances.abs_().sub_(1).clamp_(max=0)
    return weights.div_(weights.sum(2, keepdim=True))


def _gather_windows(
    images: Sequence[torch.Tensor], corners: np.ndarray, row_count: int, column_count: int
) -> torch.Tensor:
    """Return [image, row, channel, column] from the top and left `corners`, padded arbitrarily."""
    channels, heights, widths = np.array([image.shape for image in images]).T[:, :, None, None]
    top, left = corners[:, :, None, None]
    sizes = channels * heights * widths
    rows = np.minimum(top + np.arange(row_count)[:, None], heights - 1)
    planes = np.arange(len(images[0])) * heights
    offsets = sizes.cumsum(0) - sizes + (planes + rows) * widths + left
    padding = images[0].new_zeros(column_count)
    pixels = torch.cat([*(image.reshape(-1) for image in images), padding])
    # A view with a row at every offset, so that the index has one entry per row and not per pixel.
    return pixels.unfold(0, column_count, 1)[upload(offsets, pixels.device)]
