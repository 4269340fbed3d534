"""Resolution of a MODEL argument (a directory, a run ID or a models:/ URI) to a loaded bundle."""

from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.runs import get_store, sync_store
from orchestrator.config.resolution import compose_run
from orchestrator.errors import BundleError, ConfigError
from orchestrator.formatting import format_list
from orchestrator.progress import ProgressReporter
from orchestrator.tracking.mlflow.queries import StoredRun, fetch_bundle, find_run
from orchestrator.tracking.mlflow.registry import MODEL_URI_SCHEME, fetch_registered_bundle
from orchestrator.tracking.mlflow.sqlite_lookup import find_cached_bundle
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.remote_journals import list_remote_journals

if TYPE_CHECKING:
    from orchestrator.inference.model import Model

LOAD_OVERRIDE_KEYS = ("tracking.uri", "compute.device")


def load_model(
    model: str | Path, invocation: Invocation, reporter: ProgressReporter, trust: bool
) -> "Model":
    """Load the bundle that `model` names. `trust` allows code that was trained elsewhere."""
    check_override_keys(invocation, LOAD_OVERRIDE_KEYS)
    device = compose_run(invocation.overrides).compute.device if invocation.overrides else "auto"
    source = _resolve_source(model, invocation, reporter)
    if isinstance(source, TrackingStore):
        cached_directory = find_cached_bundle(source, str(model), reporter)
        source = cached_directory or _fetch_from_store(source, str(model))[0]
    from orchestrator.inference.model import Model

    return Model(source, device, reporter, trust)


def locate_bundle(
    model: str | Path, invocation: Invocation, reporter: ProgressReporter
) -> tuple[Path, StoredRun | None]:
    """Return the bundle directory of `model`, and its run if `model` is a run ID."""
    source = _resolve_source(model, invocation, reporter)
    if isinstance(source, TrackingStore):
        return _fetch_from_store(source, str(model))
    return source, None


def check_override_keys(invocation: Invocation, allowed_keys: tuple[str, ...]) -> None:
    """Raise ConfigError if `invocation` overrides a setting that is not in `allowed_keys`."""
    if rejected_keys := [key for key in invocation.override_keys if key not in allowed_keys]:
        raise ConfigError(
            f"Cannot override {format_list(rejected_keys)}: a trained model keeps its training "
            f"settings. This command accepts only {format_list(allowed_keys)}."
        )


def _resolve_source(
    model: str | Path, invocation: Invocation, reporter: ProgressReporter
) -> Path | TrackingStore:
    """Return the directory `model`, or the store if `model` is a URI or a run ID prefix."""
    if str(model).startswith(MODEL_URI_SCHEME):
        return get_store(invocation)
    if (directory := Path(model).expanduser()).exists():
        return directory
    if not str(model).isalnum():
        raise BundleError(
            f"{model} is not a directory, a run ID or models:/NAME@ALIAS. Check the path."
        )
    store = get_store(invocation)
    if any(list_remote_journals()):
        sync_store(store, reporter)
    return store


def _fetch_from_store(store: TrackingStore, model: str) -> tuple[Path, StoredRun | None]:
    if model.startswith(MODEL_URI_SCHEME):
        return fetch_registered_bundle(store, model), None
    run = find_run(store, model)
    return fetch_bundle(store, run), run
