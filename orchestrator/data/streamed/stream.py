"""The file index of a streamed split, and the thread pool that decodes its batches in advance.

Files are read in place. Libraries such as litdata and WebDataset work best after converting the
data to shards, and then shuffle shard by shard. Reading in place needs no second copy, gives an
exact shuffle that any rank can enter at any batch, and is already limited by JPEG decoding.
"""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Never, Self

import numpy as np
from loky import cpu_count

from orchestrator.data.files import SplitFiles, escape_path
from orchestrator.data.images import BadImageError, ImageDecoder, ImageSource
from orchestrator.data.manifest import SkippedFile
from orchestrator.data.readers import RawDataset, check_bad_fraction
from orchestrator.errors import DataError
from orchestrator.spec.data import DataSpec, JpegDecoder, Split, is_s3_uri
from orchestrator.storage.local import ensure_home_subdirectory

_FILES_PER_TASK = 8
_TASKS_AHEAD_PER_THREAD = 4
_MAX_THREADS = 32  # more would only contend for the GIL

# Decodes a file, given its index in the batch, or returns what a later stage needs to decode it.
type DecodeFunction[Deferred] = Callable[[ImageSource, int], np.ndarray | Deferred]
ChannelMoments = tuple[np.ndarray, np.ndarray]  # the mean and standard deviation to normalize by


