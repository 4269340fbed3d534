"""Detection of the data format at a path, and of the files that belong to each split."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.data.files import (
    IGNORED_NAME,
    IMAGE_SUFFIXES,
    SplitFiles,
    is_image,
    list_directory,
    list_images,
)
from orchestrator.data.tables.files import TABLE_SUFFIXES, is_ctf
from orchestrator.errors import DataError
from orchestrator.formatting import format_list
from orchestrator.spec.data import Split, is_s3_uri

_ARCHIVE_NAME = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)
_IDX_NAME = re.compile(r"(images|labels)[-._]idx\d[-._]\w+(\.gz)?$", re.IGNORECASE)
_SPLIT_PATTERNS: dict[Split, str] = {
    "train": "train(ing)?",
    "val": "val(id|idate|idation)?|dev",
    "test": "test(ing)?|t10k",
}
_EXPECTED_CONTENT: dict[str, str] = {
    "auto": "IDX files, a table, or a subdirectory of images for each class",
    "idx": "IDX files such as train-images-idx3-ubyte and train-labels-idx1-ubyte",
    "cifar": "CIFAR batches such as data_batch_1",
    "image_folder": "a subdirectory of images for each class",
    "table": "a table, or tables named train and test",
    "ctf": "a CNTK text file, or such files named train and test",
}


@dataclass
class DataLayout:
    """The files of each split that exists at a path."""

    splits: dict[Split, SplitFiles]
    # Messages about unused files. They are hashed into the cache key, so rewording one
    # invalidates existing cache entries.
    notes: list[str] = field(default_factory=list)


def detect_layout(location: Path | str, kind: str = "auto") -> DataLayout:
    """Find the data of format `kind` at `location`. Data without splits is returned as `train`."""
    if is_s3_uri(str(location)):
        return _find_s3_images(str(location))
    path = Path(location)
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return DataLayout({"train": _detect_file_format(path, kind)})
    finders: dict[str, Callable[[Path], DataLayout]] = {
        "idx": _find_idx_files,
        "cifar": _find_cifar_files,
        "image_folder": lambda directory: _group_images(directory, list_images(directory)),
        "table": _find_table_files,
        "ctf": _find_table_files,
    }
    directory = _skip_wrapper_directories(path)
    for find_files in finders.values() if kind == "auto" else [finders[kind]]:
        if (layout := find_files(directory)).splits:
            return layout
    names = format_list([entry.name for entry in list_directory(directory)], 6) or "nothing"
    raise DataError(
        f"No data in {directory}: expected {_EXPECTED_CONTENT[kind]}, but found {names}. "
        "Check the path."
    )


def _list_file_names(directory: Path) -> list[str]:
    return [entry.name for entry in list_directory(directory) if entry.is_file()]


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend through the single subdirectories that archive extraction leaves around the data."""
    entries = list_directory(directory)
    children = [Path(entry.path) for entry in entries if entry.is_dir()]
    if len(children) != 1:
        return directory
    child = children[0]
    has_data = any(_IDX_NAME.search(entry.name) or _infer_split(entry.name) for entry in entries)
    if has_data and child.name != directory.name:
        return directory
    if any(is_image(child / name) for name in _list_file_names(child)):
        return directory
    return _skip_wrapper_directories(child) if list_directory(child) else directory


def _strip_wrapper_prefixes(root: Path, images: list[str]) -> tuple[Path, list[str]]:
    """Move wrapper directories from the relative paths in `images` to `root`, without any I/O."""
    if not images:
        return root, images
    prefix = images[0].partition("/")[0]
    is_wrapper = all(image.startswith(f"{prefix}/") and image.count("/") > 1 for image in images)
    if not is_wrapper or (_infer_split(prefix) and prefix != root.name):
        return root, images
    return _strip_wrapper_prefixes(root / prefix, [image.partition("/")[2] for image in images])


def _infer_split(name: str) -> Split | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for split, pattern in _SPLIT_PATTERNS.items():
        if re.search(rf"(?<![a-z])({pattern})(set|data)?(?![a-z])", words):
            return split
    return None


def _assign_splits(directory: Path, names: Iterable[str]) -> dict[Split, str]:
    """Map each split to the one of `names` that mentions it. Raise DataError if two do."""
    name_by_split: dict[Split, str] = {}
    for name in names:
        split = _infer_split(name)
        if split and name_by_split.setdefault(split, name) != name:
            raise DataError(
                f"Both {name_by_split[split]} and {name} in {directory} match the {split} split. "
                "Move one elsewhere, or set data.path, data.val_path and data.test_path."
            )
    return name_by_split


