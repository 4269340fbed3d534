import time

import pytest

from orchestrator.tracking import names
from orchestrator.tracking.records import TagsRecord
from orchestrator.tracking.tracker import Tracker


class SimulatedCrash(BaseException):
    pass


@pytest.fixture
def crash_after(monkeypatch):
    """Return a function that makes the next command stop writing after `record_count` records.

    The journal is then in the state that SIGKILL would leave.
    """
    original_append = Tracker._append

    def schedule_crash(record_count):
        def append_or_crash(tracker, record):
            nonlocal record_count
            is_heartbeat = isinstance(record, TagsRecord) and names.HEARTBEAT_TAG in record.tags
            record_count -= tracker._has_opened_run and not is_heartbeat
            if record_count < 0 and not tracker._journal_error:
                time.sleep(0.3)  # let the queued checkpoints be written
                tracker._journal_error = SimulatedCrash("Simulated power failure.")
                monkeypatch.setattr(Tracker, "_append", original_append)
            original_append(tracker, record)

        monkeypatch.setattr(Tracker, "_append", append_or_crash)

    return schedule_crash
