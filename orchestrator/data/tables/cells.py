"""Operations on table cells: missing-value detection, factorization and text normalization."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# A table column: trimmed strings, or numbers or timestamps if the source format has types.
type Cells = pa.ChunkedArray
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.integer]

NULL_LITERALS = frozenset(
    {"", "?", "nan", "nat", "null", "n/a", "<na>", "\\n", "#n/a", "#na"}
    | {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
)
# These are missing values too, except in the target column, where they can be classes.
PLACEHOLDER_LITERALS = frozenset(
    {"na", "n.a.", "none", "nil", "missing", "unknown", ".", "-", "--", "\u2013", "\u2014"}
)
MISSING_LITERALS = NULL_LITERALS | PLACEHOLDER_LITERALS
CANONICAL_BOOLEANS = frozenset({"true", "false"})

# Depending on the locale, 1.234 and 1,234 are each a decimal or an integer.
AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"

_PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,19})([.,]\d{1,20})?([eE][+-]\d\d?)?", re.ASCII)


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type))


def is_missing(cells: Cells) -> BoolArray:
    if not is_text(cells):
        return to_mask(pc.is_null(cells, nan_is_null=True))
    return to_mask(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_LITERALS)))


def to_mask(flags: Cells) -> BoolArray:
    return np.asarray(flags.fill_null(False), dtype=np.bool_)


def match_pattern(texts: Cells, pattern: str) -> BoolArray:
    return to_mask(pc.match_substring_regex(texts, pattern))


def factorize_cells(cells: Cells) -> tuple[pa.Array, IndexArray]:
    """Return the distinct `cells` as strings, and the index of each row's value among them."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode").combine_chunks()
    return encoded.dictionary.cast(pa.string()).fill_null(""), encoded.indices.to_numpy()


def sample_cells(cells: Cells, rows: IndexArray, max_count: int = 500) -> list[str]:
    """Return up to `max_count` evenly spaced `rows` of `cells` as strings."""
    step = -(-len(rows) // max_count) or 1
    return [str(cells[row].as_py()) for row in rows[::step].tolist()]


def format_cell(value: object) -> str:
    """Return a string for a typed `value` that is parsed back to the same value."""
    if not isinstance(value, float | np.floating):
        return str(value)
    text = str(value).removesuffix(".0")
    return f"{text}0" if re.match(AMBIGUOUS_NUMBER, text) else text


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with whitespace collapsed and trimmed."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def fold_text(text: str) -> str:
    """Return the case-insensitive form in which column names and categories are compared."""
    return normalize_text(unicodedata.normalize("NFKC", text)).casefold()


def canonicalize_value(text: str) -> str:
    """Return one string for a value that formats write differently: 1.0 is 1, and TRUE is true."""
    text = normalize_text(text)
    if _PLAIN_NUMBER.fullmatch(text) and not ("," in text and re.match(AMBIGUOUS_NUMBER, text)):
        number = Decimal(text.replace(",", "."))
        return f"{number.normalize():f}" if number else "0"
    if text.casefold() in CANONICAL_BOOLEANS:
        return text.casefold()
    return text
