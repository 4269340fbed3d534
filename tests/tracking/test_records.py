"""Journal records read and write exactly the keys of format version 1."""

import json
from pathlib import Path
from typing import get_args

import pytest

from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.journal import (
    Journal,
    JournalDestination,
    append_json_line,
    open_for_append,
)
from orchestrator.tracking.records import (
    OperationRecord,
    RetryRecord,
    RunCompletedRecord,
    StateRecord,
    TrialCompletedRecord,
    decode_record,
    encode_record,
)
from orchestrator.tracking.remote_journals import JobExitRecord, JobFiles

PLAN = {
    "kind": "plan",
    "of": "sweep",
    "command": "orchestrator sweep",
    "brief": "fixed: {}\n",
    "settings": {"seed": 0},
    "folder": "/project",
    "store": "null",
    "checkpoints": None,
}
JOB = {
    "copies": {"/data": "s3://lab/data.tar"},
    "installs": {"own": ["einops"], "base": True},
    "job": "job-1",
    "time": 12.5,
    "submission": "{}",
    "submitted_with": "orchestrator submit sweep",
    "tags": {"mlflow.user": "me"},
    "home": "/home/me",
    "changes": {"tracking.uri": None},
}
TRIAL = {"number": 3, "best": {"number": 1}, "status": "pruned", "reason": "", "seconds": 1.5}
COMPLETED_TRIAL = {"kind": "settled", "stage": 1} | TRIAL
STATE_RECORDS = [
    PLAN,
    PLAN | JOB,
    {"kind": "code", "targets": ["mine.Net"], "folder": "/project", "archive": "UEsFBg=="},
    {"kind": "data", "of": "{}", "fingerprint": "abc"},
    {"kind": "drawn", "values": [{"optim.lr": 0.1}], "packs": [[0]], "stage": 2},
    {"kind": "judged", "rung": 1, "values": [[0, 0.5], [2, 0.25]]},
    COMPLETED_TRIAL,
    {"kind": "search"},
    {"kind": "search", "trials": 4, "reruns": [None, 3], "cut_off": [TRIAL]},
    {"kind": "reruns", "stage": 1, "space": {"trial": [2], "seed": [1, 2, 3]}},
    {"kind": "retry"},
    {"kind": "complete"},
]


def build_operation(operation, **fields):
    return {"type": operation, "run": "key", "time": 1} | fields


LINES = [
    *({"memo": fields} for fields in STATE_RECORDS),
    build_operation("open", name="run", params={"seed": "0"}, tags={"a": "b"}, parent="sweep"),
    build_operation("reopen"),
    build_operation("log", metrics={"loss": 0.5}, step=2),
    build_operation("log", metrics={"loss": 0.5}, step=2, count=["validation", 2]),
    build_operation("log", tags={"a": "b"}),
    build_operation("log", datasets=[["digits", "1-val", "code", "{}", "{}", "validation"]]),
    build_operation("log", comparison=["sweep", ["val_acc"], True, ["optim.lr"]]),
    build_operation("file", path="runs/key/bundle"),
    build_operation("close", status="failed", tags={"a": "b"}),
    build_operation("close", status="pruned", tags={}, memo=COMPLETED_TRIAL),
]


@pytest.mark.parametrize("line", LINES)
def test_record_round_trip_is_byte_identical(line):
    assert json.dumps(encode_record(decode_record(line))) == json.dumps(line)


def test_round_trip_cases_cover_every_record_type():
    # `dataclass(slots=True)` replaces each class, so compare names.
    expected_types = [*get_args(StateRecord), *OperationRecord.__subclasses__()]
    expected_names = {cls.__name__ for cls in expected_types}
    assert {type(decode_record(line)).__name__ for line in LINES} == expected_names


def test_missing_optional_keys_take_defaults():
    assert decode_record({"memo": {"kind": "drawn", "values": [], "packs": []}}).stage == 0
    assert decode_record({"memo": {"kind": "reruns", "space": {}}}).stage == 1
    trial = {key: value for key, value in TRIAL.items() if key != "seconds"}
    record = decode_record({"memo": {"kind": "settled"} | trial})
    assert (record.stage, record.trial.elapsed_seconds) == (0, 0)
    job = {key: value for key, value in JOB.items() if key != "installs"}
    assert decode_record({"memo": PLAN | job}).job.user_requirements == []


@pytest.mark.parametrize(
    "line", [{"format_version": 1}, {"memo": {"kind": "new"}}, build_operation("new")]
)
def test_header_and_unknown_records_decode_to_none(line):
    assert decode_record(line) is None


def test_released_journals_decode_completely():
    paths = list(Path(__file__).parents[1].glob("formats/**/records.jsonl"))
    assert paths
    for path in paths:
        for line in map(json.loads, path.read_bytes().splitlines()[1:]):
            encoded = json.loads(json.dumps(encode_record(decode_record(line))))
            if "stage" not in line.get("memo", {}):  # older versions omitted stage 0
                encoded.get("memo", {}).pop("stage", None)
            assert encoded == line


def test_history_lists_state_records_in_journal_order():
    journal = Journal.create()
    with open_for_append(journal.records_path) as file:
        for line in ({"memo": {"kind": "retry"}}, LINES[-1], {"memo": {"kind": "complete"}}):
            append_json_line(file, line)
    history = JournalHistory(journal)
    journal.delete()
    record_types = [RetryRecord, TrialCompletedRecord, RunCompletedRecord]
    assert [type(record) for record in history.state_records] == record_types
    assert history.get_state_records(TrialCompletedRecord) == [history.state_records[1]]
    assert history.runs["key"].close_record.status == "pruned"


def test_destination_keeps_stored_keys():
    fields = {"store": "null", "experiment": "e", "mirror": "s3://lab", "is_foreign": True}
    destination = JournalDestination.from_json(fields)
    assert (destination.replica_location, destination.is_remote) == ("s3://lab", True)
    assert destination.to_json() == fields


def test_job_exit_record_keeps_stored_keys(tmp_path):
    files, record = JobFiles(str(tmp_path), "key", "job"), JobExitRecord("failed", "why", True)
    files.write_exit_record(record)
    stored = json.loads((tmp_path / "key/jobs/job.json").read_text())
    assert stored == {"status": "failed", "error": "why", "is_delivered": True}
    assert files.read_exit_record() == record
