"""The package detects, and reports, an MLflow whose schema or internals have changed."""

import os
import sqlite3
import subprocess
import sys
import textwrap
import uuid
from contextlib import closing

import pytest

from orchestrator.config.resolution import compose_run
from orchestrator.errors import TrackingError
from orchestrator.progress import ProgressReporter
from orchestrator.tracking.journal import (
    Journal,
    JournalDestination,
    append_record,
    get_run_directory,
    open_for_append,
)
from orchestrator.tracking.mlflow import mlflow_compat
from orchestrator.tracking.mlflow.sqlite_lookup import find_cached_bundle
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.mlflow.sync import export_pending_journals
from orchestrator.tracking.records import OpenRunRecord
from orchestrator.tracking.tracker import Tracker
from support.stores import get_metric_curve, open_mlflow_client


class MessageRecorder(ProgressReporter):
    def __init__(self):
        self.messages = []

    def log_info(self, message):
        self.messages.append(message)


def create_pending_journal(store):
    journal = Journal.create()
    journal.write_destination(JournalDestination(store.name, uuid.uuid4().hex))
    with open_for_append(journal.records_path) as file:
        append_record(file, OpenRunRecord(journal.key, 1, "run", {}, {}, None))
    return journal


def test_installed_mlflow_has_supported_schema_revision():
    store = TrackingStore.from_uri(None)
    with store.open_client(), closing(sqlite3.connect(store.sqlite_path)) as database:
        mlflow_compat.check_schema_revision(database)


def test_sync_falls_back_to_client_and_warns_once(monkeypatch):
    store, reporter = TrackingStore.from_uri(None), MessageRecorder()
    monkeypatch.setattr(mlflow_compat, "SUPPORTED_SCHEMA_REVISIONS", ("older",))
    journals = [create_pending_journal(store) for _ in range(2)]
    export_pending_journals(store, reporter=reporter)
    (message,) = reporter.messages
    assert "through MLflow's client" in message
    assert "not older" in message
    for journal in journals:  # SqliteSink would have used the key as the id
        assert journal.read_run_ids(store.name)[journal.key] != journal.key


def test_exporter_process_falls_back_to_client_and_warns_once(tmp_path):
    store, reporter = TrackingStore.from_uri(f"sqlite:///{tmp_path}/mlflow.db"), MessageRecorder()
    with store.open_client(), closing(sqlite3.connect(store.sqlite_path)) as database:
        database.execute("ALTER TABLE params ADD COLUMN added TEXT")
    with Tracker(compose_run([f"tracking.uri={store.uri}"]), reporter) as tracker:
        tracker.check_destinations()
        tracker.open_run(tracker.key, "run", {"seed": "0"}, {}, None)
        for step in (1, 2):
            tracker.log_metric_point(tracker.key, {"loss": 0.5}, step, ("validation", step))
            tracker.exporter.request_export()
        tracker.close_run(tracker.key, "finished", {})
    (message,) = reporter.messages
    assert "through MLflow's client" in message
    run_id = tracker.exporter.run_ids[tracker.key]
    assert get_metric_curve(open_mlflow_client(store.uri), run_id, "loss") == [(1, 0.5), (2, 0.5)]


def test_lookup_falls_back_to_client_and_warns_once(monkeypatch):
    store, reporter = TrackingStore.from_uri(None), MessageRecorder()
    key = create_pending_journal(store).key
    export_pending_journals(store)
    (bundle := get_run_directory(key) / "bundle").mkdir(parents=True)
    assert (find_cached_bundle(store, key, reporter), reporter.messages) == (bundle, [])
    monkeypatch.setattr(mlflow_compat, "SUPPORTED_SCHEMA_REVISIONS", ("older",))
    assert find_cached_bundle(store, key, reporter) is None
    (message,) = reporter.messages
    assert "through MLflow's client" in message


def test_missing_mlflow_name_raises(monkeypatch):
    monkeypatch.delattr("mlflow.utils.credentials.read_mlflow_creds")
    with pytest.raises(TrackingError, match=r"has no mlflow\.utils\.credentials\.read_mlflow"):
        TrackingStore("http://127.0.0.1:1").read_credentials()


def test_open_client_restores_environment_path_and_log_level():
    script = """
        import logging, os, sys
        from orchestrator.tracking.mlflow.store import TrackingStore

        environment, path = dict(os.environ), list(sys.path)
        TrackingStore("http://127.0.0.1:1").read_credentials()  # the first import of MLflow
        logging.getLogger("mlflow").setLevel(logging.DEBUG)
        with TrackingStore.from_uri(None).open_client() as client:
            client.search_experiments()
        assert (dict(os.environ), sys.path) == (environment, path)
        assert logging.getLogger("mlflow").level == logging.DEBUG
    """
    environment = os.environ | {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "true"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)
