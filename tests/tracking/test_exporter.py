"""A journal is exported completely and exactly once, wherever the export is interrupted."""

import itertools
import shutil
import uuid

import pytest

import orchestrator
from orchestrator.redaction import redact
from orchestrator.tracking.journal import (
    Journal,
    JournalDestination,
    append_json_line,
    append_record,
    open_for_append,
)
from orchestrator.tracking.mlflow import exporter, mlflow_compat
from orchestrator.tracking.mlflow.exporter import JournalExporter
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import (
    ArtifactRecord,
    CloseRunRecord,
    MetricsRecord,
    OpenRunRecord,
)
from support.stores import get_metric_curve, open_mlflow_client


def create_sweep_journal(point_count, format_version=1):
    """Return a killed sweep's journal, with one pruned trial, and its experiment name."""
    journal, experiment = Journal.create(), uuid.uuid4().hex
    journal.write_destination(JournalDestination(TrackingStore.from_uri(None).name, experiment))
    journal.records_path.unlink()
    records = [
        OpenRunRecord("p", 1, "parent", {"seed": "0"}, {}, None),
        OpenRunRecord("c", 1, "child", {"seed": "0"}, {}, "p"),
        *(MetricsRecord("c", 2, {"loss": step / 2}, step) for step in range(point_count)),
        CloseRunRecord("c", 3, "pruned", {}),
    ]
    with open_for_append(journal.records_path) as file:
        append_json_line(file, {"format_version": format_version})
        for record in records:
            append_record(file, record)
        file.write(b'{"type": "lo')  # a partial line, as after a power failure
    return journal, experiment


def assert_exported(experiment, point_count):
    client = open_mlflow_client()
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    child, parent = sorted(runs, key=lambda run: run.info.run_name)
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (child.info.status, parent.info.status) == ("FINISHED", "KILLED")
    expected_curve = [(step, step / 2) for step in range(point_count)]
    assert get_metric_curve(client, child.info.run_id, "loss") == expected_curve


def ignore_status(status):
    pass


class InterruptingClient:
    """A proxy for `client` whose call number `call_count` takes effect but loses its response."""

    def __init__(self, client, call_count):
        self._client, self._remaining_calls = client, call_count

    def __getattr__(self, name):
        def call(*arguments, **options):
            response = getattr(self._client, name)(*arguments, **options)
            self._remaining_calls -= 1
            if self._remaining_calls == 0:
                raise KeyboardInterrupt
            return response

        return call


@pytest.fixture
def force_client_sink(monkeypatch):
    monkeypatch.setattr(mlflow_compat, "SUPPORTED_SCHEMA_REVISIONS", ())


@pytest.mark.usefixtures("force_client_sink")
def test_sync_completes_export_interrupted_after_any_call(fresh_home, monkeypatch):
    store = TrackingStore.from_uri(None)
    for call_count in itertools.count(1):
        journal, experiment = create_sweep_journal(point_count=3)
        try:
            with store.open_client() as client, monkeypatch.context() as patch:
                proxy = InterruptingClient(client, call_count)
                patch.setattr(exporter, "MlflowClient", lambda uri, proxy=proxy: proxy)
                with JournalExporter(journal, store, ignore_status) as journal_exporter:
                    journal_exporter.finish_export()
            break
        except KeyboardInterrupt:
            orchestrator.sync()
        assert_exported(experiment, point_count=3)
    assert call_count > 7
    assert not Journal.list_pending()


@pytest.mark.usefixtures("force_client_sink")
def test_client_sink_splits_points_into_several_calls():
    _, experiment = create_sweep_journal(point_count=2500)
    orchestrator.sync()
    assert_exported(experiment, point_count=2500)


def test_export_after_lost_export_log_does_not_duplicate_points():
    store = TrackingStore.from_uri(None)
    journal, experiment = create_sweep_journal(point_count=12_000)
    with store.open_client(), JournalExporter(journal, store, ignore_status) as journal_exporter:
        journal_exporter.export_new_records()
    journal.get_export_log_path(store.name).write_text("")
    orchestrator.sync()
    assert_exported(experiment, point_count=12_000)


def test_failed_upload_does_not_delay_metrics_and_is_retried(fresh_home):
    journal, experiment = create_sweep_journal(point_count=3)
    (fresh_home / "note.txt").write_text("kept")
    with open_for_append(journal.records_path) as file:
        append_record(file, ArtifactRecord("c", 4, "note.txt"))
        append_record(file, MetricsRecord("c", 4, {"late": 1}, 0))
    with TrackingStore.from_uri(None).open_client():
        pass
    shutil.rmtree(artifact_root := fresh_home / "artifacts", ignore_errors=True)
    artifact_root.write_text("")
    with pytest.raises(orchestrator.InputError, match="Not a directory"):
        orchestrator.sync()
    client = open_mlflow_client()
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    (child,) = client.search_runs([experiment_id], "metrics.late = 1")
    artifact_root.unlink()
    orchestrator.sync()
    assert [file.path for file in client.list_artifacts(child.info.run_id)] == ["note.txt"]


def test_newer_journal_is_rejected_and_kept(fresh_home):
    journal, _ = create_sweep_journal(point_count=1, format_version=99)
    with pytest.raises(orchestrator.InputError, match="newer orchestrator"):
        orchestrator.sync()
    assert journal.records_path.exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:p@ss/word@db/x", "postgresql://***@db/x"),
        ("https://TOKEN@example.org", "https://***@example.org"),
        (
            "https://example.org/?a=1&X-Amz-Signature=abc",
            "https://example.org/?a=1&X-Amz-Signature=***",
        ),
        ("http://example.org:5000/a@b", "http://example.org:5000/a@b"),
    ],
)
def test_redact_masks_credentials_in_uri(text, expected):
    assert redact(text) == expected
