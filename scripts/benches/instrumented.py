"""Runs the CLI, then prints the tracking wait and the CPU times as a line of JSON."""

import functools
import resource
import threading
import time
from contextlib import suppress

from orchestrator.cli.main import main
from orchestrator.console.output import print_json
from orchestrator.tracking.tracker import Tracker

SECONDS = {"waited": 0.0, "exporter": 0.0}


def get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def add_timing(method):
    @functools.wraps(method)
    def timed_method(*arguments, **options):
        is_exit = method.__name__ == "__exit__"  # the exporter process exits here
        start, child_seconds = time.perf_counter(), is_exit and get_child_cpu_seconds()
        try:
            return method(*arguments, **options)
        finally:
            if threading.current_thread() is threading.main_thread():
                SECONDS["waited"] += time.perf_counter() - start
            if is_exit:
                SECONDS["exporter"] = get_child_cpu_seconds() - child_seconds

    return timed_method


if __name__ == "__main__":
    for name, method in list(vars(Tracker).items()):
        if name in ("__init__", "__exit__") or not name.startswith("_"):
            setattr(Tracker, name, add_timing(method))
    with suppress(SystemExit):
        main()
    print_json(SECONDS | {"driver": time.process_time()})
