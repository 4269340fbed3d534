"""An asyncio event loop on a background thread, with callbacks on the thread that started it."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, cast

_CANCELLED = object()


class BackgroundEventLoop:
    """Runs one coroutine to completion on behalf of synchronous code.

    The loop needs its own thread because the caller's may already run one, as in Jupyter. The
    calling thread meanwhile executes the coroutine's callbacks, so they keep its context variables
    and thread-local state, and a KeyboardInterrupt interrupts them.
    """

    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._return_values: queue.SimpleQueue[object] = queue.SimpleQueue()

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, and execute its callbacks on this thread until it finishes.

        If a callback or a signal handler raises, cancel `coroutine`, wait for its cleanup and
        propagate the exception.
        """
        loop = asyncio.new_event_loop()
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: loop.stop())
        task.add_done_callback(lambda _: self._callbacks.put(None))
        thread = threading.Thread(target=loop.run_forever, name="event-loop", daemon=True)
        thread.start()
        try:
            while callback := self._callbacks.get():
                self._return_values.put(callback())
        finally:
            loop.call_soon_threadsafe(task.cancel)
            self._return_values.put(_CANCELLED)
            try:
                _join_uninterruptibly(thread)
            finally:
                loop.close()
        task.result()

    def call_on_caller[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return `function(*arguments)`, executed on the thread that called `run`.

        This blocks the loop on purpose: no other task observes a callback's intermediate state.
        """
        self._callbacks.put(partial(function, *arguments))
        return_value = self._return_values.get()
        if return_value is _CANCELLED:
            self._return_values.put(_CANCELLED)  # Later calls must not block either.
            raise asyncio.CancelledError
        return cast(Result, return_value)


def _join_uninterruptibly(thread: threading.Thread) -> None:
    """Wait for `thread`, and defer any KeyboardInterrupt until it has exited.

    Otherwise the caller would shut Ray down while `thread` is inside a Ray call, and the thread's
    next call would automatically start a new Ray instance with Ray's default settings.
    """
    interrupt = None
    while thread.is_alive():
        try:
            thread.join()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
