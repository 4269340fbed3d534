"""Readers for array formats: IDX and CIFAR-10 batches."""

import gzip
import math
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.errors import DataError

_GZIP_MAGIC = b"\x1f\x8b"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_IDX_BYTES = 16 * 2**30
_UNPICKLING_ERRORS = (
    pickle.UnpicklingError,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
)


def read_idx_pair(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 or float32 features, with images as channels first, and their labels."""
    features, labels = read_idx(images_path), read_idx(labels_path)
    if labels.ndim != 1 or not 2 <= features.ndim <= 4 or len(features) != len(labels):
        raise DataError(
            f"{images_path} has shape {features.shape} and {labels_path.name} has shape "
            f"{labels.shape}, which is not one label for each image. "
            "Check that both files belong to the same split."
        )
    if features.dtype != np.uint8:
        features = features.astype(np.float32)
    if features.ndim == 4 and features.shape[-1] in (1, 3):
        features = features.transpose(0, 3, 1, 2)
    return features[:, None] if features.ndim == 3 else features, labels


def read_idx(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        # Detect gzip by content, because browsers decompress a download but keep its name.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        try:
            reserved, type_code, ndim = struct.unpack(">HBB", stream.read(4))
            if reserved or type_code not in _IDX_DTYPES or not 1 <= ndim <= 4:
                raise DataError(f"{path} is not an IDX file. Replace it with a valid copy.")
            shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
            dtype = np.dtype(_IDX_DTYPES[type_code])
            byte_count = math.prod(shape) * dtype.itemsize
            if byte_count > _MAX_IDX_BYTES:
                raise DataError(
                    f"{path} declares {byte_count:,} bytes, but the limit is {_MAX_IDX_BYTES:,}. "
                    "Replace it with a valid or smaller file."
                )
            # The extra byte makes `reshape` fail on trailing data.
            return np.frombuffer(stream.read(byte_count + 1), dtype).reshape(shape)
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile, ValueError):
            raise DataError(
                f"{path} is truncated or corrupt. Replace it with a valid copy."
            ) from None


def read_cifar(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    images, labels = [], []
    for path in paths:
        try:
            with path.open("rb") as file:
                batch = _ArrayUnpickler(file, encoding="latin1").load()
            labels.append(np.asarray(batch["labels"]))
            images.append(batch["data"].reshape(len(labels[-1]), 3, 32, 32))
        except _UNPICKLING_ERRORS as error:
            raise DataError(
                f"{path} is not a CIFAR-10 batch ({error}). Replace it with a valid copy."
            ) from None
    return np.concatenate(images), np.concatenate(labels)


class _ArrayUnpickler(pickle.Unpickler):
    """A restricted unpickler that can construct NumPy arrays and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": np.empty(0).__reduce__()[0],
        }
        if module.split(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return allowed[name]
