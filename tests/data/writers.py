"""Writers of small datasets in each format, and a shortcut to prepare them."""

import gzip
import io
import pickle
import struct
from contextlib import contextmanager

import numpy as np
from PIL import Image

from orchestrator.config.resolution import compose_run
from orchestrator.data.preparation import prepare_data
from orchestrator.progress import ProgressReporter


class RecordingReporter(ProgressReporter):
    """A reporter that records messages, and the completed and total amount of each task."""

    def __init__(self):
        self.notes, self.progress = [], {}

    def log_info(self, text):
        self.notes.append(text)

    @contextmanager
    def track_task(self, label, total=None, unit="items"):
        amounts = []
        yield amounts.append
        self.progress[label] = sum(amounts), total


def prepare_path(path, *overrides, reporter=None):
    """Prepare the data at `path`, or the default dataset if `path` is None."""
    path_overrides = [f"data.path={path}"] if path else []
    spec = compose_run([*path_overrides, *overrides]).data
    return prepare_data(spec, reporter or ProgressReporter())


def make_pixels(count, shape=(8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def make_image_files(prefix="", count=10, classes=("cat", "dog"), blue=0):
    """Return solid-color PNG files by path. Red encodes the class, and green the image's index."""
    return {
        f"{prefix}{name}/{index}.png": encode_image((100 * class_index, index, blue))
        for class_index, name in enumerate(classes)
        for index in range(count)
    }


def encode_idx(array):
    type_code = {"|u1": 0x08, ">f4": 0x0D}[array.dtype.str]
    header = struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape)
    return header + array.tobytes()


def encode_cifar(images, labels):
    return pickle.dumps({"data": images.reshape(len(images), -1), "labels": list(labels)}, 4)


def encode_image(color, size=(8, 8), image_format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, image_format)
    return file.getvalue()


def write_idx(directory, split, images, labels, suffix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", np.asarray(labels, np.uint8))):
        content = gzip.compress(encode_idx(array)) if suffix else encode_idx(array)
        (directory / f"{split}-{name}-ubyte{suffix}").write_bytes(content)
    return directory


def write_ctf(path, features, labels, classes=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    one_hot = np.eye(classes, dtype=int)[labels]
    lines = (
        f"|digit {' '.join(map(str, label))} |pixels {' '.join(map(str, row.ravel()))}\n"
        for label, row in zip(one_hot, features, strict=True)
    )
    path.write_text("".join(lines))
    return path


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory
