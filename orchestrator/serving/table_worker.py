"""The subprocess of `TableWorkerPool`, which reads uploaded tables. Imports no torch."""

import gzip
import sys
import zipfile
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import orchestrator.data.tables.readers  # noqa: F401  # Import now, not at the first upload.
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.tables.files import PARQUET_SUFFIXES, translate_read_errors
from orchestrator.errors import DataError
from orchestrator.inference.inputs import read_table_file
from orchestrator.progress import ProgressReporter
from orchestrator.serving.limits import RequestLimits, RequestTooLargeError, format_megabytes


class _WarningCollector(ProgressReporter):
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def log_info(self, text: str) -> None:
        self.warnings.append(text)


def _serve_requests(connection: Connection) -> None:
    """Send a result or a DataError for each request, until the server closes `connection`."""
    while True:
        try:
            connection.send(_read_table(*connection.recv()))
        except DataError as error:
            connection.send(error)


def _read_table(
    path: Path, preprocessing: Preprocessing, limits: RequestLimits
) -> tuple[np.ndarray, list[str]]:
    with translate_read_errors(path, "a table", zipfile.BadZipFile, pa.ArrowException):
        if _estimate_uncompressed_size(path, limits.unpacked_bytes) > limits.unpacked_bytes:
            raise RequestTooLargeError(
                f"{path} decompresses to more than {format_megabytes(limits.unpacked_bytes)}. "
                "Split it into smaller files."
            )
    collector = _WarningCollector()
    _, features = read_table_file(str(path), preprocessing, collector)
    limits.check_sample_count(len(features))
    return features, collector.warnings


def _estimate_uncompressed_size(path: Path, max_bytes: int) -> int:
    """Return the uncompressed size of `path`. For gzip, stop counting above `max_bytes`.

    This only rejects large files early. The memory limit covers a file that understates its size.
    """
    if path.suffix == ".gz":
        with gzip.open(path) as file:
            return file.seek(max_bytes + 1)
    if path.suffix in PARQUET_SUFFIXES:
        metadata = parquet.read_metadata(path)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        return sum(row_group.total_byte_size for row_group in row_groups)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    return path.stat().st_size


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
