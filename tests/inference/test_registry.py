"""Bundles as MLflow models, the model registry, and CSV output."""

import contextlib
import csv
import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from data.writers import make_pixels

import orchestrator
from orchestrator.inference.results import Prediction, format_predictions_csv
from orchestrator.tracking.mlflow.store import TrackingStore
from support.commands import find_free_port, wait_until
from support.stores import open_mlflow_client


def predict_array(trained, inputs):
    predictions = trained.model.predict(inputs)
    return np.array([[*prediction.probabilities.values()] for prediction in predictions])


def test_register_moves_alias_and_keeps_earlier_version(idx_model, table_model, tmp_path):
    bundle_copy = shutil.copytree(idx_model.bundle, tmp_path / "copy")
    first = orchestrator.register(bundle_copy, "my.model@champion")
    shutil.rmtree(bundle_copy)
    assert (first.uri, first.version) == ("models:/my.model@champion", 1)
    assert orchestrator.load(first).classes == idx_model.model.classes
    assert orchestrator.register(table_model.bundle, "my.model@champion").version == 2
    for uri in ("models:/my.model@champion", "models:/my.model/latest", "models:/my.model/2"):
        assert orchestrator.load(uri).classes == ("no", "yes")
    assert orchestrator.evaluate("models:/my.model/1", quiet=True).total == 50
    assert not Path("mlflow.db").exists()

    for uri, message in {
        "models:/my.modle@champion": "Did you mean my.model?",
        "models:/my.model@best": "has the aliases champion",
        "models:/my.model/3": "There is no",
        "models:/my.model": "Write models:/NAME@ALIAS",
    }.items():
        with pytest.raises(orchestrator.InputError, match=message):
            orchestrator.load(uri)


@pytest.mark.parametrize("name", ["a/b", "a@latest", "a@v2", "a@", "", "a@b@c", "it's"])
def test_register_rejects_name_that_is_invalid_in_uri(idx_model, name):
    with pytest.raises(orchestrator.InputError, match="NAME@ALIAS"):
        orchestrator.register(idx_model.bundle, name)


def test_pyfunc_loads_bundle_and_accepts_raw_inputs(idx_model, table_model, customers):
    import mlflow.pyfunc

    images, model = make_pixels(3, (1, 8, 8)), mlflow.pyfunc.load_model(str(idx_model.bundle))
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 1, 8, 8)
    output = model.predict(images.astype(np.float32))
    assert list(output) == model.metadata.signature.outputs.input_names()
    assert np.allclose(output.iloc[:, 1:], predict_array(idx_model, images))

    model, rows = mlflow.pyfunc.load_model(str(table_model.bundle)), customers[5:20]
    output = model.predict(rows)
    assert list(output.index) == list(rows.index)
    assert np.allclose(output.iloc[:, 1:], predict_array(table_model, rows))
    with pytest.raises(orchestrator.InputError, match="No input column is in the model's"):
        model.predict([str(table_model.data_path)])


def test_mlflow_serves_registered_model(table_model, customers, monkeypatch, tmp_path):
    registered, port = orchestrator.register(table_model.bundle, "churn@live"), find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", TrackingStore.from_uri(None).uri)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = ["mlflow", "models", "serve", "-m", registered.uri, "--env-manager", "local"]

    def try_request():
        assert server.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            url, body = f"http://127.0.0.1:{port}/invocations", table_model.data_path.read_text()
            return requests.post(url, body, headers={"Content-Type": "text/csv"}).json()

    with psutil.Popen([*command, "--port", str(port)], cwd=tmp_path) as server:
        try:
            actual = [row["probability_yes"] for row in wait_until(try_request)["predictions"]]
        finally:
            for process in [*server.children(recursive=True), server]:
                process.kill()
    assert np.allclose(actual, predict_array(table_model, customers)[:, 1])


def test_registered_model_includes_wheel_and_pinned_requirements(idx_model, tmp_path):
    directory = orchestrator.load(orchestrator.register(idx_model.bundle, "portable")).folder
    *pins, wheel_name = (directory / "requirements.txt").read_text().split()
    assert "torch" in {pin.partition("==")[0] for pin in pins}
    assert not any(pin.startswith("orchestrator") for pin in pins)
    zipfile.ZipFile(directory / wheel_name).extractall(tmp_path)
    script = "import orchestrator.spec; print(orchestrator.spec.__file__)"
    module_path = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert str(tmp_path) in module_path
    assert open_mlflow_client().get_model_version("portable", "1").status == "READY"


def test_csv_escapes_formulas_but_not_negative_numbers():
    predictions = [Prediction('=HYPERLINK("x"),\n', "-1", {"-1": 0.75, "@a": 0.25})]
    assert list(csv.reader(io.StringIO(format_predictions_csv(predictions, ["-1", "@a"])))) == [
        ["input", "label", "probability_-1", "probability_@a"],
        ['\'=HYPERLINK("x"),\n', "-1", "0.75", "0.25"],
    ]
