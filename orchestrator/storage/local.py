"""The home directory, and atomic writes of local files and directories."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from orchestrator.errors import InputError, StorageError


def get_home_directory() -> Path:
    return Path(os.environ.get("ORCHESTRATOR_HOME") or "~/.orchestrator").expanduser().absolute()


def ensure_home_subdirectory(*parts: str) -> Path:
    """Return the home directory joined with `parts`, creating it if necessary."""
    directory = get_home_directory().joinpath(*parts)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {directory}: {error.strerror}. "
            "Set ORCHESTRATOR_HOME to a writable directory."
        ) from error
    return directory


def build_directory_atomically(directory: Path, build: Callable[[Path], object]) -> Path:
    """Create `directory` by calling `build` on a staging directory, unless it already exists.

    If several processes call this at once, one builds while the others wait.
    """
    if directory.exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = directory.with_name(f".{directory.name}.partial")
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if directory.exists():
            return directory
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        staging_directory.mkdir()
        try:
            build(staging_directory)
            for path in staging_directory.iterdir():
                flush_to_disk(path)
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return directory


def write_directory_atomically(directory: Path, files: dict[str, bytes]) -> Path:
    """Write `files` to `directory`. An existing directory is replaced only once all are written."""

    def write_files(staging_directory: Path) -> None:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)

    if not directory.exists():
        return build_directory_atomically(directory, write_files)
    new_directory = directory.with_name(f".{directory.name}.newer")
    old_directory = directory.with_name(f".{directory.name}.older")
    for leftover in (new_directory, old_directory):
        shutil.rmtree(leftover, ignore_errors=True)
    build_directory_atomically(new_directory, write_files)
    directory.rename(old_directory)
    new_directory.rename(directory)
    shutil.rmtree(old_directory)
    return directory


class LocalObjectStore:
    """An ObjectStore in the directory `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def list_keys(self, directory: str) -> list[str]:
        with translate_os_errors("read", self._root / directory):
            paths = [path for path in (self._root / directory).rglob("[!.]*") if path.is_file()]
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def list_directories(self, name_prefix: str) -> list[str]:
        with translate_os_errors("read", self._root):
            names = [path.name for path in self._root.glob("*/")]
        return sorted(name for name in names if name.startswith(name_prefix))

    def exists(self, key: str) -> bool:
        with translate_os_errors("read", self._root / key):
            return (self._root / key).exists()

    def read(self, key: str) -> bytes:
        with translate_os_errors("read", self._root / key):
            return (self._root / key).read_bytes()

    def write(self, key: str, content: bytes) -> None:
        path = self._root / key
        staging_path = path.with_name(f".{path.name}.partial")
        with translate_os_errors("write", path):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                staging_path.write_bytes(content)
                flush_to_disk(staging_path)
                staging_path.replace(path)
                flush_to_disk(path.parent)
            finally:
                with suppress(OSError):
                    staging_path.unlink()

    def put_if_absent(self, key: str, content: bytes) -> bytes:
        if not self.exists(key):
            self.write(key, content)
        return self.read(key)

    def delete(self, key: str) -> None:
        with translate_os_errors("delete", self._root / key):
            (self._root / key).unlink(missing_ok=True)


@contextmanager
def translate_os_errors(action: str, path: Path) -> Iterator[None]:
    """Convert an OSError to a StorageError that reads "Cannot `action` `path`"."""
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "Free some space." if is_disk_full else "Check the path and its permissions."
        raise StorageError(f"Cannot {action} {path}: {error.strerror}. {hint}") from None


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
