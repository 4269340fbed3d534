"""Graceful shutdown: the first SIGINT, SIGTERM or SIGHUP becomes a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.protocol import JobResult


class StopRequest:
    """A flag that the first stop signal sets."""

    is_requested = False

    def mark_interrupted_if_signaled(self, result: JobResult) -> JobResult:
        """Turn a failed `result` into an interrupted one if a stop was requested.

        The signal may also have reached the job's subprocesses, and caused the failure.
        """
        if self.is_requested and result.status == "failed":
            return replace(result, status="interrupted", traceback="")
        return result


@contextmanager
def handle_stop_signals() -> Iterator[StopRequest]:
    """Yield a StopRequest for the first signal. A second signal raises KeyboardInterrupt.

    Outside the main thread, where Python allows no signal handlers, the request is never set.
    """
    request = StopRequest()

    def on_signal(*_: object) -> None:
        if request.is_requested:
            raise KeyboardInterrupt
        request.is_requested = True

    signal_numbers = []
    if threading.current_thread() is threading.main_thread():
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal_numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, on_signal) for number in signal_numbers}
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
