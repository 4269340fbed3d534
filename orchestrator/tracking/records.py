"""The types of journal records, and their JSON form (journal format version 1).

A record is either an operation, which is exported to MLflow, or a state record, which only a
resume reads. The JSON keys are a stored format and differ from the field names: each class's
`to_json` and `from_json` hold the mapping.

These are plain dataclasses, because a packed sweep appends and exports thousands of records a
second and validation would dominate that cost.
"""

import base64
import json
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from orchestrator.spec.data import DataSpec, Split, is_s3_uri
from orchestrator.spec.run import RunStatus
from orchestrator.spec.space import Params

JsonObject = dict[str, Any]
RunKind = Literal["run", "sweep"]
_DATASET_CONTEXTS = {"train": "training", "val": "validation", "test": "testing"}
_MAX_DATASET_NAME_LENGTH = 500


# State records. They must not contain secrets, because they are stored without redaction.


@dataclass(slots=True)
class JobPlan:
    """The part of a plan that applies only to a job that was submitted to a cluster."""

    job_id: str  # the Ray Jobs submission id
    submit_time: float  # seconds since the epoch
    submission_json: str
    submit_command: str
    tags: dict[str, str]  # MLflow tags that only the submitting machine knows
    home_directory: str  # what `~` means in the settings
    overrides: Params  # applied on the head node only
    data_copies: dict[str, str]  # the URI of each uploaded data source, by its origin
    user_requirements: list[str]
    installs_base_requirements: bool

    def to_json(self) -> JsonObject:
        return {
            "copies": self.data_copies,
            "installs": {"own": self.user_requirements, "base": self.installs_base_requirements},
            "job": self.job_id,
            "time": self.submit_time,
            "submission": self.submission_json,
            "submitted_with": self.submit_command,
            "tags": self.tags,
            "home": self.home_directory,
            "changes": self.overrides,
        }

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        requirements = fields.get("installs", {})
        return cls(
            job_id=fields["job"],
            submit_time=fields.get("time", 0),
            submission_json=fields["submission"],
            submit_command=fields["submitted_with"],
            tags=fields.get("tags", {}),
            home_directory=fields["home"],
            overrides=fields["changes"],
            data_copies=fields.get("copies", {}),
            user_requirements=requirements.get("own", []),
            installs_base_requirements=requirements.get("base", False),
        )


@dataclass(slots=True)
class PlanRecord:
    """The configuration that a command ran with. Each resume and each submission appends one."""

    run_kind: RunKind
    command: str  # the command line that first started the run
    config_yaml: str  # from `UnresolvedConfig.to_yaml`
    settings: Params  # the resolved, redacted settings, by dotted key
    working_directory: str
    store_name: str
    checkpoint_path: str | None
    job: JobPlan | None = None

    def to_json(self) -> JsonObject:
        return {
            "kind": "plan",
            "of": self.run_kind,
            "command": self.command,
            "brief": self.config_yaml,
            "settings": self.settings,
            "folder": self.working_directory,
            "store": self.store_name,
            "checkpoints": self.checkpoint_path,
        } | (self.job.to_json() if self.job else {})

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(
            run_kind=fields["of"],
            command=fields["command"],
            config_yaml=fields["brief"],
            settings=fields["settings"],
            working_directory=fields["folder"],
            store_name=fields["store"],
            checkpoint_path=fields.get("checkpoints"),
            job=JobPlan.from_json(fields) if "job" in fields else None,
        )


@dataclass(slots=True)
class CodeRecord:
    """A snapshot of the user code that `targets` refer to."""

    targets: tuple[str, ...]
    working_directory: str
    archive: bytes = field(repr=False)  # a zip file

    def to_json(self) -> JsonObject:
        return {
            "kind": "code",
            "targets": list(self.targets),
            "folder": self.working_directory,
            "archive": base64.b64encode(self.archive).decode(),
        }

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(tuple(fields["targets"]), fields["folder"], base64.b64decode(fields["archive"]))


@dataclass(slots=True)
class DataRecord:
    """The fingerprint of a prepared dataset, from which a resume detects changed data."""

    dataset_key: str  # the data settings that identify the dataset, as JSON
    fingerprint: str

    def to_json(self) -> JsonObject:
        return {"kind": "data", "of": self.dataset_key, "fingerprint": self.fingerprint}

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(fields["of"], fields["fingerprint"])


@dataclass(slots=True)
class TrialsSampledRecord:
    """The sampler's values for the next trials, and the trial indices of each resulting pack."""

    sampled_params: list[Params]
    packs: list[list[int]]
    stage: int = 0  # 0 is the search; each set of replicates has a later stage

    def to_json(self) -> JsonObject:
        return {
            "kind": "drawn",
            "values": self.sampled_params,
            "packs": self.packs,
            "stage": self.stage,
        }

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(fields["values"], fields["packs"], fields.get("stage", 0))


