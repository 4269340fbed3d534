"""Finds a bundle that is already on this machine by querying a SQLite store with SQL.

Importing MLflow would double the time that `predict` takes. Any result other than one unambiguous
match is left to MLflow's client. A test checks that the two agree.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from orchestrator.progress import ProgressReporter
from orchestrator.tracking.mlflow.mlflow_compat import UnsupportedSchemaError, check_schema_revision
from orchestrator.tracking.mlflow.queries import find_local_bundle
from orchestrator.tracking.mlflow.registry import (
    MODEL_URI_SCHEME,
    ModelUri,
    find_downloaded_version,
    parse_model_uri,
)
from orchestrator.tracking.mlflow.store import TrackingStore

_RUN_QUERY = """
    SELECT run_uuid, end_time FROM runs JOIN experiments USING (experiment_id)
    WHERE instr(run_uuid, ?) = 1 AND workspace = 'default'
        AND runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active'
    LIMIT 2
"""
_VERSION_QUERY = """
    SELECT name, version, creation_time FROM model_versions AS model
    WHERE name = :name AND workspace = 'default' AND current_stage != 'Deleted_Internal' AND (
        'latest' IN (:alias, :version) OR version = :version OR :alias IN (
            SELECT alias FROM registered_model_aliases
            WHERE (workspace, name, version) = (model.workspace, model.name, model.version)
        )
    )
    ORDER BY version DESC LIMIT 1
"""


def find_cached_bundle(
    store: TrackingStore, model: str, reporter: ProgressReporter | None = None
) -> Path | None:
    """Return the local bundle of `model`, which is a models:/ URI or a run id prefix.

    Return None if the lookup needs MLflow's client. An unsupported schema is logged to `reporter`.
    """
    model_uri = parse_model_uri(model) if model.startswith(MODEL_URI_SCHEME) else None
    if (path := store.sqlite_path) is None:
        return None
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            check_schema_revision(database)
            if model_uri:
                return _find_version_bundle(database, store, model_uri)
            return _find_run_bundle(database, model.lower())
    except UnsupportedSchemaError as error:
        if reporter:
            reporter.log_info(
                f"Reading {store} through MLflow's client, which is slower than SQL: {error}."
            )
    except sqlite3.Error:  # the database is missing or locked, or its columns were altered
        pass
    return None


def _find_version_bundle(
    database: sqlite3.Connection, store: TrackingStore, uri: ModelUri
) -> Path | None:
    parameters = {"name": uri.name, "alias": uri.alias, "version": uri.version}
    row = database.execute(_VERSION_QUERY, parameters).fetchone()
    return find_downloaded_version(store, *row) if row else None


def _find_run_bundle(database: sqlite3.Connection, prefix: str) -> Path | None:
    rows = database.execute(_RUN_QUERY, [prefix]).fetchall()
    if len(rows) != 1:
        return None
    run_id, end_time_ms = rows[0]
    tags = dict(database.execute("SELECT key, value FROM tags WHERE run_uuid = ?", [run_id]))
    return find_local_bundle(run_id, end_time_ms, tags) if tags else None
