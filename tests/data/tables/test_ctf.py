import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.tables.ctf import read_ctf
from orchestrator.data.tables.files import is_ctf
from orchestrator.errors import DataError

VALID_CTF = "|labels 0 1 |features 0 5 255\n|labels 1 0 |features 7 0 0\n"


@pytest.mark.parametrize(
    "content",
    [
        VALID_CTF,
        VALID_CTF.encode("utf-16"),
        "\ufeff\n" + VALID_CTF.replace("\n", "\r\n\r\n").replace(" ", "\t"),
        "|pixels 0 5 255 |digit 0 1\n|digit 1 0 |pixels 7. 0 .0\n",
        "|a 1:5 2:255 |b 1:1\n|a 0:7 |b 0:1\n",
        "|# a comment\n0 |labels 1 |# a note |features 0 5 255\n1 |labels 0 |features 0:7\n",
    ],
)
def test_ctf_variants_give_equal_samples(write_file, content):
    path = write_file(content, "train.txt")
    features, labels = read_ctf(path)
    assert is_ctf(path)
    np.testing.assert_array_equal(features, np.uint8([[0, 5, 255], [7, 0, 0]]), strict=True)
    assert labels.tolist() == ["1", "0"]


def test_unlabeled_sparse_features_use_feature_count(write_file):
    features, labels = read_ctf(write_file("|features 1:.5\n|features\n"), feature_count=3)
    np.testing.assert_array_equal(features, np.float32([[0, 0.5, 0], [0, 0, 0]]), strict=True)
    assert labels is None


@pytest.mark.parametrize("content", ["", "a,b\n1,2\n", "a|b\n1|2\n", "1|2|3\n", "| a | b |\n"])
def test_is_ctf_rejects_delimited_tables(write_file, content):
    assert not is_ctf(write_file(content, "table.txt"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("|labels 0 1 |features 1 2", "has 2 values. Expected 3"),
        ("|labels 0 1 |features 1 x 2", "'x', not a number"),
        ("|labels 0 1 |features 1 nan 2", "'nan', not a number"),
        ("|labels 0 1 |features 3:1", "index 3. Use 0 to 2"),
        ("|labels 0 1 |features 0:1 2", "'2'. Write index:value"),
        ("|labels 1 1 |features 1 2 3", "not one-hot"),
        ("|features 1 2 3", r"expected \|labels and \|features"),
        ("1,2,3", "expected streams"),
    ],
)
def test_invalid_line_error_has_line_number(write_file, line, message):
    with pytest.raises(DataError, match=f"line 3.*{message}"):
        read_ctf(write_file(VALID_CTF + line))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("|# nothing\n", "is empty"),
        ("|a 0 1 |b 1 0\n", "could be the labels"),
        ("|a 1 |b 1 |c 1\n", "streams a, b, c"),
        ("0 |a 1\n0 |a 2\n", "line 2 continues a sequence"),
        ("|a 999999999:1\n", "over the limit"),
    ],
)
def test_unsupported_file_raises_data_error(write_file, content, message):
    with pytest.raises(DataError, match=message):
        read_ctf(write_file(content))


VALUES = st.just(0.0) | st.floats(allow_nan=False, allow_infinity=False, width=32)


def format_stream(values, is_sparse):
    entries = (f"{i}:{v}" for i, v in enumerate(values) if v) if is_sparse else map(str, values)
    return " ".join(entries)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.tuples(VALUES, VALUES, VALUES), st.integers(0, 3), st.booleans()), min_size=1
    )
)
def test_samples_round_trip(write_file, samples):
    lines = [
        f"|digit {format_stream(np.eye(4)[label], is_sparse)} "
        f"|pixels {format_stream(values, is_sparse)}"
        for values, label, is_sparse in samples
    ]
    features, labels = read_ctf(write_file("\n".join(lines)), feature_count=3)
    assert features.tolist() == [[*values] for values, _, _ in samples]
    assert labels.tolist() == [str(label) for _, label, _ in samples]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"|#: \n01.é\x1c", "|x ", "|y ", "1e99"])).map("".join))
def test_arbitrary_text_gives_finite_samples_or_data_error(write_file, content):
    try:
        features, _ = read_ctf(write_file(content, "any.ctf"))
    except DataError as error:
        is_acceptable = "any.ctf" in str(error)
    else:
        is_acceptable = np.isfinite(features).all()
    assert is_acceptable


def test_title_line_is_reported_as_invalid_ctf(write_file):
    path = write_file("Digits\n\n|digit 0 1 |pixels 1 2\n|digit 1 0 |pixels 3 4\n", "train.txt")
    assert is_ctf(path)
    with pytest.raises(DataError, match="line 1: expected streams"):
        read_ctf(path)
