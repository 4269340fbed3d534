"""Everything that depends on MLflow's internals: undocumented names, and its SQL schema.

Importing this module does not import MLflow. Each function raises TrackingError if the installed
MLflow no longer has the name that it uses.
"""

import importlib
import inspect
import sqlite3
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.errors import TrackingError

# The Alembic revisions that `sqlite_sink` and `sqlite_lookup` are tested against. To support a new
# MLflow schema, add its revision here and run the tests of those two modules.
SUPPORTED_SCHEMA_REVISIONS = ("a8f7c2d654e9",)  # MLflow 3.19


class UnsupportedSchemaError(Exception):
    """A SQLite store has a schema that must be accessed through MLflow's client, not with SQL."""


def check_schema_revision(database: sqlite3.Connection) -> None:
    """Raise UnsupportedSchemaError unless `database` is at one of SUPPORTED_SCHEMA_REVISIONS."""
    table_query = "SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"
    has_table = database.execute(table_query).fetchall()
    rows = database.execute("SELECT version_num FROM alembic_version") if has_table else ()
    revision = ", ".join(version for (version,) in rows) or "missing"
    if revision not in SUPPORTED_SCHEMA_REVISIONS:
        expected = " or ".join(SUPPORTED_SCHEMA_REVISIONS)
        raise UnsupportedSchemaError(f"its schema revision is {revision}, not {expected}")


def create_sql_database(uri: str, artifact_root: str | None) -> None:
    """Create MLflow's tables at `uri`, and close the connections so that the file can be moved.

    MlflowClient cannot do this: it keeps its connections open, and takes no artifact root.
    """
    store_class = _import_name("mlflow.store.tracking.sqlalchemy_store", "SqlAlchemyStore")
    store_class(uri, artifact_root).engine.dispose()


def upload_artifact(artifact_uri: str, path: Path) -> None:
    """Upload the file or directory `path`, without the `get_run` query that MlflowClient makes."""
    module_name = "mlflow.store.artifact.artifact_repository_registry"
    repository = _import_name(module_name, "get_artifact_repository")(artifact_uri)
    if path.is_dir():
        repository.log_artifacts(str(path), path.name)
    else:
        repository.log_artifact(str(path))


def read_default_credentials() -> tuple[str | None, str | None]:
    """Return the user name and password from MLflow's variables or ~/.mlflow/credentials."""
    credentials = _import_name("mlflow.utils.credentials", "read_mlflow_creds")()
    return credentials.username, credentials.password


def get_http_status(error: BaseException) -> int:
    """Return the status of the HTTP response that caused `error`, or 0 if no response did."""
    from mlflow.exceptions import RestException

    if isinstance(error, RestException):
        return int(error.get_http_status_code())
    # For a response that is not JSON, such as a proxy's, MLflow raises a generic exception that
    # has the status only in its message. The frame that raised it still has the response.
    module_name, function_name = "mlflow.utils.rest_utils", "verify_rest_response"
    verify_response = _import_name(module_name, function_name)
    if "response" not in inspect.signature(verify_response).parameters:
        raise _build_missing_name_error(f"{module_name}.{function_name}(response)")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is verify_response.__code__:
            return int(frame.f_locals["response"].status_code)
    return 0


def _import_name(module_name: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module_name), name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("mlflow."):
            raise  # a missing dependency of MLflow
        raise _build_missing_name_error(module_name) from error
    except AttributeError as error:
        raise _build_missing_name_error(f"{module_name}.{name}") from error


def _build_missing_name_error(name: str) -> TrackingError:
    return TrackingError(
        f"MLflow {metadata.version('mlflow-skinny')} has no {name}, which orchestrator requires. "
        "Install the MLflow version that orchestrator declares, or upgrade orchestrator."
    )
