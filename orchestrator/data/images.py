"""Decoding of image files into arrays of one shape, shared by training and prediction."""

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orchestrator.data.manifest import Preprocessing
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import ResizeMode

MAX_PIXELS = 120_000_000
_DEFAULT_SIDE = 64
_MAX_NATIVE_SIDE = 128
_FILES_PER_TASK = 128
_MIN_FILES_FOR_PROCESSES = 1000
_MIN_BYTES_FOR_PROCESSES = 50 * 2**20
_POLL_INTERVAL_SECONDS = 0.5

ImageSource = Path | str | io.BytesIO

# Pillow warns about malformed EXIF data and large files. The filter is permanent, because
# `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")


class BadImageError(Exception):
    """An image that cannot be decoded. The message is a short reason, without the file name."""


@dataclass(frozen=True)
class ImageDecoder:
    """A decoder that returns uint8, channels-first arrays of a fixed shape."""

    channels: int
    height: int
    width: int
    resize: ResizeMode

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], resize: ResizeMode) -> Self | None:
        """Return a decoder for samples of `shape`, or None if that is not an image shape."""
        return cls(*shape, resize) if len(shape) == 3 and shape[0] in (1, 3) else None

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing) -> Self | None:
        """Return a decoder for a model's inputs, or None if they are not images."""
        if preprocessing.pixel_max is None:
            return None
        return cls.from_shape(preprocessing.shape, preprocessing.resize)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def decode_file(self, source: ImageSource) -> np.ndarray:
        with open_image(source) as image:
            # JPEG decodes much faster at a reduced size. Twice the output size preserves quality.
            side = 2 * max(self.height, self.width)
            image.draft(None, (side, side))
            return self.decode_image(image)

    def decode_image(self, image: Image.Image) -> np.ndarray:
        image, size = self.convert_image(image), (self.width, self.height)
        if self.resize == "crop":
            resized = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        else:
            resized = image.resize(size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)

    def convert_image(self, image: Image.Image) -> Image.Image:
        """Return `image` upright, opaque and with `channels` 8-bit channels.

        An image that needs no conversion is not copied.
        """
        image.load()  # before the check, because loading a TIFF may apply its orientation
        if not is_upright(image):
            image = ImageOps.exif_transpose(image)
        image = _composite_on_white(_convert_to_8_bit(image))
        mode = "L" if self.channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open `source`. Convert any exception in the block, except MemoryError, to BadImageError."""
    try:
        with Image.open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        raise BadImageError(_describe_error(source, error)) from None


def is_upright(image: Image.Image) -> bool:
    return bool(image.getexif().get(ExifTags.Base.Orientation, 1) == 1)


def infer_image_size(paths: Sequence[Path]) -> tuple[int, int]:
    """Return the height and width of `paths` if they all have one small size, or the default."""
    sizes = set()
    for path in paths:
        try:
            with open_image(path) as image:
                is_small = max(image.size) <= _MAX_NATIVE_SIDE
                upright = ImageOps.exif_transpose(image) if is_small else image
                sizes.add((upright.height, upright.width))
        except BadImageError:  # reported when the file is decoded
            continue
    if len(sizes) == 1 and max(size := sizes.pop()) <= _MAX_NATIVE_SIDE:
        return size
    return _DEFAULT_SIDE, _DEFAULT_SIDE


def decode_files(
    paths: Sequence[Path],
    decoder: ImageDecoder,
    output: np.ndarray,
    label: str,
    reporter: ProgressReporter,
) -> dict[int, str]:
    """Decode `paths` in order into the start of `output`, skipping bad files.

    Return the reason for each skipped file by its index in `paths`. `label` names the progress bar.
    """
    errors: dict[int, str] = {}
    file_count = 0
    with reporter.track_task(label, len(paths)) as advance:
        for images, chunk_errors in _decode_chunks(paths, decoder, reporter.on_idle):
            output[file_count - len(errors) :][: len(images)] = images
            errors |= {file_count + index: reason for index, reason in chunk_errors.items()}
            file_count += len(images) + len(chunk_errors)
            advance(len(images) + len(chunk_errors))
    return errors


def _decode_chunks(
    paths: Sequence[Path], decoder: ImageDecoder, on_idle: Callable[[], object]
) -> Iterator[tuple[np.ndarray, dict[int, str]]]:
    starts = range(0, len(paths), _FILES_PER_TASK)
    chunks = [paths[start : start + _FILES_PER_TASK] for start in starts]
    if len(paths) < _MIN_FILES_FOR_PROCESSES and _sum_file_sizes(paths) < _MIN_BYTES_FOR_PROCESSES:
        yield from (_decode_chunk(chunk, decoder) for chunk in chunks)
        return
    # Use processes, because the GIL limits decoding of small images. loky needs no __main__ guard.
    from loky import ProcessPoolExecutor, cpu_count

    worker_count = min(cpu_count(), len(chunks))
    pool = ProcessPoolExecutor(worker_count, initializer=_exit_with_parent, initargs=(os.getpid(),))
    try:
        results = pool.map(_decode_chunk, chunks, [decoder] * len(chunks))
        on_idle()
        yield from results
    finally:
        pool.shutdown(kill_workers=True)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this worker when its parent dies, or it would block forever on sending a result."""

    def watch_parent() -> None:
        wait_until(lambda: os.getppid() != parent_pid, interval_seconds=_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _decode_chunk(
    paths: Sequence[Path], decoder: ImageDecoder
) -> tuple[np.ndarray, dict[int, str]]:
    images = np.empty((len(paths), *decoder.shape), np.uint8)
    errors: dict[int, str] = {}
    for index, path in enumerate(paths):
        try:
            images[index - len(errors)] = decoder.decode_file(path)
        except BadImageError as error:
            errors[index] = str(error)
    return images[: len(paths) - len(errors)], errors


def _sum_file_sizes(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _describe_error(source: ImageSource, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"larger than {MAX_PIXELS // 10**6} megapixels"
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or "truncated or damaged"
    if not isinstance(source, io.BytesIO):
        if not Path(source).stat().st_size:
            return "empty file"
        if Path(source).suffix.lower() in (".heic", ".heif"):
            return "HEIC cannot be read; convert it to JPEG"
    return "not a readable image"


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float grayscale `image`, which Pillow's `convert` would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # The 32-bit and float modes do not define the value of white.
    candidates = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    pixel_max = next((limit for limit in candidates if values.max() < limit + 0.5), 65535)
    return Image.fromarray((values * (255 / pixel_max)).round().clip(0, 255).astype(np.uint8))


def _composite_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
