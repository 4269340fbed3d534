"""Fitting of a `TableEncoding` on the training rows, and the encoding of tables as features."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tables.booleans import BOOLEAN_LITERALS, map_boolean_aliases
from orchestrator.data.tables.cells import FloatArray, IndexArray, factorize_cells
from orchestrator.data.tables.dates import parse_dates
from orchestrator.data.tables.labels import find_target
from orchestrator.data.tables.numbers import ParsedNumbers, parse_numbers, require_numbers
from orchestrator.data.tables.pixels import (
    find_pixel_columns,
    guess_label_column,
    has_pixel_values,
    read_pixels,
)
from orchestrator.data.tables.schema import (
    CategoryColumn,
    ColumnEncoding,
    ColumnScale,
    DateColumn,
    DroppedColumn,
    NumberColumn,
    TableEncoding,
)
from orchestrator.data.tables.table import Table
from orchestrator.data.tables.type_inference import MAX_MAGNITUDE, fit_column, get_category_keys
from orchestrator.errors import DataError
from orchestrator.formatting import format_list, suggest_name

MAX_ONE_HOT_WIDTH = 2_000
MAX_ONE_HOT_CELLS = 100_000_000
MAX_Z_SCORE = 100
DAYS_PER_YEAR = 365.2425


def fit_encoding(
    table: Table, rows: IndexArray, target: str, columns: Sequence[str] | None
) -> TableEncoding:
    """Fit an encoding on `rows` only. `columns` names the features; None selects usable ones."""
    if not len(rows):
        raise DataError(f"{table.source} has no rows left to train on. Add labeled rows.")
    rows = np.sort(rows)
    target = find_target(table, target)
    names = _resolve_feature_names(table, target, columns)

    def fit_columns(names: Sequence[str]) -> tuple[list[ColumnEncoding], tuple[DroppedColumn, ...]]:
        results = [fit_column(table, name, rows, is_required=columns is not None) for name in names]
        dropped = tuple(result for result in results if isinstance(result, DroppedColumn))
        return [result for result in results if not isinstance(result, DroppedColumn)], dropped

    base = TableEncoding(target=target, training_columns=table.names, delimiter=table.delimiter)
    if pixels := find_pixel_columns(names):
        pixel_set = set(pixels)
        other_features, dropped = fit_columns([name for name in names if name not in pixel_set])
        if not other_features and has_pixel_values(table, pixels, rows):
            return base.model_copy(update={"pixel_columns": pixels, "dropped_columns": dropped})
    features, dropped = fit_columns(names)
    if not features:
        reasons = format_list(f"{column.name} ({column.reason})" for column in dropped)
        fix = f"Dropped: {reasons}. List any to keep in data.columns." if dropped else "Add one."
        raise DataError(f"{table.source} has no feature column besides the target {target}. {fix}")
    limited = _limit_one_hot_width(features, len(rows))
    return base.model_copy(update={"columns": limited, "dropped_columns": dropped})


def infer_pixel_encoding(table: Table) -> TableEncoding | None:
    """Return the encoding of a pixel `table` for a model that was not trained on one, or None."""
    target = "" if table.has_header else guess_label_column(table) or ""
    if pixels := find_pixel_columns([name for name in table.names if name != target]):
        return TableEncoding(target=target, training_columns=table.names, pixel_columns=pixels)
    return None


def encode_table(table: Table, encoding: TableEncoding) -> NDArray[np.uint8 | np.float32]:
    """Return standardized float32 features (rows, width), or raw pixels (rows, 1, side, side)."""
    table = align_columns(table, encoding)
    _check_required_columns(table, encoding)
    if encoding.pixel_columns:
        return read_pixels(table, encoding.pixel_columns)
    features = np.empty((len(table), encoding.width), np.float32)
    start = 0
    for column in encoding.columns:
        encode_column(table, column, encoding.delimiter, features[:, start : start + column.width])
        start += column.width
    return features


def align_columns(table: Table, encoding: TableEncoding) -> Table:
    """Assign the training column names to the columns of `table` that match only by position."""
    if table.has_header:
        pixels = find_pixel_columns(table.names) if encoding.pixel_columns else ()
        if not pixels or len(pixels) != len(encoding.pixel_columns):
            return table
        new_names = dict(zip(pixels, encoding.pixel_columns, strict=True))
        return replace(table, names=tuple(new_names.get(name, name) for name in table.names))
    without_target = tuple(name for name in encoding.training_columns if name != encoding.target)
    for names in (encoding.training_columns, without_target, encoding.required_columns):
        if len(names) == len(table.names):
            return replace(table, names=names, has_header=True)
    raise DataError(
        f"{table.source} has no header and {len(table.names):,} columns, but the training table "
        f"had {len(without_target):,} and the target. Use the same columns in the same order: "
        f"{format_list(encoding.training_columns)}."
    )


def encode_column(
    table: Table, column: ColumnEncoding, training_delimiter: str, output: NDArray[np.float32]
) -> None:
    """Write the features of `column` into `output`, which has the shape (rows, column.width)."""
    name = column.name
    if isinstance(column, CategoryColumn):
        _encode_categories(table, column, output)
    elif isinstance(column, NumberColumn):
        # A different delimiter suggests a different locale, and so possibly another decimal mark.
        training_mark = column.decimal_mark if table.delimiter == training_delimiter else None
        numbers = parse_numbers(table, name, column.unit, training_mark, column.scale)
        if numbers.invalid.any() and _is_binary_scale(column.scale):
            numbers = fill_boolean_literals(table, name, numbers)
        _encode_continuous(require_numbers(table, name, numbers), column, [], output)
    else:
        dates = parse_dates(table, name, column.day_first)
        message = "is not a date. Write it like 2024-01-31 or leave it empty."
        table.check_cells(name, dates.invalid, message)
        periods = [DAYS_PER_YEAR, 7, 1] if column.has_time else [DAYS_PER_YEAR, 7]
        _encode_continuous(dates.days, column, periods, output)


def fill_boolean_literals(table: Table, name: str, numbers: ParsedNumbers) -> ParsedNumbers:
    """Replace invalid `numbers` with 1 or 0 where the column `name` has a boolean literal."""
    texts, codes = factorize_cells(table[name])
    meanings = [BOOLEAN_LITERALS.get(key, np.nan) for key in get_category_keys(texts)]
    booleans = np.array(meanings, np.float64)[codes]
    values = np.where(numbers.invalid, booleans, numbers.values)
    return ParsedNumbers(values, numbers.invalid & np.isnan(booleans))


def _resolve_feature_names(table: Table, target: str, columns: Sequence[str] | None) -> list[str]:
    if columns is None:
        return [name for name in table.names if name != target]
    names = []
    for requested in columns:
        if not (name := table.find_column(requested)):
            raise DataError(
                f"{table.source} has no column {requested!r} for data.columns. "
                + suggest_name(requested, table.names)
            )
        if name == target:
            raise DataError(
                f"{name} is the target, so it cannot be a feature. Remove it from data.columns."
            )
        names.append(name)
    return list(dict.fromkeys(names))


def _limit_one_hot_width(
    columns: list[ColumnEncoding], row_count: int
) -> tuple[ColumnEncoding, ...]:
    """Switch the widest categories from one-hot to binary until the total width is in bounds."""
    max_width = min(MAX_ONE_HOT_WIDTH, MAX_ONE_HOT_CELLS // row_count)
    column_by_name = {column.name: column for column in columns}
    categories = [column for column in columns if isinstance(column, CategoryColumn)]
    width = sum(column.width for column in categories)
    for column in sorted(categories, key=lambda column: (-column.width, column.name)):
        if width > max_width:
            column_by_name[column.name] = column.model_copy(update={"binary": True})
            width -= column.width - column_by_name[column.name].width
    return tuple(column_by_name.values())


def _check_required_columns(table: Table, encoding: TableEncoding) -> None:
    training_names = set(encoding.training_columns)
    matches = {name: table.find_column(name) for name in encoding.required_columns}
    # If the training table had both X and x, one must not substitute for the other.
    missing = [
        name
        for name, match in matches.items()
        if not match or (match != name and match in training_names)
    ]
    if not missing:
        return
    matched = {table.find_column(name) for name in encoding.training_columns}
    unmatched = [name for name in table.names if name not in matched]
    hint = f" Its other columns are: {format_list(unmatched)}." if unmatched else ""
    noun = "column" if len(missing) == 1 else "columns"
    raise DataError(
        f"{table.source} is missing the {noun} {format_list(missing)}, which the model needs. "
        f"Add or rename the {noun}; cells may be empty.{hint}"
    )


def _is_binary_scale(scale: ColumnScale) -> bool:
    """Return True if `scale` has the variance of a column that contains only 0 and 1."""
    return math.isclose(scale.std**2, scale.mean * (1 - scale.mean), rel_tol=1e-6)


def _encode_categories(table: Table, column: CategoryColumn, output: NDArray[np.float32]) -> None:
    texts, codes = factorize_cells(table[column.name])
    id_by_key = {key: number for number, key in enumerate(column.values, 1)}  # 0 means unseen
    aliases = map_boolean_aliases(key for key in column.values if key)
    id_by_key |= {alias: id_by_key[key] for alias, key in aliases.items()}
    ids = np.array([id_by_key.get(key, 0) for key in get_category_keys(texts)], np.int16)
    row_ids, indices = ids[codes, None], np.arange(column.width, dtype=np.int16)
    output[:] = (row_ids >> indices) & 1 if column.binary else row_ids == indices + 1


def _encode_continuous(
    values: FloatArray,
    column: NumberColumn | DateColumn,
    periods: list[float],
    output: NDArray[np.float32],
) -> None:
    """Write the z-score, the sine and cosine for each of `periods`, and the missing-value flag."""
    centered = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) - column.scale.mean
    limit = MAX_Z_SCORE * column.scale.std
    features = [centered.clip(-limit, limit) / column.scale.std]
    for period in periods:
        angle = values % period * (2 * np.pi / period)
        features += [np.sin(angle), np.cos(angle)]
    missing = np.isnan(values)
    for index, feature in enumerate(features):
        output[:, index] = np.where(missing, 0, feature)
    if column.missing_fraction:
        output[:, -1] = missing
