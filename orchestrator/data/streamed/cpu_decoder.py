"""JPEG header inspection, crop geometry, and decoding with crop and flip on the CPU."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
from torch.nn import functional

from orchestrator.data.augmentation import compute_crop_box
from orchestrator.data.images import (
    BadImageError,
    ImageDecoder,
    ImageSource,
    is_upright,
    open_image,
)
from orchestrator.data.streamed.resize import ResizeSpan

# Smaller images are cheap on a CPU. Larger ones are decoded there at a fraction of their size.
_MIN_GPU_SIDE, _MAX_GPU_SIDE = 64, 2048
_GPU_FORMATS = {("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420"), ("Gray", "Gray")}
_NOT_INSPECTED, _NEEDS_PILLOW = 0, -1  # sentinels in place of a byte count


class JpegFile(NamedTuple):
    """An upright RGB or grayscale JPEG file, which can be decoded without Pillow."""

    content: bytes
    width: int
    height: int
    is_gpu_decodable: bool


class DecodeTransform(NamedTuple):
    """The augmentation that is applied during decoding. The default resizes as `predict` does."""

    min_crop_area: float = 0  # as a fraction of the image; 0 for no random crop
    crop_draws: Sequence[float] = ()  # see `compute_crop_box`
    flip: bool = False


class JpegReader:
    """A reader that caches each file's header, because Pillow holds the GIL to parse it."""

    def __init__(self, row_count: int, check_for_gpu: bool) -> None:
        self._check_for_gpu = check_for_gpu
        # For each row: the byte count, and the fields of `JpegFile` after `content`.
        self._headers = np.zeros((row_count, 4), np.int32)

    def read(self, source: ImageSource, row: int) -> JpegFile | None:
        """Return the file of `row`, or None if Pillow must decode it or report it as bad."""
        byte_count, width, height, is_gpu_decodable = self._headers[row].tolist()
        if byte_count == _NEEDS_PILLOW:
            return None
        try:
            if byte_count != _NOT_INSPECTED:
                content = _read_bytes(source, byte_count + 1)
                if len(content) == byte_count:  # otherwise the file has changed
                    return JpegFile(content, width, height, bool(is_gpu_decodable))
            jpeg = _inspect_jpeg(source, self._check_for_gpu)
        except (OSError, BadImageError):
            return None
        self._headers[row] = (len(jpeg.content), *jpeg[1:]) if jpeg else _NEEDS_PILLOW
        return jpeg


def decode_on_cpu(
    decoder: ImageDecoder,
    source: ImageSource,
    transform: DecodeTransform,
    jpeg: JpegFile | None = None,
) -> np.ndarray:
    """Decode `source` to uint8, channels first. Passing its `jpeg` makes a random crop faster."""
    if transform.min_crop_area:
        pixels = _decode_for_crop(decoder, source, transform, jpeg)
        rows, columns = _get_crop_slices(transform, pixels.shape[1], pixels.shape[0])
        crop = torch.from_numpy(pixels[None, rows, columns].copy().transpose(0, 3, 1, 2))
        # torch resizes uint8 three times as fast as Pillow does, with the same filter.
        resized = functional.interpolate(crop, decoder.shape[1:], mode="bilinear", antialias=True)
        image: np.ndarray = resized.numpy()[0]
    else:
        image = decoder.decode_file(source)
    return image[:, :, ::-1] if transform.flip else image


