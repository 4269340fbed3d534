"""Selection and validation of the target column, and its conversion to class labels."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.tables.cells import (
    CANONICAL_BOOLEANS,
    MISSING_LITERALS,
    NULL_LITERALS,
    canonicalize_value,
    factorize_cells,
)
from orchestrator.data.tables.notation import compute_numeric_fraction
from orchestrator.data.tables.pixels import find_label_column
from orchestrator.data.tables.table import Table
from orchestrator.errors import DataError
from orchestrator.formatting import format_list, suggest_name

MAX_CLASSES = 10_000

_DEFAULT_TARGET_NAMES = ("label", "target", "class")
_LOW_CLASS_COUNT = 20


def find_target(table: Table, target: str | None) -> str:
    """Return the column name that matches `target`, or the default target if that is None."""
    if name := find_default_target(table) if target is None else _resolve_target(table, target):
        return name
    if not table.has_header:
        cause = "data.target is not set" if target is None else f"no column {target!r}"
        raise DataError(
            f"{table.source} has no header, and {cause}. Set data.target= to a column index from 0 "
            f"to {len(table.names) - 1}, or to -1 for the last column."
        )
    if target is None:
        raise DataError(
            f"Cannot infer the target column of {table.source}. Set data.target= to one of: "
            f"{format_list(table.names, 30)}."
        )
    raise DataError(
        f"{table.source} has no column {target!r} for data.target. "
        + suggest_name(target, table.names)
    )


def find_default_target(table: Table) -> str | None:
    """Return the column named label, target or class, if there is exactly one."""
    names = {_resolve_target(table, name) for name in _DEFAULT_TARGET_NAMES} - {None}
    return names.pop() if len(names) == 1 else None


def read_labels(table: Table, target: str) -> NDArray[np.object_]:
    """Return each row's label in the most frequent spelling of its class, or "" if missing."""
    texts, codes = factorize_cells(table[find_target(table, target)])
    spellings = [canonicalize_value(text) for text in texts.to_pylist()]
    counts: Counter[str] = Counter()
    for spelling, count in zip(spellings, np.bincount(codes).tolist(), strict=True):
        counts[spelling] += count
    label_by_key: dict[str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
        label_by_key.setdefault(spelling.casefold(), spelling)
    label_by_key |= dict.fromkeys(_select_missing_literals(set(label_by_key)), "")
    distinct_labels = [label_by_key[spelling.casefold()] for spelling in spellings]
    labels: NDArray[np.object_] = np.array(distinct_labels, dtype=object)[codes]
    return labels


def check_target(table: Table, target: str, labels: NDArray[np.object_]) -> None:
    """Raise DataError if `labels` are continuous values, identifiers, or too many classes."""
    counts = Counter(labels.tolist())
    del counts[""]
    classes, row_count = list(counts), counts.total()
    singleton_count = sum(count == 1 for count in counts.values())
    has_many_classes = len(classes) > _LOW_CLASS_COUNT
    is_mostly_unique = singleton_count > row_count / 2
    summary = (
        f"{table.source}: the target {target} has {len(classes):,} distinct values in "
        f"{row_count:,} rows ({format_list(classes, 3)})"
    )
    if classes and compute_numeric_fraction(classes[:1000]) > 0.9:
        is_fractional = any("." in label for label in classes)
        is_scattered = singleton_count >= len(classes) / 5 or len(classes) > 1000
        if (has_many_classes and (is_fractional or is_scattered)) or (
            is_fractional and is_mostly_unique
        ):
            could_be_identifier = not is_fractional and singleton_count == row_count
            alternative = " or like an identifier" if could_be_identifier else ""
            raise DataError(
                f"{summary}, so it looks continuous{alternative}. Only classes can be predicted: "
                "bin the values, or set data.target= to another column."
            )
    if (has_many_classes and is_mostly_unique) or singleton_count == row_count >= 10:
        raise DataError(
            f"{summary}, so it looks like an identifier or free text. "
            "Set data.target= to a column of classes."
        )
    if len(classes) > MAX_CLASSES:
        raise DataError(
            f"{summary}, over the limit of {MAX_CLASSES:,} classes. Merge the rare classes."
        )


def _select_missing_literals(labels: set[str]) -> frozenset[str]:
    """Return the literals that mean a missing label in a column with these lowercase `labels`.

    "None" or "NA" is a class among strings, but a missing value among numbers or booleans.
    """
    present = labels - MISSING_LITERALS
    if present and (present <= CANONICAL_BOOLEANS or compute_numeric_fraction(list(present)) == 1):
        return MISSING_LITERALS
    return NULL_LITERALS


def _resolve_target(table: Table, target: str) -> str | None:
    """Find the column `target`, which may be a negative index in a table without a header."""
    if table.has_header:
        return table.find_column(target)
    if not target.strip().removeprefix("-").isdecimal():
        return find_label_column(table)
    count = len(table.names)
    name_by_negative_index = {str(index - count): name for index, name in enumerate(table.names)}
    return table.find_column(target) or name_by_negative_index.get(target.strip())
