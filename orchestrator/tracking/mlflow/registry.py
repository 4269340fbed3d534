"""The MLflow model registry: registering a bundle, and fetching one by version or alias."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.errors import BundleError, InputError
from orchestrator.formatting import format_list, suggest_name
from orchestrator.storage.local import build_directory_atomically, get_home_directory
from orchestrator.tracking.journal import compute_short_hash
from orchestrator.tracking.mlflow.queries import StoredRun
from orchestrator.tracking.mlflow.store import TrackingStore

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

MODEL_URI_SCHEME = "models:/"
_NAME_PATTERN = r"\w[\w.-]{0,199}"
# MLflow reserves `latest` and `vN` for versions.
_ALIAS_PATTERN = r"(?!(?i:latest|v\d+)$)[A-Za-z0-9_-]{1,200}"


@dataclass(frozen=True)
class Registered:
    """A version of a registered model. The fields are the keys of `register --json`."""

    name: str
    version: int
    alias: str | None
    run_id: str | None
    store: str  # the MLFLOW_TRACKING_URI at which MLflow's own tools find the model

    @property
    def uri(self) -> str:
        selector = f"@{self.alias}" if self.alias else f"/{self.version}"
        return f"{MODEL_URI_SCHEME}{self.name}{selector}"


class ModelUri(NamedTuple):
    """A parsed models:/ URI, which has either an alias or a version. Either may be `latest`."""

    name: str
    alias: str | None
    version: str | None


def parse_model_uri(uri: str) -> ModelUri:
    if not (match := re.fullmatch(rf"{MODEL_URI_SCHEME}([^/@]+)(?:@([\w-]+)|/(\d+|latest))", uri)):
        raise BundleError(f"Cannot parse {uri}. Write models:/NAME@ALIAS or models:/NAME/VERSION.")
    return ModelUri(*match.groups())


def parse_model_name(text: str) -> tuple[str, str | None]:
    """Split NAME or NAME@ALIAS into the name and the alias."""
    pattern = f"({_NAME_PATTERN})(?:@({_ALIAS_PATTERN}))?"
    if not (match := re.fullmatch(pattern, text.removeprefix(MODEL_URI_SCHEME))):
        raise InputError(
            f"Cannot register as {text}. Write NAME or NAME@ALIAS, using letters, digits, _ and -. "
            "An alias cannot be `latest`, or a version such as v2."
        )
    return match[1], match[2]


def register_model(
    store: TrackingStore,
    experiment_name: str,
    bundle_directory: Path,
    name: str,
    alias: str | None,
    run: StoredRun | None,
) -> Registered:
    """Register a copy of the bundle as the next version of `name`.

    The version is a copy because a resume replaces the run's bundle. `experiment_name` holds the
    copy if `run` is None.
    """
    run_id = run.run_id if run else None
    with store.open_client() as client:
        from mlflow.entities import LoggedModelOutput

        from orchestrator.tracking.mlflow.exporter import get_or_create_experiment

        if run:
            experiment_id = run.experiment_id
        else:
            experiment_id = get_or_create_experiment(client, experiment_name, store)
        model = client.create_logged_model(experiment_id, name.replace(".", "_"), run_id)
        client.log_model_artifacts(model.model_id, str(bundle_directory))
        client.finalize_logged_model(model.model_id, "READY")
        if run_id:
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
        with _suppress_mlflow_error("RESOURCE_ALREADY_EXISTS"):
            client.create_registered_model(name)
        # Given a model id without a run, or a models:/ source, a database store looks the model up
        # in the process's default store instead of itself.
        model_id = model.model_id if run_id or store.is_server else None
        source = model.artifact_location
        version = client.create_model_version(name, source, run_id, model_id=model_id)
        if alias:
            client.set_registered_model_alias(name, alias, version.version)
    return Registered(name, int(version.version), alias, run_id, str(store))


def fetch_registered_bundle(store: TrackingStore, uri: str) -> Path:
    """Return the bundle at `uri`. An alias is resolved on each call; a version is fetched once."""
    with store.open_client() as client:
        from mlflow.artifacts import download_artifacts

        version = _find_version(client, uri)

        def download_version(staging_directory: Path) -> None:
            source = client.get_model_version_download_uri(version.name, version.version)
            download_artifacts(source, dst_path=str(staging_directory), tracking_uri=store.uri)

        directory = _get_download_directory(
            store, version.name, version.version, version.creation_timestamp
        )
        return _find_bundle_directory(build_directory_atomically(directory, download_version))


def find_downloaded_version(
    store: TrackingStore, name: str, version: int, creation_time_ms: int
) -> Path | None:
    directory = _get_download_directory(store, name, version, creation_time_ms)
    return _find_bundle_directory(directory) if directory.exists() else None


def _get_download_directory(
    store: TrackingStore, name: str, version: int | str, creation_time_ms: int
) -> Path:
    version_hash = compute_short_hash(f"{store} {name} {version} {creation_time_ms}")
    return get_home_directory() / "downloads" / f"model-{version_hash}"


def _find_bundle_directory(download_directory: Path) -> Path:
    # MLflow downloads a version that points to a run's artifact into a subdirectory.
    metadata_paths = download_directory.glob("*/bundle.json")
    return next((path.parent for path in metadata_paths), download_directory)


def _find_version(client: "MlflowClient", uri: str) -> "ModelVersion":
    name, alias, requested_version = parse_model_uri(uri)
    model = None
    with _suppress_mlflow_error("RESOURCE_DOES_NOT_EXIST"):
        model = client.get_registered_model(name)
    if model is None:
        known_names = [other.name for other in client.search_registered_models()]
        hint = suggest_name(name, known_names) if known_names else "Run `orchestrator register`."
        raise BundleError(f"No model is registered as {name}. {hint}")
    version = requested_version or model.aliases.get(alias)
    if "latest" in (alias, requested_version):
        version = max((int(latest.version) for latest in model.latest_versions), default=None)
    with _suppress_mlflow_error("RESOURCE_DOES_NOT_EXIST"):
        if version:
            return client.get_model_version(name, str(version))
    aliases = f"the aliases {format_list(model.aliases)}" if model.aliases else "no alias"
    raise BundleError(
        f"There is no {uri}. The model {name} has {aliases}. The MLflow UI lists its versions."
    )


@contextmanager
def _suppress_mlflow_error(error_code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
