"""Directory listing, image file recognition, and the file list of one split."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import DataError
from orchestrator.spec.data import DataFormat

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
# Hidden files, Office lock files, and directories that operating systems and tools create.
IGNORED_NAME = re.compile(r"\.|~\$|(\$(?i:recycle\.bin)|__MACOSX|__pycache__|@eaDir|lost\+found)$")
# JPEG, PNG, GIF, WebP and BMP. TIFF is omitted because camera raw files have the same magic bytes.
_IMAGE_MAGIC = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}")
_TEMPORARY_SUFFIXES = ("~", ".bak", ".orig", ".tmp", ".part", ".crdownload", ".thm")


@dataclass(frozen=True)
class SplitFiles:
    """The files of one split, relative to `root`. An image's class is its first path component."""

    format: DataFormat
    root: Path
    files: list[str]
    # For S3, where `root` starts with the bucket: the size and ETag of each object by its path.
    objects: Mapping[str, tuple[int, str]] | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.root / file for file in self.files]

    @property
    def location(self) -> str:
        return str(self.root) if self.objects is None else f"s3://{self.root}"

    def get_etag(self, file: str) -> str:
        """Return the ETag of `file`, or "" if it is local."""
        return "" if self.objects is None else self.objects[f"{self.root}/{file}"][1]

    def iter_signatures(self) -> Iterator[tuple[int, object]]:
        """Yield the size of each file, and a value that changes with its content."""
        root = str(self.root)
        get_signature = get_file_signature if self.objects is None else self.objects.__getitem__
        return (get_signature(f"{root}/{file}") for file in self.files)


def get_file_signature(path: str) -> tuple[int, object]:
    """Return the size and timestamps of `path`, or (0, None) if it is inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million images is slow
    except OSError:
        return 0, None
    # Include ctime, because `cp -p` and archive extraction change the content but not the mtime.
    return status.st_size, (status.st_mtime_ns, status.st_ctime_ns)


def list_directory(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` that do not match `IGNORED_NAME`, sorted by name."""
    try:
        with os.scandir(directory) as all_entries:
            entries = [entry for entry in all_entries if not IGNORED_NAME.match(entry.name)]
    except OSError as error:
        raise DataError(
            f"Cannot list {directory}: {error.strerror}. Check the path and its permissions."
        ) from error
    return sorted(entries, key=lambda entry: entry.name)


def list_images(directory: Path) -> list[str]:
    """Return the sorted relative paths of the images at any depth below `directory`."""
    images: list[str] = []

    def visit_directory(path: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        real_path = os.path.realpath(path)
        if real_path in ancestors:  # a symlink cycle
            return
        for entry in list_directory(path):
            if entry.is_dir():
                visit_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
            elif is_image(entry.path):
                images.append(prefix + entry.name)

    visit_directory(str(directory), "", ())
    return images


def is_image(path: Path | str) -> bool:
    """Check the suffix of `path`, then its magic bytes, because downloads often have no suffix."""
    name = str(path).lower()
    if name.endswith(IMAGE_SUFFIXES):
        return True
    if name.endswith(_TEMPORARY_SUFFIXES) or not Path(path).is_file():
        return False
    try:
        with Path(path).open("rb") as file:
            return bool(_IMAGE_MAGIC.match(file.read(12)))
    except OSError:
        return False


def escape_path(path: Path | str) -> str:
    """Return `path` with backslash escapes for non-UTF-8 bytes, so that it can be serialized."""
    return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")
