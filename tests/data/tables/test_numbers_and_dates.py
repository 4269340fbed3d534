from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.tables.dates import parse_dates
from orchestrator.data.tables.numbers import parse_numbers
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.errors import DataError

EPOCH = datetime(1970, 1, 1)


def make_column(*texts):
    return convert_to_table({"x": texts})


def to_days(timestamp):
    return (timestamp - EPOCH) / timedelta(days=1)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1\u00a0234,5", "1'000"], [1234.5, 1000]),
        (["12,34,567", "+3", "1E3"], [1234567, 3, 1000]),
        (["$1,200.50", "3 €", "(4.5)", "\u22122", "-$7"], [1200.5, 3, -4.5, -2, -7]),
        (["12%", "\uff11\uff12"], [0.12, 12]),
        (["NA", "#DIV/0!", "?", "Null", "-inf", "1"], [np.nan] * 5 + [1]),
    ],
)
def test_parse_numbers_accepts_common_notations(texts, expected):
    numbers = parse_numbers(make_column(*texts), "x")
    np.testing.assert_allclose(numbers.values, expected)
    assert not numbers.invalid.any()


@pytest.mark.parametrize(("other", "expected"), [("2,5", 1234), ("2.5", 1.234)])
def test_other_column_resolves_decimal_mark(parse_table, other, expected):
    assert parse_numbers(parse_table(f"x;y\n1.234;{other}\n"), "x").values == [expected]


@pytest.mark.parametrize("text", ["x;y\n7;1\n1.234;2\n", 'x,y\n7,1\n"1,234",2\n'])
def test_ambiguous_decimal_mark_raises_data_error(parse_table, text):
    with pytest.raises(DataError, match=r"row 2, column x: '1[.,]234' could be a decimal or"):
        parse_numbers(parse_table(text), "x")


@settings(derandomize=True, deadline=None)
@given(
    cents=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=6),
    marks=st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), (" ", ","), ("'", ".")]),
)
def test_numbers_round_trip_in_each_notation(cents, marks):
    notation = str.maketrans({",": marks[0], ".": marks[1]})
    texts = [f"{amount / 100:,.2f}".translate(notation) for amount in cents]
    assert parse_numbers(make_column(*texts), "x").values.tolist() == [
        amount / 100 for amount in cents
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_typed_floats_are_not_parsed_as_thousands(values):
    table = convert_to_table({"x": [1.234, *values], "y": ["0,5"] * (len(values) + 1)})
    assert parse_numbers(table, "x").values.tolist() == [1.234, *values]


@settings(derandomize=True, deadline=None)
@given(
    timestamps=st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2068, 1, 1)), max_size=4),
    date_format=st.sampled_from(
        [
            *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%y", "%d.%m.%Y", "%d.%m.%y"),
            *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %B %Y"),
        ]
    ),
    time_format=st.sampled_from(["", " %H:%M", "T%H:%M:00Z", " %I:%M %p"]),
)
def test_dates_round_trip_in_each_format(timestamps, date_format, time_format):
    timestamps = [datetime(2024, 1, 31), *timestamps]
    table = make_column(
        *(timestamp.strftime(date_format + time_format) for timestamp in timestamps)
    )
    expected = [
        np.floor(to_days(time)) + bool(time_format) * (time.hour * 60 + time.minute) / 1440
        for time in timestamps
    ]
    np.testing.assert_allclose(parse_dates(table, "x").days, expected, rtol=0, atol=1e-9)


def test_utc_offsets_are_applied():
    noon = pytest.approx(to_days(datetime(2024, 1, 31, 12)), abs=1e-9)
    mixed = make_column("2024-01-31T13:30+01:30", "31 Jan 2024 7:00 -0500", "2024-01-31 12:00")
    assert parse_dates(mixed, "x").days.tolist() == [noon] * 3
    typed = pd.DataFrame({"x": [pd.Timestamp("2024-01-31T13:00+01:00")]})
    assert parse_dates(convert_to_table(typed), "x").days.tolist() == [noon]


def test_ambiguous_date_order_raises_data_error():
    with pytest.raises(DataError, match=r"row 2, column x: '01/02/2024' could have the day or"):
        parse_dates(make_column("03/03/2024", "01/02/2024"), "x")


def test_impossible_dates_are_invalid():
    dates = parse_dates(make_column(date(2024, 2, 29), "2023-02-29", "", "2024-01-01 25:00"), "x")
    assert dates.invalid.tolist() == [False, True, False, True]
