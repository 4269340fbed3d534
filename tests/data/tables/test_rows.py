import pytest

from orchestrator.errors import DataError


def get_rows(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def test_units_and_totals_rows_are_dropped_with_notes(parse_table):
    table = parse_table("name,mass,height\n,kg,cm\na,1,2\nb,3,4\nTotal,4,6\n")
    assert get_rows(table) == [("a", "1", "2"), ("b", "3", "4")]
    assert table.notes == (
        f"{table.source}: dropped a row of units (kg, cm).",
        f"{table.source}: dropped the last row, which contains totals.",
    )


def test_regular_table_has_no_notes(parse_table):
    assert parse_table("a,b\n1,2\n\n3,4\n").notes == ()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_short_rows_are_padded_with_note(parse_table, newline):
    table = parse_table(
        'Title\n\na;b;c;d\n1;"x;y";3;4\n5;z;7\n\n8;z\n9;z;1;2\n'.replace("\n", newline)
    )
    assert get_rows(table) == [
        ("1", "x;y", "3", "4"),
        ("5", "z", "7", ""),
        ("8", "z", "", ""),
        ("9", "z", "1", "2"),
    ]
    assert table.notes == (f"{table.source}: padded line 5 and 1 more with empty trailing cells.",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("a,b,c\n1,2,\n1,2\n4,5,6\n", "line 3: .* found 2", id="missing cell"),
        pytest.param("a,b,c\n1,2,3\n4,5,6\n1,2", "line 4: .* found 2", id="truncated"),
        pytest.param("a,b,c\n1,2,3\n4,5,6\nSource: us\n", "line 4: .* found 1", id="footer"),
        pytest.param("a,b,c\n1,2,3\n1,2,3,4\n4,5,6\n", "line 3: .* found 4", id="too long"),
        pytest.param("a b c\n1 2 3\n1   3\n4 5 6\n7 8 9\n", "line 3: .* found 2", id="aligned"),
    ],
)
def test_other_ragged_rows_raise_data_error(parse_table, text, message):
    with pytest.raises(DataError, match=message):
        parse_table(text)