def decode_jpeg_on_cpu(jpeg: JpegFile, channels: int, reduction: int = 1) -> np.ndarray:
    """Decode at 1/`reduction` of the size, channels last. Raise ValueError for any defect."""
    pixels: np.ndarray = simplejpeg.decode_jpeg(
        jpeg.content,
        "GRAY" if channels == 1 else "RGB",
        fastdct=True,
        fastupsample=True,
        min_width=-(-jpeg.width // reduction),
        min_height=-(-jpeg.height // reduction),
    )
    return pixels


def compute_spans(
    decoder: ImageDecoder, transform: DecodeTransform, jpeg: JpegFile
) -> tuple[ResizeSpan, ResizeSpan]:
    """Return the vertical and horizontal range of `jpeg` that `decode_on_cpu` would resize."""
    if transform.min_crop_area:
        slices = _get_crop_slices(transform, jpeg.width, jpeg.height)
        vertical, horizontal = (ResizeSpan(s.start, s.stop, s.start, s.stop) for s in slices)
    else:
        top = left = 0.0
        if decoder.resize == "crop":
            scale = min(jpeg.height / decoder.height, jpeg.width / decoder.width)
            top = (jpeg.height - scale * decoder.height) / 2
            left = (jpeg.width - scale * decoder.width) / 2
        vertical = ResizeSpan(top, jpeg.height - top, 0, jpeg.height)
        horizontal = ResizeSpan(left, jpeg.width - left, 0, jpeg.width)
    if transform.flip:
        horizontal = horizontal._replace(start=horizontal.stop, stop=horizontal.start)
    return vertical, horizontal


def _inspect_jpeg(source: ImageSource, check_for_gpu: bool) -> JpegFile | None:
    """Read `source` if it is an upright RGB or grayscale JPEG."""
    with open_image(source) as image:
        if image.format != "JPEG" or image.mode not in ("RGB", "L") or not is_upright(image):
            return None
        file = image.fp  # type: ignore[attr-defined]
        file.seek(0)
        content = file.read()
        is_gpu_decodable = (
            check_for_gpu
            and not image.info.get("progressive")  # nvJPEG decodes these serially, on the host
            and _MIN_GPU_SIDE <= min(image.size) <= max(image.size) <= _MAX_GPU_SIDE
            and _is_valid_for_gpu(content)
        )
        return JpegFile(content, image.width, image.height, is_gpu_decodable)


def _is_valid_for_gpu(content: bytes) -> bool:
    """Decode the whole bitstream at the smallest scale, which validates it cheaply.

    Given a corrupt file, nvJPEG may fail the whole batch or leave pixels unwritten.
    """
    try:
        if tuple(simplejpeg.decode_jpeg_header(content)[2:]) not in _GPU_FORMATS:
            return False
        simplejpeg.decode_jpeg(content, "GRAY", min_width=1, min_height=1)
    except (ValueError, KeyError):  # KeyError: a chroma subsampling that has no name
        return False
    return True


def _read_bytes(source: ImageSource, max_bytes: int) -> bytes:
    """Read with three system calls instead of the seven of `open`, as each one yields the GIL."""
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    descriptor = os.open(source, os.O_RDONLY)
    try:
        return os.read(descriptor, max_bytes)
    finally:
        os.close(descriptor)


def _get_crop_slices(transform: DecodeTransform, width: int, height: int) -> tuple[slice, slice]:
    left, top, crop_width, crop_height = compute_crop_box(
        transform.crop_draws, transform.min_crop_area, width, height
    )
    return (
        slice(int(top), min(height, math.ceil(top + crop_height))),
        slice(int(left), min(width, math.ceil(left + crop_width))),
    )


def _decode_for_crop(
    decoder: ImageDecoder, source: ImageSource, transform: DecodeTransform, jpeg: JpegFile | None
) -> np.ndarray:
    """Decode the whole upright image, channels last, no larger than the crop requires."""
    if jpeg:
        width, height = _compute_min_size(decoder, transform, jpeg.width, jpeg.height)
        max_reduction = min(jpeg.width // width, jpeg.height // height)
        reduction = next((factor for factor in (8, 4, 2) if factor <= max_reduction), 1)
        with suppress(ValueError):  # simplejpeg rejects harmless defects, so fall back to Pillow
            return decode_jpeg_on_cpu(jpeg, decoder.channels, reduction)
    with open_image(source) as image:
        image.draft(None, _compute_min_size(decoder, transform, *image.size))
        return np.atleast_3d(np.asarray(decoder.convert_image(image)))


def _compute_min_size(
    decoder: ImageDecoder, transform: DecodeTransform, width: int, height: int
) -> tuple[int, int]:
    """Return the image size at which the crop is as large as the output."""
    *_, crop_width, crop_height = compute_crop_box(
        transform.crop_draws, transform.min_crop_area, width, height
    )
    scale = max(decoder.width, decoder.height) / min(crop_width, crop_height)
    return math.ceil(width * scale), math.ceil(height * scale)
