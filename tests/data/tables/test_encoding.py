import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.tables.encoding import align_columns, encode_table, fit_encoding
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.data.tables.schema import TableEncoding
from orchestrator.errors import DataError

INDICES = np.arange(60)
CUSTOMERS = pd.DataFrame(
    {
        "CustomerId": INDICES * 977,
        "row": INDICES + 1,
        "code": [f"K-{n}" for n in INDICES],
        "comment": [f"rang us about order {n}" for n in INDICES],
        "country": "CH",
        "notes": None,
        "fare": np.where(INDICES % 5, (INDICES * 0.375 + 1).round(3), np.nan),
        "plan": np.array(["basic", "plus", "3"])[INDICES % 3],
        "joined": (pd.Timestamp("2024-01-02") + pd.to_timedelta(INDICES * 3, "D")).strftime(
            "%d/%m/%Y"
        ),
        "y": INDICES % 2,
    }
)


def fit_table(data, columns=None, rows=None):
    table = convert_to_table(data) if isinstance(data, dict | pd.DataFrame) else data
    return fit_encoding(table, np.arange(len(table)) if rows is None else rows, "y", columns)


def fit_single_column(values, **options):
    return fit_table({"x": values, "y": [0] * len(values)}, **options)


def encode_data(encoding, data):
    return encode_table(convert_to_table(data), encoding)


def test_columns_are_typed_or_dropped_with_reason():
    encoding = fit_table(CUSTOMERS)
    assert encoding.describe_columns() == [
        ("fare", "number, 20% missing"),
        ("plan", "category, 3 values"),
        ("joined", "date"),
    ]
    assert {column.name: column.reason for column in encoding.dropped_columns} == {
        **dict.fromkeys(["CustomerId", "row", "code"], "identifier"),
        **{"comment": "free text", "country": "constant", "notes": "empty"},
    }
    assert TableEncoding.model_validate_json(encoding.model_dump_json()) == encoding
    assert encode_data(encoding, CUSTOMERS).shape == (60, encoding.width) == (60, 10)


def test_serialized_encoding_keeps_stored_keys():
    stored = fit_table(CUSTOMERS).model_dump()
    assert list(stored) == ["target", "layout", "separator", "columns", "pixels", "left_out"]
    assert all("missing_share" in column for column in stored["columns"])
    assert list(stored["columns"][0]["scale"]) == ["mean", "deviation"]


def test_encoding_is_fitted_on_training_rows_only():
    data = {"n": [1, 3, None, 100], "c": ["a", "b", "a", "new"], "y": [0, 1, 0, 1]}
    encoded = encode_data(fit_table(data, rows=np.arange(3)), data)
    assert encoded.dtype == np.float32
    assert encoded.tolist() == [[-1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [98, 0, 0, 0]]


def test_requested_columns_are_never_dropped():
    encoding = fit_table(CUSTOMERS, columns=["ROW", "code", "country", "notes"])
    assert (encoding.required_columns, encoding.dropped_columns) == (
        ("row", "code", "country", "notes"),
        (),
    )
    assert np.isfinite(encode_data(encoding, CUSTOMERS)).all()


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (CUSTOMERS, ["fair"], "Did you mean fare"),
        (CUSTOMERS, ["y"], "is the target"),
        (CUSTOMERS[["code", "y"]], None, r"no feature column.*code \(identifier\)"),
    ],
)
def test_unusable_features_raise_data_error(data, columns, message):
    with pytest.raises(DataError, match=message):
        fit_table(data, columns)


@pytest.mark.parametrize(
    ("values", "description"),
    [
        (["0", "1", "2", "3+"] * 5, "category, 4 values"),
        ([f"{n % 25} kg" for n in INDICES], "number in kg"),
        (["1.2.3", "1.2.10"] * 5, "category, 2 values"),
        (["2024-01-01 10:00", "2024-01-02"], "date and time"),
        (INDICES * 37, "number"),
    ],
)
def test_column_type_is_inferred(values, description):
    assert fit_single_column(values).describe_columns() == [("x", description)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "about 3", "4"], "row 3, column x: 'about 3' is not a number"),
        ([*INDICES * 7, *["refused"] * 9], "row 61, column x: 'refused' is not a number.* 9 such"),
        ([*CUSTOMERS.joined, "soon"], "row 61, column x: 'soon' is not a date"),
    ],
)
def test_invalid_cell_error_names_row_and_column(values, message):
    encoding = fit_single_column(values)
    with pytest.raises(DataError, match=message):
        encode_data(encoding, {"x": values})


