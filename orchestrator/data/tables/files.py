"""Table file formats, size limits and text decoding. Imports no NumPy, pandas or PyArrow."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import DataError

TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".gz"})
PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
TABLE_SUFFIXES = TEXT_SUFFIXES | PARQUET_SUFFIXES | WORKBOOK_SUFFIXES

MAX_TEXT_BYTES = 2_000_000_000
MAX_WORKBOOK_BYTES = 200_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000

_TEXT_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (1250, 1251, 1252, 1253, 1254, 932, 949)),
    "gb18030",
)
# Unlike a cell of a pipe-delimited table, a stream name directly follows its pipe and has values.
_CTF_LINE = re.compile(rb"(\d+\s+)?\|(#|[^\s|]+[ \t]+[-+.\d][^|]*($|\s\|))")


def is_ctf(path: Path) -> bool:
    """Return True if the name or the first lines of `path` identify the CNTK text format."""
    if ".ctf" in path.name.lower()[-7:]:
        return path.is_file()
    try:
        with translate_read_errors(path, "text"):
            head = _read_bytes(path, 4096)
    except DataError:
        return False
    # Deleting byte-order marks and zero bytes leaves ASCII, even from UTF-16.
    lines = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").strip().splitlines()
    is_sample = [bool(_CTF_LINE.match(line)) for line in lines[:10] if line.strip()]
    # Accept a title too, so that the CTF reader reports that line instead of a table error.
    return any(is_sample) and (is_sample[0] or all(is_sample[is_sample.index(True) :]))


def read_utf8(path: Path) -> bytes:
    """Detect the text encoding of `path`, and return its content as UTF-8 without a BOM."""
    import chardet

    with translate_read_errors(path, "text"):
        check_file_size(path, path.stat().st_size, MAX_TEXT_BYTES)
        data = _read_bytes(path, MAX_TEXT_BYTES + 1)
        check_file_size(path, len(data), MAX_TEXT_BYTES)
        detected = chardet.detect(data, max_bytes=len(data), include_encodings=_TEXT_ENCODINGS)
        if (encoding := detected["encoding"]) is None:
            raise UnicodeError("it contains binary data")
        # Skipping the round trip saves two copies of a large file.
        return data if codecs.lookup(encoding).name == "utf-8" else data.decode(encoding).encode()


@contextmanager
def translate_read_errors(
    path: Path, format_name: str, *error_types: type[Exception]
) -> Iterator[None]:
    """Convert I/O errors, decoding errors and `error_types` to a DataError that names `path`."""
    caught: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error)
    caught += error_types
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} does not exist. Check the path.") from None
    except caught as error:
        raise DataError(
            f"{path} cannot be read as {format_name}: {str(error)[:200]}\n"
            "Check that the file is complete and that its extension matches its format."
        ) from error


def check_file_size(path: Path, byte_count: int, max_bytes: int) -> None:
    if not byte_count:
        raise make_empty_error(path)
    if byte_count > max_bytes:
        raise DataError(
            f"{path} is over the limit of {max_bytes // 10**6:,} MB for its format. "
            "Use a subset of it, or save it as Parquet."
        )


def check_table_size(source: str, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise DataError(
            f"{source} is too large: the limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} "
            f"cells, and it has {column_count:,} columns. Use a subset of it."
        )


def make_empty_error(source: Path | str) -> DataError:
    return DataError(f"{source} is empty: it has no data rows. Check that the file is complete.")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the first `max_bytes` of `path`, decompressed if its name ends in .gz."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        return file.read(max_bytes)
