"""Content-addressed uploads of local data to a location that a cluster can read.

Data that will be decoded into the cache is uploaded as a tar archive in parts, because one request
per image is many times slower. Streamed images are uploaded as individual objects. An upload is
complete once its marker object exists, and an interrupted upload resumes with the missing objects.
"""

import hashlib
import io
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.data.files import IMAGE_SUFFIXES, escape_path, get_file_signature
from orchestrator.data.sources import LocalDataSource
from orchestrator.errors import DataError
from orchestrator.progress import AdvanceProgress, ProgressReporter
from orchestrator.remote.submissions import UPLOADS_PREFIX
from orchestrator.storage.local import (
    LocalObjectStore,
    build_directory_atomically,
    ensure_home_subdirectory,
    translate_os_errors,
)
from orchestrator.storage.object_store import ObjectStore, open_object_store

_COMPLETION_MARKER_SUFFIX = ".whole"
_PART_BYTES = 8 * 10**6  # just below boto3's multipart threshold
_READ_CHUNK_BYTES = 2**18
_MAX_CONCURRENT_PARTS = 8
_MAX_CONCURRENT_FILES = 32

_FileSignatures = dict[str, tuple[int, object]]


def upload_source(source: LocalDataSource, location: str, reporter: ProgressReporter) -> str:
    """Upload `source` under `location` unless it is there, and return a URI for `fetch_upload`."""
    signatures = _read_signatures(source)
    # A broken symbolic link has no timestamps.
    sizes = {name: size for name, (size, timestamps) in signatures.items() if timestamps}
    content_hash = _compute_content_hash(source, sizes, signatures, reporter)
    prefix = content_hash if source.is_streamed else f"{content_hash}.tar"
    store, label = open_object_store(f"{location}/{UPLOADS_PREFIX}"), escape_path(source.name)
    if store.exists(prefix + _COMPLETION_MARKER_SUFFIX):
        reporter.log_info(f"{label} is already uploaded.")
    else:
        upload = _upload_files if source.is_streamed else _upload_archive
        with reporter.track_task(f"Uploading {label}", sum(sizes.values()), "bytes") as advance:
            upload(source, sizes, store, prefix, advance)
        if _read_signatures(source) != signatures:
            for key in store.list_keys(prefix):
                store.delete(key)
            raise DataError(f"{source.root} changed during the upload. Submit the job again.")
        store.write(prefix + _COMPLETION_MARKER_SUFFIX, b"")
    return f"{location}/{UPLOADS_PREFIX}/{prefix}/{source.name}"


def is_archive(upload_uri: str) -> bool:
    return upload_uri.rsplit("/", 2)[1].endswith(".tar")


def fetch_upload(upload_uri: str, reporter: ProgressReporter) -> str:
    """Return a readable path for `upload_uri`, extracting an archive into the local cache once."""
    if not is_archive(upload_uri):
        return upload_uri
    uploads_location, prefix, name = upload_uri.rsplit("/", 2)

    def extract_archive(staging_directory: Path) -> None:
        store = open_object_store(uploads_location)
        downloads = (partial(store.read, key) for key in store.list_keys(prefix))
        stream = _ConcatenatedStream(_run_concurrently(downloads, _MAX_CONCURRENT_PARTS))
        with (
            reporter.track_task(f"Fetching {name}"),
            translate_os_errors("write", staging_directory),
            tarfile.open(fileobj=stream, mode="r|") as archive,
        ):
            archive.extractall(staging_directory, filter="data")

    cache_directory = ensure_home_subdirectory("cache") / f"upload-{prefix}"
    return str(build_directory_atomically(cache_directory, extract_archive) / name)


def _read_signatures(source: LocalDataSource) -> _FileSignatures:
    return {name: get_file_signature(source.get_path(name)) for name in source.files}


