"""Decodes batches of JPEG files with nvJPEG, once it has matched the CPU decoder in a check."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image

from orchestrator.data.images import ImageDecoder
from orchestrator.data.prefetch import record_event, upload, use_side_stream
from orchestrator.data.streamed.cpu_decoder import (
    DecodeTransform,
    JpegFile,
    compute_spans,
    decode_jpeg_on_cpu,
    decode_on_cpu,
)
from orchestrator.data.streamed.resize import resize_images
from orchestrator.spec.data import JpegDecoder

# Counted with padding. Decoding and resizing take about 20 bytes of device memory per pixel.
_MAX_PIXELS_PER_GROUP = 2**25
# A100, A30, H100, H200 and B200 have JPEG engines. Without one, torchvision decodes one file at a
# time, partly on the host, which is slower than a few CPU threads.
_CAPABILITIES_WITH_JPEG_ENGINE = {(8, 0), (9, 0), (10, 0), (10, 3)}
# In levels of 255. Correct decoders differ in rounding and in how they upsample chroma.
_MAX_MEAN_DIFFERENCE = 3.0
_CHECK_OUTPUT_SIDE = 96
# Mode, chroma subsampling, width and height. Odd sizes end in partial blocks.
_CHECK_IMAGES = (
    ("RGB", "4:2:0", 160, 128),
    ("RGB", "4:2:0", 131, 177),
    ("RGB", "4:2:2", 173, 115),
    ("RGB", "4:4:4", 64, 67),
    ("L", "4:4:4", 149, 101),
)

DeferredJpeg = tuple[JpegFile, DecodeTransform]


@dataclass(frozen=True)
class GpuDecoder:
    """Decodes and resizes JPEG files on `device`. On a CPU, torchvision uses libjpeg."""

    decoder: ImageDecoder
    device: torch.device

    def complete_batch(
        self, images: np.ndarray, deferred: Mapping[int, DeferredJpeg]
    ) -> torch.Tensor:
        """Upload uint8 `images`, and decode the `deferred` files into their indices."""
        batch = torch.empty(images.shape, dtype=torch.uint8, device=self.device)
        if decoded := [index for index in range(len(images)) if index not in deferred]:
            self._insert_images(batch, decoded, upload(images[decoded], self.device))
        for indices in self._group_by_size(deferred):
            files = [deferred[index] for index in indices]
            pixels = self._decode_with_fallback([jpeg for jpeg, _ in files])
            spans = [compute_spans(self.decoder, transform, jpeg) for jpeg, transform in files]
            resized = resize_images(pixels, spans, *self.decoder.shape[1:])
            self._insert_images(batch, indices, resized)
        return batch

    def decode_jpegs(self, jpegs: Sequence[JpegFile]) -> list[torch.Tensor]:
        """Decode `jpegs` at full size, channels first. Raise RuntimeError if any one fails."""
        from torchvision.io import ImageReadMode, decode_jpeg

        contents = [torch.frombuffer(bytearray(jpeg.content), dtype=torch.uint8) for jpeg in jpegs]
        mode = ImageReadMode.GRAY if self.decoder.channels == 1 else ImageReadMode.RGB
        device = self.device
        if device.type == "cuda":
            # torchvision allocates on the current stream but writes on a private one, so it would
            # overwrite freed memory that queued kernels still read (pytorch/vision#9606).
            record_event(device).synchronize()
            # It rebuilds its decoder whenever the device is named differently.
            device = torch.cuda.current_stream(device).device
        images: list[torch.Tensor] = decode_jpeg(contents, mode, device)
        return images

    def _decode_with_fallback(self, jpegs: Sequence[JpegFile]) -> list[torch.Tensor]:
        """Bisect a failing group, so that a file's decoder does not depend on its batch."""
        try:
            return self.decode_jpegs(jpegs)
        except RuntimeError:
            if len(jpegs) == 1:
                pixels = decode_jpeg_on_cpu(jpegs[0], self.decoder.channels)
                return [upload(pixels.transpose(2, 0, 1), self.device)]
        middle = len(jpegs) // 2
        halves = jpegs[:middle], jpegs[middle:]
        return [image for half in halves for image in self._decode_with_fallback(half)]

    def _group_by_size(self, deferred: Mapping[int, DeferredJpeg]) -> Iterator[list[int]]:
        """Yield indices of similar images, because a group is padded to its largest member."""
        sides = {
            index: max(jpeg.width, jpeg.height, self.decoder.width, self.decoder.height)
            for index, (jpeg, _) in deferred.items()
        }
        remaining = sorted(sides, key=sides.__getitem__, reverse=True)
        while remaining:
            group_size = max(1, _MAX_PIXELS_PER_GROUP // sides[remaining[0]] ** 2)
            yield remaining[:group_size]
            del remaining[:group_size]

    def _insert_images(self, batch: torch.Tensor, indices: list[int], images: torch.Tensor) -> None:
        batch.index_copy_(0, upload(np.array(indices), self.device), images)


def select_gpu_decoder(
    setting: JpegDecoder, decoder: ImageDecoder, device: torch.device
) -> GpuDecoder | None:
    """Return the GPU decoder if `setting` and `device` allow it and it passes its check.

    The choice never depends on a timing, so that a resumed run gets the same pixels.
    """
    if setting == "cpu" or device.type != "cuda":
        return None
    has_engine = torch.cuda.get_device_capability(device) in _CAPABILITIES_WITH_JPEG_ENGINE
    if setting == "auto" and not has_engine:
        return None
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if torch.are_deterministic_algorithms_enabled() and fills_memory:
        # Filling the output on the current stream would race with nvJPEG's writes.
        _warn_once("torch.utils.deterministic.fill_uninitialized_memory is in effect")
        return None
    with use_side_stream(device):
        error_message = check_gpu_decoder(decoder.channels, device)
    if error_message:
        _warn_once(error_message)
        return None
    return GpuDecoder(decoder, device)


@cache
def check_gpu_decoder(channels: int, device: torch.device) -> str | None:
    """Decode generated files on `device` and on the CPU. Return an error message, or None."""
    decoder = ImageDecoder(channels, _CHECK_OUTPUT_SIDE, _CHECK_OUTPUT_SIDE, "crop")
    jpegs = [_generate_jpeg(*parameters) for parameters in _CHECK_IMAGES]
    transforms = DecodeTransform(), DecodeTransform(0.3, (0.5, 0.2, 0.9, 0.4), flip=True)
    files = [(jpeg, transform) for jpeg in jpegs for transform in transforms]
    expected = np.stack(
        [decode_on_cpu(decoder, io.BytesIO(jpeg.content), transform) for jpeg, transform in files]
    )
    gpu_decoder, deferred = GpuDecoder(decoder, device), dict(enumerate(files))
    try:
        gpu_decoder.decode_jpegs(jpegs)  # `complete_batch` would hide a failure by falling back
        first, second = (gpu_decoder.complete_batch(expected, deferred).cpu() for _ in range(2))
    except (ImportError, OSError, RuntimeError) as error:
        return f"the GPU decoder raised {type(error).__name__}: {error}"
    if not first.equal(second):
        return "the GPU decoder returned different pixels for the same files"
    difference = np.abs(first.numpy() - expected.astype(int)).mean((1, 2, 3)).max()
    if difference > _MAX_MEAN_DIFFERENCE:
        return (
            f"the GPU decoder differs from the CPU decoder by {difference:.1f} levels on average, "
            f"and the limit is {_MAX_MEAN_DIFFERENCE:g}"
        )
    return None


def _generate_jpeg(mode: str, subsampling: str, width: int, height: int) -> JpegFile:
    """Encode waves that differ by channel and axis, so that a swap or a shift is detected."""
    y, x = np.mgrid[:height, :width]
    luma = 60 * np.sin(x / 3) * np.cos(y / 4)
    chroma = 50 * np.dstack([np.sin(x / 23), np.cos(y / 19), np.sin((x - y) / 29)])
    image = Image.fromarray((128 + luma[:, :, None] + chroma).astype(np.uint8)).convert(mode)
    image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
    return JpegFile(file.getvalue(), width, height, is_gpu_decodable=True)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Decoding JPEG files on the CPU, because {reason}.", stacklevel=1)
