"""Inference of a column's type from the training rows, or of the reason to drop the column."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from orchestrator.data.tables.cells import (
    MISSING_LITERALS,
    FloatArray,
    IndexArray,
    canonicalize_value,
    factorize_cells,
    fold_text,
    is_missing,
    sample_cells,
)
from orchestrator.data.tables.dates import compute_date_fraction, parse_dates
from orchestrator.data.tables.notation import compute_numeric_fraction, detect_unit
from orchestrator.data.tables.numbers import ParsedNumbers, parse_numbers
from orchestrator.data.tables.schema import (
    CategoryColumn,
    ColumnEncoding,
    ColumnScale,
    DateColumn,
    DroppedColumn,
    NumberColumn,
)
from orchestrator.data.tables.table import Table

MAX_CATEGORIES = 100
MAX_MAGNITUDE = 1e100  # keeps sums of squares finite

_LOW_CARDINALITY = 20
# The leading zeros of 007, which spreadsheets and pandas drop, and a period after a word.
_INSIGNIFICANT_CHARACTERS = re.compile(r"^0+(?=\d+$)|(?<=\w)\.$")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid))$|[a-z](Id|ID)$|(?i:^id[\W_]|^unnamed: 0$)")
_SERIAL_NUMBER_NAME = re.compile(r"(?i)(^|[\W_])(no|nr|key|index|phone)\.?$|(id|number)$")


def fit_column(
    table: Table, name: str, rows: IndexArray, is_required: bool
) -> ColumnEncoding | DroppedColumn:
    """Fit the encoding of column `name` on `rows`. A column that `is_required` is never dropped."""
    present_rows = rows[~is_missing(table[name])[rows]]
    missing_fraction = 1 - len(present_rows) / len(rows)
    if not len(present_rows):
        if is_required:
            return CategoryColumn(name=name, missing_fraction=1, values=("",))
        return DroppedColumn(name=name, reason="empty")

    sample = sample_cells(table[name], present_rows)
    if compute_date_fraction(sample) >= 0.75:
        return _fit_date_column(table, name, rows, is_required)
    unit = detect_unit(sample)
    if compute_numeric_fraction(sample, unit) >= 0.5:
        numbers = parse_numbers(table, name, unit)
        if _is_numeric(table, name, numbers, present_rows):
            is_percent = sum(text.endswith("%") for text in sample) > len(sample) / 2
            return _fit_number_column(table, name, numbers, rows, unit, is_percent, is_required)
    return _fit_category_column(table, name, rows, missing_fraction, sample, is_required)


def get_category_keys(texts: pa.Array) -> list[str]:
    """Return the form in which each of `texts` is stored and matched, with "" for missing."""
    keys = (canonicalize_value(fold_text(text)) for text in texts.to_pylist())
    return ["" if k in MISSING_LITERALS else _INSIGNIFICANT_CHARACTERS.sub("", k) for k in keys]


def _is_numeric(table: Table, name: str, numbers: ParsedNumbers, rows: IndexArray) -> bool:
    """Return True if the non-numeric cells of `rows` are errors, not categories such as "3+"."""
    is_invalid = numbers.invalid[rows]
    invalid_count = int(is_invalid.sum())
    if invalid_count < len(rows) / 2 and invalid_count <= max(1, len(rows) / 100):
        return True
    codes = factorize_cells(table[name])[1][rows]
    cardinality, invalid_cardinality = len(np.unique(codes)), len(np.unique(codes[is_invalid]))
    return cardinality > _LOW_CARDINALITY and invalid_cardinality <= cardinality / 10


def _fit_number_column(
    table: Table,
    name: str,
    numbers: ParsedNumbers,
    rows: IndexArray,
    unit: str,
    is_percent: bool,
    is_required: bool,
) -> NumberColumn | DroppedColumn:
    values = numbers.values[rows]
    if not is_required:
        if reason := _get_constant_reason(values):
            return DroppedColumn(name=name, reason=reason)
        if _is_identifier(name, values[~np.isnan(values)], len(table)):
            return DroppedColumn(name=name, reason="identifier")
    return NumberColumn(
        name=name,
        missing_fraction=np.isnan(values).mean(),
        scale=_compute_scale(values),
        unit=unit,
        is_percent=is_percent,
        decimal_mark=numbers.decimal_mark,
    )


def _is_identifier(name: str, values: FloatArray, table_row_count: int) -> bool:
    if len(values) < 2 or (values != values.round()).any():
        return False
    cardinality = len(np.unique(values))
    if _ID_NAME.search(name):
        threshold = min(MAX_CATEGORIES, max(_LOW_CARDINALITY, len(values) / 2))
        return cardinality == len(values) or cardinality > threshold
    if cardinality < len(values) or cardinality <= _LOW_CARDINALITY:
        return False
    is_row_number = values.max() - values.min() <= 1.1 * table_row_count
    return bool(is_row_number or _SERIAL_NUMBER_NAME.search(name))


def _fit_date_column(
    table: Table, name: str, rows: IndexArray, is_required: bool
) -> DateColumn | DroppedColumn:
    dates = parse_dates(table, name)
    days = dates.days[rows]
    if not is_required and (reason := _get_constant_reason(days)):
        return DroppedColumn(name=name, reason=reason)
    return DateColumn(
        name=name,
        missing_fraction=np.isnan(days).mean(),
        scale=_compute_scale(days),
        has_time=bool((days % 1 > 0).any()),
        day_first=dates.day_first,
    )


def _fit_category_column(
    table: Table,
    name: str,
    rows: IndexArray,
    missing_fraction: float,
    sample: list[str],
    is_required: bool,
) -> CategoryColumn | DroppedColumn:
    texts, codes = factorize_cells(table[name])
    code_counts = np.bincount(codes[rows], minlength=len(texts))
    used_codes = np.flatnonzero(code_counts)
    cardinality = len(used_codes) - (missing_fraction > 0)
    cell_count = round(len(rows) * (1 - missing_fraction))
    if not is_required and (reason := _get_cardinality_reason(cardinality, cell_count, sample)):
        return DroppedColumn(name=name, reason=reason)
    counts: Counter[str] = Counter()
    keys = get_category_keys(texts.take(used_codes))
    for key, count in zip(keys, code_counts[used_codes].tolist(), strict=True):
        counts[key] += count
    if not is_required and len(counts) == 1:
        return DroppedColumn(name=name, reason="constant")
    most_frequent = sorted(counts, key=lambda key: (-counts[key], key))[:MAX_CATEGORIES]
    return CategoryColumn(
        name=name,
        missing_fraction=missing_fraction,
        values=tuple(sorted(most_frequent)),
        rare_count=len(counts) - len(most_frequent),
    )


def _get_cardinality_reason(cardinality: int, cell_count: int, sample: list[str]) -> str | None:
    """Return the reason to drop a text column whose values repeat too rarely, or None."""
    word_count = np.mean([len(text.split()) for text in sample])
    is_prose = cardinality > MAX_CATEGORIES and word_count >= 6
    is_unique = cardinality == cell_count >= 10
    if not (is_prose or is_unique or cardinality > max(_LOW_CARDINALITY, cell_count / 2)):
        return None
    if word_count >= 3:
        return "free text"
    if cardinality >= 0.95 * cell_count:
        return "identifier"
    return f"too many different values ({cardinality:,} in {cell_count:,} cells)"


def _get_constant_reason(values: FloatArray) -> str | None:
    """Return the reason to drop a column whose `values` do not vary, or None."""
    if np.isnan(values).all():
        return "empty"
    return "constant" if (values == values[0]).all() else None


def _compute_scale(values: FloatArray) -> ColumnScale:
    present = values[~np.isnan(values)].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    if not len(present):
        return ColumnScale(mean=0, std=1)
    is_varying = present.min() < present.max()
    return ColumnScale(mean=present.mean(), std=(is_varying and present.std()) or 1)
