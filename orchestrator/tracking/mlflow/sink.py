"""The interface for writing to a tracking store, and the per-run updates that it takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from orchestrator.tracking import names
from orchestrator.tracking.records import (
    CloseRunRecord,
    DatasetInfo,
    DatasetsRecord,
    MetricsRecord,
    OpenRunRecord,
    OperationRecord,
    ReopenRunRecord,
    TagsRecord,
)

MetricPoint = tuple[str, float, int, int]  # name, value, time in milliseconds, step
RunsCreatedCallback = Callable[[dict[str, str]], None]  # takes the new runs' ids, by run key
_MAX_VALUE_LENGTH = 5000
_REOPEN_TAGS = {names.STATUS_TAG: "running", names.REASON_TAG: "", names.BEST_SO_FAR_TAG: ""}


@dataclass(frozen=True)
class RunCreation:
    name: str
    start_time_ms: int
    parent_key: str | None
    tags: dict[str, str]


@dataclass
class RunUpdate:
    """All the changes that a batch of records makes to one MLflow run."""

    key: str
    creation: RunCreation | None = None
    points: list[MetricPoint] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    datasets: list[DatasetInfo] = field(default_factory=list)
    status: str | None = None  # the new MLflow status, if it changes
    end_time_ms: int | None = None

    def apply_record(self, record: OperationRecord) -> None:
        time_ms = record.time_ms
        if isinstance(record, MetricsRecord):
            for name, value in record.metrics.items():
                self.points.append((names.sanitize_name(name), value, time_ms, record.step))
        elif isinstance(record, TagsRecord):
            self.tags |= _truncate_values(record.tags)
        elif isinstance(record, DatasetsRecord):
            self.datasets += record.datasets
        elif isinstance(record, OpenRunRecord):
            for name, text in record.params.items():
                self.params[names.sanitize_name(name)] = text[:_MAX_VALUE_LENGTH]
            tags = {names.KEY_TAG: self.key, names.FORMAT_TAG: str(names.FORMAT_VERSION)}
            tags |= _truncate_values(record.tags)
            self.creation = RunCreation(record.name, time_ms, record.parent_key, tags)
        elif isinstance(record, CloseRunRecord):
            self.tags |= _truncate_values(record.tags) | {names.STATUS_TAG: record.status}
            self.status, self.end_time_ms = names.MLFLOW_STATUS[record.status], time_ms
        elif isinstance(record, ReopenRunRecord):
            self.tags |= _REOPEN_TAGS
            self.status, self.end_time_ms = "RUNNING", None


class MlflowSink(Protocol):
    """A writer to one experiment. Both methods are idempotent, and skip deleted runs."""

    def write_updates(
        self,
        updates: Sequence[RunUpdate],
        run_ids: Mapping[str, str],
        on_created: RunsCreatedCallback,
    ) -> None:
        """Apply `updates`. `on_created` must add the ids that it receives to `run_ids`."""

    def upload_artifacts(self, artifacts: Sequence[tuple[str, Path]]) -> None:
        """Upload `artifacts`, which are pairs of a run id and a file or directory."""


def group_run_updates(records: Iterable[OperationRecord]) -> list[RunUpdate]:
    """Merge `records` into one update per run. A parent's update precedes its children's."""
    updates: dict[str, RunUpdate] = {}
    for record in records:
        key = record.run_key
        update = updates.get(key) or updates.setdefault(key, RunUpdate(key))
        update.apply_record(record)
    return list(updates.values())


def _truncate_values(tags: dict[str, str]) -> dict[str, str]:
    return {name: value[:_MAX_VALUE_LENGTH] for name, value in tags.items()}
