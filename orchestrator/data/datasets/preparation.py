"""Lookup and construction of the cache entry of a Dataset.

The cache key is a hash of the samples. To avoid reading them in every command, a second key, the
signature, covers everything that they are computed from, and maps to the cache key.
"""

import hashlib
import json
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from orchestrator.data.cache_builder import compute_array_fingerprint, write_split
from orchestrator.data.classes import encode_labels, find_classes
from orchestrator.data.datasets.reader import DatasetLabel, DatasetReader, open_readers
from orchestrator.data.datasets.stream import StreamRecord
from orchestrator.data.manifest import Manifest, PreparedData, Preprocessing, get_origins_path
from orchestrator.data.preprocessing import classify_faint_samples, compute_moments
from orchestrator.data.splits import SplitPlan, count_classes, plan_splits
from orchestrator.errors import ConfigError, DataError, StorageError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import PATH_KEYS, DataSpec, Split
from orchestrator.spec.target import TARGET_KEY, find_target_settings
from orchestrator.storage.local import (
    LocalObjectStore,
    build_directory_atomically,
    ensure_home_subdirectory,
)
from orchestrator.usercode.importing import activate_snapshot
from orchestrator.usercode.snapshot import CodeSnapshot

_CACHE_FORMAT_VERSION = 1
_FILE_SETTINGS = (*PATH_KEYS, "download", "target", "columns", "image_size", "channels")
_MAX_UNUSED_CLASSES = 1000
_MAX_CHUNK_SAMPLES, _MAX_CHUNK_VALUES = 256, 2**22


@dataclass(frozen=True)
class _DatasetScan:
    """The result of reading a whole Dataset once."""

    inputs: np.ndarray
    labels: list[DatasetLabel]
    digest: str
    probe_summary: tuple[float, ...]
    is_random: bool
    is_reproducible: bool  # whether seeding the known generators fixes the samples


def prepare_dataset(
    spec: DataSpec, reporter: ProgressReporter, code: CodeSnapshot | None
) -> PreparedData:
    """Return the cache entry for `spec.dataset`, which is imported from `code`."""
    assert spec.dataset is not None
    _reject_file_settings(spec, spec.dataset.target)
    cache_directory = ensure_home_subdirectory("cache")
    signatures = LocalObjectStore(ensure_home_subdirectory("cache", "signatures"))
    with activate_snapshot(code):
        with reporter.track_task(f"Building {spec.dataset.target}"):
            readers, contents = open_readers(spec)
            probes = {split: r.read_probe().compute_digest() for split, r in readers.items()}
            sample_count = sum(map(len, readers.values()))
            value_count = sample_count * math.prod(readers["train"].shape)
            source_digest = contents.compute_signature(sample_count, value_count)
        targets = [node[TARGET_KEY] for node in find_target_settings(spec.dataset.model_dump())]
        code_digest = code and code.compute_digest(targets)
        signature = source_digest and _compute_cache_key(spec, source_digest, probes, code_digest)
        if signature and signatures.exists(signature):
            directory = cache_directory / signatures.read(signature).decode()
            if directory.exists():
                return PreparedData.open(directory)
        _check_disk_space(readers, value_count)
        scans = {split: _scan_dataset(r, probes[split], reporter) for split, r in readers.items()}
        classes = _find_declared_classes(readers["train"].dataset)
    sample_digests = {split: (scan.digest, scan.is_random) for split, scan in scans.items()}
    key = _compute_cache_key(spec, sample_digests, probes, classes)
    build_entry = partial(_write_cache_entry, spec, scans, classes)
    with reporter.track_task("Preparing the data"):
        directory = build_directory_atomically(cache_directory / key, build_entry)
    if signature and all(scan.is_reproducible for scan in scans.values()):
        with suppress(StorageError):  # another command may be writing the same file
            signatures.write(signature, key.encode())
    return PreparedData.open(directory)


def _compute_cache_key(spec: DataSpec, *components: object) -> str:
    text = json.dumps([_CACHE_FORMAT_VERSION, spec.get_preparation_settings(), *components])
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _reject_file_settings(spec: DataSpec, target: str) -> None:
    if keys := [key for key in _FILE_SETTINGS if getattr(spec, key) is not None]:
        raise ConfigError(
            *(
                f"data.{key} applies to files, not to the Dataset from {target}. Remove it, or set "
                f"data.{key}=null."
                for key in keys
            )
        )