@pytest.mark.parametrize("row", [0, 1, 2, 5, 11])
def test_single_row_matches_its_encoding_in_table(parse_table, row):
    table = parse_table(CUSTOMERS.to_csv(index=False))
    encoding = fit_table(table)
    single_row = CUSTOMERS.iloc[[row], ::-1].drop(columns=["y", "code"]).assign(extra="?")
    for other in (
        convert_to_table(single_row),
        convert_to_table(single_row.iloc[0].to_dict()),
        convert_to_table(
            single_row.assign(joined=pd.to_datetime(single_row.joined, dayfirst=True))
        ),
        parse_table(single_row.to_csv(index=False)),
        parse_table(single_row.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")),
    ):
        np.testing.assert_array_equal(
            encode_table(other, encoding), encode_table(table, encoding)[[row]]
        )


def test_training_decimal_mark_resolves_thousands_separator(parse_table):
    encoding = fit_table(parse_table("x;y\n0,5;a\n2.000,5;b\n"))
    assert encode_table(parse_table("x;z\n1.000;a\n"), encoding) == encode_data(
        encoding, {"x": 1000}
    )


def test_missing_column_error_names_column():
    with pytest.raises(DataError, match=r"missing the column fare.*other columns are: price"):
        encode_data(fit_table(CUSTOMERS), CUSTOMERS.rename(columns={"fare": "price"}))


def test_training_column_in_other_case_does_not_substitute():
    with pytest.raises(DataError, match="missing the column X"):
        encode_data(fit_table({"x": [1, 2], "X": [3, 5], "y": [0, 1]}), {"x": 1})


def test_headerless_table_is_matched_by_position(parse_table):
    encoding = fit_table(parse_table("y,a,b\n0,1,10\n1,3,30\n"))
    for text, has_target in (("1,3,10\n", True), ("3,10\n", False)):
        assert encode_table(parse_table(text), encoding).tolist() == [[1, -1]]
        assert ("y" in align_columns(parse_table(text), encoding).names) is has_target
    with pytest.raises(DataError, match="no header and 4 columns"):
        encode_table(parse_table("1,2,3,4\n"), encoding)


def test_wide_categories_switch_to_distinct_binary_codes():
    values = [f"v{n % 120}" for n in range(360)]
    data = {f"c{i}": values for i in range(25)} | {"y": values}
    encoding = fit_table(data)
    assert encoding.describe_columns()[0] == ("c0", "category, 100 values and 20 rarer ones as one")
    assert encoding.width <= 2000
    first = encode_data(encoding, data)[:, : encoding.columns[0].width]
    assert (first.shape[1], len(np.unique(first, axis=0))) == (7, 101)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=6), st.floats())
def test_encoded_features_are_finite(training, new_value):
    encoding = fit_single_column(np.array(training), columns=["x"])
    assert np.isfinite(encode_data(encoding, {"x": np.array([*training, new_value])})).all()


BOOLEAN_PAIRS = [[True, False], ["Yes", "no"], ["Y", "N"], ["t", "f"], [1, 0], ["1.0", "0.0"]]


@pytest.mark.parametrize("training_values", BOOLEAN_PAIRS)
@pytest.mark.parametrize("new_values", BOOLEAN_PAIRS)
def test_boolean_literals_are_interchangeable_at_prediction(training_values, new_values):
    encoding = fit_single_column([*training_values, training_values[0], None])
    expected = encode_data(encoding, {"x": training_values})
    assert expected[0].tolist() != expected[1].tolist()
    np.testing.assert_array_equal(encode_data(encoding, {"x": new_values}), expected)


def test_boolean_literals_do_not_apply_to_other_columns():
    assert encode_data(fit_single_column(["m", "f"]), {"x": ["0", "no"]}).tolist() == [
        [0, 0],
        [0, 0],
    ]
    with pytest.raises(DataError, match="'yes' is not a number"):
        encode_data(fit_single_column([0, 1, 2]), {"x": ["yes"]})


def test_high_cardinality_column_is_not_reported_as_identifier():
    data = {"cabin": [f"C{n % 40}" for n in INDICES], "age": INDICES % 7, "y": INDICES % 2}
    (cabin,) = fit_table(data).dropped_columns
    assert cabin.reason == "too many different values (40 in 60 cells)"


def test_percent_column_is_flagged_and_scaled(parse_table):
    percent, plain = fit_table(parse_table("y,a,b\n0,10%,0.1\n1,30%,0.3\n")).columns
    assert (percent.is_percent, plain.is_percent, percent.scale) == (True, False, plain.scale)
