"""The `serve` command: starts and stops the prediction server."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.load import load_model
from orchestrator.driver.signals import handle_stop_signals
from orchestrator.errors import OrchestratorError
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.serving.limits import RequestLimits
from orchestrator.serving.listener import open_listening_socket

if TYPE_CHECKING:
    from orchestrator.inference.model import Model
    from orchestrator.serving.server import PredictionServer


def start_server(
    model: str | Path,
    invocation: Invocation,
    host: str,
    port: int | None,
    reporter: ProgressReporter,
    trust: bool,
) -> "PredictionServer":
    """Serve `model` on a background thread, and return once the server accepts requests."""
    # Bind before the slow model load, so that a port in use is reported immediately.
    listener = open_listening_socket(host, port)
    with ExitStack() as on_failure, reporter.track_task("Loading the model"):
        on_failure.enter_context(listener.socket)
        loaded_model = load_model(model, invocation, reporter, trust)
        from orchestrator.serving.server import PredictionServer

        name = _get_display_name(loaded_model)
        server = PredictionServer(loaded_model, name, listener, reporter, RequestLimits())
        on_failure.pop_all()
    if not listener.is_loopback:
        reporter.log_info(
            f"The server has no authentication: anyone who can connect to {host} can use the model."
        )
    return server


def serve_until_signaled(server: "PredictionServer", on_ready: Callable[[str], None]) -> None:
    """Call `on_ready` with the URL, block until SIGINT or SIGTERM, and then stop `server`."""
    with handle_stop_signals() as stop, server:
        on_ready(server.url)
        wait_until(lambda: stop.is_requested or not server.is_running)
        if not stop.is_requested:
            raise OrchestratorError("The server thread exited unexpectedly.")


def _get_display_name(model: "Model") -> str:
    """Return the name of the training data of `model`, without revealing a path to clients."""
    settings = model.description.data_settings
    # "digits" is the default of data.name, which data.path overrides.
    if settings.get("path") and settings.get("name") in (None, "digits"):
        return Path(settings["path"]).name
    return str(settings.get("name") or "model")
