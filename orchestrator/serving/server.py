"""uvicorn on a background thread, so that the caller may run an event loop of its own."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import Self, override

import uvicorn

from orchestrator.inference.model import Model
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.serving.app import create_app
from orchestrator.serving.limits import RequestLimits
from orchestrator.serving.listener import ListeningSocket
from orchestrator.serving.security import HeaderLimitProtocol, OriginCheckMiddleware
from orchestrator.serving.service import PredictionService

_SHUTDOWN_TIMEOUT_SECONDS = 2  # for requests in flight
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
_STARTUP_POLL_INTERVAL_SECONDS = 0.005
_LIBRARY_LOGGERS = ("uvicorn.error", "uvicorn.access", "python_multipart.multipart")


class PredictionServer:
    """A server that listens at `url` from its construction until `stop` or the end of `with`."""

    def __init__(
        self,
        model: Model,
        name: str,
        listener: ListeningSocket,
        reporter: ProgressReporter,
        limits: RequestLimits,
    ) -> None:
        self.url = listener.url
        server_future: Future[uvicorn.Server] = Future()

        def run_server() -> None:
            try:
                with (
                    _suppress_library_logs(),
                    closing(PredictionService(model, name, limits)) as service,
                ):
                    server = _create_uvicorn_server(service, listener, reporter)
                    server_future.set_result(server)
                    server.run([listener.socket])
            except Exception as error:
                if server_future.done():
                    raise
                server_future.set_exception(error)

        self._thread = threading.Thread(target=run_server, name="server", daemon=True)
        self._thread.start()
        self._uvicorn = server_future.result()
        wait_until(
            lambda: self._uvicorn.started or not self.is_running,
            interval_seconds=_STARTUP_POLL_INTERVAL_SECONDS,
        )

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Stop the server and wait for its thread. Requests in flight get 2 s to finish."""
        self._uvicorn.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<PredictionServer at {self.url}{'' if self.is_running else ', stopped'}>"


class _EmbeddedConfig(uvicorn.Config):
    @override
    def configure_logging(self) -> None:
        """Leave the logging configuration of the calling program unchanged."""


def _create_uvicorn_server(
    service: PredictionService, listener: ListeningSocket, reporter: ProgressReporter
) -> uvicorn.Server:
    loopback_host = listener.host if listener.is_loopback else None
    config = _EmbeddedConfig(
        OriginCheckMiddleware(create_app(service, reporter), loopback_host),
        interface="asgi3",
        http=HeaderLimitProtocol,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


@contextmanager
def _suppress_library_logs() -> Iterator[None]:
    """Drop the non-critical records that uvicorn and python-multipart log on the current thread.

    The app reports its own failures, and clients see their errors in the response.
    """
    thread_id = threading.get_ident()

    def should_log(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL or threading.get_ident() != thread_id

    for name in _LIBRARY_LOGGERS:
        logging.getLogger(name).addFilter(should_log)
    try:
        yield
    finally:
        for name in _LIBRARY_LOGGERS:
            logging.getLogger(name).removeFilter(should_log)
