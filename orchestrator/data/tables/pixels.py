"""Pixel tables, in which each row is a square grayscale image, such as MNIST as CSV."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tables.cells import (
    BoolArray,
    FloatArray,
    IndexArray,
    factorize_cells,
    is_missing,
)
from orchestrator.data.tables.numbers import parse_numbers, require_numbers
from orchestrator.data.tables.table import Table

_MIN_PIXEL_COUNT = 64
_PIXEL_NAME = re.compile(r"(?i)(pixel|pix|px)?[ _.-]?\d{1,5}([x_]\d{1,5})?")


def find_pixel_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Return the `names` that form a square image in row-major order, or an empty tuple."""
    pixel_names = [name for name in names if _PIXEL_NAME.fullmatch(name)]
    pixel_names.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    return tuple(pixel_names) if _is_square_image_size(len(pixel_names)) else ()


def has_pixel_values(table: Table, names: Sequence[str], rows: IndexArray) -> bool:
    """Return True if the columns `names` are mostly numeric, with all numbers from 0 to 255.

    Non-numeric cells are left for `read_pixels` to report.
    """
    for name in names:
        numbers = parse_numbers(table, name)
        invalid = numbers.invalid[rows]
        if invalid.mean() > 0.5 or not _is_in_pixel_range(numbers.values[rows][~invalid]).all():
            return False
    return True


def read_pixels(table: Table, names: Sequence[str]) -> NDArray[np.uint8 | np.float32]:
    """Return raw images (rows, 1, side, side): uint8 if all values are integers, else float32."""
    by_column: NDArray[np.uint8 | np.float32] = np.empty((len(names), len(table)), np.uint8)
    for index, name in enumerate(names):
        values = require_numbers(table, name, parse_numbers(table, name))
        table.check_cells(name, ~_is_in_pixel_range(values), "is not a pixel value. Use 0 to 255.")
        if by_column.dtype == np.uint8 and (values != values.round()).any():
            by_column = by_column.astype(np.float32)
        by_column[index] = values
    side = math.isqrt(len(names))
    return np.ascontiguousarray(by_column.T).reshape(-1, 1, side, side)


def find_label_column(table: Table) -> str | None:
    """Return the first or last column of a headerless pixel `table`, if only one can be labels."""
    if table.has_header or not _is_square_image_size(len(table.names) - 1):
        return None
    ends = table.names[0], table.names[-1]
    candidates = [name for name in ends if _could_be_labels(table, name)]
    return candidates[0] if len(candidates) == 1 else None


def guess_label_column(table: Table) -> str | None:
    """Return `find_label_column(table)`, with a fallback for a table of too few rows.

    The fallback is the first column, unless that is all zeros and the last column is not.
    """
    if not _is_square_image_size(len(table.names) - 1):
        return None
    first, last = table.names[0], table.names[-1]
    is_first_nonzero, is_last_nonzero = (
        parse_numbers(table, name).values.any() for name in (first, last)
    )
    return find_label_column(table) or (last if is_last_nonzero and not is_first_nonzero else first)


def _could_be_labels(table: Table, name: str) -> bool:
    """Distinguish labels from a corner pixel, which is mostly background or has many values."""
    if parse_numbers(table, name).invalid.mean() > 0.5:
        return True
    cells = table[name]
    counts = np.bincount(factorize_cells(cells)[1][~is_missing(cells)], minlength=1)
    return bool(
        len(counts) <= np.clip(len(table) / 2, 10, 100) and counts.max() <= 0.75 * len(table)
    )


def _is_square_image_size(pixel_count: int) -> bool:
    return pixel_count >= _MIN_PIXEL_COUNT and math.isqrt(pixel_count) ** 2 == pixel_count


def _is_in_pixel_range(values: FloatArray) -> BoolArray:
    return (values >= 0) & (values <= 255)