@dataclass(slots=True)
class RungReportedRecord:
    """The objective values that were reported to the pruner. Only stage 0 prunes."""

    rung: int
    values: dict[int, float]  # by trial index

    def to_json(self) -> JsonObject:
        pairs = [list(pair) for pair in self.values.items()]
        return {"kind": "judged", "rung": self.rung, "values": pairs}

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(fields["rung"], dict(fields["values"]))


@dataclass(slots=True)
class TrialSummary:
    """The result of one trial, as part of a state record."""

    trial_index: int
    best_validation: JsonObject | None  # a serialized ValidationEvent of the training layer
    status: RunStatus
    reason: str
    elapsed_seconds: float  # from the start of the sweep to the end of the trial

    def to_json(self) -> JsonObject:
        return {
            "number": self.trial_index,
            "best": self.best_validation,
            "status": self.status,
            "reason": self.reason,
            "seconds": self.elapsed_seconds,
        }

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        seconds = fields.get("seconds", 0)
        return cls(fields["number"], fields["best"], fields["status"], fields["reason"], seconds)


@dataclass(slots=True)
class TrialCompletedRecord:
    """A trial that a resume does not run again, unless it failed before a RetryRecord."""

    trial: TrialSummary
    stage: int = 0

    def to_json(self) -> JsonObject:
        return {"kind": "settled", "stage": self.stage} | self.trial.to_json()

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(TrialSummary.from_json(fields), fields.get("stage", 0))


@dataclass(slots=True)
class SearchStartedRecord:
    """The start of a sweep's search, which supersedes an earlier SearchEndedRecord."""

    def to_json(self) -> JsonObject:
        return {"kind": "search"}


@dataclass(slots=True)
class SearchEndedRecord:
    """The end of a sweep's search, with the settings that it ended under."""

    trial_count: int
    seed_count: int | None  # sweep.seeds
    top_count: int  # sweep.top
    incomplete_trials: list[TrialSummary]  # stopped early, so a resume could continue them

    def to_json(self) -> JsonObject:
        return {
            "kind": "search",
            "trials": self.trial_count,
            "reruns": [self.seed_count, self.top_count],
            "cut_off": [trial.to_json() for trial in self.incomplete_trials],
        }

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        seed_count, top_count = fields["reruns"]
        incomplete_trials = [TrialSummary.from_json(trial) for trial in fields["cut_off"]]
        return cls(fields["trials"], seed_count, top_count, incomplete_trials)


@dataclass(slots=True)
class ReplicatesRecord:
    """The start of a stage that reruns the best trials with new seeds."""

    stage: int
    space: dict[str, list[int]]  # the trial numbers under "trial", and the seeds under "seed"

    def to_json(self) -> JsonObject:
        return {"kind": "reruns", "stage": self.stage, "space": self.space}

    @classmethod
    def from_json(cls, fields: JsonObject) -> Self:
        return cls(fields.get("stage", 1), fields["space"])


@dataclass(slots=True)
class RetryRecord:
    """A marker that the trials which failed before it are to be run again."""

    def to_json(self) -> JsonObject:
        return {"kind": "retry"}


@dataclass(slots=True)
class RunCompletedRecord:
    """A marker that a resume with the same settings has nothing to add to the run or sweep."""

    def to_json(self) -> JsonObject:
        return {"kind": "complete"}


StateRecord = (
    PlanRecord
    | CodeRecord
    | DataRecord
    | TrialsSampledRecord
    | RungReportedRecord
    | TrialCompletedRecord
    | SearchStartedRecord
    | SearchEndedRecord
    | ReplicatesRecord
    | RetryRecord
    | RunCompletedRecord
)


# Operations, which are exported to MLflow.


class DatasetInfo(NamedTuple):
    """One split of a dataset, as MLflow lists it. It is stored as a list, in field order."""

    name: str
    digest: str
    source_type: str
    source: str
    profile: str
    context: str


class TrialComparison(NamedTuple):
    """The contents of a sweep's saved MLflow view. It is stored as a list, in field order."""

    name: str
    metrics: list[str]  # the monitored metric first
    is_higher_better: bool
    settings: list[str]  # the swept keys


@dataclass(slots=True)
class OperationRecord:
    """The base class of the records that change one MLflow run."""

    run_key: str
    time_ms: int

    def to_json(self) -> JsonObject:
        raise NotImplementedError

    def _build_json(self, operation: str, /, **fields: Any) -> JsonObject:
        # `read_metric_curves` expects the run key near the start of the line.
        return {"type": operation, "run": self.run_key, "time": self.time_ms, **fields}


@dataclass(slots=True)
class OpenRunRecord(OperationRecord):
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    parent_key: str | None

    def to_json(self) -> JsonObject:
        return self._build_json(
            "open", name=self.name, params=self.params, tags=self.tags, parent=self.parent_key
        )


@dataclass(slots=True)
class ReopenRunRecord(OperationRecord):
    def to_json(self) -> JsonObject:
        return self._build_json("reopen")


