import numpy as np
import pandas as pd
import pytest

from orchestrator.data.tables.labels import check_target, find_target, read_labels
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.errors import DataError


def read_checked_labels(values):
    table = convert_to_table({"y": values})
    labels = read_labels(table, "y")
    check_target(table, "y", labels)
    return labels


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("a,Has Paid\n1,2\n", " has_paid ", "Has Paid"),
        ("a,Label\n1,2\n", None, "Label"),
        ("x,X\n1,2\n", "X", "X"),
        ("4,2,a\n3,4,b\n", "-1", "2"),
        ("4,2,a\n3,4,b\n", "0", "0"),
    ],
)
def test_find_target_resolves_name_or_index(parse_table, text, target, expected):
    assert find_target(parse_table(text), target) == expected


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("Age,Survived\n1,2\n", "Survivd", "no column 'Survivd'.*Did you mean Survived"),
        ("a,b\n1,2\n", None, "data.target= to one of: a, b"),
        ("label,class\n1,2\n", None, "data.target="),
        ("4,2\n3,4\n", "2", "no header.*from 0 to 1"),
        ("4,2\n3,4\n", None, "no header.*data.target="),
    ],
)
def test_find_target_error_suggests_fix(parse_table, text, target, message):
    table = parse_table(text)
    with pytest.raises(DataError, match=message):
        find_target(table, target)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["1", "1.0", " 1", "1,0", "-0", "10", "NA", ""], ["1", "1", "1", "1", "0", "10", "", ""]),
        (np.array([1.0, np.nan, 0.0]), ["1", "", "0"]),
        (["TRUE", False, "None"], ["true", "false", ""]),
        (pd.Series([True, None], dtype="boolean"), ["true", ""]),
        (["cat", "Cat ", "Cat", "dog"], ["Cat", "Cat", "Cat", "dog"]),
        (["None", "Mild", "NA", "-", "#N/A", None], ["None", "Mild", "NA", "-", "", ""]),
        (["007", "7", "1,000", "1", "2E1"], ["007", "7", "1,000", "1", "2E1"]),
    ],
)
def test_read_labels_canonicalizes_spellings(values, labels):
    assert read_labels(convert_to_table({"y": values}), "y").tolist() == labels


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.arange(400) % 40 / 3, "continuous"),
        ([1.5, 2.25, 7.1, 3.0], "continuous"),
        (np.arange(100) ** 2 // 50, "continuous"),
        ([f"user {n}" for n in range(50)], "identifier"),
    ],
)
def test_check_target_rejects_continuous_and_identifier_columns(values, message):
    with pytest.raises(DataError, match=f"target y .*{message}"):
        read_checked_labels(values)


@pytest.mark.parametrize(
    ("values", "class_count"),
    [(np.arange(500) % 100, 100), (np.arange(50) % 9 / 2, 9), ([0, 1], 2)],
)
def test_check_target_accepts_many_or_fractional_classes(values, class_count):
    assert len(set(read_checked_labels(values))) == class_count
