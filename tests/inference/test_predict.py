"""`predict` must preprocess each input type as training did."""

import io
import os

import numpy as np
import pandas as pd
import pytest
import torch
from data.writers import RecordingReporter, encode_image, make_pixels, write_ctf, write_files
from PIL import ExifTags, Image

from orchestrator.data.batches import Normalizer
from orchestrator.errors import DataError
from orchestrator.inference.model import Model
from support.commands import run_cli, run_cli_json

IMAGES = make_pixels(5, seed=2)
IMAGES_BY_FORM = {
    "uint8": IMAGES,
    "channels first": IMAGES[:, None],
    "channels last": IMAGES[..., None],
    "flat": IMAGES.reshape(5, -1),
    "0 to 1": IMAGES / 255,
    "lists": IMAGES.tolist(),
    "negative strides": IMAGES[::-1].copy()[::-1],
    "tensor": torch.tensor(IMAGES / 255, requires_grad=True),
    "tensors": list(torch.tensor(IMAGES, dtype=torch.bfloat16)),
    "Pillow": [Image.fromarray(image) for image in IMAGES],
}
TRUNCATED_IMAGE = Image.open(io.BytesIO(encode_image("red", image_format="BMP")[:-9]))


def predict_array(trained, inputs):
    predictions = trained.model.predict(inputs)
    return np.array([[*prediction.probabilities.values()] for prediction in predictions])


def compute_expected(trained, features):
    """Return the probabilities that training computes for `features` in the cache's format."""
    device = next(trained.model.network.parameters()).device
    batch = Normalizer(trained.data.manifest.preprocessing, device)(torch.tensor(features))
    return trained.model.network(batch).softmax(1).detach().cpu().numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=False)
    assert len(actual) == len(expected)


@pytest.mark.parametrize("form", IMAGES_BY_FORM)
def test_array_forms_match_training_batched_and_unbatched(idx_model, ctf_model, form):
    images = IMAGES_BY_FORM[form]
    for trained, pixel_max in ((idx_model, 255), (ctf_model, 1)):
        expected = compute_expected(trained, IMAGES[:, None] / 255 * pixel_max)
        assert_close(predict_array(trained, images), expected)
        assert_close(predict_array(trained, iter(images)), expected)
        assert_close(predict_array(trained, images[0]), expected[:1])
        assert_close(predict_array(trained, images[:1]), expected[:1])
        assert trained.model.predict(images[:0]) == []


def test_pixel_scale_is_detected_per_sample(idx_model, ctf_model):
    mask = IMAGES[2] > 127
    batch = np.stack([IMAGES[0], IMAGES[1] / 255, mask, 0 * mask, mask * 1.0000002])
    unit_scaled = np.stack([IMAGES[0] / 255, IMAGES[1] / 255, mask, 0 * mask, mask])[:, None]
    for trained, pixel_max in ((idx_model, 255), (ctf_model, 1)):
        expected = compute_expected(trained, unit_scaled * pixel_max)
        assert_close(predict_array(trained, batch), expected)
        assert_close(np.concatenate([predict_array(trained, sample) for sample in batch]), expected)


@pytest.mark.parametrize("lowest_peak", [1, 0.5])
def test_dark_samples_are_not_rescaled_if_training_had_them(train_model, tmp_path, lowest_peak):
    counts = (make_pixels(40) > 200) * np.resize([lowest_peak, 5, 9], 40)[:, None, None]
    trained = train_model(write_ctf(tmp_path / "counts.ctf", counts, np.arange(40) % 2))
    expected = compute_expected(trained, counts[:, None])
    assert_close(predict_array(trained, trained.data_path), expected)


def test_csv_ctf_and_png_files_match_array(idx_model, tmp_path):
    frame = pd.DataFrame(IMAGES.reshape(5, -1)).add_prefix("pixel")
    frame.to_csv(tmp_path / "named.csv", index=False)
    frame.to_csv(tmp_path / "headerless.csv", index=False, header=False)
    write_ctf(tmp_path / "cntk.txt", IMAGES / 255, [0] * 5)
    (tmp_path / "images").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / "images" / f"{index}.png")
    expected = np.tile(predict_array(idx_model, IMAGES), (4, 1))
    assert_close(predict_array(idx_model, sorted(tmp_path.iterdir())), expected)


def test_image_files_are_decoded_as_in_training(image_model):
    expected = compute_expected(image_model, image_model.data.load_arrays("test")[0])
    directory = image_model.data_path / "test"
    files = sorted(directory.rglob("*.png"))
    path_series = pd.Series(map(str, files), index=range(5, 11))
    assert_close(predict_array(image_model, directory), expected)
    assert_close(predict_array(image_model, path_series), expected)
    assert_close(np.concatenate([predict_array(image_model, file) for file in files]), expected)