def _detect_file_format(path: Path, kind: str) -> SplitFiles:
    if _ARCHIVE_NAME.search(path.name):
        raise DataError(f"{path} is an archive. Extract it, and use the path of the directory.")
    if kind in ("idx", "cifar", "image_folder") or _IDX_NAME.search(path.name):
        raise DataError(f"{path} is a file. Use the path of the directory that has all the data.")
    if is_image(path):
        raise DataError(
            f"{path} is a single image. Use a directory with a subdirectory for each class."
        )
    return SplitFiles("ctf" if kind == "ctf" or is_ctf(path) else "table", path.parent, [path.name])


def _find_idx_files(directory: Path) -> DataLayout:
    names = [name for name in _list_file_names(directory) if _IDX_NAME.search(name)]
    # torchvision keeps both the gzipped and the extracted copy of each file.
    names = [name for name in names if not (name.endswith(".gz") and name[:-3] in names)]
    images, labels = (
        _assign_splits(directory, [name for name in names if role in name.lower()])
        for role in ("images", "labels")
    )
    for split in images.keys() ^ labels.keys():
        present, missing_role = (images, "labels") if split in images else (labels, "images")
        raise DataError(
            f"{directory / present[split]} has no matching {missing_role} file. "
            "Add it to the same directory."
        )
    return DataLayout(
        {split: SplitFiles("idx", directory, [images[split], labels[split]]) for split in images}
    )


def _find_cifar_files(directory: Path) -> DataLayout:
    names = _list_file_names(directory)
    batches: dict[Split, list[str]] = {
        "train": [name for name in names if re.fullmatch(r"data_batch_\d", name)],
        "test": [name for name in names if name == "test_batch"],
    }
    return DataLayout(
        {split: SplitFiles("cifar", directory, files) for split, files in batches.items() if files}
    )


def _find_table_files(directory: Path) -> DataLayout:
    suffixes = {*TABLE_SUFFIXES, ".ctf"}
    names = [name for name in _list_file_names(directory) if Path(name).suffix.lower() in suffixes]
    assigned = _assign_splits(directory, names)
    if not assigned and len(names) == 1:
        assigned = {"train": names[0]}
    return DataLayout(
        {split: _detect_file_format(directory / name, "auto") for split, name in assigned.items()}
    )


def _find_s3_images(uri: str) -> DataLayout:
    from orchestrator.storage.s3 import S3DataStore

    root = Path(uri.removeprefix("s3://"))
    objects = {
        f"{root}/{key}": (size, etag)
        for key, size, etag in S3DataStore(uri).list_objects()
        if key.lower().endswith(IMAGE_SUFFIXES) and not any(map(IGNORED_NAME.match, key.split("/")))
    }
    prefix_length = len(f"{root}/")
    images = [path[prefix_length:] for path in objects]
    layout = _group_images(*_strip_wrapper_prefixes(root, images))
    if not layout.splits:
        raise DataError(
            f"No data in {uri}: expected {_EXPECTED_CONTENT['image_folder']}. "
            "Check the URI, or copy data of any other format to this machine."
        )
    splits = {split: replace(files, objects=objects) for split, files in layout.splits.items()}
    return DataLayout(splits, layout.notes)


def _group_images(root: Path, images: list[str]) -> DataLayout:
    """Assign `images`, which are paths relative to `root`, to splits."""
    images_by_directory: dict[str, list[str]] = {}
    for image in images:
        directory, _, subpath = image.partition("/")
        images_by_directory.setdefault(directory if subpath else "", []).append(subpath or image)
    # A directory named `train` that has no subdirectories is a class, not a split.
    nested = [name for name, files in images_by_directory.items() if any("/" in f for f in files)]
    split_directories = _assign_splits(root, nested)
    layout = DataLayout({})
    for split, name in split_directories.items():
        files = images_by_directory.pop(name)
        _add_image_split(layout, split, *_strip_wrapper_prefixes(root / name, files))
    unassigned = [
        f"{name}/{file}".lstrip("/")
        for name, files in images_by_directory.items()
        for file in files
    ]
    if "train" not in split_directories:
        _add_image_split(layout, "train", root, unassigned)
    elif unassigned:
        names = format_list(name or "the top folder" for name in images_by_directory)
        layout.notes.append(f"Not used, as they are in no split's class folders: {names}.")
    return layout


def _add_image_split(layout: DataLayout, split: Split, root: Path, files: list[str]) -> None:
    if labeled := [file for file in files if "/" in file]:
        layout.splits[split] = SplitFiles("image_folder", root, labeled)
    if unlabeled := [file for file in files if "/" not in file]:
        names = format_list(unlabeled, 5)
        layout.notes.append(f"Not used, as they are in no class folder: {names}.")
