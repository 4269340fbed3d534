"""The interface through which lower layers report progress, independent of any terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

AdvanceProgress = Callable[[int], None]


class ProgressReporter:
    """A reporter that discards everything. `console.display` has the subclasses that print."""

    # Work for this process to do while it waits for subprocesses.
    on_idle: Callable[[], object] = staticmethod(lambda: None)

    def log_info(self, message: str) -> None:
        """Show `message` to the user."""

    @contextmanager
    def track_task(
        self, label: str, total: int | None = None, unit: Literal["items", "bytes"] = "items"
    ) -> Iterator[AdvanceProgress]:
        """Show the progress of a slow task. Yield a function that takes each completed amount."""
        yield lambda amount: None


class DeduplicatingReporter(ProgressReporter):
    """Forwards each distinct, non-empty message to `reporter` once, and shows no task progress."""

    def __init__(self, reporter: ProgressReporter) -> None:
        self._reporter = reporter
        self._seen_messages: set[str] = set()

    def log_info(self, message: str) -> None:
        if message and message not in self._seen_messages:
            self._seen_messages.add(message)
            self._reporter.log_info(message)
