"""Finds the processes that a command started, including those that detach from it."""

import os
import uuid
from contextlib import suppress

import psutil

_MARKER_VARIABLE = "TEST_PROCESS_MARKER"


class ProcessTracker:
    """Tracks every process that inherits `environment`."""

    def __init__(self):
        self._marker = uuid.uuid4().hex
        # Without SPT_NOENV, Ray's workers overwrite their environment with their process title.
        self.environment = os.environ | {_MARKER_VARIABLE: self._marker, "SPT_NOENV": "1"}

    def list_processes(self):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARKER_VARIABLE) == self._marker:
                    processes.append(process)
        return processes
