"""Number notations in text: decimal marks, thousands separators, currencies and units."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.cells import (
    BoolArray,
    Cells,
    FloatArray,
    is_missing,
    is_text,
    match_pattern,
)
from orchestrator.data.tables.schema import DecimalMark

DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
HEAD_CELL_COUNT = 2_000  # the number of leading cells that a decimal mark is detected from

_THOUSANDS_SEPARATORS = {".": "[, '\u2019]", ",": "[. '\u2019]"}  # by decimal mark
_NUMBER_WITH_UNIT = re.compile(r"[+-]?\d[\d., ]*\s?([^\W\d_]{1,10}|°[CF]?|[^\W\d_]+/[^\W\d_]+)")


def detect_unit(texts: list[str]) -> str:
    """Return the unit that at least 90% of `texts` end in, as in "12 kg", or ""."""
    units = [match[1] for text in texts if (match := _NUMBER_WITH_UNIT.fullmatch(text[:100]))]
    return units[0] if len(set(units)) == 1 and len(units) >= 0.9 * len(texts) else ""


def compute_numeric_fraction(texts: list[str], unit: str = "") -> float:
    """Return the fraction of `texts` that are numbers with either decimal mark."""
    stripped = strip_symbols(pa.array(texts, pa.string()), unit)
    return float(np.mean(is_number(stripped, ".") | is_number(stripped, ",")))


def is_number(texts: Cells, mark: DecimalMark) -> BoolArray:
    separator, point = _THOUSANDS_SEPARATORS[mark], re.escape(mark)
    thousands, lakhs = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+", r"[1-9]\d?(,\d\d)+,\d{3}"
    integer = rf"(\d+|{thousands}|{lakhs})" if mark == "." else rf"(\d+|{thousands})"
    return match_pattern(
        texts, rf"(?i)^[+-]?(({integer}({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf(inity)?)$"
    )


def detect_decimal_mark(texts: Cells) -> DecimalMark | None:
    """Return the decimal mark with which more of `texts` are numbers, or None for a tie."""
    point_count, comma_count = (is_number(texts, mark).sum() for mark in DECIMAL_MARKS)
    return None if point_count == comma_count else "." if point_count > comma_count else ","


def detect_common_decimal_mark(columns: Iterable[Cells]) -> DecimalMark | None:
    """Return the decimal mark of the numeric text columns among `columns`, if they all agree."""
    heads = (cells[:HEAD_CELL_COUNT] for cells in columns if is_text(cells))
    samples = (strip_symbols(head.filter(pa.array(~is_missing(head)))) for head in heads)
    marks = {
        mark
        for texts in samples
        if (mark := detect_decimal_mark(texts)) and is_number(texts, mark).mean() > 0.9
    }
    return marks.pop() if len(marks) == 1 else None


def strip_symbols(texts: Cells, unit: str = "") -> Cells:
    """Remove currency signs, percent signs and `unit`, and convert digits and signs to ASCII."""
    if unit:
        texts = pc.replace_substring(texts, unit, "", max_replacements=1)
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\u2212", "-")
    if match_pattern(texts, r"[\p{Sc}%(]").any():
        texts = pc.replace_substring_regex(texts, r"\p{Sc} ?|%$", "")
        texts = pc.replace_substring_regex(texts, r"^\((.+)\)$", r"-\1")  # accounting notation
    return pc.ascii_trim_whitespace(texts)


def parse_floats(texts: Cells, mark: DecimalMark) -> FloatArray:
    """Parse `texts`, each of which must be null or a number with the decimal mark `mark`."""
    for separator in _THOUSANDS_SEPARATORS[mark].strip("[]"):
        texts = pc.replace_substring(texts, separator, "")
    return to_floats(pc.replace_substring(texts, ",", "."))


def to_floats(cells: Cells) -> FloatArray:
    """Cast `cells` to float64, with NaN for every value that is missing or not finite."""
    values = np.asarray(cells.cast(pa.float64(), safe=False))
    return np.where(np.isfinite(values), values, np.nan)
