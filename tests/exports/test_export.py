"""Sample selection, int8 quantization, and the errors of `export`."""

import json
import logging
import os
import shutil
import sys
import warnings

import onnx
import pytest
from data.writers import RecordingReporter
from safetensors.torch import save_file
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.errors import BundleError, ConfigError, DataError, ExportError, InputError
from orchestrator.exports.backend import count_quantization_sensitive_layers
from orchestrator.exports.destination import ExportDestination
from orchestrator.exports.exporter import check_quantization_loss
from orchestrator.exports.result import ExportMetrics, QuantizationReport, SampleSource

UNEXPORTABLE_NETWORK_SOURCE = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, defect):
        super().__init__(64, 10)
        self.defect = defect

    def forward(self, images):
        logits = super().forward(images.flatten(1))
        if self.defect == "data_dependent_branch":
            return logits if logits.sum() > 0 else -logits
        return logits - logits.mean(0)
"""


def copy_bundle(trained, directory, mutate_metadata):
    path = shutil.copytree(trained.bundle, directory / "bundle") / "bundle.json"
    metadata = json.loads(path.read_text())
    mutate_metadata(metadata)
    path.write_text(json.dumps(metadata))
    return path.parent


def copy_bundle_without_data(trained, directory):
    path = str(directory / "deleted")
    return copy_bundle(
        trained, directory, lambda metadata: metadata["data_settings"].update(path=path)
    )


def check_int8_metrics(accuracy, agreement, sample_count=1000, size_bytes=25):
    """Check int8 metrics against a float32 file of 100 bytes with 90% accuracy."""
    float32 = ExportMetrics(100, 1, 0, 1, 0.9)
    int8 = ExportMetrics(size_bytes, 1, 0.5, agreement, accuracy)
    report = QuantizationReport(SampleSource("", 1, True), float32, accuracy - 0.9)
    return check_quantization_loss(int8, report, sample_count)


def test_int8_is_smaller_and_evaluated_on_held_out_samples(digit_model):
    quantized, float32 = digit_model.get_export(int8=True), digit_model.get_export()
    assert quantized.int8.calibrated_on == SampleSource("the training split of digits", 128, True)
    assert quantized.checked_on == float32.checked_on
    assert quantized.int8.float32.size_bytes == float32.size_bytes > 2 * quantized.size_bytes
    assert quantized.int8.accuracy_change == quantized.accuracy - float32.accuracy
    assert quantized.agreement > 0.95
    model = onnx.load(quantized.path)
    assert onnx.TensorProto.INT8 in {weights.data_type for weights in model.graph.initializer}
    assert model.metadata_props == onnx.load(float32.path).metadata_props


def test_export_restores_process_state(digit_model, run_export, monkeypatch):
    def get_state():
        network_module = sys.modules[type(digit_model.model.network).__module__]
        return (
            os.environ.get("ORT_DISABLE_TELEMETRY"),
            (logging.root.level, logging.root.handlers[:], logging.root.manager.disable),
            warnings.filters[:],
            hasattr(network_module, "len"),
        )

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "true")  # The export sets "1".
    expected = get_state()
    run_export(digit_model.bundle, int8=True)
    assert get_state() == expected


@pytest.mark.parametrize("fixture_name", ["image_model", "table_model"])
def test_export_without_data_uses_synthetic_samples(fixture_name, request, run_export, tmp_path):
    bundle = copy_bundle_without_data(request.getfixturevalue(fixture_name), tmp_path)
    export = run_export(bundle, reporter=(reporter := RecordingReporter()))
    assert (export.checked_on.real, export.accuracy, export.agreement) == (False, None, 1)
    assert "data.path=PATH" in reporter.notes[0]
    assert "synthetic samples" in reporter.notes[0]
    with pytest.raises(DataError, match="int8 needs real samples"):
        run_export(bundle, int8=True)


def test_cli_splits_single_table_for_int8(table_model, customers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = customers.assign(linear=customers["linear"].map({0: "no", 1: "yes"}))
    rows.loc[:38, "churn"] = None
    rows.to_csv("new.csv", index=False, sep=";")
    bundle = copy_bundle_without_data(table_model, tmp_path)
    arguments = ["export", str(bundle), "data.path=new.csv", "--int8"]
    lines = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()
    assert lines[0] == f"Wrote {tmp_path / 'model.int8.onnx'}"
    assert lines[1].endswith(f"on 101 samples of {tmp_path / 'new.csv'}")
    assert lines[2] == f"Calibrated on 100 samples of {tmp_path / 'new.csv'}"
    assert [line.split()[0] for line in lines[-3:]] == ["float32", "int8", "change"]


def test_int8_uses_splits_of_data_path_and_caps_sample_count(image_model, run_export, monkeypatch):
    monkeypatch.setattr("orchestrator.exports.samples._MAX_FEATURE_VALUES", 30 * 3 * 8 * 8)
    directory = image_model.data_path
    export = run_export(image_model.bundle, f"data.path={directory}", int8=True)
    assert export.checked_on == SampleSource(str(directory / "test"), 8, True)
    assert export.int8.calibrated_on == SampleSource(str(directory / "train"), 30, True)


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("data_dependent_branch", "(?s)Converting to onnx failed.*branch"),
        ("batch_dependent_output", "differ from predict's"),
    ],
)
def test_failed_export_keeps_existing_file(
    defect, message, project, train_model, run_export, capfd
):
    (project / "defective.py").write_text(UNEXPORTABLE_NETWORK_SOURCE)
    settings = "experiment=digits model._target_=defective.Net data.test_size=0 data.train_limit=32"
    trained = train_model(*settings.split(), f"model.defect={defect}")
    (out := project / "out" / "good.onnx").parent.mkdir()
    out.write_text("good")
    with pytest.raises(BundleError, match="--trust"):
        run_export(trained.bundle, out=out)
    capfd.readouterr()
    with pytest.raises(ExportError, match=message):
        run_export(trained.bundle, out=out, trust=True)
    assert capfd.readouterr() == ("", "")
    assert {file.name: file.read_text() for file in out.parent.iterdir()} == {"good.onnx": "good"}


def test_quantization_check_warns_on_moderate_loss_and_raises_on_large_loss():
    assert check_int8_metrics(0.895, 0.99) == []
    assert "from 90.00% to 87.00%" in check_int8_metrics(0.87, 0.95)[0]
    assert "from 90.00% to 70.00%" in check_int8_metrics(0.7, 0.8, sample_count=10)[0]
    assert "class of 15.0%" in check_int8_metrics(0.9, 0.85)[0]
    assert check_int8_metrics(0.9, 1, size_bytes=100) == ["int8 does not make this model smaller."]
    for accuracy, agreement in ((0.8, 0.9), (0.9, 0.7)):
        with pytest.raises(ExportError, match="without --int8"):
            check_int8_metrics(accuracy, agreement)


def test_leading_layers_stay_float32_only_in_deep_depthwise_network():
    assert count_quantization_sensitive_layers([0, 1, 32, 1, 96, 1, 144, 1, 144, 0]) == 7
    assert count_quantization_sensitive_layers([0, 1, 32, 1, 0]) == 0
    assert count_quantization_sensitive_layers([1] * 9) == 0


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"format": "onxx"}, "Did you mean onnx"),
        ([], {"format": "onnx", "out": "a.pte"}, "is for executorch"),
        ([], {"out": "."}, "is a directory"),
        ([], {"out": f"{__file__}/a.onnx"}, "not a writable directory"),
        ([], {"out": "s3://bucket/a.onnx"}, "not a local path"),
        (["optim.lr=1"], {}, r"Cannot override optim\.lr"),
        (["data.path=absent"], {}, "does not exist"),
    ],
)
def test_export_rejects_invalid_options(digit_model, run_export, overrides, options, message):
    with pytest.raises(InputError, match=message):
        run_export(digit_model.bundle, *overrides, **options)


def test_export_rejects_bundle_without_preprocessing(digit_model, run_export, tmp_path):
    def remove_preprocessing(metadata):
        metadata.update(preprocessing=None, model={"_target_": "torch.nn.Identity"})

    bundle = copy_bundle(digit_model, tmp_path, remove_preprocessing)
    save_file({}, bundle / "weights.safetensors")
    with pytest.raises(BundleError, match="your own loaders"):
        run_export(bundle)


def test_missing_executorch_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(InputError, match=r"pip install '\.\[executorch\]'"):
        ExportDestination.from_options(None, "phone.pte", int8=False)


def test_export_never_overwrites_file_with_other_extension(run_export, tmp_path):
    (tmp_path / "data.csv").write_text("unchanged")
    for name, format in (("data.csv", "onnx"), ("model.tflite", None)):
        with pytest.raises(ConfigError, match=r"Use \.onnx or \.pte"):
            run_export(tmp_path, out=tmp_path / name, format=format)
    assert (tmp_path / "data.csv").read_text() == "unchanged"
