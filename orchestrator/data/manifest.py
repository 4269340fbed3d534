"""The stored description of a cache entry: its manifest, preprocessing and file names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from orchestrator.data.tables.schema import TableEncoding
from orchestrator.spec.base import FrozenModel
from orchestrator.spec.data import ResizeMode, Split

MANIFEST_FILE = "manifest.json"

# Which training images had no pixel above 1: none, only integer-valued ("whole") ones, or any.
FaintSampleKind = Literal["none", "whole", "any"]


class Preprocessing(FrozenModel):
    """The conversion from raw input to network input, fitted on the training split only.

    The field names are keys of `bundle.json`.
    """

    shape: tuple[int, ...]  # (channels, height, width) or (features,)
    mean: tuple[float, ...]  # per channel or feature, or one value for all
    std: tuple[float, ...]
    pixel_max: float | None  # the value of white, or None if the inputs are not pixels
    resize: ResizeMode
    table: TableEncoding | None
    # A later input of this kind is treated as a dark image, not as one scaled from 0 to 1.
    faint_samples: FaintSampleKind = "none"

    @model_validator(mode="after")
    def _check_moments(self) -> Self:
        if {len(self.mean), len(self.std)} - {1, *self.shape[:1]} or min(self.std) <= 0:
            raise ValueError(
                f"mean and std must have one value, or one for each channel of shape={self.shape}, "
                "and std must be positive"
            )
        return self

    @property
    def has_columns(self) -> bool:
        """Whether the inputs are table columns other than pixels."""
        return self.table is not None and self.pixel_max is None

    def scale_uint8_images(self, images: np.ndarray) -> np.ndarray:
        """Scale decoded `images` from the range 0 to 255 to the range of the training pixels."""
        if self.pixel_max is None or self.pixel_max == 255:
            return images
        return images.astype(np.float32) * (self.pixel_max / 255)


class SkippedFile(FrozenModel):
    """An image file that cannot be decoded."""

    file: str
    reason: str

    def __str__(self) -> str:
        return f"Skipped {self.file}: {self.reason}."


class Manifest(FrozenModel):
    """The metadata of a cache entry. The field names are keys of `orchestrator data --json`."""

    name: str
    fingerprint: str
    classes: tuple[str, ...]
    class_counts: dict[Split, tuple[int, ...]]
    preprocessing: Preprocessing
    skipped: tuple[SkippedFile, ...]
    notes: tuple[str, ...]
    streamed_from: dict[Split, str]  # the source of each split that is not read from the cache

    def get_sample_count(self, split: Split) -> int:
        return sum(self.class_counts.get(split, ()))

    def save(self, directory: Path) -> None:
        (directory / MANIFEST_FILE).write_text(self.model_dump_json(), encoding="utf-8")


@dataclass(frozen=True)
class PreparedData:
    """A handle to a cache entry. It holds no samples, so every training job can include it."""

    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path) -> Self:
        content = (directory / MANIFEST_FILE).read_bytes()
        return cls(directory, Manifest.model_validate_json(content))

    def load_arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of `split`.

        The features are memory-mapped, so that all workers on a machine share one copy.
        """
        features_path = get_array_paths(self.directory, split)[0]
        # Copy-on-write, because torch rejects read-only memory.
        return np.load(features_path, mmap_mode="c"), self.load_labels(split)

    def load_labels(self, split: Split) -> np.ndarray:
        labels: np.ndarray = np.load(get_array_paths(self.directory, split)[1])
        return labels


def get_array_paths(directory: Path, split: Split) -> tuple[Path, Path]:
    """Return the paths of the features and the labels of `split`."""
    return directory / f"{split}-features.npy", directory / f"{split}-labels.npy"


def get_origins_path(directory: Path, split: Split) -> Path:
    """Return the path of the JSON list of each sample's file name or 1-based row number."""
    return directory / f"{split}-origins.json"
