"""The reader for CSV and other delimited text: delimiter detection, parsing and ragged rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import clevercsv
import pyarrow as pa
from pyarrow import csv as arrow_csv

from orchestrator.data.tables.cells import Cells, fold_text
from orchestrator.data.tables.files import (
    check_table_size,
    make_empty_error,
    read_utf8,
    translate_read_errors,
)
from orchestrator.data.tables.header import HEAD_ROW_COUNT, detect_header, drop_non_data_rows
from orchestrator.data.tables.table import Table, build_table
from orchestrator.errors import DataError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column: a control character that text does not contain
_MAX_SAMPLE_CHARACTERS = 20_000
_BLOCK_BYTES = 1 << 24
# Whitespace, quotes, a Markdown code fence, and the DOS end-of-file character.
_BLANK_CHARACTERS = ' \t"`\x1a'


def read_delimited(path: Path, expected_columns: Sequence[str]) -> Table:
    data = read_utf8(path).replace(b"\0", b"")  # fixed-width exports pad with zero bytes
    with translate_read_errors(path, "CSV", csv.Error, clevercsv.Error, pa.ArrowInvalid):
        delimiter = _detect_delimiter(data, expected_columns)
        data = _strip_padding(data, delimiter)
        head, offsets = _read_head(data, delimiter)
        if not any(fold_text(cell) for row in head for cell in row):
            raise make_empty_error(path)
        check_table_size(str(path), 1, max(map(len, head)))
        layout = detect_header(head, expected_columns)
        start = offsets[layout.first_data_row]
        columns, padding_notes = _read_body(path, data, start, delimiter, layout.column_count)
    del data
    columns, totals_notes = drop_non_data_rows(columns)
    # Popping the columns frees each one as soon as its trimmed copy exists.
    popped_columns = (columns.pop(0) for _ in range(len(columns)))
    notes = [*layout.notes, *padding_notes, *totals_notes]
    return build_table(str(path), layout.header, popped_columns, delimiter, notes)


def _iter_lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def _detect_delimiter(data: bytes, expected_columns: Sequence[str]) -> str:
    head = islice(_iter_lines(data), HEAD_ROW_COUNT)
    lines = [line.strip(" \r\n") for line in head if line.strip()]
    if not lines:
        return _NO_DELIMITER
    if declaration := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE):
        return declaration[1]
    names = [fold_text(name) for name in expected_columns]
    if fold_text(lines[0]).strip('"') in names and not _has_multicolumn_header(lines[1:], names):
        return _NO_DELIMITER  # a single column, whose cells may contain commas and spaces
    while len(lines) > 8 and sum(map(len, lines)) > _MAX_SAMPLE_CHARACTERS:
        lines.pop()
    sample = "\n".join(line[:_MAX_SAMPLE_CHARACTERS] for line in lines)
    unquoted = re.sub('"[^"]*"', "", sample)
    # Try the space last, because it is common inside cells.
    for candidates, text in ((_DELIMITERS, sample), (" ", re.sub(" +", " ", sample))):
        dialect = clevercsv.Detector().detect(text, delimiters=list(candidates))
        delimiter = str(dialect.delimiter) if dialect else ""
        if delimiter and unquoted.count(delimiter) >= min(2, len(lines)):
            return delimiter
    return max(_DELIMITERS, key=unquoted.count)


def _has_multicolumn_header(lines: Sequence[str], names: Sequence[str]) -> bool:
    """Return True if one of `lines` has several cells, among them one of `names`."""
    rows = (re.split(f"[{_DELIMITERS}]", line.replace('"', "")) for line in lines)
    return any(len(row) > 1 and fold_text(cell) in names for row in rows for cell in row)


def _strip_padding(data: bytes, delimiter: str) -> bytes:
    """Remove the spaces that align columns, or that hide an opening quote from the parser."""
    if delimiter == " ":
        return re.sub(rb"(?m)^ +| +(?=[ \r\n]|\Z)", b"", data)
    if f'{delimiter} "'.encode() in data[:_BLOCK_BYTES]:
        return re.sub(rb' *("[^"]*")', rb"\1", data)
    return data


def _read_head(data: bytes, delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the byte offsets of those rows and of the next one."""
    offset = 0

    def iter_counted_lines() -> Iterator[str]:
        nonlocal offset
        for line in _iter_lines(data):
            offset += len(line.encode())
            yield line

    reader = csv.reader(iter_counted_lines(), delimiter=delimiter)
    rows, offsets = [], [0]
    for row in islice(filter(None, reader), HEAD_ROW_COUNT):
        rows.append([] if row[0].lower().startswith("sep=") else row)
        offsets.append(offset)
    return rows, offsets