@dataclass(frozen=True)
class FileIndex:
    """The file names of a split, packed into arrays that processes can memory-map and share."""

    root: str  # a directory or an s3:// prefix
    packed: np.ndarray  # for each file: its name, a zero byte, and its ETag if it has one
    offsets: np.ndarray  # the start of each entry in `packed`, and the end of the last

    @classmethod
    def from_entries(cls, root: str, entries: Iterable[tuple[str, str]]) -> Self:
        """Build an index from pairs of file name and ETag."""
        encoded = [os.fsencode(f"{name}\0{etag}") for name, etag in entries]
        offsets = np.cumsum([0, *map(len, encoded)])
        return cls(root, np.frombuffer(b"".join(encoded), np.uint8), offsets)

    @classmethod
    def load(cls, root: str, directory: Path, split: Split) -> Self:
        paths = _get_index_paths(directory, split)
        packed, offsets = (np.load(path, mmap_mode="r") for path in paths)
        return cls(root, np.asarray(packed), np.asarray(offsets))

    def save(self, directory: Path, split: Split) -> None:
        packed_path, offsets_path = _get_index_paths(directory, split)
        np.save(packed_path, self.packed)
        np.save(offsets_path, self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> tuple[str, str]:
        entry = self.packed[self.offsets[row] : self.offsets[row + 1]].tobytes()
        name, _, etag = os.fsdecode(entry).partition("\0")
        return name, etag


class ImageListing:
    """The non-empty files of a split and their labels. Other bad files are found when decoded."""

    def __init__(self, split_files: SplitFiles, max_bad_fraction: float) -> None:
        self._split_files = split_files
        files, location = split_files.files, split_files.location
        signatures = split_files.iter_signatures()
        sizes = np.fromiter((size for size, _ in signatures), np.int64, len(files))
        self._nonempty = np.flatnonzero(sizes > 0)
        self.file_sizes = sizes[self._nonempty]
        skipped = [
            SkippedFile(file=escape_path(f"{location}/{files[i]}"), reason="empty or missing file")
            for i in np.flatnonzero(sizes <= 0)
        ]
        check_bad_fraction(skipped, len(files), location, max_bad_fraction)
        labels = np.array([escape_path(files[i].partition("/")[0]) for i in self._nonempty])
        self.dataset = RawDataset(location, np.empty(0), labels, skipped=skipped)

    def build_index(self, rows: np.ndarray | slice = slice(None)) -> FileIndex:
        split_files = self._split_files
        names = (split_files.files[i] for i in self._nonempty[rows])
        entries = ((name, split_files.get_etag(name)) for name in names)
        return FileIndex.from_entries(split_files.location, entries)


@dataclass
class HostBatch[Deferred]:
    """The readable files of a batch, in host memory."""

    rows: np.ndarray
    images: np.ndarray  # uninitialized at the indices in `deferred`
    deferred: dict[int, Deferred] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # the reason for each skipped row


@dataclass
class _PendingBatch[Deferred]:
    batch: HostBatch[Deferred]
    tasks: list[Future[None]]

    def collect_result(self) -> HostBatch[Deferred]:
        """Wait for the tasks, and remove the files that failed."""
        for task in self.tasks:
            task.result()
        batch = self.batch
        is_failed = np.isin(batch.rows, list(batch.errors))
        valid = np.flatnonzero(~is_failed).tolist()
        # Rebuild both mappings in batch order, which does not depend on thread scheduling.
        return HostBatch(
            batch.rows[valid],
            batch.images[valid] if batch.errors else batch.images,
            {new: batch.deferred[old] for new, old in enumerate(valid) if old in batch.deferred},
            {row: batch.errors[row] for row in batch.rows[is_failed].tolist()},
        )


class ImageStream:
    """A reader of the images in a `FileIndex`.

    It uses threads, because decoding releases the GIL and their results need no copying.
    """

    def __init__(
        self,
        index: FileIndex,
        decoder: ImageDecoder,
        spec: DataSpec,
        on_bad_file: Callable[[SkippedFile], object],
        thread_count: int | None = None,
        match_predict: bool = True,
    ) -> None:
        """With `match_predict`, `data.jpeg_decoder=auto` selects the decoder of `predict`."""
        self.index = index
        self.decoder = decoder
        is_cpu_required = match_predict and spec.jpeg_decoder == "auto"
        self.jpeg_decoder: JpegDecoder = "cpu" if is_cpu_required else spec.jpeg_decoder
        self._max_bad_fraction = spec.max_bad_share
        self._on_bad_file = on_bad_file
        self._skipped_by_row: dict[int, SkippedFile] = {}
        self._thread_count = min(_MAX_THREADS, thread_count or cpu_count())
        self._get_source: Callable[[str, str], ImageSource]
        if is_s3_uri(index.root):
            self._get_source, self._thread_count = _create_s3_reader(index.root, spec), _MAX_THREADS
        elif Path(index.root).is_dir():
            self._get_source = lambda name, etag: f"{index.root}/{name}"
        else:
            raise DataError(
                f"{index.root} is not on this machine. Streamed images must be at the same path "
                "on every node, or in S3."
            )

    def __len__(self) -> int:
        return len(self.index)

    def read_batches[Deferred](
        self,
        requests: Iterable[tuple[np.ndarray, DecodeFunction[Deferred]]],
        moments: ChannelMoments | None = None,
    ) -> Iterator[HostBatch[Deferred]]:
        """Decode the rows of each request, and normalize them if `moments` is given.

        The caller must pass each batch's `errors` to `report_errors`.
        """
        pool = ThreadPoolExecutor(self._thread_count, "decode")
        pending: deque[_PendingBatch[Deferred]] = deque()
        try:
            for rows, decode in requests:
                pending.append(self._submit_batch(pool, rows, decode, moments))
                tasks_ahead = sum(len(batch.tasks) for batch in pending) - len(pending[0].tasks)
                if len(pending) > 2 and tasks_ahead >= _TASKS_AHEAD_PER_THREAD * self._thread_count:
                    yield pending.popleft().collect_result()
            while pending:
                yield pending.popleft().collect_result()
        finally:
            pool.shutdown(cancel_futures=True)

    def read_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 images as `predict` decodes them, and the `rows` that were readable."""
        (batch,) = self._read_untransformed([rows])
        return batch

    def iter_batches(
        self, rows: np.ndarray, batch_size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `read_rows` of each `batch_size` rows in order, omitting empty batches."""
        starts = range(0, len(rows), batch_size)
        batches = self._read_untransformed(rows[start : start + batch_size] for start in starts)
        return ((images, readable_rows) for images, readable_rows in batches if len(images))

    def report_errors(self, errors: dict[int, str]) -> None:
        """Report each bad file once. Raise DataError if they exceed `data.max_bad_share`."""
        if not errors:
            return
        for row, reason in errors.items():
            if row not in self._skipped_by_row:
                file = escape_path(f"{self.index.root}/{self.index[row][0]}")
                self._skipped_by_row[row] = SkippedFile(file=file, reason=reason)
                self._on_bad_file(self._skipped_by_row[row])
        skipped = [*self._skipped_by_row.values()]
        check_bad_fraction(skipped, len(self.index), self.index.root, self._max_bad_fraction)

    def _read_untransformed(
        self, batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        def decode_file(source: ImageSource, index: int) -> np.ndarray:
            return self.decoder.decode_file(source)

        requests = ((rows, decode_file) for rows in batches)
        decoded: Iterator[HostBatch[Never]] = self.read_batches(requests)
        for batch in decoded:
            self.report_errors(batch.errors)
            yield batch.images, batch.rows

    def _submit_batch[Deferred](
        self,
        pool: ThreadPoolExecutor,
        rows: np.ndarray,
        decode: DecodeFunction[Deferred],
        moments: ChannelMoments | None,
    ) -> _PendingBatch[Deferred]:
        images = np.empty((len(rows), *self.decoder.shape), np.float32 if moments else np.uint8)
        batch: HostBatch[Deferred] = HostBatch(rows, images)

        def decode_chunk(start: int) -> None:
            for index, row in enumerate(rows[start : start + _FILES_PER_TASK].tolist(), start):
                try:
                    decoded = decode(self._get_source(*self.index[row]), index)
                except BadImageError as error:
                    batch.errors[row] = str(error)
                    continue
                if not isinstance(decoded, np.ndarray):
                    batch.deferred[index] = decoded
                    continue
                images[index] = decoded
                if moments:
                    images[index] -= moments[0]
                    images[index] /= moments[1]

        starts = range(0, len(rows), _FILES_PER_TASK)
        return _PendingBatch(batch, [pool.submit(decode_chunk, start) for start in starts])


def _get_index_paths(directory: Path, split: Split) -> tuple[Path, Path]:
    return directory / f"{split}-names.npy", directory / f"{split}-bounds.npy"


def _create_s3_reader(root: str, spec: DataSpec) -> Callable[[str, str], ImageSource]:
    """Return a function that reads an object by name and ETag, through the disk cache."""
    from orchestrator.storage.bounded_cache import BoundedCache
    from orchestrator.storage.s3 import S3DataStore

    store = S3DataStore(root)
    cache_path = ensure_home_subdirectory("cache") / "s3.db"
    cache = BoundedCache(cache_path, spec.disk_cache_gb * 1e9, owner=spec.path or root)

    def read_object(name: str, etag: str) -> ImageSource:
        key = f"{root}/{name} {etag}"
        if (content := cache.get(key)) is None:
            cache.put(key, content := store.read(name, etag))
        return io.BytesIO(content)

    return read_object
