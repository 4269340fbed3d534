"""The interface for storing files by key, in a local directory or under an S3 prefix."""

from pathlib import Path
from typing import Protocol

from orchestrator.spec.data import is_s3_uri
from orchestrator.storage.local import LocalObjectStore


class ObjectStore(Protocol):
    """Files by relative path. Writes are atomic, and every method may raise StorageError."""

    def list_keys(self, directory: str) -> list[str]:
        """Return the sorted keys of the files in `directory`, at any depth."""

    def list_directories(self, name_prefix: str) -> list[str]:
        """Return the names of the top-level directories that start with `name_prefix`."""

    def exists(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes: ...

    def write(self, key: str, content: bytes) -> None: ...

    def put_if_absent(self, key: str, content: bytes) -> bytes:
        """Write `content` unless `key` exists, and return the stored content."""

    def delete(self, key: str) -> None: ...


def open_object_store(location: str) -> ObjectStore:
    """Open `location`, which is a local path or an s3:// URI. Only the latter imports boto3."""
    if not is_s3_uri(location):
        return LocalObjectStore(Path(location))
    from orchestrator.storage.s3 import S3ObjectStore

    return S3ObjectStore(location)