def _read_body(
    path: Path, data: bytes, start: int, delimiter: str, column_count: int
) -> tuple[list[Cells], list[str]]:
    """Return the columns of `data` from the byte offset `start`, and notes for the user."""
    if start == len(data):
        return [pa.chunked_array([], pa.string())] * column_count, []
    try:
        return _parse_columns(pa.py_buffer(data)[start:], delimiter, column_count), []
    except pa.ArrowInvalid:
        padded, notes = _pad_short_rows(path, data, start, delimiter, column_count)
        return _parse_columns(pa.py_buffer(padded), delimiter, column_count), notes


def _parse_columns(body: pa.Buffer, delimiter: str, column_count: int) -> list[Cells]:
    names = [str(index) for index in range(column_count)]
    parsed = arrow_csv.read_csv(
        pa.BufferReader(body),
        arrow_csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "skip" if _is_blank(row.text, delimiter) else "error",
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return list(parsed.columns)


def _is_blank(line: str, delimiter: str) -> bool:
    return not line.replace(delimiter, "").strip(_BLANK_CHARACTERS)


def _pad_short_rows(
    path: Path, data: bytes, start: int, delimiter: str, column_count: int
) -> tuple[bytes, list[str]]:
    """Return the rows from the byte offset `start`, padded to `column_count`, and notes.

    A row can also be short because a middle cell is missing. So this raises DataError unless the
    whole file is consistent with a writer that omits trailing empty cells.
    """
    line_offset = max(data.count(b"\n", 0, start), data.count(b"\r", 0, start))
    reader = csv.reader(io.StringIO(data[start:].decode(), newline=""), delimiter=delimiter)
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter)
    short_lines: list[int] = []
    first_short_row: list[str] = []
    row: list[str] = []
    has_trailing_empty_cell = False

    def make_length_error(line: int, cells: list[str]) -> DataError:
        return DataError(
            f"{path}, line {line}: expected {column_count} cells but found {len(cells)} in "
            f"{delimiter.join(cells)[:80]!r}.\n"
            "Complete or delete the line, and quote any cell that contains the delimiter."
        )

    for cells in reader:
        if _is_blank("".join(cells), delimiter):
            continue
        row, line = cells, line_offset + reader.line_num
        if len(row) > column_count or len(row) < max(2, column_count / 2):
            raise make_length_error(line, row)
        if len(row) < column_count:
            short_lines.append(line)
            first_short_row = first_short_row or row
        has_trailing_empty_cell |= not row[-1].strip()
        writer.writerow(row + [""] * (column_count - len(row)))
    if len(row) < column_count and not data.endswith((b"\n", b"\r")):  # a truncated file
        raise make_length_error(line_offset + reader.line_num, row)
    if short_lines and (has_trailing_empty_cell or delimiter == " "):
        raise make_length_error(short_lines[0], first_short_row)
    others = f" and {len(short_lines) - 1:,} more" if len(short_lines) > 1 else ""
    notes = [f"padded line {line}{others} with empty trailing cells" for line in short_lines[:1]]
    return output.getvalue().encode(), notes
