"""Small trained models with cached exports, and a runner for the examples in docs/export.md."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from data.writers import RecordingReporter, make_image_files, write_files

import orchestrator
from orchestrator.commands.export import export_model
from orchestrator.commands.invocation import Invocation
from support.fitting import run_fit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The tests import onnxruntime directly.
DOCS_PAGE = Path(__file__).parents[2] / "docs" / "export.md"


@dataclass
class TrainedModel:
    bundle: Path
    model: orchestrator.Model
    run_export: object
    data_path: Path | None = None
    exports_by_options: dict = field(default_factory=dict)

    def get_export(self, **options):
        """Export the model with `options`, or return the cached result."""
        key = frozenset(options.items())
        if key not in self.exports_by_options:
            self.exports_by_options[key] = self.run_export(self.bundle, trust=True, **options)
        return self.exports_by_options[key]

    def predict_array(self, inputs):
        predictions = self.model.predict(inputs)
        return np.array([[*prediction.probabilities.values()] for prediction in predictions])


@pytest.fixture(scope="session")
def run_export(tmp_path_factory):
    def run_export(
        bundle, *overrides, out=None, format=None, int8=False, trust=False, reporter=None
    ):
        out = out or tmp_path_factory.mktemp("export") / f"model.{'pte' if format else 'onnx'}"
        invocation, reporter = Invocation.from_overrides(overrides), reporter or RecordingReporter()
        return export_model(
            bundle, invocation, reporter, format=format, out=out, int8=int8, trust=trust
        )

    return run_export


@pytest.fixture(scope="session")
def train_model(tmp_path_factory, run_export):
    def train_model(*overrides):
        run = run_fit("train.epochs=2", "data.batch_size=16", *overrides)
        bundle = run.save(tmp_path_factory.mktemp("model") / "bundle")
        return TrainedModel(bundle, orchestrator.load(bundle, trust=True), run_export)

    return train_model


@pytest.fixture
def run_docs_example(monkeypatch):
    """Return a function that runs the example under a heading, and returns its variables."""

    def run_docs_example(heading, working_directory, **variables):
        monkeypatch.chdir(working_directory)
        example = re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", DOCS_PAGE.read_text())
        exec(example[1], variables)
        return SimpleNamespace(**variables)

    return run_docs_example


@pytest.fixture(scope="session")
def digit_model(train_model):
    """Train an MLP on pixels from 0 to 16."""
    return train_model("experiment=digits", "model.hidden=[128]", "data.batch_size=64")


@pytest.fixture(scope="session")
def image_model(train_model, tmp_path_factory):
    """Train a CNN with one sigmoid output, batch norm and dropout on cropped, streamed images."""
    classes = ("chat noir", "[b]🐕")
    files = make_image_files("train/", 20, classes) | make_image_files("test/", 4, classes, blue=9)
    directory = write_files(tmp_path_factory.mktemp("pets"), files)
    network = "model=cnn model.channels=[4] model.batch_norm=true model.dropout=0.5 model.hidden=[]"
    settings = f"{network} model.output=sigmoid data.resize=crop data.tier=streamed train.epochs=8"
    trained = train_model(f"data.path={directory}", *settings.split())
    trained.data_path = directory
    return trained


@pytest.fixture(scope="session")
def customers():
    index = np.arange(240)
    days = np.where(index % 9, index, None)
    return pd.DataFrame(
        {
            "spend": np.where(index % 7, index * 1.125, np.nan),
            "serial": 1.7e12 + index % 11 / 4,  # These values are equal in float32.
            "plan": np.array(["Basic", "Größe M", "", "1"])[index % 4],
            "town": [f"town {number}" for number in index % 12],
            "joined": pd.Timestamp("1969-12-01") + pd.to_timedelta(days, "D"),
            "seen": pd.Timestamp("2024-01-02") + pd.to_timedelta(index * 317, "min"),
            "member": index % 5 == 0,
            "linear": index % 2,  # This name and the next also occur in the ONNX graph.
            "probabilities": index % 3,
            "churn": np.where(index > 120, "yes", "no"),
        }
    )


@pytest.fixture(scope="session")
def table_model(train_model, customers, tmp_path_factory):
    """Train with "town" in binary encoding, and with an unlabeled test.csv, as on Kaggle."""
    directory = tmp_path_factory.mktemp("churn")
    customers.to_csv(directory / "train.csv", index=False)
    customers.drop(columns="churn")[::-1].to_csv(directory / "test.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.data.tables.encoding.MAX_ONE_HOT_WIDTH", 10)
        return train_model(f"data.path={directory}", "data.target=churn", "model.hidden=[16]")
