"""The address of an MLflow tracking store, its UI links, and its client.

MLflow takes seconds to import, so it is imported only when a client is opened.
"""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from orchestrator.errors import OrchestratorError, TrackingError, describe_root_cause
from orchestrator.patching import patch_environment
from orchestrator.redaction import redact
from orchestrator.storage.local import ensure_home_subdirectory, get_home_directory
from orchestrator.tracking.mlflow import mlflow_compat

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_UI_PORT = 5000
HOME_STORE_NAME = "null"
# Without these, MLflow sends telemetry and downloads a model catalog.
DISABLE_TELEMETRY_ENV = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# The user can override these. With MLflow's defaults, a call to a dead server blocks for 4 minutes.
_HTTP_TIMEOUT_ENV = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
_QUIET_ENV = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_SQLITE_PREFIX = "sqlite:///"
_MAX_ERROR_LENGTH = 400


@dataclass(frozen=True)
class TrackingStore:
    """An MLflow server or database. `str(store)` is its URI with any secret masked."""

    uri: str = field(repr=False)  # may contain a password

    @classmethod
    def from_uri(cls, uri: str | None) -> Self:
        """Return the store at `uri`, else at MLFLOW_TRACKING_URI, else in the home directory."""
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            return cls.from_home_directory()
        if uri.startswith(_SQLITE_PREFIX):
            path = Path(uri.removeprefix(_SQLITE_PREFIX)).expanduser().absolute()
            return cls(f"{_SQLITE_PREFIX}{path}")
        return cls(uri.rstrip("/"))

    @classmethod
    def from_home_directory(cls) -> Self:
        return cls(_build_sqlite_uri(get_home_directory() / "mlflow.db"))

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def name(self) -> str:
        """The store's name in journals. The home store's name is independent of its path."""
        return HOME_STORE_NAME if self == self.from_home_directory() else str(self)

    @property
    def is_sqlite(self) -> bool:
        return self.uri.startswith(_SQLITE_PREFIX)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http:", "https:", "databricks"))

    @property
    def is_shared(self) -> bool:
        """Whether the URI refers to the same store on another machine."""
        host = urlsplit(self.uri).hostname or ""
        is_loopback = re.fullmatch(r"(.*\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1", host)
        return self.uri.startswith(("http:", "https:")) and not is_loopback

    @property
    def uri_without_credentials(self) -> str:
        parts = urlsplit(self.uri)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def sqlite_path(self) -> Path | None:
        path = self.uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]
        return Path(unquote(path)) if self.is_sqlite else None

    @property
    def artifact_root(self) -> str | None:
        """The artifact URI for a database, where MLflow would use the working directory."""
        return None if self.is_server else (get_home_directory() / "artifacts").as_uri()

    def build_ui_url(
        self, experiment_id: str | None = None, run_id: str | None = None, view: str | None = None
    ) -> str:
        """Return the URL of the experiment list, an experiment, a run, or a saved `view`."""
        if self.is_server:
            origin = str(self).replace("***@", "")
        else:
            origin = f"http://127.0.0.1:{read_ui_port()}"
        path = f"/{experiment_id}/runs" if experiment_id else ""
        path += f"/{run_id}" if run_id else ""
        view_query = f"viewStateShareKey={view}&" if view else ""
        # Without workflowType, the UI opens its GenAI view, which shows no runs.
        return f"{origin}/#/experiments{path}?{view_query}workflowType=machine_learning"

    def read_credentials(self) -> dict[str, str]:
        """Return the server's credentials, as the environment variables that MLflow reads."""
        with _configure_mlflow():
            default_username, default_password = mlflow_compat.read_default_credentials()
        parts = urlsplit(self.uri)
        credentials = {
            "MLFLOW_TRACKING_USERNAME": unquote(parts.username or "") or default_username,
            "MLFLOW_TRACKING_PASSWORD": unquote(parts.password or "") or default_password,
            "MLFLOW_TRACKING_TOKEN": os.environ.get("MLFLOW_TRACKING_TOKEN"),
        }
        return {name: value for name, value in credentials.items() if value}

    def detect_outage(self) -> str | None:
        """Return the cause if the store is unavailable. Raise if it rejects the request."""
        with self.open_client() as client:
            try:
                client.search_experiments(max_results=1)
            except Exception as error:
                if is_outage(error):
                    return describe_store_error(error)
                raise
        return None

    @contextmanager
    def open_client(self) -> Iterator["MlflowClient"]:
        """Yield a client, and convert the block's store failures to TrackingError."""
        with _configure_mlflow():
            from mlflow import MlflowClient

            try:
                if path := self.sqlite_path:
                    self._create_database(path)
                yield MlflowClient(self.uri)
            except OrchestratorError:
                raise
            except Exception as error:  # from MLflow, requests, SQLAlchemy or a database driver
                raise self.to_tracking_error(error) from None

    def to_tracking_error(self, error: Exception) -> OrchestratorError:
        if isinstance(error, OrchestratorError):
            return error
        hint = "Check tracking.uri and MLFLOW_TRACKING_URI."
        if mlflow_compat.get_http_status(error) in (401, 403):
            hint = (
                "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, and that user's "
                "permissions."
            )
        cause = describe_store_error(error)
        return TrackingError(f"Cannot use the tracking store at {self}: {cause}.\n{hint}")

    def _create_database(self, path: Path) -> None:
        """Create the database under a lock and atomically; MLflow's migrations do neither."""
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                staging_path = path.with_name(f"{path.name}.partial")
                staging_path.unlink(missing_ok=True)
                staging_uri = _build_sqlite_uri(staging_path)
                mlflow_compat.create_sql_database(staging_uri, self.artifact_root)
                staging_path.rename(path)


def describe_store_error(error: BaseException) -> str:
    return redact(describe_root_cause(error))[:_MAX_ERROR_LENGTH]


def is_outage(error: BaseException) -> bool:
    """Return True if the server was unreachable or failed, and False if it rejected the request."""
    import requests

    if mlflow_compat.get_http_status(error) >= 500:
        return True
    transient_types = requests.ConnectionError, requests.Timeout, requests.exceptions.RetryError
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, transient_types):
        cause = cause.__cause__ or cause.__context__
    return cause is not None and not isinstance(cause, requests.exceptions.SSLError)


def read_ui_port() -> int:
    """Return the port that the UI last used, so that links also work on a non-default port."""
    with suppress(OSError, ValueError):
        return int((get_home_directory() / "ui-port").read_text())
    return DEFAULT_UI_PORT


def save_ui_port(port: int) -> None:
    (ensure_home_subdirectory() / "ui-port").write_text(str(port))


@contextmanager
def _configure_mlflow() -> Iterator[None]:
    """Import MLflow, and disable its telemetry and output for the duration of the block."""
    timeout_env = {name: os.environ.get(name, value) for name, value in _HTTP_TIMEOUT_ENV.items()}
    with (
        patch_environment(DISABLE_TELEMETRY_ENV | _QUIET_ENV | timeout_env),
        warnings.catch_warnings(action="ignore"),
    ):
        import mlflow  # which sets its logger's level

        logger = logging.getLogger(mlflow.__name__)
        previous_level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(previous_level)


def _build_sqlite_uri(path: Path) -> str:
    return _SQLITE_PREFIX + str(path).replace("%", "%25").replace("?", "%3F")