def _compute_content_hash(
    source: LocalDataSource,
    sizes: dict[str, int],
    signatures: _FileSignatures,
    reporter: ProgressReporter,
) -> str:
    """Hash the names and contents of the files. The result is cached until `signatures` change."""
    cache = LocalObjectStore(ensure_home_subdirectory("cache"))
    cache_key = f"hash-{hashlib.sha256(ascii((source.root, signatures)).encode()).hexdigest()[:24]}"
    if cache.exists(cache_key):
        return cache.read(cache_key).decode()

    hasher, label = hashlib.sha256(), f"Reading {escape_path(source.name)}"
    with reporter.track_task(label, sum(sizes.values()), "bytes") as advance:
        for name, size in sizes.items():
            hasher.update(os.fsencode(name) + b"\0%d\0" % size)
            for chunk in _read_chunks(source, name):
                hasher.update(chunk)
                advance(len(chunk))
    content_hash = hasher.hexdigest()[:32]
    cache.write(cache_key, content_hash.encode())
    return content_hash


def _upload_files(
    source: LocalDataSource,
    sizes: dict[str, int],
    store: ObjectStore,
    prefix: str,
    advance: AdvanceProgress,
) -> None:
    existing_keys = set(store.list_keys(prefix))

    def upload_file(name: str) -> int:
        # S3 listings identify images by suffix only. The suffix need not match the format.
        suffix = "" if name.lower().endswith(IMAGE_SUFFIXES) else ".jpg"
        if (key := f"{prefix}/{escape_path(name)}{suffix}") not in existing_keys:
            store.write(key, b"".join(_read_chunks(source, name)))
        return sizes[name]

    uploads = (partial(upload_file, name) for name in sizes)
    for size in _run_concurrently(uploads, _MAX_CONCURRENT_FILES):
        advance(size)


def _upload_archive(
    source: LocalDataSource,
    sizes: dict[str, int],
    store: ObjectStore,
    prefix: str,
    advance: AdvanceProgress,
) -> None:
    existing_keys, remaining_bytes = set(store.list_keys(prefix)), sum(sizes.values())

    def upload_part(index: int, part: bytes) -> int:
        if (key := f"{prefix}/{index:06}") not in existing_keys:
            store.write(key, part)
        return len(part)

    parts = _split_into_parts(_generate_tar(source, sizes))
    uploads = (partial(upload_part, index, part) for index, part in enumerate(parts))
    for size in _run_concurrently(uploads, _MAX_CONCURRENT_PARTS):
        progress_bytes = min(size, remaining_bytes)  # the total excludes tar headers
        advance(progress_bytes)
        remaining_bytes -= progress_bytes


def _generate_tar(source: LocalDataSource, sizes: dict[str, int]) -> Iterator[bytes]:
    """Yield a tar stream without owners or timestamps, so that equal files give equal bytes."""
    for name, size in sizes.items():
        header = tarfile.TarInfo(name)
        header.size = size
        yield header.tobuf()
        yield from _read_chunks(source, name)
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _read_chunks(source: LocalDataSource, name: str) -> Iterator[bytes]:
    path = Path(source.get_path(name))
    with translate_os_errors("read", path), path.open("rb") as file:
        yield from iter(partial(file.read, _READ_CHUNK_BYTES), b"")


def _split_into_parts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _PART_BYTES:
            yield bytes(buffer[:_PART_BYTES])
            del buffer[:_PART_BYTES]
    yield bytes(buffer)


def _run_concurrently[Result](
    tasks: Iterable[Callable[[], Result]], thread_count: int
) -> Iterator[Result]:
    """Yield the results of `tasks` in order, holding about `thread_count` of them in memory.

    `Executor.map` has `buffersize` only since Python 3.14, and PyTorch's GPU images have 3.12.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        futures: deque[Future[Result]] = deque()
        for task in tasks:
            futures.append(executor.submit(task))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


class _ConcatenatedStream(io.BytesIO):
    """A read-only file whose content is the concatenation of `parts`."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._current_part = parts, io.BytesIO()

    def read(self, size: int | None = -1) -> bytes:
        with suppress(StopIteration):
            while not (chunk := self._current_part.read(size)):
                self._current_part = io.BytesIO(next(self._parts))
        return chunk