def _check_disk_space(readers: Mapping[Split, DatasetReader], value_count: int) -> None:
    # The inputs are stored twice: in the scan, and in the splits.
    required_bytes = 2 * value_count * readers["train"].dtype.itemsize
    if required_bytes > (free_bytes := shutil.disk_usage(ensure_home_subdirectory("cache")).free):
        raise DataError(
            f"Caching {readers['train'].name} needs {required_bytes / 1e9:.1f} GB of disk, but "
            f"{free_bytes / 1e9:.1f} GB is free. Return uint8 images, move ORCHESTRATOR_HOME, or "
            "use data=image_folder or a LightningDataModule, which read files in place."
        )


def _scan_dataset(
    reader: DatasetReader, probe_digest: str, reporter: ProgressReporter
) -> _DatasetScan:
    """Read all samples into a temporary array, and detect whether they are random.

    `probe_digest` is the digest of an earlier `reader.read_probe()`.
    """
    size = max(1, min(_MAX_CHUNK_SAMPLES, _MAX_CHUNK_VALUES // math.prod(reader.shape)))
    tasks = [range(start, min(start + size, len(reader))) for start in range(0, len(reader), size)]
    # The array may exceed memory. The file is unnamed, so that a killed process leaves none.
    with tempfile.TemporaryFile(dir=ensure_home_subdirectory("cache")) as file:
        inputs = np.memmap(file, reader.dtype, "w+", shape=(len(reader), *reader.shape))
    labels: list[DatasetLabel] = []
    digest, has_drawn = hashlib.sha256(), False
    core_count = torch.get_num_threads()
    with reporter.track_task(f"Reading {reader.name}", len(reader)) as advance:
        for chunk in reader.map_tasks(reader.read_chunk, tasks, core_count * (core_count > 1)):
            inputs[len(labels) : len(labels) + len(chunk.labels)] = chunk.inputs
            labels += chunk.labels
            digest.update(chunk.compute_digest().encode())
            has_drawn |= chunk.has_drawn_random_numbers
            advance(len(chunk.labels))
    probe = reader.read_probe()
    is_reproducible = probe.compute_digest() == probe_digest
    is_random = has_drawn or not is_reproducible
    return _DatasetScan(
        inputs, labels, digest.hexdigest(), probe.summarize(), is_random, is_reproducible
    )


def _find_declared_classes(dataset: Any) -> list[str]:
    """Return the names in `dataset.classes`, which is torchvision's convention, if it has any."""
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple | np.ndarray):
        return [str(name) for name in classes]
    if isinstance(dataset, Subset):
        return _find_declared_classes(dataset.dataset)
    return _find_declared_classes(dataset.datasets[0]) if isinstance(dataset, ConcatDataset) else []


def _build_class_map(
    training_labels: Sequence[DatasetLabel],
    all_labels: set[DatasetLabel],
    declared_classes: list[str],
    class_names: Mapping[str, str],
    source: str,
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes, and the class index of each label by its string.

    An integer label remains the index of its logit.
    """
    integers = {label for label in all_labels if isinstance(label, int)}
    if integers and integers != all_labels:
        raise DataError(f"{source} has both class indices and class names. Return one kind.")
    # Also rejects training data with a single class.
    classes = find_classes(np.array([*map(str, set(training_labels))]), class_names, source)
    if not integers:
        texts = sorted(map(str, all_labels))
        indices = encode_labels(np.array(texts), classes, class_names, source)
        return classes, dict(zip(texts, indices.tolist(), strict=True))
    names = _name_class_indices(integers, declared_classes, source)
    renamed = [class_names.get(str(i), class_names.get(name, name)) for i, name in enumerate(names)]
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(renamed))}
    return tuple(index_by_name), {str(i): index_by_name[name] for i, name in enumerate(renamed)}


def _name_class_indices(labels: set[int], declared_classes: list[str], source: str) -> list[str]:
    if declared_classes and max(labels) >= len(declared_classes):
        raise DataError(
            f"{source} has the class index {max(labels)}, but its `classes` attribute lists only "
            f"{len(declared_classes)} names. Number the classes from 0."
        )
    if not declared_classes and max(labels) - len(labels) >= _MAX_UNUSED_CLASSES:
        raise DataError(
            f"{source} has {len(labels):,} distinct class indices, and the largest is "
            f"{max(labels):,}. Number the classes from 0, or return them as strings."
        )
    names = declared_classes or [str(index) for index in range(max(labels) + 1)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _write_cache_entry(
    spec: DataSpec,
    scans: Mapping[Split, _DatasetScan],
    declared_classes: list[str],
    directory: Path,
) -> None:
    assert spec.dataset is not None
    target, training = spec.dataset.target, scans["train"]
    all_labels = {label for scan in scans.values() for label in scan.labels}
    classes, index_by_label = _build_class_map(
        training.labels, all_labels, declared_classes, spec.class_names or {}, target
    )
    labels = {
        split: np.array([index_by_label[str(label)] for label in scan.labels], np.int64)
        for split, scan in scans.items()
    }
    plan = plan_splits(labels, spec)
    for split, (source, rows) in plan.items():
        write_split(directory, split, scans[source].inputs, labels[source], rows)
        get_origins_path(directory, split).write_text(json.dumps([f"index {row}" for row in rows]))
    is_streamed = spec.tier == "streamed" or (spec.tier == "auto" and training.is_random)
    if is_streamed:
        StreamRecord(
            dataset_length=len(training.labels),
            dataset_indices=plan["train"][1].tolist(),
            class_index_by_label=index_by_label,
            probe_summary=training.probe_summary if training.is_reproducible else None,
        ).save(directory)
    if all(scan.is_reproducible for scan in scans.values()):
        fingerprint = compute_array_fingerprint(directory, classes)
    else:  # omit the inputs, or a resume would report changed data
        content = json.dumps([classes, training.inputs.shape, [s.labels for s in scans.values()]])
        fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
    Manifest(
        name=spec.name or target,
        fingerprint=fingerprint,
        classes=classes,
        class_counts=count_classes(labels, plan, len(classes)),
        preprocessing=_fit_preprocessing(spec, scans, plan["train"][1]),
        skipped=(),
        notes=tuple(_describe_randomness(target, scans, plan, is_streamed)),
        streamed_from={"train": target} if is_streamed else {},
    ).save(directory)


def _fit_preprocessing(
    spec: DataSpec, scans: Mapping[Split, _DatasetScan], rows: np.ndarray
) -> Preprocessing:
    """Leave floats unchanged and divide uint8 by 255, unless `spec.normalize` is "standard"."""
    inputs = scans["train"].inputs
    scale = 255.0 if inputs.dtype == np.uint8 else 1.0
    has_pixels = (
        inputs.ndim == 4
        and inputs.shape[1] in (1, 3)
        and all(scan.inputs.min() >= 0 and scan.inputs.max() <= scale for scan in scans.values())
    )
    mean, std = compute_moments(inputs, rows) if spec.normalize == "standard" else ([0.0], [scale])
    return Preprocessing(
        shape=inputs.shape[1:],
        mean=tuple(mean),
        std=tuple(std),
        pixel_max=scale if has_pixels else None,
        resize=spec.resize,
        table=None,
        faint_samples=classify_faint_samples(inputs, rows) if has_pixels and scale > 1 else "none",
    )


def _describe_randomness(
    target: str, scans: Mapping[Split, _DatasetScan], plan: SplitPlan, is_streamed: bool
) -> Iterator[str]:
    if scans["train"].is_random and is_streamed:
        yield (
            f"{target} has random transforms, so it is read again in every epoch. Moving them to "
            "data.augment is faster."
        )
    elif scans["train"].is_random:
        yield f"{target} has random transforms, but with data.tier=decoded all epochs use one draw."
    if held_out := [
        s for s, (source, _) in plan.items() if s != "train" and scans[source].is_random
    ]:
        yield (
            f"The {' and '.join(held_out)} samples of {target} are one fixed draw of its random "
            "transforms. To evaluate without them, return train, val and test datasets."
        )
    if not all(scan.is_reproducible for scan in scans.values()):
        yield (
            f"{target} returns different samples under the same seed, so runs cannot be repeated "
            "or resumed exactly. Draw from the global generator of torch, NumPy or random."
        )
