"""Small trained models, each served by a real server on a background thread."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import requests
import safetensors.torch
import torch
from data.writers import RecordingReporter, make_image_files, write_ctf, write_files

from orchestrator.inference.bundle import METADATA_FILE, WEIGHTS_FILE
from orchestrator.inference.model import Model
from orchestrator.serving.limits import RequestLimits
from orchestrator.serving.listener import open_listening_socket
from orchestrator.serving.server import PredictionServer
from support.fitting import run_fit

# Names that a browser or a spreadsheet could execute, or that could break the page layout.
UNSAFE_CLASSES = ["<img src=x onerror=alert(1)>", "=1+1", "__proto__", 'two\n"lines"', "long " * 60]


@dataclass
class ServedModel:
    """A served model, and an HTTP client for its server."""

    model: Model
    url: str

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def post(self, path="/predict", **options):
        return requests.post(self.url + path, timeout=60, **options)

    def upload(self, files, path="/predict", **options):
        return self.post(path, files=[("files", file) for file in files.items()], **options)


@pytest.fixture(scope="session")
def serve_bundle():
    """Yield a function that starts a server. On teardown, assert that no request gave a 500."""
    error_reporter = RecordingReporter()
    with ExitStack() as servers:

        def serve_bundle(bundle, **limits):
            model = Model(bundle, "cpu", trust=True)
            listener = open_listening_socket("127.0.0.1", 0)
            server = PredictionServer(
                model, "<b>name</b>", listener, error_reporter, RequestLimits(**limits)
            )
            return ServedModel(model, servers.enter_context(server).url)

        yield serve_bundle
    assert error_reporter.notes == []


@pytest.fixture(scope="session")
def train_bundle(tmp_path_factory):
    return lambda *overrides: run_fit(*overrides).save(tmp_path_factory.mktemp("model") / "bundle")


@pytest.fixture(scope="session")
def digit_server(serve_bundle, train_bundle):
    return serve_bundle(train_bundle("experiment=digits"))


@pytest.fixture(scope="session")
def image_server(serve_bundle, train_bundle, tmp_path_factory):
    """Serve an image model with 1,000 classes, of which UNSAFE_CLASSES are the most probable."""
    directory = write_files(tmp_path_factory.mktemp("images"), make_image_files())
    bundle = train_bundle(f"data.path={directory}", "model=mlp", "model.hidden=[]", "train.steps=1")
    metadata = json.loads((bundle / METADATA_FILE).read_text())
    other_classes = [f"class {index}" for index in range(len(UNSAFE_CLASSES), 1000)]
    metadata["classes"] = UNSAFE_CLASSES + other_classes
    (bundle / METADATA_FILE).write_text(json.dumps(metadata))
    bias_key, weight_key = sorted(safetensors.torch.load_file(bundle / WEIGHTS_FILE))
    noise = torch.randn(1000, 3 * 8 * 8, generator=torch.Generator().manual_seed(0)) / 1000
    weights = {bias_key: -torch.arange(1000.0).clamp(max=9), weight_key: noise}
    safetensors.torch.save_file(weights, bundle / WEIGHTS_FILE)
    return serve_bundle(bundle)


@pytest.fixture(scope="session")
def members():
    index = np.arange(160)
    joined = pd.Timestamp("2024-01-02") + pd.to_timedelta(index * 5, "D")
    seen = pd.Timestamp("2025-01-02") + pd.to_timedelta(index * 97, "min")
    return pd.DataFrame(
        {
            "spend": np.where(index % 7, index * 1.125, np.nan),
            "weight": [f"{50 + row % 41} kg" for row in index],
            "<i>plan</i>": np.array(["basic", "plus", "<b>pro</b>"])[index % 3],
            "town": [f"town {'abcdefgh'[row % 8]}{'vwxyz'[row % 5]}" for row in index],
            "joined": joined.astype(str),
            "seen": seen.astype(str),
            "left": np.where(index > 80, "=yes", "no"),
        }
    )


@pytest.fixture(scope="session")
def table_server(serve_bundle, train_bundle, members, tmp_path_factory):
    path = tmp_path_factory.mktemp("members") / "members.csv"
    members.to_csv(path, index=False)
    return serve_bundle(train_bundle(f"data.path={path}", "data.target=left", "train.epochs=2"))


@pytest.fixture(scope="session")
def vector_server(serve_bundle, train_bundle, tmp_path_factory):
    """Serve a model of three unnamed numeric features."""
    features = np.random.default_rng(0).normal(size=(40, 3))
    path = write_ctf(tmp_path_factory.mktemp("ctf") / "a.ctf", features, np.arange(40) % 2, 2)
    return serve_bundle(train_bundle(f"data.path={path}", "train.steps=1"))
