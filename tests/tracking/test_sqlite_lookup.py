"""The SQL lookup of a bundle returns the same result as MLflow's client, or None."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import orchestrator
from orchestrator.tracking.mlflow.queries import fetch_bundle, find_run
from orchestrator.tracking.mlflow.registry import fetch_registered_bundle
from orchestrator.tracking.mlflow.sqlite_lookup import find_cached_bundle
from orchestrator.tracking.mlflow.store import TrackingStore
from support.stores import open_mlflow_client

SHORT_RUN = ["experiment=digits", "train.epochs=1"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/a store #1.db")
    return TrackingStore.from_uri(None)


def test_id_lookup_matches_mlflow_client(store):
    sweep = orchestrator.sweep([*SHORT_RUN, "optim.lr=0.01,0.001"], quiet=True)
    trial_id = sweep.trials[0].run_id
    for prefix in (
        sweep.run_id,
        sweep.run_id[:12].upper(),
        *(trial.run_id for trial in sweep.trials),
    ):
        assert find_cached_bundle(store, prefix) == fetch_bundle(store, find_run(store, prefix))
    for invalid_prefix in ("", "%", sweep.run_id[1:]):
        assert find_cached_bundle(store, invalid_prefix) is None

    open_mlflow_client().delete_run(trial_id)
    assert find_cached_bundle(store, trial_id) is None
    open_mlflow_client().delete_experiment(find_run(store, sweep.run_id).experiment_id)
    assert find_cached_bundle(store, sweep.run_id) is None


def test_model_uri_lookup_matches_registry_without_importing_mlflow(store):
    run = orchestrator.train(SHORT_RUN, quiet=True)
    uris = [f"models:/m{selector}" for selector in ("@best", "@latest", "/latest", "/1")]
    for _ in range(2):
        orchestrator.register(run, "m@best")
        assert find_cached_bundle(store, "models:/m@best") is None  # not fetched yet
        for uri in uris:
            assert fetch_registered_bundle(store, uri) == find_cached_bundle(store, uri)
    for unknown_uri in ("models:/M@best", "models:/m@worst", "models:/m/3"):
        assert find_cached_bundle(store, unknown_uri) is None

    script = "import orchestrator as o, sys; [*map(o.load, sys.argv[1:])]; print(*sys.modules)"
    module_names = subprocess.check_output(
        [sys.executable, "-c", script, run.run_id, *uris], text=True
    )
    assert "mlflow" not in module_names.split()

    open_mlflow_client().delete_model_version("m", "2")
    assert (
        find_cached_bundle(store, "models:/m@best")
        is find_cached_bundle(store, "models:/m/2")
        is None
    )
    assert find_cached_bundle(store, "models:/m/latest") == fetch_registered_bundle(
        store, "models:/m/1"
    )


def test_lookup_returns_none_for_other_stores(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE runs (id)")
    for uri in ("sqlite:///missing.db", f"sqlite:///{tmp_path}/other.db", "http://127.0.0.1:1"):
        assert find_cached_bundle(TrackingStore.from_uri(uri), "abc") is None
    assert not TrackingStore.from_uri("sqlite:///missing.db").sqlite_path.exists()
