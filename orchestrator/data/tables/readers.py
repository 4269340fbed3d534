"""Construction of a `Table` from a delimited, Parquet or workbook file, or from Python data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from orchestrator.data.tables.cells import Cells, format_cell
from orchestrator.data.tables.delimited import read_delimited
from orchestrator.data.tables.files import (
    MAX_WORKBOOK_BYTES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    check_file_size,
    check_table_size,
    make_empty_error,
    translate_read_errors,
)
from orchestrator.data.tables.header import HEAD_ROW_COUNT, detect_header, drop_non_data_rows
from orchestrator.data.tables.table import Table, build_table
from orchestrator.errors import DataError

_PYTHON_SOURCE = "The input table"


def read_table(path: Path, expected_columns: Sequence[str] = ()) -> Table:
    """Read the table file `path`. `expected_columns` help to identify the header and the sheet."""
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(path, expected_columns)
    return read_delimited(path, expected_columns)


def convert_to_table(data: object) -> Table:
    """Convert a DataFrame, a dict of columns, a 2-D array, or one or several rows as dicts."""
    columns = _extract_columns(data)
    if len({len(values) for _, values in columns}) > 1:
        raise DataError(
            f"{_PYTHON_SOURCE} has columns of different lengths. "
            "Give each column one value for each row."
        )
    names = [name for name, _ in columns]
    header = None if names == list(range(len(names))) else [str(name) for name in names]
    return build_table(_PYTHON_SOURCE, header, [_to_cells(values) for _, values in columns])


def _read_parquet(path: Path) -> Table:
    if path.is_file() and not path.stat().st_size:
        raise make_empty_error(path)
    with (
        translate_read_errors(path, "Parquet", pa.ArrowException),
        parquet.ParquetFile(path) as file,
    ):
        # pandas stores an unnamed index as a column.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        check_table_size(str(path), file.metadata.num_rows, len(names))
        content = file.read(names)
    return build_table(str(path), content.column_names, content.columns)


def _read_workbook(path: Path, expected_columns: Sequence[str]) -> Table:
    """Read the sheet with the most `expected_columns`. In a tie, prefer several columns."""

    def score_table(table: Table) -> tuple[int, bool]:
        return sum(bool(table.find_column(name)) for name in expected_columns), len(table.names) > 1

    with translate_read_errors(path, "a workbook", CalamineError):
        check_file_size(path, path.stat().st_size, MAX_WORKBOOK_BYTES)
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
            tables = list(_read_sheets(path, workbook, expected_columns))
    if not tables:
        raise make_empty_error(path)
    return max(tables, key=score_table)


def _read_sheets(
    path: Path, workbook: CalamineWorkbook, expected_columns: Sequence[str]
) -> Iterator[Table]:
    """Yield a table for each visible worksheet that has data rows."""
    for metadata in workbook.sheets_metadata:
        if metadata.typ != SheetTypeEnum.WorkSheet or metadata.visible != SheetVisibleEnum.Visible:
            continue
        source = f"{path} (sheet {metadata.name})"
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        check_table_size(source, sheet.height, sheet.width)
        text_rows = ([format_cell(cell) for cell in row] for row in sheet.to_python())
        rows = [row for row in text_rows if any(map(str.strip, row))]
        if not rows:
            continue
        layout = detect_header(rows[:HEAD_ROW_COUNT], expected_columns)
        if body := rows[layout.first_data_row :]:
            columns = [pa.chunked_array([cells], pa.string()) for cells in zip(*body, strict=True)]
            columns, notes = drop_non_data_rows(columns)
            yield build_table(source, layout.header, columns, notes=[*layout.notes, *notes])


def _extract_columns(data: object) -> list[tuple[object, Any]]:
    """Return the name and values of each column of `data`."""
    if isinstance(data, pd.DataFrame):
        index = [(name, data.index.get_level_values(name)) for name in data.index.names if name]
        return [*data.items(), *index]
    if isinstance(data, np.ndarray) and data.ndim == 2:
        return list(enumerate(data.T))
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping):
        if not any(map(pd.api.types.is_list_like, data.values())):
            return _extract_columns([data])
        if all(map(pd.api.types.is_list_like, data.values())):
            return list(data.items())
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping | pd.Series) for row in data):
        rows = [dict(row) for row in data]
        names = dict.fromkeys(name for row in rows for name in row)
        return [(name, [row.get(name) for row in rows]) for name in names]
    raise DataError(
        f"This {type(data).__name__} is not a table. Pass a DataFrame, a dict of equally long "
        "columns, one dict as a row, or a list of such dicts."
    )


def _to_cells(values: Iterable[object]) -> Cells:
    if isinstance(values, Mapping):  # as returned by DataFrame.to_dict()
        values = list(values.values())
    if not isinstance(values, pd.Series | np.ndarray) or values.dtype == object:
        # Convert to strings, because Arrow would coerce mixed values to the type of the first.
        texts = ["" if pd.isna(value) is True else format_cell(value) for value in values]
        return pa.chunked_array([texts], pa.string())
    cells = pa.array(values, from_pandas=True)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
