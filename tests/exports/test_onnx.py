"""ONNX exports, run in ONNX Runtime and compared with `predict`."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from data.writers import make_pixels, write_ctf
from PIL import Image

import orchestrator


def run_onnx(export, **inputs):
    return onnxruntime.InferenceSession(export.path).run(None, inputs)[0]


def test_export_takes_pixels_up_to_255_at_any_batch_size(digit_model):
    images = np.float32(make_pixels(7))[:, None]
    for batch in (images[:1], images):
        expected = digit_model.predict_array(batch * 16 / 255)
        assert run_onnx(digit_model.get_export(), pixels=batch) == pytest.approx(expected, abs=1e-5)


def test_export_metrics_are_measured_on_test_split(digit_model):
    export = digit_model.get_export()
    evaluation = orchestrator.evaluate(digit_model.bundle, quiet=True)
    assert vars(export.checked_on) == {
        "description": "the test split of digits",
        "count": evaluation.total,
        "real": True,
    }
    assert (export.accuracy, export.agreement) == (evaluation.accuracy, 1)
    assert export.size_bytes == export.path.stat().st_size


def test_export_is_single_file_without_local_paths(image_model):
    path = image_model.get_export().path
    assert [file.name for file in path.parent.glob("*onnx*")] == ["model.onnx"]
    for private_text in (sys.prefix, str(image_model.data_path), ".py"):
        assert private_text.encode() not in path.read_bytes()
    graph = onnx.load(path).graph
    assert [value.name for value in graph.output] == ["probabilities"]
    assert onnx.helper.printable_type(graph.input[0].type) == "FLOAT, batchx3x8x8"


def test_docs_image_example_matches_predict(image_model, run_docs_example):
    image_path = image_model.get_export().path.with_name("cat.jpg")
    Image.fromarray(make_pixels(1, (12, 30, 3))[0]).save(image_path)
    example = run_docs_example("Images", image_path.parent)
    assert example.probabilities == pytest.approx(image_model.predict_array(image_path), abs=1e-5)
    assert json.loads(example.metadata["classes"]) == ["[b]🐕", "chat noir"]
    assert example.metadata["resize"] == "crop"


def test_docs_table_example_matches_predict(table_model, customers, run_docs_example):
    columns = {column.name: column for column in table_model.model.preprocessing.table.columns}
    assert (columns["town"].binary, columns["plan"].binary) == (True, False)
    rows = customers.copy()
    rows.loc[:5, "plan"] = [" BASIC ", "GRÖSSE  m", "N/A", "1.0", "unseen", None]
    rows.loc[:2, "town"] = ["Town 11", "nowhere", None]
    rows.loc[:2, "spend"] = [1e300, -1e9, np.inf]
    rows.loc[3, ["serial", "seen"]] = None  # Neither column had a missing value in training.
    rows["member"] = np.where(rows["member"], "Yes", "n")
    path = table_model.get_export().path.with_name("rows.csv")
    rows.to_csv(path, index=False)
    example = run_docs_example("Tables", path.parent)
    assert list(example.inputs) == list(customers.columns[:-1])
    assert example.probabilities == pytest.approx(table_model.predict_array(path), abs=1e-5)


def test_docs_table_example_matches_predict_on_titanic(shared_data, train_model, run_docs_example):
    path = shared_data / "titanic.csv"
    trained = train_model(f"data.path={path}", "data.target=Survived", "model.hidden=[8]")
    directory = trained.get_export().path.parent
    (directory / "rows.csv").symlink_to(path)
    example = run_docs_example("Tables", directory)
    expected = trained.predict_array(pd.read_csv(path))
    assert example.probabilities == pytest.approx(expected, abs=1e-5)


def test_mobilenet_on_upscaled_unit_range_grayscale_matches_predict(train_model, tmp_path):
    path = write_ctf(tmp_path / "digits.txt", make_pixels(40) / 255, np.arange(40) % 3)
    trained = train_model(f"data.path={path}", "model=mobilenet_v1", "train.epochs=1")
    images = np.float32(make_pixels(3, seed=1))[:, None]
    expected = trained.predict_array(images / 255)
    assert run_onnx(trained.get_export(), pixels=images) == pytest.approx(expected, abs=1e-4)


def test_user_network_may_print_and_call_len_on_batch(project, train_model, tmp_path, capsys):
    values = np.random.default_rng(0).normal(50, 9, (40, 5)).astype(np.float32)
    path = write_ctf(tmp_path / "values.txt", values, np.arange(40) % 3)
    trained = train_model(f"data.path={path}", "model._target_=nets.Net", "data.test_size=0")
    (project / "parts" / "activation.py").unlink()  # The export must use the bundle's snapshot.
    capsys.readouterr()
    export = trained.get_export()
    assert capsys.readouterr() == ("", "")
    assert export.checked_on.description == "the validation split of values"
    expected = trained.predict_array(values)
    assert run_onnx(export, features=values) == pytest.approx(expected, abs=1e-5)