def test_prediction_is_independent_of_image_encoding(image_model, tmp_path):
    upright, exif = Image.fromarray(make_pixels(1, (20, 12))[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    upright.convert("P").save(tmp_path / "palette.gif")
    upright.convert("RGBA").save(tmp_path / "no suffix", "PNG")
    Image.fromarray(np.asarray(upright, np.uint16) * 257).save(tmp_path / "16-bit.PNG")
    expected = np.tile(predict_array(image_model, upright), (4, 1))
    assert_close(predict_array(image_model, tmp_path), expected)
    assert_close(predict_array(image_model, tmp_path.iterdir()), expected)


def test_rows_are_encoded_as_in_training(table_model, customers):
    actual = predict_array(table_model, customers)
    for expected_row in compute_expected(table_model, table_model.data.load_arrays("test")[0]):
        assert np.abs(actual - expected_row).max(1).min() < 1e-6


def test_table_forms_match_batched_and_unbatched(table_model, customers, tmp_path):
    expected = predict_array(table_model, table_model.data_path)
    frame = customers.iloc[:, -2::-1].assign(extra="x", member=customers["member"].astype(int))
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx")
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    rows = [row for _, row in frame.iterrows()]
    positional = customers[["spend", "plan", "joined", "member"]].to_numpy()
    for inputs in (*tmp_path.iterdir(), frame, frame.to_dict("list"), rows, positional):
        assert_close(predict_array(table_model, inputs), expected)
    for index in (0, 1, 9):
        one_row = slice(index, index + 1)
        for inputs in (rows[index], dict(rows[index]), frame[one_row], list(positional[index])):
            assert_close(predict_array(table_model, inputs), expected[one_row])


def test_predict_reports_dropped_totals_row(table_model, tmp_path):
    path, reporter = tmp_path / "t.csv", RecordingReporter()
    path.write_text(table_model.data_path.read_text() + "Total,1,,,,\n")
    predictions = Model(table_model.bundle, reporter=reporter).predict(path)
    assert predictions[-1].input == f"{path}:60"
    assert reporter.notes == [f"{path}: dropped the last row, which contains totals."]


@pytest.mark.parametrize(
    ("fixture_name", "inputs", "message"),
    [
        ("idx_model", np.zeros((2, 9, 9)), r"shape \(9, 9\)"),
        ("idx_model", IMAGES - 128.0, "raw pixels"),
        ("ctf_model", IMAGES / 200, "raw pixels"),
        ("idx_model", IMAGES * np.nan, "not finite"),
        ("idx_model", None, "Cannot predict"),
        ("idx_model", "", "An empty path"),
        ("idx_model", {"a": 1}, "not a table of pixels"),
        ("image_model", TRUNCATED_IMAGE, "Cannot decode image 0"),
        ("table_model", Image.new("L", (8, 8)), "not trained on images"),
        ("table_model", {"spend": 1, "member": True}, "missing the columns plan, joined"),
        ("table_model", [[1, 2]], "2 columns"),
    ],
)
def test_predict_rejects_invalid_input(request, fixture_name, inputs, message):
    with pytest.raises(DataError, match=message):
        request.getfixturevalue(fixture_name).model.predict(inputs)


def test_cli_prints_json_in_input_order(image_model):
    directory = image_model.data_path / "test"
    predictions = run_cli_json("predict", image_model.bundle, "./dog/1.png", "cat/", cwd=directory)
    names = ["./dog/1.png", "cat/0.png", "cat/1.png", "cat/2.png"]
    assert [prediction["input"] for prediction in predictions] == names
    expected_rows = predict_array(image_model, [directory / name for name in names])
    for prediction, expected in zip(predictions, expected_rows, strict=True):
        assert list(prediction) == ["input", "label", "probabilities"]
        assert prediction["label"] == ("cat", "dog")[expected.argmax()]
        assert prediction["probabilities"] == pytest.approx(
            {"cat": expected[0], "dog": expected[1]}, abs=1e-5
        )


def test_cli_escapes_unprintable_file_name(image_model, tmp_path):
    try:
        write_files(tmp_path, {os.fsdecode(b"[red]\x1b\xe9.png"): encode_image("red")})
    except OSError:
        pytest.skip("this file system allows only UTF-8 names")
    (prediction,) = image_model.model.predict(tmp_path)
    percentage = f"{prediction.probabilities[prediction.label]:.1%}"
    stdout = run_cli("predict", image_model.bundle, ".", cwd=tmp_path).stdout
    assert stdout.split() == ["./[red]??.png", prediction.label, percentage]


def test_cli_exits_without_traceback_on_corrupt_image(image_model, tmp_path):
    write_files(tmp_path, {"bad.png": b"", "good.png": encode_image("red")})
    process = run_cli("predict", image_model.bundle, tmp_path, "--json", status=2)
    assert process.stdout == ""
    assert process.stderr.endswith("bad.png: empty file\n")
    assert "Traceback" not in process.stderr


def test_predict_warns_if_most_categories_are_unseen(table_model, customers, capsys):
    table_model.model.predict(customers)
    assert not capsys.readouterr().err
    table_model.model.predict(customers.assign(plan=customers.plan.str[0]))
    expected = "plan: 60 of 60 values are not among the training categories (basic, plus, pro)."
    assert expected in capsys.readouterr().err
