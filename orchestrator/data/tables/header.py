"""Detection of the header row, and of the title, units and totals rows around a table's data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.cells import MISSING_LITERALS, Cells, fold_text, to_mask
from orchestrator.formatting import format_list

HEAD_ROW_COUNT = 100  # the number of leading rows that are searched for the header

_NUMBER_OR_DATE = re.compile(r"[+-]?[.,]?\d[\d.,:/\- ]*([eE][+-]?\d+)?")
_UNIT = re.compile(r"\D{1,8}[23]?[)\]]?")
_TOTALS_LABELS = frozenset({"total", "totals", "grand total", "sum"})

TextRow = Sequence[str]


@dataclass(frozen=True)
class TableLayout:
    header: TextRow | None
    first_data_row: int
    column_count: int
    notes: tuple[str, ...] = ()


def detect_header(head: Sequence[TextRow], expected_columns: Sequence[str]) -> TableLayout:
    """Find the header and the first data row in `head`, which must have a non-empty row."""
    rows = [[fold_text(cell) for cell in row] for row in head]
    names = {
        fold_text(name) for name in expected_columns if not _NUMBER_OR_DATE.fullmatch(name.strip())
    } - {""}
    filled_counts = [sum(map(bool, row)) for row in rows]
    # Titles, comments and group headings fill at most half of the columns.
    threshold = max(filled_counts) / 2
    dense = [i for i, count in enumerate(filled_counts) if count > threshold]
    named = [i for i in dense if not names.isdisjoint(rows[i])]
    # Below the first dense row, an expected name may be an ordinary value.
    named = [i for i in named if i == dense[0] or _is_header_row(rows[i], rows[i + 1 :])]
    if named:
        start = max(named, key=lambda i: len(names.intersection(rows[i])))
    else:
        median_length = median([len(rows[i]) for i in dense])
        start = next(i for i in dense if len(rows[i]) >= median_length - 1)
        if not _is_header_row(rows[start], rows[start + 1 :]):
            # Data rows can be sparse too, but only a title has a single cell.
            length = len(rows[start])
            while start and filled_counts[start - 1] > 1 and len(rows[start - 1]) == length:
                start -= 1
            return TableLayout(None, start, length)
    body = [i for i in range(start + 1, len(rows)) if filled_counts[i]]
    header = _align_header(head[start], [rows[i] for i in body])
    has_units = len(body) > 2 and _is_units_row(rows[body[0]], [rows[i] for i in body[1:]])
    if not has_units:
        return TableLayout(header, start + 1, len(header))
    units = format_list((cell.strip() for cell in head[body[0]] if cell.strip()), 5)
    return TableLayout(header, body[0] + 1, len(header), (f"dropped a row of units ({units})",))


def drop_non_data_rows(columns: Sequence[Cells]) -> tuple[list[Cells], list[str]]:
    """Return `columns` without empty rows and a final totals row, and notes for the user."""
    is_dropped = np.ones(len(columns[0]), dtype=bool)
    for column in columns:
        is_dropped &= to_mask(pc.equal(pc.utf8_trim_whitespace(column), ""))
        if not is_dropped.any():
            break
    rows = np.flatnonzero(~is_dropped)
    notes = []
    if len(rows) > 1 and _is_totals_row(columns, int(rows[-1])):
        is_dropped[rows[-1]] = True
        notes.append("dropped the last row, which contains totals")
    if not is_dropped.any():
        return [*columns], notes
    return [column.filter(pa.array(~is_dropped)) for column in columns], notes


def _align_header(header: TextRow, body: Sequence[TextRow]) -> TextRow:
    """Pad or truncate `header` to the width of `body`, as either may have trailing delimiters."""
    named_count = max(i for i, cell in enumerate(header, 1) if fold_text(cell))
    column_count = max(named_count, mode([len(row) for row in body] or [named_count]))
    if column_count == len(header) + 1 and all(row[-1] for row in body):
        return ["", *header]  # R writes row names without a header cell
    return [*header, *[""] * column_count][:column_count]


def _is_header_row(row: TextRow, below: Sequence[TextRow]) -> bool:
    pairs = [pair for pair in _pair_with_columns(row, below) if pair[0] not in MISSING_LITERALS]
    if any(_is_numeric(column) for cell, column in pairs if not _NUMBER_OR_DATE.fullmatch(cell)):
        return True
    if numbers := [cell for cell, _ in pairs if _NUMBER_OR_DATE.fullmatch(cell)]:
        return _are_consecutive_integers(numbers)
    return sum(cell in column for cell, column in pairs) <= len(pairs) / 2


def _is_units_row(row: TextRow, below: Sequence[TextRow]) -> bool:
    """Return True if `row` has only short strings such as "kg", above several numeric columns."""
    pairs = [(cell, column) for cell, column in _pair_with_columns(row, below) if cell]
    missing_literals = MISSING_LITERALS - {"-"}  # "-" marks a dimensionless column
    return len(pairs) > 1 and all(
        _UNIT.fullmatch(cell) and cell not in missing_literals and _is_numeric(column)
        for cell, column in pairs
    )


def _is_totals_row(columns: Sequence[Cells], row: int) -> bool:
    column = next(column for column in columns if column[row].as_py().strip())
    label = column[row].as_py()
    return fold_text(label).rstrip(":") in _TOTALS_LABELS and pc.index(column, label).as_py() == row


def _pair_with_columns(row: TextRow, below: Sequence[TextRow]) -> list[tuple[str, set[str]]]:
    """Return each cell of `row` with the set of non-missing values under it."""
    return [
        (cell, {other[i] for other in below if i < len(other)} - MISSING_LITERALS)
        for i, cell in enumerate(row)
    ]


def _is_numeric(values: set[str]) -> bool:
    return bool(values) and all(map(_NUMBER_OR_DATE.fullmatch, values))


def _are_consecutive_integers(numbers: Sequence[str]) -> bool:
    """Return True for numeric column names, such as years or the indices that pandas writes."""
    if len(numbers) < 5 or not all(cell.isdecimal() and len(cell) < 6 for cell in numbers):
        return False
    return all(int(second) == int(first) + 1 for first, second in pairwise(numbers))
