import csv
import gzip
import io
import subprocess
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from orchestrator.data.tables import files
from orchestrator.data.tables.encoding import encode_table, fit_encoding
from orchestrator.data.tables.labels import read_labels
from orchestrator.data.tables.readers import convert_to_table, read_table
from orchestrator.errors import DataError

HEADER = ["city", "price", "size", "day", "paid"]
ROWS = [
    ["Zürich", 1234.5, 3, date(2024, 1, 13), True],
    ["Köln, Süd", 2.25, 1, date(2024, 2, 1), False],
    ["Zürich", None, 4, date(2024, 3, 25), True],
    ["São Paulo", 7.125, 1, date(2024, 5, 6), False],
]


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CSV = format_csv()
SEMICOLONS = format_csv(delimiter=";")
HEADER_LINE, BODY = CSV.split("\n", 1)


def summarize_table(table):
    encoding = fit_encoding(table, np.arange(len(table)), "paid", None)
    values = [getattr(column, "values", None) for column in encoding.columns]
    return (
        encoding.describe_columns(),
        values,
        encode_table(table, encoding).tolist(),
        [*read_labels(table, "paid")],
    )


def get_rows(table):
    return [[*row] for row in zip(*(column.to_pylist() for column in table.columns), strict=True)]


DIALECTS = {
    "semicolons": SEMICOLONS,
    "tabs": format_csv(delimiter="\t"),
    "pipes": format_csv(delimiter="|"),
    "spaces": format_csv(delimiter=" ", quoting=csv.QUOTE_ALL).replace('" "', '"   "'),
    "space after delimiter": format_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "combining accents": CSV.replace("ü", "u\u0308", 1),
    "zero bytes": CSV.replace("Paulo", "Paulo\0"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "empty rows": "\n\n" + CSV.replace("\n", "\n\n  \n,,,,\n,,\n"),
    "title": "Sales, by city\n\n" + CSV,
    "padded title": "Sales;;;;\n;;;;\nExported;2024-06-01;;;\n" + SEMICOLONS,
    "title that is the target": "Paid\n" + CSV,
    "group names": "Order,,,Payment,\n" + CSV,
    "units row": f"{HEADER_LINE}\n,EUR,m2,,\n{BODY}",
    "dashes for units": f"{HEADER_LINE}\n,-,-,,\n{BODY}",
    "totals": CSV + "Total,1243.875,9,,\n",
    "sep line": "sep=;\n" + SEMICOLONS,
    "code fence": f"```csv\n{CSV}```\n",
    "trailing delimiters": CSV.replace("\n", ",,\n"),
    "trailing delimiters in the rows": HEADER_LINE + "\n" + BODY.replace("\n", ",\n"),
    "trailing delimiter in the header": f"{HEADER_LINE},\n{BODY}",
    "row names": HEADER_LINE
    + "\n"
    + "".join(f"{i},{r}" for i, r in enumerate(BODY.splitlines(True))),
    "other case": CSV.replace("True", "TRUE").replace("Zürich", "ZÜRICH", 1),
    "trailing period": CSV.replace("Zürich", "Zürich.", 1),
    "full-width letter": CSV.replace("Z", "\uff3a", 1),
    "missing literal": CSV.replace(",,", ",N/A,"),
}


@pytest.mark.parametrize("expected_columns", [(), ("paid",)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_matches_reference_csv(parse_table, dialect, expected_columns):
    assert summarize_table(parse_table(DIALECTS[dialect], *expected_columns)) == summarize_table(
        parse_table(CSV)
    )


def test_reference_csv_cells_are_unchanged(parse_table):
    table = parse_table(CSV)
    assert table.names == tuple(HEADER)
    assert get_rows(table)[1] == ["Köln, Süd", "2.25", "1", "2024-02-01", "False"]


def test_other_formats_match_reference_csv(parse_table, write_file, tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER, index=[7, 3, 9, 1])
    frame.astype({"city": "category"}).to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    tables = [
        read_table(tmp_path / "t.parquet"),
        read_table(tmp_path / "t.xlsx"),
        read_table(write_file(gzip.compress(CSV.encode()), "t.CSV.GZ")),
        convert_to_table(frame),
        convert_to_table(frame.set_index("city").reset_index().convert_dtypes()),
        convert_to_table(frame.to_dict()),
        convert_to_table(frame.to_dict("list")),
        convert_to_table(frame.to_dict("records")),
    ]
    assert [summarize_table(table) for table in tables] == [
        summarize_table(parse_table(CSV))
    ] * len(tables)


def test_workbook_reader_skips_other_sheets_and_title(parse_table, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.create_sheet("notes").append(["Read me"])
    workbook["notes"].append(["Prices are in euros"])
    sheet = workbook.create_sheet("data")
    for row in (["Sales"], [], HEADER, *ROWS[:2], [], *ROWS[2:]):
        sheet.append([None, *row])
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx")
    assert "sheet data" in table.source
    assert summarize_table(table) == summarize_table(parse_table(CSV))


def test_parquet_decimal_list_and_null_types_are_read(tmp_path):
    columns = {"money": [Decimal("1.50"), None], "tags": [[1], None], "nothing": [None, None]}
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert get_rows(read_table(tmp_path / "t.parquet")) == [[1.5, "[1]", ""], [None, "", ""]]


@pytest.mark.parametrize(
    ("text", "expected_columns", "names", "rows"),
    [
        ("5.1,3.5,setosa\n4.9,3.0,virginica\n", (), ("0", "1", "2"), 2),
        ("0,3,4\n1,5,6\n", ("0",), ("0", "1", "2"), 2),
        ("x,s,p\nx,y,e\nb,s,p\n", (), ("0", "1", "2"), 3),
        ("1,,,,2\n1,2,3,4,9\n", (), ("0", "1", "2", "3", "4"), 2),
        ("land,2020,2021,2022,2023,2024\nx,1,5,2,7,3\n", (), None, 1),
        ("a,a,b\n1,2,3\n", (), ("a", "a.1", "b"), 1),
        ("Exported by,Kim\nx,y\n1,a\n", ("y",), ("x", "y"), 1),
        ("age,sex\n22,male\n30,female\n", ("male",), ("age", "sex"), 2),
        ("price\n1,5\n2,5\n", ("price",), ("price",), 2),
        ("first name,last name\nA B,C D\n", (), ("first name", "last name"), 1),
    ],
)
def test_header_is_distinguished_from_data(parse_table, text, expected_columns, names, rows):
    table = parse_table(text, *expected_columns)
    assert (table.names, len(table)) == (names or tuple(text.split()[0].split(",")), rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", " \n\n", "is empty"),
        ("t.csv", "\ufeff", "is empty"),
        ("t.csv", "a,b\n", "no data rows"),
        ("t.xlsx", "", "is empty"),
        ("t.parquet", "", "is empty"),
        ("t.csv", "a,b,c\n1,2,3\n\n1,2\n4,5,\n", "line 4: expected 3 cells but found 2"),
        ("t.csv", bytes(range(256)) * 9, "cannot be read as text"),
        ("t.csv.gz", gzip.compress(b"a,b\n1,2\n")[:-9], "cannot be read as text"),
        ("t.parquet", "a,b\n1,2\n", "cannot be read as Parquet"),
        ("t.xlsx", "a,b\n1,2\n", "cannot be read as a workbook"),
        ("t.csv", "1," * 30_000, "20,000 columns"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_file_error_names_file_and_cause(write_file, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_table(write_file(content, name))


def test_gzip_over_size_limit_raises_data_error(write_file, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(DataError, match="over the limit"):
        read_table(write_file(gzip.compress(b"1,2\n" * 1000), "t.csv.gz"))


@pytest.mark.parametrize("data", [3, [1, 2], {"a": [1], "b": [1, 2]}, {"a": [1], "b": 2}, [], {}])
def test_convert_to_table_rejects_non_tabular_data(data):
    with pytest.raises(DataError, match="table"):
        convert_to_table(data)


def test_format_detection_imports_no_table_library():
    code = (
        "import sys, orchestrator.data.tables.schema, orchestrator.data.tables.files;"
        "print({'numpy', 'pandas', 'pyarrow'} & set(sys.modules));"
        "import orchestrator.data.tables.ctf;"
        "print({'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["set()"] * 2


def remove_spaces(rows):
    """Remove spaces, because the reader strips those before a quote, even inside a cell."""
    return [[cell.replace(" ", "") for cell in row] for row in rows]


WORDS = st.text("abé ,;|\t\n\"'", max_size=6).map(lambda text: f"x{text}z")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.tuples(st.integers(-99, 999).map(str), WORDS, WORDS), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "A title\n\n"]),
)
def test_csv_writer_output_round_trips(parse_table, rows, delimiter, title):
    table = parse_table(
        title + format_csv([["n", "one", "two"], *rows], delimiter=delimiter), "two"
    )
    assert remove_spaces(get_rows(table)) == remove_spaces(rows)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text('a1,;." \t\r\né\0', max_size=40) | st.binary(max_size=40))
def test_arbitrary_content_gives_table_or_data_error(parse_table, content):
    try:
        table = parse_table(content)
    except DataError as error:
        is_acceptable = "table.csv" in str(error)
    else:
        is_acceptable = {len(column) for column in table.columns} == {len(table)}
    assert is_acceptable
