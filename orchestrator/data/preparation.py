"""The entry point from data settings to a cache entry, and the computation of the cache key."""

import hashlib
import json
from pathlib import Path

from orchestrator.data.discovery import DataLayout, detect_layout
from orchestrator.data.files import SplitFiles
from orchestrator.data.manifest import PreparedData
from orchestrator.errors import DataError
from orchestrator.progress import ProgressReporter
from orchestrator.spec.data import DataSpec, Split
from orchestrator.storage.local import build_directory_atomically, ensure_home_subdirectory
from orchestrator.usercode.snapshot import CodeSnapshot

CACHE_FORMAT_VERSION = 1


def prepare_data(
    spec: DataSpec, reporter: ProgressReporter, code: CodeSnapshot | None = None
) -> PreparedData:
    """Return the cache entry for `spec`, and build it first if it does not exist.

    `code` is the snapshot that `spec.dataset` is imported from.
    """
    if spec.dataset is not None:
        from orchestrator.data.datasets.preparation import prepare_dataset

        return prepare_dataset(spec, reporter, code)
    with reporter.track_task("Listing the data"):
        layout = locate_data(spec, reporter)
        key = _compute_cache_key(spec, layout)

    def build_entry(staging_directory: Path) -> None:
        # Imported here, so that a cache hit does not load the readers.
        from orchestrator.data.cache_builder import build_cache_entry

        build_cache_entry(spec, layout, staging_directory, reporter)

    directory = ensure_home_subdirectory("cache") / key
    return PreparedData.open(build_directory_atomically(directory, build_entry))


def locate_data(spec: DataSpec, reporter: ProgressReporter) -> DataLayout:
    """Find or download the files of `spec`. The built-in digits have no `train` entry."""
    if spec.path is not None:
        layout = detect_layout(spec.path, spec.kind)
    elif spec.download is not None:
        from orchestrator.data.download import download_dataset

        layout = detect_layout(download_dataset(spec.download, reporter), spec.kind)
    elif spec.name == "digits":
        layout = DataLayout({})
    else:
        raise DataError("data.path is not set. Set it to the file or directory of the data.")
    if layout.splits and "train" not in layout.splits:
        if len(layout.splits) > 1 or not (spec.val_path or spec.test_path):
            raise DataError(
                f"{spec.path} has {' and '.join(layout.splits)} but no training data. "
                "Add a train split, or change data.path."
            )
        layout.splits = {"train": layout.splits.popitem()[1]}
    explicit_paths: dict[Split, str | None] = {"val": spec.val_path, "test": spec.test_path}
    for split, path in explicit_paths.items():
        if path is not None:
            layout.splits[split] = select_split_files(path, split)
    return layout


def select_split_files(path: str, split: Split) -> SplitFiles:
    """Return the files of `split` at `path`, or all files if `path` has only one split."""
    splits = detect_layout(path).splits
    if len(splits) == 1:
        return splits.popitem()[1]
    if split not in splits:
        raise DataError(
            f"{path} has {' and '.join(splits)} but no {split} data. Use the path of one split."
        )
    return splits[split]


def _compute_cache_key(spec: DataSpec, layout: DataLayout) -> str:
    """Hash the settings that affect preparation, and the name and signature of every file."""
    header = [CACHE_FORMAT_VERSION, spec.get_preparation_settings(), layout.notes]
    digest = hashlib.sha256(json.dumps(header).encode())
    for split, split_files in layout.splits.items():
        for file, signature in zip(split_files.files, split_files.iter_signatures(), strict=True):
            digest.update(repr((split, file, signature)).encode())
    return digest.hexdigest()[:24]
