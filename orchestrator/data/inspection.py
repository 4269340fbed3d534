"""The analyses of `orchestrator data` that read samples: duplicate detection and the mosaic."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from orchestrator.data.files import escape_path
from orchestrator.data.manifest import PreparedData, get_origins_path
from orchestrator.data.streamed.stream import ImageStream
from orchestrator.data.tiers import SplitFeatures
from orchestrator.progress import AdvanceProgress
from orchestrator.spec.data import AugmentSpec, Split

_BATCH_SIZE = 64
_MAX_DUPLICATE_EXAMPLES = 5
_MAX_MOSAIC_CLASSES = 20
_MOSAIC_COLUMN_COUNT = 12
# In pixels.
_TILE_SIDE = 64
_TILE_GAP = 3
_CAPTION_WIDTH = 130


@dataclass(frozen=True)
class DuplicateSamples:
    """The samples of a split whose features equal those of a training sample."""

    count: int
    examples: list[tuple[str, str]]  # the origins of a sample and of its training duplicate


def find_duplicates(
    data: PreparedData, splits: dict[Split, SplitFeatures], advance: AdvanceProgress
) -> dict[Split, DuplicateSamples]:
    """Hash every sample of `splits`, and return the duplicates in each split except `train`."""
    # Compare in a common dtype, because a rescaled split is stored as floats.
    dtype = np.result_type(*(getattr(features, "dtype", np.uint8) for features in splits.values()))
    training_row_by_digest: dict[bytes, int] = {}
    for row, digest in _hash_samples(splits["train"], dtype, advance):
        training_row_by_digest.setdefault(digest, row)
    duplicates: dict[Split, DuplicateSamples] = {}
    for split, features in splits.items():
        if split == "train":
            continue
        pairs = [
            (row, training_row_by_digest[digest])
            for row, digest in _hash_samples(features, dtype, advance)
            if digest in training_row_by_digest
        ]
        examples = pairs[:_MAX_DUPLICATE_EXAMPLES]
        origins = get_sample_origins(data, split, features, [row for row, _ in examples])
        originals = get_sample_origins(data, "train", splits["train"], [row for _, row in examples])
        duplicates[split] = DuplicateSamples(len(pairs), list(zip(origins, originals, strict=True)))
    return duplicates


def get_sample_origins(
    data: PreparedData, split: Split, features: SplitFeatures, rows: list[int]
) -> list[str]:
    """Return the source file name, row number or dataset index of each of `rows`, for display."""
    if isinstance(features, ImageStream):
        return [escape_path(features.index[row][0]) for row in rows]
    origins = json.loads(get_origins_path(data.directory, split).read_bytes()) if rows else []
    return [origin if isinstance(origin := origins[row], str) else f"row {origin}" for row in rows]


def save_mosaic(
    data: PreparedData, features: SplitFeatures, augmentation: AugmentSpec, seed: int, path: Path
) -> None:
    """Save an image with a row of resized and augmented training samples for each class."""
    labels = data.load_labels("train")
    classes = data.manifest.classes[:_MAX_MOSAIC_CLASSES]
    rng = np.random.default_rng(seed)
    stride = _TILE_SIDE + _TILE_GAP
    size = _CAPTION_WIDTH + _MOSAIC_COLUMN_COUNT * stride, len(classes) * stride + _TILE_GAP
    mosaic = Image.new("RGB", size, "white")
    for class_index, name in enumerate(classes):
        top = _TILE_GAP + class_index * stride
        caption = name if len(name) <= 16 else f"{name[:15]}…"
        ImageDraw.Draw(mosaic).text(
            (8, top + _TILE_SIDE // 2), caption, "black", anchor="lm", font_size=14
        )
        rows = rng.permutation(np.flatnonzero(labels == class_index))[:_MOSAIC_COLUMN_COUNT]
        if not (batches := [images for images, _ in _iter_batches(features, rows)]):
            continue
        images = batches[0] * np.float32(255 / (data.manifest.preprocessing.pixel_max or 255))
        if augmentation.is_enabled:
            images = _augment_images(images, augmentation, rng)
        for column, image in enumerate(images.clip(0, 255).round().astype(np.uint8)):
            mosaic.paste(_render_tile(image), (_CAPTION_WIDTH + column * stride, top))
    mosaic.save(path)


def _render_tile(image: np.ndarray) -> Image.Image:
    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image[0]
    resampling = Image.Resampling.NEAREST if len(pixels) < _TILE_SIDE else Image.Resampling.LANCZOS
    return Image.fromarray(pixels).resize((_TILE_SIDE, _TILE_SIDE), resampling)


def _augment_images(images: np.ndarray, spec: AugmentSpec, rng: np.random.Generator) -> np.ndarray:
    import torch

    from orchestrator.data.augmentation import sample_augmentation, transform_images

    parameters = torch.from_numpy(sample_augmentation(spec, rng, len(images), images.shape))
    return transform_images(torch.from_numpy(images), spec, parameters).numpy()


def _iter_batches(
    features: SplitFeatures, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the readable samples among `rows` in batches, each with its row indices."""
    if isinstance(features, ImageStream):
        return features.iter_batches(rows, _BATCH_SIZE)
    batches = (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE))
    return ((np.asarray(features[batch]), batch) for batch in batches)


def _hash_samples(
    features: SplitFeatures, dtype: np.dtype, advance: AdvanceProgress
) -> Iterator[tuple[int, bytes]]:
    for samples, rows in _iter_batches(features, np.arange(len(features))):
        for row, sample in zip(rows.tolist(), samples.astype(dtype, copy=False), strict=True):
            yield row, hashlib.sha256(sample).digest()[:16]
        advance(len(rows))
