import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from orchestrator.data.tables.encoding import encode_table, fit_encoding
from orchestrator.data.tables.labels import read_labels
from orchestrator.data.tables.readers import read_table

# sales.xls contains the same cells, written with xlwt.
SHEET = [
    ["Sales by city"],
    [None],
    ["city", "price", "day", "paid"],
    ["Zürich", 1234.5, date(2024, 1, 13), True],
    ["Köln", None, date(2024, 2, 1), False],
    ["Zürich", 2.125, date(2024, 3, 25), True],
    ["Total", 1236.625],
]
REFERENCE_CSV = """city,price,day,paid
Zürich,1234.5,2024-01-13,true
Köln,,2024-02-01,false
Zürich,2.125,2024-03-25,true
"""


def format_ods_cell(value):
    if value is None:
        return "<table:table-cell/>"
    attributes = {
        str: 'office:value-type="string"',
        float: f'office:value-type="float" office:value="{value}"',
        date: f'office:value-type="date" office:date-value="{value}"',
        bool: f'office:value-type="boolean" office:boolean-value="{str(value).lower()}"',
    }[type(value)]
    return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"


def write_ods(path):
    rows = "".join(
        f"<table:table-row>{''.join(map(format_ods_cell, r))}</table:table-row>" for r in SHEET
    )
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Sales">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


@pytest.mark.parametrize("suffix", ["ods", "xls"])
def test_workbook_matches_equivalent_csv(suffix, parse_table, tmp_path):
    path = (
        write_ods(tmp_path / "sales.ods")
        if suffix == "ods"
        else Path(__file__).with_name("sales.xls")
    )
    table, reference = read_table(path, ["paid"]), parse_table(REFERENCE_CSV)
    actual, expected = (
        encode_table(t, fit_encoding(t, np.arange(3), "paid", None)) for t in (table, reference)
    )
    np.testing.assert_array_equal(actual, expected)
    assert read_labels(table, "paid").tolist() == ["true", "false", "true"]
    assert table.notes == (f"{path} (sheet Sales): dropped the last row, which contains totals.",)
