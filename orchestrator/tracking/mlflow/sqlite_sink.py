"""A sink that writes a batch to a SQLite store with SQL, in one transaction.

MLflow's client takes about 100 ms per trial, which is ten times the training time of a small packed
trial. A test checks that the rows equal those that the client writes.
"""

import math
import sqlite3
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from orchestrator.tracking import names
from orchestrator.tracking.mlflow.mlflow_compat import (
    UnsupportedSchemaError,
    check_schema_revision,
    upload_artifact,
)
from orchestrator.tracking.mlflow.sink import RunsCreatedCallback, RunUpdate
from orchestrator.tracking.records import DatasetInfo

_LOCK_TIMEOUT_SECONDS = 60
_METRIC_COLUMNS = "key value timestamp step is_nan run_uuid"
_TABLE_COLUMNS = {
    "runs": "run_uuid name source_type source_name entry_point_name user_id status start_time "
    "end_time source_version lifecycle_stage artifact_uri experiment_id deleted_time",
    "tags": "key value run_uuid",
    "params": "key value run_uuid",
    "metrics": _METRIC_COLUMNS,
    "latest_metrics": _METRIC_COLUMNS,
    "datasets": "dataset_uuid experiment_id name digest dataset_source_type dataset_source "
    "dataset_profile dataset_schema",
    "inputs": "input_uuid source_type source_id destination_type destination_id step",
    "input_tags": "input_uuid name value",
}
_UPDATE_IF_LATER = """
    ON CONFLICT (key, run_uuid) DO UPDATE SET (value, timestamp, step, is_nan) =
        (excluded.value, excluded.timestamp, excluded.step, excluded.is_nan)
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)
"""


class SqliteSink:
    """An MlflowSink. The constructor raises UnsupportedSchemaError for an untested schema."""

    def __init__(self, database_path: Path, experiment_id: str, artifact_location: str) -> None:
        self._database_path = database_path
        self._experiment_id = experiment_id
        self._artifact_location = artifact_location.rstrip("/")
        with self._connect() as database:
            check_schema_revision(database)
            _check_columns(database)

    def write_updates(
        self,
        updates: Sequence[RunUpdate],
        run_ids: Mapping[str, str],
        on_created: RunsCreatedCallback,
    ) -> None:
        # A new run's id is its key, which makes its creation idempotent.
        new_run_ids = {
            update.key: update.key
            for update in updates
            if update.creation and update.key not in run_ids
        }
        with self._connect() as database, database:
            database.execute("BEGIN IMMEDIATE")
            for update in updates:
                run_id = run_ids.get(update.key, update.key)
                if update.key in new_run_ids:
                    self._create_run(database, update, run_ids)
                if _get_artifact_uri(database, run_id):
                    _update_run(database, update, run_id)
        if new_run_ids:
            on_created(new_run_ids)

    def upload_artifacts(self, artifacts: Sequence[tuple[str, Path]]) -> None:
        with self._connect() as database:
            uploads = [(_get_artifact_uri(database, run_id), path) for run_id, path in artifacts]
        for artifact_uri, path in uploads:
            if artifact_uri:
                upload_artifact(artifact_uri, path)

    def _connect(self) -> "closing[sqlite3.Connection]":
        return closing(sqlite3.connect(self._database_path, timeout=_LOCK_TIMEOUT_SECONDS))

    def _create_run(
        self, database: sqlite3.Connection, update: RunUpdate, run_ids: Mapping[str, str]
    ) -> None:
        creation, run_id = update.creation, update.key
        assert creation is not None
        user = creation.tags.get("mlflow.user", "unknown")
        artifact_uri = f"{self._artifact_location}/{run_id}/artifacts"
        row = (
            *(run_id, creation.name, "UNKNOWN", "", "", user, "RUNNING", creation.start_time_ms),
            *(None, "", "active", artifact_uri, int(self._experiment_id), None),
        )
        _insert_rows(database, "runs", [row])
        tags = creation.tags | {"mlflow.runName": creation.name}
        if creation.parent_key:
            tags[names.PARENT_TAG] = run_ids.get(creation.parent_key, creation.parent_key)
        _insert_rows(database, "tags", [(*pair, run_id) for pair in tags.items()])


def _check_columns(database: sqlite3.Connection) -> None:
    for table, expected_columns in _TABLE_COLUMNS.items():
        columns = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}
        if columns != set(expected_columns.split()):
            raise UnsupportedSchemaError(f"its table {table} has unexpected columns")


def _update_run(database: sqlite3.Connection, update: RunUpdate, run_id: str) -> None:
    metric_rows = [
        (name, value, time_ms, step, False, run_id)
        if math.isfinite(value)
        else (name, _replace_nonfinite(value), time_ms, step, math.isnan(value), run_id)
        for name, value, time_ms, step in update.points
    ]
    # MLflow orders a metric's values by step, time and value.
    ordered_rows = sorted(metric_rows, key=lambda row: (row[3], row[2], row[1]))
    latest_rows = list({row[0]: row for row in ordered_rows}.values())
    _insert_rows(database, "metrics", metric_rows)
    _insert_rows(database, "latest_metrics", latest_rows, _UPDATE_IF_LATER)
    _insert_rows(database, "params", [(*pair, run_id) for pair in update.params.items()])
    tag_rows = [(*pair, run_id) for pair in update.tags.items()]
    _insert_rows(database, "tags", tag_rows, "ON CONFLICT DO UPDATE SET value = excluded.value")
    if update.status:
        statement = "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?"
        database.execute(statement, (update.status, update.end_time_ms, run_id))
    for dataset in update.datasets:
        _link_dataset(database, dataset, run_id)


def _link_dataset(database: sqlite3.Connection, dataset: DatasetInfo, run_id: str) -> None:
    query = "SELECT experiment_id FROM runs WHERE run_uuid = ?"
    (experiment_id,) = database.execute(query, (run_id,)).fetchone()
    unique_key = experiment_id, dataset.name, dataset.digest
    details = dataset.source_type, dataset.source, dataset.profile, None
    _insert_rows(database, "datasets", [(uuid.uuid4().hex, *unique_key, *details)])
    query = "SELECT dataset_uuid FROM datasets WHERE (experiment_id, name, digest) = (?, ?, ?)"
    (dataset_id,) = database.execute(query, unique_key).fetchone()
    input_id = uuid.uuid5(uuid.NAMESPACE_OID, dataset_id + run_id).hex
    _insert_rows(database, "inputs", [(input_id, "DATASET", dataset_id, "RUN", run_id, 0)])
    _insert_rows(database, "input_tags", [(input_id, names.DATASET_CONTEXT_TAG, dataset.context)])


def _insert_rows(
    database: sqlite3.Connection,
    table: str,
    rows: Sequence[tuple[object, ...]],
    on_conflict: str = "ON CONFLICT DO NOTHING",
) -> None:
    columns = _TABLE_COLUMNS[table].split()
    placeholders = ",".join("?" * len(columns))
    statement = f"INSERT INTO {table} ({','.join(columns)}) VALUES ({placeholders}) {on_conflict}"
    database.executemany(statement, rows)


def _get_artifact_uri(database: sqlite3.Connection, run_id: str) -> str | None:
    """Return the run's artifact URI, or None if the user has deleted the run."""
    query = "SELECT artifact_uri FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
    return next((uri for (uri,) in database.execute(query, (run_id,))), None)


def _replace_nonfinite(value: float) -> float:
    """Return the number that MLflow stores for a NaN or an infinity."""
    return 0.0 if math.isnan(value) else math.copysign(sys.float_info.max, value)
