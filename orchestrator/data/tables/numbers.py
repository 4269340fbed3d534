"""Parsing of a column as numbers, including the resolution of an ambiguous decimal mark."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.cells import (
    AMBIGUOUS_NUMBER,
    BoolArray,
    Cells,
    FloatArray,
    factorize_cells,
    is_missing,
    is_text,
    match_pattern,
    to_mask,
)
from orchestrator.data.tables.notation import (
    DECIMAL_MARKS,
    HEAD_CELL_COUNT,
    detect_decimal_mark,
    is_number,
    parse_floats,
    strip_symbols,
    to_floats,
)
from orchestrator.data.tables.schema import ColumnScale, DecimalMark
from orchestrator.data.tables.table import Table

_MAX_PLAUSIBLE_Z_SCORE = 15


@dataclass(frozen=True)
class ParsedNumbers:
    """A numeric column. `values` is NaN where a cell is missing or `invalid`."""

    values: FloatArray
    invalid: BoolArray
    decimal_mark: DecimalMark | None = None


def parse_numbers(
    table: Table,
    name: str,
    unit: str = "",
    training_mark: DecimalMark | None = None,
    training_scale: ColumnScale | None = None,
) -> ParsedNumbers:
    """Parse the column `name` of `table`.

    `training_mark` and `training_scale` disambiguate a cell such as 1.234 if the table itself does
    not. Raise DataError if it remains ambiguous.
    """
    cells = table[name]
    missing = is_missing(cells)
    none_invalid = np.zeros_like(missing)
    if pa.types.is_timestamp(cells.type):
        return ParsedNumbers(np.full(len(cells), np.nan), ~missing)
    if not is_text(cells):
        return ParsedNumbers(to_floats(cells), none_invalid)
    if missing.any():
        cells = pc.if_else(pa.array(missing), None, cells)

    # The fast path, for nearly all columns: plain numbers without thousands separators.
    head = cells[:HEAD_CELL_COUNT]
    marks = [mark for mark in DECIMAL_MARKS if _contains_substring(cells, mark)]
    with suppress(pa.ArrowInvalid):
        if not marks:
            return ParsedNumbers(to_floats(cells), none_invalid)
        if marks == [detect_decimal_mark(head) or _infer_mark(table, head, training_mark)]:
            with_points = cells if marks == ["."] else pc.replace_substring(cells, ",", ".")
            return ParsedNumbers(to_floats(with_points), none_invalid, marks[0])

    texts, codes = factorize_cells(cells)
    stripped = strip_symbols(texts, unit)
    mark = detect_decimal_mark(stripped)
    if mark is None and (is_ambiguous := match_pattern(stripped, AMBIGUOUS_NUMBER)).any():
        ambiguous = stripped.filter(pa.array(is_ambiguous))
        mark = _infer_mark(table, ambiguous, training_mark)
        mark = mark or _infer_mark_from_scale(ambiguous, training_scale)
        if mark is None:
            table.check_cells(
                name,
                is_ambiguous[codes],
                "could be a decimal or have a thousands separator, and no other cell shows which. "
                "Remove the thousands separators, or append a 0 to one decimal (1,234 to 1,2340).",
            )
    is_valid = is_number(stripped, mark or ".")
    values = parse_floats(pc.if_else(pa.array(is_valid), stripped, None), mark or ".")
    values = np.where(to_mask(pc.ends_with(texts, "%")), values / 100, values)
    return ParsedNumbers(values[codes], ~is_valid[codes] & ~missing, mark)


def require_numbers(table: Table, name: str, numbers: ParsedNumbers) -> FloatArray:
    """Return the values of `numbers`. Raise DataError if any cell of column `name` is invalid."""
    table.check_cells(name, numbers.invalid, "is not a number. Correct it or leave it empty.")
    return numbers.values


def _infer_mark(
    table: Table, ambiguous: Cells, training_mark: DecimalMark | None
) -> DecimalMark | None:
    """Infer the decimal mark from the other columns, the training file or the delimiter."""
    if mark := table.decimal_mark or training_mark:
        return mark
    # Locales that use a point as the thousands separator use a semicolon as the delimiter.
    return "." if table.delimiter != ";" and not _contains_substring(ambiguous, ",") else None


def _infer_mark_from_scale(ambiguous: Cells, scale: ColumnScale | None) -> DecimalMark | None:
    """Return the only decimal mark, if any, that puts all `ambiguous` cells near the training mean.

    The two interpretations differ by a factor of 1,000, so often only one is plausible.
    """
    if scale is None:
        return None
    max_distance = _MAX_PLAUSIBLE_Z_SCORE * scale.std
    distances = {mark: abs(parse_floats(ambiguous, mark) - scale.mean) for mark in DECIMAL_MARKS}
    plausible = [mark for mark, distance in distances.items() if distance.max() < max_distance]
    return plausible[0] if len(plausible) == 1 else None


def _contains_substring(cells: Cells, substring: str) -> bool:
    # Search the head first, which usually avoids a scan of the whole column.
    return any(
        pc.any(pc.match_substring(subset, substring)).as_py()
        for subset in (cells[:HEAD_CELL_COUNT], cells)
    )
