"""Reading of one split, in any format, into raw features and label strings."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.data.arrays import read_cifar, read_idx_pair
from orchestrator.data.files import SplitFiles, escape_path
from orchestrator.data.images import ImageDecoder, decode_files
from orchestrator.data.manifest import Preprocessing, SkippedFile
from orchestrator.data.preprocessing import preprocess_features
from orchestrator.data.tables.ctf import read_ctf
from orchestrator.errors import DataError
from orchestrator.progress import ProgressReporter
from orchestrator.storage.local import ensure_home_subdirectory

if TYPE_CHECKING:
    from orchestrator.data.tables.table import Table

# A small split may have this many bad files, even if they exceed a nonzero data.max_bad_share.
_MIN_ALLOWED_BAD_FILES = 3


class MissingLabelsError(DataError):
    """A file without labels, such as the test table of a competition."""


@dataclass(frozen=True)
class ReadOptions:
    decoder: ImageDecoder | None  # None if the training data does not consist of images
    max_bad_fraction: float
    target: str | None
    columns: Sequence[str] = ()
    training_columns: tuple[str, ...] = ()  # the column names for a table without a header
    feature_count: int | None = None  # the width of sparse features, if known


@dataclass
class RawDataset:
    """The features and labels of one input split, before splitting and preprocessing."""

    source: str
    # A table stays unencoded until the split determines the rows to fit its encoding on.
    features: "np.ndarray | Table"
    labels: np.ndarray  # strings; empty for an unlabeled row
    files: list[str] | None = None  # the image file of each row
    target: str = ""  # the label column of a table
    skipped: list[SkippedFile] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    pixel_max: float | None = None  # the value of white, if the format defines it

    def preprocess_features(self, preprocessing: Preprocessing) -> np.ndarray:
        if self.files is None:
            return preprocess_features(self.features, preprocessing, self.source)
        return preprocessing.scale_uint8_images(np.asarray(self.features))

    def get_origins(self, rows: np.ndarray) -> list[str] | list[int]:
        """Return the file name or the 1-based row number of each of `rows`."""
        return [self.files[row] for row in rows] if self.files else (rows + 1).tolist()


def read_raw_dataset(
    split_files: SplitFiles, options: ReadOptions, reporter: ProgressReporter
) -> RawDataset:
    """Read `split_files`. Raise MissingLabelsError if no sample has a label."""
    if split_files.format == "image_folder":
        return _read_images(split_files, options, reporter)
    path = split_files.paths[0]
    read_files = _read_table if split_files.format == "table" else _read_arrays
    with reporter.track_task(f"Reading {path.name}"):
        try:
            dataset = read_files(split_files, options)
        except PermissionError as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from None
    if (dataset.labels == "").all():
        raise _make_missing_labels_error(path)
    return dataset


def read_digits_dataset() -> RawDataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images.astype(np.uint8)[:, None]
    return RawDataset("digits", images, digits.target.astype(str), pixel_max=16.0)


def allocate_image_buffer(count: int, decoder: ImageDecoder, directory: Path) -> np.ndarray:
    """Return an array for `count` decoded images, backed by an unnamed file in `directory`.

    It may be larger than memory, and a killed process leaves no file behind.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.memmap(file, np.uint8, "w+", shape=(count, *decoder.shape))


def check_bad_fraction(
    skipped: Sequence[SkippedFile], file_count: int, source: str, max_fraction: float
) -> None:
    """Raise DataError if `skipped` has all `file_count` files, or more than `max_fraction`."""
    max_count = max(max_fraction * file_count, _MIN_ALLOWED_BAD_FILES if max_fraction else 0)
    if len(skipped) == file_count or len(skipped) > max_count:
        raise DataError(
            f"{len(skipped):,} of the {file_count:,} images in {source} cannot be decoded, more "
            f"than data.max_bad_share={max_fraction:g} allows. Repair or remove them:\n"
            f"{format_skipped_files(skipped)}"
        )


