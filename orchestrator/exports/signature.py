"""The interface of an exported file: its input names and encoding, and its metadata."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.data.manifest import Preprocessing
from orchestrator.data.tables.cells import factorize_cells
from orchestrator.data.tables.dates import parse_dates
from orchestrator.data.tables.encoding import encode_column, fill_boolean_literals
from orchestrator.data.tables.numbers import parse_numbers
from orchestrator.data.tables.schema import (
    CategoryColumn,
    ColumnEncoding,
    DateColumn,
    NumberColumn,
)
from orchestrator.data.tables.table import Table
from orchestrator.spec.data import ResizeMode

FORMAT_VERSION = 1
INPUT_PIXEL_MAX = 255  # regardless of the training data's pixel scale
UNSEEN_CATEGORY = -1  # the index of a category that did not occur in training
SECONDS_PER_DAY = 86_400
_RESIZE_RULES: dict[ResizeMode, str] = {
    "stretch": "Resize the whole image to {size}",
    "crop": "Cut the largest centred part with the proportions of {size}, and resize it to that",
}

RuntimeInputs = dict[str, np.ndarray]  # one batch, by input name


def get_input_columns(preprocessing: Preprocessing) -> Sequence[ColumnEncoding]:
    """Return the model's table columns. A model trained on a pixel table has none."""
    return preprocessing.table.columns if preprocessing.table else ()


def get_input_name(preprocessing: Preprocessing) -> str:
    if get_input_columns(preprocessing):
        return "columns"
    return "features" if preprocessing.pixel_max is None else "pixels"


def convert_table_to_matrix(table: Table, preprocessing: Preprocessing) -> np.ndarray:
    """Return `table` as one float64 matrix of numbers, Unix times and category indices."""
    columns = get_input_columns(preprocessing)
    return np.stack([_get_numeric_values(table, column, preprocessing) for column in columns], 1)


def convert_table_to_columns(table: Table, preprocessing: Preprocessing) -> RuntimeInputs:
    """Return one array per column of `table`, with categories as their unnormalized strings."""
    return {
        column.name: _get_string_values(table, column.name)
        if isinstance(column, CategoryColumn)
        else _get_numeric_values(table, column, preprocessing)
        for column in get_input_columns(preprocessing)
    }


def get_category_indices(table: Table, column: CategoryColumn) -> np.ndarray:
    """Return the index in `column.values` that `predict` assigns each cell, or UNSEEN_CATEGORY."""
    binary_column = column.model_copy(update={"binary": True})
    bits = np.empty((len(table), binary_column.width), np.float32)
    encode_column(table, binary_column, table.delimiter, bits)
    indices: np.ndarray = bits @ 2.0 ** np.arange(binary_column.width) - 1
    return indices


def _get_string_values(table: Table, column_name: str) -> np.ndarray:
    unique_values, codes = factorize_cells(table[column_name])
    return np.array(unique_values.to_pylist(), object)[codes]


def _get_numeric_values(
    table: Table, column: ColumnEncoding, preprocessing: Preprocessing
) -> np.ndarray:
    if isinstance(column, CategoryColumn):
        return get_category_indices(table, column)
    if isinstance(column, DateColumn):
        return parse_dates(table, column.name, column.day_first).days * SECONDS_PER_DAY
    assert preprocessing.table is not None
    decimal_mark = column.decimal_mark if table.delimiter == preprocessing.table.delimiter else None
    numbers = parse_numbers(table, column.name, column.unit, decimal_mark, column.scale)
    if numbers.invalid.any():
        numbers = fill_boolean_literals(table, column.name, numbers)
    return numbers.values


def build_export_metadata(classes: tuple[str, ...], preprocessing: Preprocessing) -> dict[str, str]:
    """Return what a caller needs to use an exported file, as strings that both formats store."""
    metadata = {"format_version": str(FORMAT_VERSION), "classes": _dump_json(classes)}
    if columns := get_input_columns(preprocessing):
        return metadata | {"columns": _dump_json([_describe_column(column) for column in columns])}
    metadata["shape"] = _dump_json(preprocessing.shape)
    if preprocessing.pixel_max is None:
        return metadata
    channels, height, width = preprocessing.shape
    resize_rule = _RESIZE_RULES[preprocessing.resize].format(size=f"{width} wide by {height} high")
    color_mode = {1: "grey", 3: "RGB"}.get(channels, f"{channels} channels")
    return metadata | {
        "resize": preprocessing.resize,
        "resize_rule": f"{resize_rule}, bilinear with antialiasing. "
        f"Give it as {color_mode}, channels first, from 0 to {INPUT_PIXEL_MAX}.",
    }


def _describe_column(column: ColumnEncoding) -> dict[str, Any]:
    description: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if isinstance(column, CategoryColumn):
        description["values"] = column.values
    elif isinstance(column, NumberColumn) and column.unit:
        description["unit"] = column.unit
    elif isinstance(column, NumberColumn) and column.is_percent:
        description["is_percent"] = True
    return description


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
