"""Parsing of a column as dates and times, in fractional days since 1970-01-01 UTC."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.cells import (
    BoolArray,
    Cells,
    FloatArray,
    factorize_cells,
    is_missing,
    to_mask,
)
from orchestrator.data.tables.table import Table

# Not taken from `calendar`, whose names depend on the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_DATETIME_PATTERN = (
    r"(?i)^(?P<date>.{6,30}?)(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)? ?"
    r"(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_DATE_PATTERNS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<y>\d{4})[-/. ](?P<m>\d\d?|[a-z]{3,9})[-/. ](?P<d>\d\d?)",
        r"(?P<d>\d\d?)\. ?(?P<m>\d\d?)\. ?(?P<y>\d{4})",
        r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)",
        r"(?P<ambiguous>(?P<d>\d\d?)[-/](?P<m>\d\d?))[-/](?P<y>\d{4}|\d\d)",
        r"(?P<d>\d\d?)(st|nd|rd|th)?[-/. ]*(?P<m>[a-z]{3,9})[-/., ]*(?P<y>\d{4}|\d\d)",
        r"(?P<m>[a-z]{3,9})[-/. ]+(?P<d>\d\d?)(st|nd|rd|th)?[-/, ]+(?P<y>\d{4})",
    )
]
_WEEKDAY_PREFIX = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +")
_UNIX_EPOCH = date(1970, 1, 1)
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class ParsedDates:
    """A date column. `days` is NaN where a cell is missing or `invalid`."""

    days: FloatArray
    invalid: BoolArray
    day_first: bool | None = None


def compute_date_fraction(texts: list[str]) -> float:
    """Return the fraction of `texts` that are dates with either the day or the month first."""
    date_texts, _ = _split_date_and_time(pa.array(texts, pa.string()))
    day_first, month_first = (_parse_days(date_texts, order) for order in (True, False))
    return float((np.isfinite(day_first) | np.isfinite(month_first)).mean())


def parse_dates(table: Table, name: str, training_day_first: bool | None = None) -> ParsedDates:
    """Parse the column `name` of `table`.

    `training_day_first` applies if the column does not show whether the day or the month is first.
    Raise DataError if a cell remains ambiguous.
    """
    cells = table[name]
    missing = is_missing(cells)
    if (days := _parse_iso(cells, missing)) is not None:
        return ParsedDates(days, np.zeros_like(missing))

    texts, codes = factorize_cells(cells)
    date_texts, time_of_day = _split_date_and_time(texts)
    days_by_order = {order: _parse_days(date_texts, order) for order in (True, False)}
    counts = {order: np.isfinite(days).sum() for order, days in days_by_order.items()}
    is_tied = counts[True] == counts[False]
    day_first = training_day_first if is_tied else bool(counts[True] > counts[False])
    if day_first is None:
        table.check_cells(
            name,
            (np.abs(days_by_order[True] - days_by_order[False]) > 0)[codes],
            "could have the day or the month first, and no other cell shows which. "
            "Write the dates as year-month-day, like 2024-01-31.",
        )
    days = (days_by_order[bool(day_first)] + time_of_day)[codes]
    return ParsedDates(days, np.isnan(days) & ~missing, day_first)


def _parse_iso(cells: Cells, missing: BoolArray) -> FloatArray | None:
    """Cast timestamps, or ISO 8601 strings with UTC offsets in all cells or none, with Arrow.

    This is the fast path. Return None if it does not apply.
    """
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return None
    nullable = pc.if_else(pa.array(missing), None, cells)
    for zone in (None, "UTC"):
        try:
            microseconds = nullable.cast(pa.timestamp("us", zone)).cast(pa.int64())
        except pa.ArrowInvalid:
            continue
        return np.asarray(microseconds, dtype=np.float64) / (_SECONDS_PER_DAY * 1e6)
    return None


def _split_date_and_time(texts: pa.Array) -> tuple[Cells, FloatArray]:
    """Return the date part of `texts`, and the time since that date's UTC midnight in days."""
    groups = pc.extract_regex(texts, _DATETIME_PATTERN)

    def get_text(group: str) -> pa.Array:
        return pc.ascii_lower(pc.struct_field(groups, group).fill_null(""))

    def get_number(group: str) -> FloatArray:
        return np.asarray(pc.utf8_lpad(get_text(group), 1, "0").cast(pa.float64()))

    def has_value(group: str, value: str) -> BoolArray:
        return to_mask(pc.equal(get_text(group), value))

    hour, minute, second = get_number("hour"), get_number("minute"), get_number("second")
    is_valid = (hour <= 24) & (minute < 60) & (second < 61)
    hour = np.where(has_value("meridiem", ""), hour, hour % 12 + 12 * has_value("meridiem", "pm"))
    zone_sign = np.where(has_value("sign", "-"), -1, 1)
    zone_minutes = (get_number("zone_hour") * 60 + get_number("zone_minute")) * zone_sign
    seconds = (hour * 60 + minute - zone_minutes) * 60 + second
    time_of_day = np.where(is_valid, seconds / _SECONDS_PER_DAY, np.nan)
    return pa.chunked_array([get_text("date")]), time_of_day


def _parse_days(date_texts: Cells, day_first: bool) -> FloatArray:
    texts, codes = factorize_cells(date_texts)
    return np.array([_parse_day(text, day_first) for text in texts.to_pylist()], np.float64)[codes]


def _parse_day(text: str, day_first: bool) -> float:
    """Return the days from 1970-01-01 to the lowercase date `text`, or NaN if it is invalid."""
    text = _WEEKDAY_PREFIX.sub("", text)
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)
    if not match:
        return np.nan
    year, month, day = int(match["y"]), _parse_month(match["m"]), int(match["d"])
    if len(match["y"]) == 2:
        year += 1900 if year >= 69 else 2000  # the POSIX rule
    if "ambiguous" in match.groupdict() and not day_first:
        day, month = month, day
    try:
        return (date(year, month, day) - _UNIX_EPOCH).days
    except ValueError:
        return np.nan


def _parse_month(text: str) -> int:
    if text.isdecimal():
        return int(text)
    return next((number for number, name in enumerate(_MONTH_NAMES, 1) if name.startswith(text)), 0)
