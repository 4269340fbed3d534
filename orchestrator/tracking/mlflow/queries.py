"""Queries for the runs in a tracking store, and for their bundles."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import BundleError, TrackingError
from orchestrator.formatting import format_ambiguous_id
from orchestrator.storage.local import build_directory_atomically, get_home_directory
from orchestrator.tracking import names
from orchestrator.tracking.journal import compute_bundle_hash, get_run_directory
from orchestrator.tracking.mlflow import views
from orchestrator.tracking.mlflow.store import TrackingStore

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_PAGE_SIZE = 1000
_MAX_PREFIX_MATCHES = 6  # listed in the error for an ambiguous id prefix


@dataclass(frozen=True)
class StoredRun:
    """A run as read from the tracking store."""

    run_id: str
    experiment_id: str
    name: str
    start_time: datetime
    link: str
    trials_link: str
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    end_time_ms: int | None
    is_stale: bool  # its status is RUNNING, but its heartbeat has timed out

    @property
    def local_bundle(self) -> Path | None:
        return find_local_bundle(self.run_id, self.end_time_ms, self.tags)


def list_recent_runs(store: TrackingStore, limit: int) -> list[StoredRun]:
    """Return the newest runs and sweeps first, without the sweeps' trials."""
    with store.open_client() as client:
        runs = _search_runs(client, names.TOP_LEVEL_RUNS_FILTER, min(limit, _PAGE_SIZE))
        return [_to_stored_run(run, store) for run in islice(runs, limit)]


def find_run(store: TrackingStore, prefix: str) -> StoredRun:
    """Return the one run whose id, or else whose key, starts with `prefix`."""
    prefix = prefix.lower()
    runs: list[Run] = []
    with store.open_client() as client:
        if re.fullmatch(r"[0-9a-f]{1,32}", prefix):
            # A command prints the key instead of the id while the server is unreachable.
            for column in ("run_id", f"tags.`{names.KEY_TAG}`"):
                matches = _search_runs(client, f"{column} LIKE '{prefix}%'", _MAX_PREFIX_MATCHES)
                if runs := list(islice(matches, _MAX_PREFIX_MATCHES)):
                    break
    if not runs:
        raise TrackingError(
            f"No run's id starts with {prefix} in {store}. List the runs with `orchestrator runs`."
        )
    if len(runs) > 1:
        raise TrackingError(format_ambiguous_id(prefix, (run.info.run_id for run in runs)))
    return _to_stored_run(runs[0], store)


def list_trial_runs(store: TrackingStore, sweep: StoredRun) -> list[StoredRun]:
    with store.open_client() as client:
        runs = _search_runs(client, f"tags.`{names.PARENT_TAG}` = '{sweep.run_id}'", _PAGE_SIZE)
        return [_to_stored_run(run, store) for run in runs]


def find_stale_runs(client: "MlflowClient") -> list[str]:
    """Return the ids of the top-level runs whose heartbeat timed out, and of their open trials."""
    run_filter = f"status = 'RUNNING' AND tags.`{names.KIND_TAG}` LIKE '%'"
    running = {run.info.run_id: run for run in _search_runs(client, run_filter, _PAGE_SIZE)}
    parents = {
        run_id: run.data.tags.get(names.PARENT_TAG, run_id) for run_id, run in running.items()
    }
    # A replicate is two levels below its sweep.
    roots = {run_id: parents.get(parent, parent) for run_id, parent in parents.items()}
    return [
        run_id for run_id, root in roots.items() if root in running and _is_stale(running[root])
    ]


def find_local_bundle(run_id: str, end_time_ms: int | None, tags: dict[str, str]) -> Path | None:
    """Return the run's current bundle if it was trained on, or downloaded to, this machine."""
    # Anyone with write access to the store can set these tags, so reject values that are paths.
    key = tags.get(names.BEST_KEY_TAG) or tags.get(names.KEY_TAG, "")
    trained = get_run_directory(key if key.isalnum() else run_id) / names.BUNDLE_ARTIFACT
    expected_hash = tags.get(names.BUNDLE_TAG)
    if trained.exists() and (not expected_hash or expected_hash == compute_bundle_hash(trained)):
        return trained
    downloaded = _get_download_directory(run_id, end_time_ms) / names.BUNDLE_ARTIFACT
    return downloaded if downloaded.exists() else None


def fetch_bundle(store: TrackingStore, run: StoredRun) -> Path:
    """Return the directory of the run's bundle, downloading it if it is not on this machine."""

    def download_bundle(staging_directory: Path) -> None:
        with store.open_client() as client:
            if not client.list_artifacts(run.run_id, names.BUNDLE_ARTIFACT):
                status = run.tags.get(names.STATUS_TAG, "still running")
                raise BundleError(
                    f"Run {run.run_id} ({status}) has no model. If a cluster trained it, run "
                    "`orchestrator sync`. Otherwise choose another run."
                )
            client.download_artifacts(run.run_id, names.BUNDLE_ARTIFACT, str(staging_directory))

    if bundle := run.local_bundle:
        return bundle
    directory = _get_download_directory(run.run_id, run.end_time_ms)
    return build_directory_atomically(directory, download_bundle) / names.BUNDLE_ARTIFACT


def resolve_landing_page(store: TrackingStore, experiment_name: str) -> Callable[[], str]:
    """Return a function that builds the experiment's URL. Call it once the UI has its port."""
    with store.open_client() as client:
        if (experiment := client.get_experiment_by_name(experiment_name)) is None:
            return store.build_ui_url
    has_overview = views.get_view_tag(views.OVERVIEW_VIEW_ID) in experiment.tags
    view = views.OVERVIEW_VIEW_ID if has_overview else None
    return partial(store.build_ui_url, experiment.experiment_id, view=view)


def _get_download_directory(run_id: str, end_time_ms: int | None) -> Path:
    # The name includes the end time because a resume may replace the run's bundle.
    return get_home_directory() / "downloads" / f"{run_id}-{end_time_ms}"


def _search_runs(client: "MlflowClient", run_filter: str, page_size: int) -> Iterator["Run"]:
    """Yield the runs that match `run_filter` in every experiment."""
    experiments = client.search_experiments()
    experiment_ids = [experiment.experiment_id for experiment in experiments]
    while experiments.token:
        experiments = client.search_experiments(page_token=experiments.token)
        experiment_ids += [experiment.experiment_id for experiment in experiments]
    token = None
    while experiment_ids:
        page = client.search_runs(
            experiment_ids, run_filter, max_results=page_size, page_token=token
        )
        yield from page
        if not (token := page.token):
            return


def _to_stored_run(run: "Run", store: TrackingStore) -> StoredRun:
    return StoredRun(
        run_id=run.info.run_id,
        experiment_id=run.info.experiment_id,
        name=run.info.run_name or "",
        start_time=datetime.fromtimestamp(run.info.start_time / 1000).astimezone(),
        link=store.build_ui_url(run.info.experiment_id, run.info.run_id),
        trials_link=store.build_ui_url(run.info.experiment_id, view=run.info.run_id),
        params=run.data.params,
        metrics=run.data.metrics,
        tags=run.data.tags,
        end_time_ms=run.info.end_time,
        is_stale=_is_stale(run),
    )


def _is_stale(run: "Run") -> bool:
    last_heartbeat_ms = run.data.tags.get(names.HEARTBEAT_TAG, "")
    if run.info.status != "RUNNING" or not last_heartbeat_ms.isdecimal():
        return False
    return time.time() - int(last_heartbeat_ms) / 1000 > names.HEARTBEAT_TIMEOUT_SECONDS