def format_skipped_files(skipped: Sequence[SkippedFile], max_count: int = 20) -> str:
    lines = [f"  {image.file}: {image.reason}" for image in skipped[:max_count]]
    if len(skipped) > max_count:
        lines.append(f"  and {len(skipped) - max_count:,} more")
    return "\n".join(lines)


def _make_missing_labels_error(path: Path) -> MissingLabelsError:
    return MissingLabelsError(f"{path} has no labels. Add them, or use another file.")


def _read_arrays(split_files: SplitFiles, options: ReadOptions) -> RawDataset:
    path = split_files.paths[0]
    labels: np.ndarray | None
    if split_files.format == "idx":
        features, labels = read_idx_pair(*split_files.paths)
    elif split_files.format == "cifar":
        features, labels = read_cifar(split_files.paths)
    else:
        features, labels = read_ctf(path, options.feature_count)
    if labels is None:
        raise _make_missing_labels_error(path)
    if not features.size:
        raise DataError(f"{path} has no samples. Check that the file is complete.")
    if features.dtype.kind == "f" and not np.isfinite(features).all():
        raise DataError(f"{path} has values that are not finite. Remove those samples.")
    return RawDataset(str(path), _reshape_flat_images(features), labels.astype(str))


def _reshape_flat_images(features: np.ndarray) -> np.ndarray:
    """Reshape flat `features` to square grayscale images if their width and range allow it."""
    side = math.isqrt(features.shape[1])
    is_square = features.ndim == 2 and side >= 8 and side**2 == features.shape[1]
    if is_square and features.min() >= 0 and features.max() <= 255:
        return features.reshape(-1, 1, side, side)
    return features


def _read_table(split_files: SplitFiles, options: ReadOptions) -> RawDataset:
    # Imported here, so that other formats do not load pandas and PyArrow.
    from orchestrator.data.tables.labels import find_default_target, find_target, read_labels
    from orchestrator.data.tables.readers import read_table

    target, training_columns = options.target, options.training_columns
    table = read_table(split_files.paths[0], [*filter(None, [target]), *options.columns])
    if training_columns and not table.has_header:
        if len(table.names) != len(training_columns):
            raise MissingLabelsError(
                f"{table.source} has no header and {len(table.names):,} columns, but the training "
                f"table had {len(training_columns):,} including the target. Use the same columns."
            )
        table = replace(table, names=training_columns, has_header=True)
    if table.has_header and _are_column_indices(training_columns, target):
        # A column index of a headerless training file does not apply to a file with a header.
        target = find_default_target(table) or target
    try:
        target = find_target(table, target)
    except DataError as error:
        raise MissingLabelsError(str(error)) from None
    labels = read_labels(table, target)
    return RawDataset(table.source, table, labels, target=target, notes=table.notes)


def _are_column_indices(columns: tuple[str, ...], target: str | None) -> bool:
    return bool(columns) and all(name.lstrip("-").isdecimal() for name in (*columns, target or ""))


def _read_images(
    split_files: SplitFiles, options: ReadOptions, reporter: ProgressReporter
) -> RawDataset:
    root, files, decoder = split_files.root, split_files.files, options.decoder
    if decoder is None:
        raise DataError(
            f"{root} contains images, but the training data did not. Use the training format."
        )
    images = allocate_image_buffer(len(files), decoder, ensure_home_subdirectory("cache"))
    errors = decode_files(split_files.paths, decoder, images, f"Decoding {root.name}", reporter)
    skipped = [
        SkippedFile(file=escape_path(root / files[index]), reason=reason)
        for index, reason in errors.items()
    ]
    check_bad_fraction(skipped, len(files), split_files.location, options.max_bad_fraction)
    decoded = [file for index, file in enumerate(files) if index not in errors]
    labels = np.array([escape_path(file.partition("/")[0]) for file in decoded])
    return RawDataset(
        str(root), images[: len(decoded)], labels, files=decoded, skipped=skipped, pixel_max=255.0
    )
