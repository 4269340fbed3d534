"""The checkpoint files of a run or sweep: a numbered, checksummed sequence for each pack."""

import hashlib
from collections.abc import Callable

from orchestrator.errors import InputError
from orchestrator.storage.object_store import open_object_store

FORMAT_VERSION = 2
_MAGIC = b"orchestrator-checkpoint"
_CHECKSUM_LENGTH = 64


class CheckpointStore:
    """Stores checkpoints as `location`/checkpoints/PACK_ID/NUMBER.ckpt.

    Sequence numbers order them, because timestamps from different machines are not comparable.
    """

    def __init__(self, location: str) -> None:
        self.location = f"{location}/checkpoints"
        self._store = open_object_store(self.location)

    def list_pack_ids(self) -> set[int]:
        return {int(name) for name in self._store.list_directories("") if name.isdecimal()}

    def save(self, pack_id: int, content: bytes, keep: int) -> None:
        """Write a checkpoint, and only then prune the pack's checkpoints to the newest `keep`."""
        keys = self._list_keys(pack_id)
        number = int(_get_number_text(keys[-1])) + 1 if keys else 1
        self._store.write(f"{pack_id}/{number:08}.ckpt", _build_header(content) + content)
        self._delete_oldest(keys, keep - 1)

    def prune(self, pack_id: int, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints of the pack."""
        self._delete_oldest(self._list_keys(pack_id), keep)

    def load_latest(self, pack_id: int, warn: Callable[[str], None]) -> bytes | None:
        """Return the content of the pack's newest valid checkpoint, if it has one.

        Corrupt checkpoints are reported to `warn` and deleted, so that `keep` does not count them.
        """
        for key in reversed(self._list_keys(pack_id)):
            header, newline, content = self._store.read(key).partition(b"\n")
            versions = range(FORMAT_VERSION, 0, -1)
            if any(header + newline == _build_header(content, version) for version in versions):
                return content
            self._check_not_newer(header)
            warn(f"The checkpoint {self.location}/{key} is damaged. Using the previous one.")
            self._store.delete(key)
        return None

    def _check_not_newer(self, header: bytes) -> None:
        magic, version, checksum = [*header.split(b" "), b"", b""][:3]
        is_header = magic == _MAGIC and version.isdigit() and len(checksum) == _CHECKSUM_LENGTH
        if is_header and int(version) > FORMAT_VERSION:
            raise InputError(
                f"{self.location} was saved by a newer orchestrator (format version "
                f"{int(version)}; this one reads up to {FORMAT_VERSION}). Upgrade orchestrator."
            )

    def _list_keys(self, pack_id: int) -> list[str]:
        keys = self._store.list_keys(str(pack_id))
        return [key for key in keys if _get_number_text(key).isdecimal()]

    def _delete_oldest(self, keys: list[str], keep: int) -> None:
        for key in keys[: max(0, len(keys) - keep)]:
            self._store.delete(key)


def _get_number_text(key: str) -> str:
    return key.partition("/")[2].removesuffix(".ckpt")


def _build_header(content: bytes, version: int = FORMAT_VERSION) -> bytes:
    return b"%s %d %s\n" % (_MAGIC, version, hashlib.sha256(content).hexdigest().encode())
