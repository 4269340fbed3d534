"""Decoding of uploaded images and tables. An upload's file name is never used as a path."""

import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from starlette.datastructures import UploadFile

from orchestrator.data.files import IMAGE_SUFFIXES, is_image
from orchestrator.data.images import BadImageError, ImageDecoder
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.tables.files import TABLE_SUFFIXES
from orchestrator.errors import DataError
from orchestrator.serving.digits import DigitNormalizer
from orchestrator.serving.limits import RequestLimits, RequestTooLargeError, format_megabytes

# Pillow supports many more formats, and passes some of them to external programs.
_ALLOWED_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_KNOWN_SUFFIXES = (".ctf.gz", ".ctf", *TABLE_SUFFIXES, *IMAGE_SUFFIXES)
_WORKER_MODULE = "orchestrator.serving.table_worker"
_POLL_INTERVAL_SECONDS = 0.02

_DecodedTable = tuple[np.ndarray, list[str]]  # features and warnings


@dataclass
class DecodedRequest:
    """The samples of one request, as the input of `Model.predict_probabilities`."""

    names: list[str]
    features: np.ndarray
    warnings: list[str] = field(default_factory=list)


class UploadDecoder:
    """Decodes images on the calling thread, and tables in worker processes."""

    def __init__(self, preprocessing: Preprocessing, limits: RequestLimits) -> None:
        self._preprocessing, self._limits = preprocessing, limits
        self._image_decoder = ImageDecoder.from_preprocessing(preprocessing)
        self.table_workers = TableWorkerPool(preprocessing, limits)
        self._is_closed = False

    def decode_files(
        self, files: Sequence[UploadFile], normalizer: DigitNormalizer | None
    ) -> DecodedRequest:
        """Decode `files` as `predict` does, or all of them as digit images with `normalizer`."""
        names: list[str] = []
        warnings: list[str] = []
        arrays, pixel_count = [], 0
        for file in files:
            if self._is_closed:
                raise DataError("The server is shutting down.")
            name = file.filename or "upload"
            with _copy_to_temporary_file(file, name) as path:
                # A file without a known suffix is assumed to be of the training data's type.
                if normalizer or is_image(path) or (self._image_decoder and not path.suffix):
                    pixel_count += self._read_pixel_count(path)
                    self._check_total_pixel_count(pixel_count)
                    arrays.append(self._decode_image(path, normalizer))
                    names.append(name)
                else:
                    features, table_warnings = self.table_workers.read_table(path)
                    arrays.append(features)
                    names += (f"{name}:{row}" for row in range(1, len(features) + 1))
                    warnings += (warning.replace(str(path), name) for warning in table_warnings)
            self._limits.check_sample_count(len(names))
        return DecodedRequest(names, np.concatenate(arrays), warnings)

    def close(self) -> None:
        self._is_closed = True
        self.table_workers.close()

    def _decode_image(self, path: Path, normalizer: DigitNormalizer | None) -> np.ndarray:
        if self._image_decoder is None:
            raise DataError(f"{path} is an image, but this model takes tables. Upload a table.")
        decode = normalizer.normalize_image if normalizer else self._image_decoder.decode_file
        try:
            pixels = decode(path)
        except BadImageError as error:
            raise DataError(f"{path}: {error}. Upload a complete image file.") from None
        return self._preprocessing.scale_uint8_images(pixels[None])

    def _read_pixel_count(self, path: Path) -> int:
        """Return the pixel count from the header of `path`, and check it before any decoding."""
        max_count = self._limits.picture_pixels
        try:
            with Image.open(path, formats=_ALLOWED_IMAGE_FORMATS) as image:
                count = image.width * image.height
        except Image.DecompressionBombError:
            count = max_count + 1
        except Exception:  # Pillow raises many exception types for corrupt files.
            raise DataError(
                f"{path} is not a readable image. Upload a complete JPEG, PNG, WebP, GIF, BMP, "
                "TIFF or AVIF file."
            ) from None
        if count > max_count:
            raise RequestTooLargeError(
                f"{path} has more than {max_count / 1e6:,g} megapixels. Downscale it."
            )
        return count

    def _check_total_pixel_count(self, count: int) -> None:
        if count > (max_count := self._limits.request_pixels):
            raise RequestTooLargeError(
                f"The images have more than {max_count / 1e6:,g} megapixels in total. "
                "Split them into several requests."
            )


@contextmanager
def _copy_to_temporary_file(file: UploadFile, name: str) -> Iterator[Path]:
    """Yield the path of a copy of `file`. In a DataError, replace that path with `name`."""
    suffix = next((known for known in _KNOWN_SUFFIXES if name.lower().endswith(known)), "")
    with tempfile.NamedTemporaryFile(suffix=suffix) as temporary_file:
        shutil.copyfileobj(file.file, temporary_file)
        temporary_file.flush()
        try:
            yield Path(temporary_file.name)
        except DataError as error:
            raise type(error)(str(error).replace(temporary_file.name, name)) from None


class TableWorkerPool:
    """Reads each uploaded table in a reusable subprocess with memory and time limits.

    A workbook of a few kilobytes can exhaust its reader's memory or abort it, which must not stop
    the server. Reading a large table would also hold the server's GIL.
    """

    def __init__(self, preprocessing: Preprocessing, limits: RequestLimits) -> None:
        self._preprocessing, self._limits = preprocessing, limits
        self._idle_workers: list[_TableWorker] = []
        self._busy_workers: set[_TableWorker] = set()
        self._lock = threading.Lock()

    def prestart_worker(self) -> None:
        self._idle_workers.append(_TableWorker())

    def read_table(self, path: Path) -> _DecodedTable:
        with self._lock:
            self._idle_workers = [worker for worker in self._idle_workers if worker.is_alive]
            worker = self._idle_workers.pop() if self._idle_workers else _TableWorker()
            self._busy_workers.add(worker)
        try:
            return worker.read_table(path, self._preprocessing, self._limits)
        finally:
            with self._lock:
                self._busy_workers.remove(worker)
                self._idle_workers.append(worker)

    def close(self) -> None:
        with self._lock:
            for worker in (*self._idle_workers, *self._busy_workers):
                worker.kill()


class _TableWorker:
    """The server's handle to one `table_worker` process."""

    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER_MODULE, str(descriptor)],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # The terminal's SIGINT must reach only the server.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def read_table(
        self, path: Path, preprocessing: Preprocessing, limits: RequestLimits
    ) -> _DecodedTable:
        try:
            self._connection.send((path, preprocessing, limits))
            self._wait_for_result(path, limits)
            result: _DecodedTable | DataError = self._connection.recv()
        except (EOFError, OSError, psutil.Error):
            self.kill()
            raise DataError(
                f"{path} crashed the table reader: it is corrupt, or too large in memory. "
                "Save only its table as CSV, and upload that."
            ) from None
        if isinstance(result, DataError):
            raise result
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _wait_for_result(self, path: Path, limits: RequestLimits) -> None:
        """Block on the pipe, and kill the worker if it exceeds the memory or time of `limits`."""
        deadline = time.monotonic() + limits.table_seconds
        process = psutil.Process(self._process.pid)
        while not self._connection.poll(_POLL_INTERVAL_SECONDS):
            if process.memory_info().rss > limits.table_memory_bytes or time.monotonic() > deadline:
                self.kill()
                raise RequestTooLargeError(
                    f"{path} takes more than {format_megabytes(limits.table_memory_bytes)} of "
                    f"memory or {limits.table_seconds:g} s to read. Split it into smaller files."
                )
