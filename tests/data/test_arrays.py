import gzip
import pickle

import numpy as np
import pytest
from data.writers import (
    encode_cifar,
    encode_idx,
    make_pixels,
    prepare_path,
    write_ctf,
    write_files,
    write_idx,
)

from orchestrator.data.arrays import read_idx
from orchestrator.errors import DataError

IMAGES, LABELS = make_pixels(40), np.arange(40) % 4
VALID_IDX = encode_idx(IMAGES)
INVALID_IDX_CASES = {
    "empty": (b"", "truncated"),
    "truncated": (VALID_IDX[:-1], "truncated"),
    "trailing byte": (VALID_IDX + b"\0", "corrupt"),
    "truncated gzip": (gzip.compress(VALID_IDX)[:-20], "truncated"),
    "wrong gzip checksum": (gzip.compress(VALID_IDX)[:-8] + bytes(8), "corrupt"),
    "html": (b"<html>Not found</html>", "not an IDX file"),
    "oversized": (VALID_IDX[:4] + b"\xff" * 12, "the limit is"),
    "count mismatch": (encode_idx(IMAGES[:39]), "not one label for each image"),
}


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_test_split_is_preserved(tmp_path, suffix):
    write_idx(tmp_path, "train", IMAGES[:30], LABELS[:30], suffix)
    write_idx(tmp_path, "t10k", IMAGES[30:], LABELS[30:], suffix)
    data = prepare_path(tmp_path, "data=idx")
    features, labels = data.load_arrays("test")
    np.testing.assert_array_equal(features[:, 0], IMAGES[30:])
    assert labels.tolist() == LABELS[30:].tolist()
    assert [data.manifest.get_sample_count(split) for split in ("train", "val")] == [27, 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.gz", VALID_IDX), ("a", gzip.compress(VALID_IDX))],
    ids=["plain", "gzip"],
)
def test_read_idx_detects_gzip_by_content(tmp_path, name, content):
    np.testing.assert_array_equal(read_idx(write_files(tmp_path, {name: content}) / name), IMAGES)


@pytest.mark.parametrize("case", INVALID_IDX_CASES)
def test_invalid_idx_error_names_file(tmp_path, case):
    content, message = INVALID_IDX_CASES[case]
    write_idx(tmp_path, "train", IMAGES, LABELS)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(DataError, match=f"train-images-idx3-ubyte .*{message}"):
        prepare_path(tmp_path)


def test_idx_images_without_labels_raise_data_error(tmp_path):
    with pytest.raises(DataError, match="has no matching labels file"):
        prepare_path(write_files(tmp_path, {"train-images-idx3-ubyte": VALID_IDX}))


def test_idx_values_outside_pixel_range_are_unchanged(tmp_path):
    values = (IMAGES / 50 - 2).astype(">f4")
    write_idx(tmp_path, "train", values[:30], LABELS[:30])
    data = prepare_path(write_idx(tmp_path, "test", values[30:], LABELS[30:]))
    assert data.manifest.preprocessing.pixel_max is None
    np.testing.assert_array_equal(data.load_arrays("test")[0][:, 0], values[30:])


def test_cifar_batches_form_train_and_test_splits(tmp_path):
    images, labels = make_pixels(30, (3, 32, 32)), [n % 10 for n in range(30)]
    starts = {"data_batch_1": 0, "data_batch_2": 10, "test_batch": 20}
    files = {
        name: encode_cifar(images[start : start + 10], labels[start : start + 10])
        for name, start in starts.items()
    }
    data = prepare_path(write_files(tmp_path, files), "data=cifar10", "data.val_size=5")
    assert data.manifest.classes[::9] == ("airplane", "truck")
    assert data.manifest.get_sample_count("train") == 15
    np.testing.assert_array_equal(data.load_arrays("test")[0], images[20:])


@pytest.mark.parametrize(
    "content",
    [b"", b"text", pickle.dumps({"data": [1], "labels": [1]}), pickle.dumps(print)],
    ids=["empty", "text", "list", "function"],
)
def test_cifar_reader_rejects_non_array_content(tmp_path, content):
    with pytest.raises(DataError, match="data_batch_1 is not a CIFAR-10 batch"):
        prepare_path(write_files(tmp_path, {"data_batch_1": content}))


def test_fingerprint_is_equal_across_formats(tmp_path):
    rows = np.column_stack([LABELS, IMAGES.reshape(40, -1)])
    header = ",".join(["label", *(f"pixel{n}" for n in range(64))])
    np.savetxt(tmp_path / "with_header.csv", rows, "%d", ",", header=header, comments="")
    np.savetxt(tmp_path / "without_header.csv", rows, "%d", ",")
    paths = [
        write_idx(tmp_path / "idx", "train", IMAGES, LABELS),
        write_ctf(tmp_path / "digits.txt", IMAGES, LABELS),
        tmp_path / "with_header.csv",
        tmp_path / "without_header.csv",
    ]
    assert len({prepare_path(path).manifest.fingerprint for path in paths}) == 1


def test_mnist_has_published_counts_and_moments(shared_data):
    manifest = prepare_path(shared_data / "mnist", "data=mnist").manifest
    assert manifest.class_counts["test"] == (980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009)
    assert [manifest.get_sample_count(split) for split in ("train", "val")] == [55_000, 5_000]
    moments = *manifest.preprocessing.mean, *manifest.preprocessing.std
    assert moments == pytest.approx((0.1307 * 255, 0.3081 * 255), rel=0.005)
