"""SqliteSink writes exactly the rows that MLflow's client would write."""

import math
import sqlite3
from contextlib import closing

import pytest

from orchestrator.tracking.mlflow.client_sink import ClientSink
from orchestrator.tracking.mlflow.mlflow_compat import UnsupportedSchemaError
from orchestrator.tracking.mlflow.sink import group_run_updates
from orchestrator.tracking.mlflow.sqlite_sink import SqliteSink
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import (
    CloseRunRecord,
    DatasetInfo,
    DatasetsRecord,
    MetricsRecord,
    OpenRunRecord,
    TagsRecord,
)
from support.stores import open_mlflow_client

TABLES = ("runs", "tags", "params", "metrics", "latest_metrics")
PARAMS = {"a": "x'); DROP TABLE runs;--", "b=": "é" * 9000}
DATASET = DatasetInfo("it's", "1-val", "local", "{}", "{}", "validation")


def build_point(step, time_ms, **metrics):
    return MetricsRecord("child", time_ms, metrics, step)


BATCHES = [
    [
        OpenRunRecord("parent", 1, "p", PARAMS, {"mlflow.user": "me"}, None),
        OpenRunRecord("child", 1, "c #1", PARAMS, {"t": "1"}, "parent"),
        build_point(2, 5, loss=0.5, nan=math.nan, huge=math.inf, low=-math.inf, integer=3),
        build_point(1, 6, loss=0.7),
    ],
    [
        build_point(0, 7, loss=0.9),
        *(DatasetsRecord(key, 7, [DATASET]) for key in ("parent", "child", "child")),
        build_point(2, 8, integer=1, nan=2.0),
        TagsRecord("child", 8, {"t": "2"}),
        CloseRunRecord("child", 9, "diverged", {"why": "?"}),
    ],
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return TrackingStore.from_uri(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


def write_and_read_rows(sink, store, artifact):
    """Return the rows that `sink` writes, with run keys in place of ids, and the child's id."""
    run_ids = {}
    for batch in BATCHES:
        sink.write_updates(group_run_updates(batch), run_ids, run_ids.update)
    sink.upload_artifacts([(run_ids["child"], artifact), (run_ids["child"], artifact.parent)])
    with closing(sqlite3.connect(store.sqlite_path)) as database:
        query = "SELECT * FROM {} WHERE run_uuid IN (?, ?)"
        rows = [
            f"{table} {row}"
            for table in TABLES
            for row in database.execute(query.format(table), list(run_ids.values()))
        ]
    for run_id in run_ids.values():
        rows += map(str, open_mlflow_client(store.uri).get_run(run_id).inputs.dataset_inputs)
    for key, run_id in run_ids.items():
        rows = [row.replace(run_id, key) for row in rows]
    return sorted(rows), run_ids["child"]


def test_rows_and_artifacts_match_client_sink(store, tmp_path):
    (artifact := tmp_path / "note.txt").write_text("kept")
    with store.open_client() as client:
        experiment_id = client.create_experiment("both", store.artifact_root)
        client_sink = ClientSink(store, client, experiment_id, runs_may_exist=False)
        expected_rows, _ = write_and_read_rows(client_sink, store, artifact)
        artifact_location = client.get_experiment(experiment_id).artifact_location
        sink = SqliteSink(store.sqlite_path, experiment_id, artifact_location)
        rows, child_id = write_and_read_rows(sink, store, artifact)
        assert rows == expected_rows
        assert {file.path for file in client.list_artifacts(child_id)} == {
            "note.txt",
            tmp_path.name,
        }

        client.delete_run(child_id)
        updates = group_run_updates([build_point(3, 10, loss=0.1)])
        sink.write_updates(updates, {"child": child_id}, print)
        assert client.get_run(child_id).data.metrics["loss"] == 0.5


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("ALTER TABLE params ADD COLUMN added TEXT", "table params has unexpected columns"),
        ("UPDATE alembic_version SET version_num = 'newer'", "schema revision is newer"),
        ("DROP TABLE alembic_version", "schema revision is missing"),
    ],
)
def test_constructor_rejects_unsupported_schema(store, tmp_path, statement, expected):
    with store.open_client():
        pass
    with (
        closing(sqlite3.connect(store.sqlite_path)) as database,
        closing(sqlite3.connect(copy_path := tmp_path / "copy.db")) as copy,
    ):
        database.backup(copy)
        copy.execute(statement)
        copy.commit()
    with pytest.raises(UnsupportedSchemaError, match=expected):
        SqliteSink(copy_path, "0", str(tmp_path))
