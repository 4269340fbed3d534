"""Construction of a cache entry from files: classes, splits, preprocessing and fingerprint.

A decoded entry stores each split as arrays, so that training runs no Python code per sample and
all workers on a machine share one memory-mapped copy. A streamed entry stores only file names and
labels.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.data.classes import UNLABELED, encode_labels, find_classes
from orchestrator.data.discovery import DataLayout
from orchestrator.data.files import escape_path
from orchestrator.data.images import ImageDecoder
from orchestrator.data.manifest import Manifest, Preprocessing, get_array_paths, get_origins_path
from orchestrator.data.preprocessing import fit_preprocessing, iter_chunks
from orchestrator.data.readers import (
    MissingLabelsError,
    RawDataset,
    ReadOptions,
    read_digits_dataset,
    read_raw_dataset,
)
from orchestrator.data.splits import SplitPlan, count_classes, plan_splits
from orchestrator.data.streamed.stream import ImageListing, ImageStream
from orchestrator.data.tiers import compute_decoded_bytes, create_decoder, should_stream
from orchestrator.errors import DataError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec, Split

_MOMENT_SAMPLE_COUNT = 1000
_FORMAT_BY_SETTING = {
    "target": "table",
    "columns": "table",
    "image_size": "image_folder",
    "channels": "image_folder",
}


def build_cache_entry(
    spec: DataSpec, layout: DataLayout, directory: Path, reporter: ProgressReporter
) -> None:
    """Read the files of `layout`, and write their splits and manifest to `directory`."""
    notes = list(layout.notes)
    training_files = layout.splits.get("train")
    _reject_inapplicable_settings(spec, training_files.format if training_files else "digits")
    decoder = create_decoder(spec, training_files)
    listings = {}
    if should_stream(spec, [*layout.splits.values()], decoder):
        listings = {s: ImageListing(f, spec.max_bad_share) for s, f in layout.splits.items()}
        datasets = {split: listing.dataset for split, listing in listings.items()}
    else:
        _check_disk_space(layout, decoder, directory)
        datasets = _read_splits(spec, layout, decoder, notes, reporter)
    notes += [note for dataset in datasets.values() for note in dataset.notes]

    class_names = spec.class_names or {}
    classes = find_classes(datasets["train"].labels, class_names, datasets["train"].source)
    labels = {
        split: encode_labels(dataset.labels, classes, class_names, dataset.source)
        for split, dataset in datasets.items()
    }
    notes += [
        f"Unlabeled rows skipped in {dataset.source}: {count:,}."
        for split, dataset in datasets.items()
        if (count := np.count_nonzero(labels[split] == UNLABELED))
    ]
    plan = plan_splits(labels, spec)

    with reporter.track_task("Preparing the data"):
        if listings and decoder:
            rows = plan["train"][1]
            preprocessing = _fit_streamed_preprocessing(listings["train"], rows, decoder, spec)
            fingerprint = _write_file_indexes(directory, listings, labels, plan, classes)
        else:
            preprocessing = _write_arrays(directory, datasets, labels, plan, spec)
            fingerprint = compute_array_fingerprint(directory, classes)
    if table := preprocessing.table:
        notes += [f"Dropped column {c.name}: {c.reason}." for c in table.dropped_columns]
    Manifest(
        name=_get_dataset_name(spec),
        fingerprint=fingerprint,
        classes=classes,
        class_counts=count_classes(labels, plan, len(classes)),
        preprocessing=preprocessing,
        skipped=tuple(image for dataset in datasets.values() for image in dataset.skipped),
        notes=tuple(map(escape_path, notes)),
        streamed_from={s: datasets[source].source for s, (source, _) in plan.items() if listings},
    ).save(directory)


def write_split(
    directory: Path, split: Split, features: np.ndarray, labels: np.ndarray, rows: np.ndarray
) -> None:
    """Write `rows` of `features` and `labels` as .npy files, without loading all the features."""
    features_path, labels_path = get_array_paths(directory, split)
    shape = len(rows), *features.shape[1:]
    with features_path.open("wb") as file:
        header = {"descr": features.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.tobytes() for chunk in iter_chunks(features, rows))
    np.save(labels_path, labels[rows])


def compute_array_fingerprint(directory: Path, classes: tuple[str, ...]) -> str:
    """Hash `classes` and the arrays in `directory`. A copy of the data has the same fingerprint."""
    digest = hashlib.sha256(json.dumps(classes).encode())
    for path in sorted(directory.glob("*.npy")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _reject_inapplicable_settings(spec: DataSpec, data_format: str) -> None:
    for key, required_format in _FORMAT_BY_SETTING.items():
        if (value := getattr(spec, key)) is not None and data_format != required_format:
            value_text = f"[{','.join(value)}]" if isinstance(value, tuple) else value
            raise DataError(
                f"data.{key}={value_text} applies to {required_format} data, but this is "
                f"{data_format} data. Check data.path, or set data.{key}=null."
            )


def _check_disk_space(layout: DataLayout, decoder: ImageDecoder | None, directory: Path) -> None:
    # The images are stored twice: in the decoding buffer, and in the splits.
    required_bytes = 2 * compute_decoded_bytes([*layout.splits.values()], decoder) if decoder else 0
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise DataError(
            f"Decoding the images needs {required_bytes / 1e9:.1f} GB of disk, but "
            f"{free_bytes / 1e9:.1f} GB is free. Set data.tier=streamed, lower data.image_size, "
            "or move ORCHESTRATOR_HOME."
        )


def _get_dataset_name(spec: DataSpec) -> str:
    # The name "digits" comes from the default config, so a path overrides it.
    if spec.path is not None and spec.name in (None, "digits"):
        return Path(spec.path).stem or "data"
    return spec.name or "data"


def _read_splits(
    spec: DataSpec,
    layout: DataLayout,
    decoder: ImageDecoder | None,
    notes: list[str],
    reporter: ProgressReporter,
) -> dict[Split, RawDataset]:
    """Read the training split, and then the others with its shape and columns.

    An unlabeled split that no setting names is skipped, with a message appended to `notes`.
    """
    options = ReadOptions(decoder, spec.max_bad_share, spec.target, spec.columns or ())
    files = layout.splits.get("train")
    training = read_raw_dataset(files, options, reporter) if files else read_digits_dataset()
    features = training.features
    if isinstance(features, np.ndarray):
        if decoder and spec.channels is None and _is_grayscale(features):
            features = training.features = features[:, :1]
        decoder = ImageDecoder.from_shape(features.shape[1:], spec.resize)
        options = replace(options, decoder=decoder, feature_count=features[0].size)
    else:
        from orchestrator.data.tables.labels import check_target

        check_target(features, training.target, training.labels)
        options = replace(options, target=training.target, training_columns=features.names)
    datasets: dict[Split, RawDataset] = {"train": training}
    for split, files in layout.splits.items():
        if split == "train":
            continue
        try:
            datasets[split] = read_raw_dataset(files, options, reporter)
        except MissingLabelsError:
            if (spec.val_path if split == "val" else spec.test_path) is not None:
                raise
            notes.append(f"Skipped {files.paths[0]}: it has no labels.")
    return datasets


def _is_grayscale(images: np.ndarray) -> bool:
    chunks = iter_chunks(images, np.arange(len(images)))
    return all((chunk == chunk[:, :1]).all() for chunk in chunks)


def _write_arrays(
    directory: Path,
    datasets: dict[Split, RawDataset],
    labels: dict[Split, np.ndarray],
    plan: SplitPlan,
    spec: DataSpec,
) -> Preprocessing:
    """Fit and return the preprocessing, and write the arrays and origins of each split."""
    training = datasets["train"]
    training_features, preprocessing = fit_preprocessing(
        training.features, plan["train"][1], spec, training.target, training.pixel_max
    )
    features = {
        split: training_features if split == "train" else dataset.preprocess_features(preprocessing)
        for split, dataset in datasets.items()
    }
    for split, (source, rows) in plan.items():
        write_split(directory, split, features[source], labels[source], rows)
        origins = datasets[source].get_origins(rows)
        get_origins_path(directory, split).write_text(json.dumps(origins))
    return preprocessing


def _write_file_indexes(
    directory: Path,
    listings: dict[Split, ImageListing],
    labels: dict[Split, np.ndarray],
    plan: SplitPlan,
    classes: tuple[str, ...],
) -> str:
    """Write the file index and labels of each streamed split, and return the fingerprint.

    The fingerprint covers file names and sizes, because hashing the content would take an epoch.
    """
    digest = hashlib.sha256(json.dumps(classes).encode())
    for split, (source, rows) in plan.items():
        index = listings[source].build_index(rows)
        index.save(directory, split)
        np.save(get_array_paths(directory, split)[1], labels[source][rows])
        for array in (index.packed, listings[source].file_sizes[rows], labels[source][rows]):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _fit_streamed_preprocessing(
    listing: ImageListing, rows: np.ndarray, decoder: ImageDecoder, spec: DataSpec
) -> Preprocessing:
    """Fit the mean and standard deviation on a seeded sample of `rows`."""
    sample_rows = np.random.default_rng(spec.split_seed).permutation(rows)[:_MOMENT_SAMPLE_COUNT]
    # The fraction of bad files is checked later, over the whole split.
    lenient_spec = spec.model_copy(update={"max_bad_share": 1})
    index = listing.build_index(sample_rows)
    stream = ImageStream(index, decoder, lenient_spec, on_bad_file=lambda skipped: None)
    histograms = np.zeros((decoder.channels, 256))
    for images, _ in stream.iter_batches(np.arange(len(sample_rows)), 32):
        for channel in range(decoder.channels):
            histograms[channel] += np.bincount(images[:, channel].ravel(), minlength=256)
    frequencies, levels = histograms / histograms.sum(1, keepdims=True), np.arange(256)
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1)).clip(min=1)
    is_unit = spec.normalize == "unit"
    return Preprocessing(
        shape=decoder.shape,
        mean=(0.0,) if is_unit else tuple(mean),
        std=(255.0,) if is_unit else tuple(std),
        pixel_max=255.0,
        resize=spec.resize,
        table=None,
    )
