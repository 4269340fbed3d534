"""The poll loop for conditions that offer no blocking wait."""

import math
import time
from collections.abc import Callable


def wait_until[Value](
    get_value: Callable[[], Value], timeout_seconds: float = math.inf, interval_seconds: float = 0.1
) -> Value:
    """Call `get_value` every `interval_seconds` until it returns a true value, and return that.

    Return the last, false value after `timeout_seconds`. Exceptions of `get_value` propagate.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()) and (remaining_seconds := deadline - time.monotonic()) > 0:
        time.sleep(min(interval_seconds, remaining_seconds))
    return value
