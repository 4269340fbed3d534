"""Small trained models, one for each kind of input."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from data.writers import make_image_files, make_pixels, write_ctf, write_files, write_idx

import orchestrator
from support.fitting import run_fit


@pytest.fixture(scope="session")
def train_model(tmp_path_factory):
    def train_model(data_path, *overrides):
        run = run_fit(f"data.path={data_path}", "train.epochs=2", "data.batch_size=8", *overrides)
        bundle = run.save(tmp_path_factory.mktemp("model") / "bundle")
        model = orchestrator.load(bundle)
        return SimpleNamespace(data_path=data_path, bundle=bundle, model=model, data=run.job.data)

    return train_model


@pytest.fixture(scope="session")
def idx_model(train_model, tmp_path_factory):
    """Train on 8x8 IDX images with pixels from 0 to 255, in three classes."""
    directory = tmp_path_factory.mktemp("idx")
    write_idx(directory, "train", make_pixels(60), np.arange(60) % 3)
    return train_model(write_idx(directory, "test", make_pixels(50, seed=1), np.arange(50) % 3))


@pytest.fixture(scope="session")
def ctf_model(train_model, tmp_path_factory):
    """Train on 8x8 CNTK images with pixels from 0 to 1."""
    path = tmp_path_factory.mktemp("ctf") / "digits.txt"
    return train_model(write_ctf(path, make_pixels(60) / 255, np.arange(60) % 3))


@pytest.fixture(scope="session")
def image_model(train_model, tmp_path_factory):
    """Train with batch norm, dropout and augmentation, which must be inactive in prediction."""
    files = make_image_files("train/") | make_image_files("test/", 3, blue=9)
    directory = write_files(tmp_path_factory.mktemp("pets"), files)
    network = "model=cnn", "model.channels=[4]", "model.batch_norm=true", "model.dropout=0.5"
    return train_model(directory, *network, "model.output=sigmoid", "data.augment.rotation=30")


@pytest.fixture(scope="session")
def customers():
    index = np.arange(60)
    return pd.DataFrame(
        {
            "id": index,
            "spend": np.where(index % 7, index * 1.125, np.nan),
            "plan": np.array(["basic", "plus", "pro"])[index % 3],
            "joined": pd.Timestamp("2024-01-02") + pd.to_timedelta(index * 5, "D"),
            "member": index % 4 == 0,
            "churn": np.where(index > 30, "yes", "no"),
        }
    )


@pytest.fixture(scope="session")
def table_model(train_model, customers, tmp_path_factory):
    path = tmp_path_factory.mktemp("churn") / "churn.csv"
    customers.to_csv(path, index=False)
    return train_model(path, "data.target=churn")
