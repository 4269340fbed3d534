"""The state of a run or sweep, rebuilt by replaying its journal."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from orchestrator.tracking.journal import Journal, read_json_lines
from orchestrator.tracking.records import (
    CloseRunRecord,
    MetricsRecord,
    OpenRunRecord,
    OperationRecord,
    ReopenRunRecord,
    StateRecord,
    decode_operation,
    decode_record,
)

MetricCurves = dict[str, dict[int, float]]  # values by metric name and step
_RUN_KEY_SEARCH_BYTES = 100  # a line's run key is within this distance of its start


@dataclass
class RunHistory:
    """What the journal has recorded about one MLflow run."""

    last_record_ms: int = 0  # 0 if the run was never opened
    # By series name. A resumed job repeats some points, which must not be logged twice.
    last_point_numbers: dict[str, int] = field(default_factory=dict)
    scalar_metrics: dict[str, tuple[int, float]] = field(default_factory=dict)  # (step, value)
    last_point: dict[str, float] = field(default_factory=dict)
    epoch_count: int = 0
    close_record: CloseRunRecord | None = None  # None while the run is open

    def apply_record(self, record: OperationRecord) -> None:
        self.last_record_ms = record.time_ms
        if isinstance(record, MetricsRecord):
            if record.point_id:
                self.last_point_numbers.update([record.point_id])
                self.last_point = record.metrics
                self.epoch_count = int(record.metrics.get("epoch", self.epoch_count))
            else:
                for name, value in record.metrics.items():
                    self.scalar_metrics[name] = record.step, value
        elif isinstance(record, CloseRunRecord):
            self.close_record = record
        elif isinstance(record, ReopenRunRecord):
            self.close_record = None


class JournalHistory:
    """A snapshot of `journal`, which records that are appended later do not update."""

    def __init__(self, journal: Journal) -> None:
        journal.check_version()
        self.runs: dict[str, RunHistory] = defaultdict(RunHistory)  # by run key
        self.state_records: list[StateRecord] = []  # in journal order
        self.name = ""  # of the top-level run, once it has been opened
        for fields, _ in read_json_lines(journal.records_path):
            record = decode_record(fields)
            if isinstance(record, OperationRecord):
                self.runs[record.run_key].apply_record(record)
                if isinstance(record, OpenRunRecord) and record.run_key == journal.key:
                    self.name = record.name
                elif isinstance(record, CloseRunRecord) and record.state_record:
                    self.state_records.append(record.state_record)
            elif record:
                self.state_records.append(record)

    def get_state_records[R: StateRecord](self, record_type: type[R]) -> list[R]:
        return [record for record in self.state_records if isinstance(record, record_type)]


def read_metric_curves(journal: Journal, keys: list[str]) -> dict[str, MetricCurves]:
    """Return the curves of the runs in `keys`.

    Lines are filtered before they are parsed, because a sweep's journal may have a million.
    """
    curves: dict[str, MetricCurves] = {key: defaultdict(dict) for key in keys}
    key_pattern = re.compile("|".join(keys).encode())
    with journal.records_path.open("rb") as file:
        for line in file:
            is_requested = key_pattern.search(line, 0, _RUN_KEY_SEARCH_BYTES)
            if is_requested and b'"count"' in line and line.endswith(b"\n"):
                record = decode_operation(json.loads(line))
                if isinstance(record, MetricsRecord) and record.point_id:
                    for name, value in record.metrics.items():
                        curves[record.run_key][name][record.step] = value
    return curves
