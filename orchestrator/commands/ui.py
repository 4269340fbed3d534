"""The `ui` command: the MLflow UI for the tracking store."""

from collections.abc import Callable
from contextlib import ExitStack

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.runs import sync_store
from orchestrator.config.resolution import compose_run
from orchestrator.driver.signals import handle_stop_signals
from orchestrator.errors import OrchestratorError
from orchestrator.polling import wait_until
from orchestrator.progress import DeduplicatingReporter, ProgressReporter
from orchestrator.tracking.mlflow.queries import resolve_landing_page
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.mlflow.ui import run_ui_server
from orchestrator.tracking.remote_journals import list_remote_journals

_REMOTE_SYNC_INTERVAL_SECONDS = 10


def run_ui(
    invocation: Invocation,
    port: int | None,
    reporter: ProgressReporter,
    on_ready: Callable[[str], None],
) -> None:
    """Serve the UI on `port` until a stop signal, and pass its URL to `on_ready`.

    Cluster jobs' results are synced while it runs. A tracking server has its own UI, so in that
    case only report the server's URL.
    """
    tracking = compose_run(invocation.overrides, invocation.config_dir).tracking
    store = TrackingStore.from_uri(tracking.uri)
    with reporter.track_task("Opening the store"):
        get_url = resolve_landing_page(sync_store(store, reporter), tracking.experiment)
    if store.is_server:
        on_ready(get_url())
        return
    with handle_stop_signals() as stop, ExitStack() as stack:
        with reporter.track_task("Starting the MLflow UI"):
            server = stack.enter_context(run_ui_server(store, port))
        on_ready(get_url())
        reporter.log_info("Press Ctrl-C to stop.")
        sync_reporter, timeout_seconds = DeduplicatingReporter(reporter), 0
        while not wait_until(
            lambda: stop.is_requested or server.poll() is not None, timeout_seconds
        ):
            if any(list_remote_journals()):
                sync_store(store, sync_reporter, include_trial_bundles=True)
            timeout_seconds = _REMOTE_SYNC_INTERVAL_SECONDS
        if not stop.is_requested:
            raise OrchestratorError(f"The MLflow server exited with status {server.returncode}.")