@dataclass(slots=True)
class MetricsRecord(OperationRecord):
    metrics: dict[str, float]
    step: int
    # For a point on a curve, the series name and the point's number in it. None for scalars.
    point_id: tuple[str, int] | None = None

    def to_json(self) -> JsonObject:
        fields = self._build_json("log", metrics=self.metrics, step=self.step)
        if self.point_id:
            fields["count"] = self.point_id
        return fields


@dataclass(slots=True)
class TagsRecord(OperationRecord):
    tags: dict[str, str]

    def to_json(self) -> JsonObject:
        return self._build_json("log", tags=self.tags)


@dataclass(slots=True)
class DatasetsRecord(OperationRecord):
    datasets: list[DatasetInfo]

    def to_json(self) -> JsonObject:
        return self._build_json("log", datasets=self.datasets)


@dataclass(slots=True)
class ComparisonRecord(OperationRecord):
    comparison: TrialComparison

    def to_json(self) -> JsonObject:
        return self._build_json("log", comparison=self.comparison)


@dataclass(slots=True)
class ArtifactRecord(OperationRecord):
    path: str  # of a file or directory, relative to the home directory

    def to_json(self) -> JsonObject:
        return self._build_json("file", path=self.path)


@dataclass(slots=True)
class CloseRunRecord(OperationRecord):
    status: RunStatus
    tags: dict[str, str]
    # Stored on the same line, so that a crash cannot keep one record and lose the other.
    state_record: StateRecord | None = None

    def to_json(self) -> JsonObject:
        fields = self._build_json("close", status=self.status, tags=self.tags)
        if self.state_record:
            fields["memo"] = self.state_record.to_json()
        return fields


JournalRecord = OperationRecord | StateRecord


def get_time_ms() -> int:
    return int(time.time() * 1000)


def encode_record(record: JournalRecord) -> JsonObject:
    """Return the JSON object that represents `record` on one journal line."""
    return record.to_json() if isinstance(record, OperationRecord) else {"memo": record.to_json()}


def decode_record(fields: JsonObject) -> JournalRecord | None:
    """Decode one journal line. Return None for the header and for unknown record types."""
    return decode_operation(fields) if "run" in fields else _decode_state_record(fields)


def decode_operation(fields: JsonObject) -> OperationRecord | None:
    """Decode one journal line. Return None unless it is an operation of a known type."""
    if "run" not in fields:
        return None
    key, time_ms = fields["run"], fields["time"]
    match fields["type"]:
        case "log" if "metrics" in fields:
            point_id = tuple(fields["count"]) if "count" in fields else None
            return MetricsRecord(key, time_ms, fields["metrics"], fields["step"], point_id)
        case "log" if "tags" in fields:
            return TagsRecord(key, time_ms, fields["tags"])
        case "log" if "datasets" in fields:
            return DatasetsRecord(key, time_ms, [DatasetInfo(*row) for row in fields["datasets"]])
        case "log" if "comparison" in fields:
            return ComparisonRecord(key, time_ms, TrialComparison(*fields["comparison"]))
        case "file":
            return ArtifactRecord(key, time_ms, fields["path"])
        case "open":
            params, tags = fields.get("params", {}), fields.get("tags", {})
            return OpenRunRecord(key, time_ms, fields["name"], params, tags, fields["parent"])
        case "reopen":
            return ReopenRunRecord(key, time_ms)
        case "close":
            status, tags = fields["status"], fields.get("tags", {})
            return CloseRunRecord(key, time_ms, status, tags, _decode_state_record(fields))
    return None


def _decode_state_record(line: JsonObject) -> StateRecord | None:
    fields = line.get("memo", {})
    match fields.get("kind"):
        case "plan":
            return PlanRecord.from_json(fields)
        case "code":
            return CodeRecord.from_json(fields)
        case "data":
            return DataRecord.from_json(fields)
        case "drawn":
            return TrialsSampledRecord.from_json(fields)
        case "judged":
            return RungReportedRecord.from_json(fields)
        case "settled":
            return TrialCompletedRecord.from_json(fields)
        case "search" if "trials" in fields:
            return SearchEndedRecord.from_json(fields)
        case "search":
            return SearchStartedRecord()
        case "reruns":
            return ReplicatesRecord.from_json(fields)
        case "retry":
            return RetryRecord()
        case "complete":
            return RunCompletedRecord()
    return None


def build_dataset_info(
    spec: DataSpec, name: str, fingerprint: str, split: Split, sample_count: int
) -> DatasetInfo:
    source: JsonObject = {"tags": {}}
    source_type = "code"
    if path := {"val": spec.val_path, "test": spec.test_path}.get(split) or spec.path:
        source_type, source = "s3" if is_s3_uri(path) else "local", {"uri": path}
    elif spec.download:
        source_type, source = "http", {"url": spec.download.url}
    return DatasetInfo(
        name=name[:_MAX_DATASET_NAME_LENGTH],
        digest=f"{fingerprint}-{split}",
        source_type=source_type,
        source=json.dumps(source),
        profile=json.dumps({"num_rows": sample_count}),
        context=_DATASET_CONTEXTS[split],
    )
