"""Opens and resumes the files that release 0.1.0 (commit 4cd6723) stored.

`expected.json` holds the command behind each archive, and that release's uninterrupted result.
The data is generated. Never rewrite these files: add a directory for each later release.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import boto3
import pytest

import orchestrator

FIXTURES = Path(__file__).with_name("release-0.1.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
ORIGINAL_HOME = "/srv/home"
CLASSIFIER_BUNDLES = [name for name, bundle in EXPECTED["bundles"].items() if "inputs" in bundle]


def extract_archive(name, directory):
    shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", directory, filter="data")
    return directory


def restore_home(name, home):
    """Extract a home directory, and point the absolute artifact paths of its store at `home`."""
    extract_archive(name, home)
    with closing(sqlite3.connect(home / "mlflow.db")) as database, database:
        for table, column in (("runs", "artifact_uri"), ("experiments", "artifact_location")):
            database.execute(
                f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (ORIGINAL_HOME, str(home))
            )


def approximate(expected):
    return pytest.approx(expected, rel=1e-3)


@pytest.fixture
def released_project(tmp_path, monkeypatch, fresh_home):
    monkeypatch.chdir(extract_archive("project", tmp_path / "project"))


@pytest.fixture
def bundles(tmp_path, released_project):
    return extract_archive("bundles", tmp_path / "bundles")


@pytest.fixture
def released_cluster(tmp_path, fresh_home, s3, monkeypatch):
    """Restore the record and the bucket of a cluster that has no instances left."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    directory = extract_archive("cluster", tmp_path / "cluster")
    shutil.copytree(directory / "home", fresh_home, dirs_exist_ok=True)
    record = (directory / "cluster.json").read_text()
    boto3.Session().client("ssm").put_parameter(
        Name="/orchestrator/clusters/lab", Value=record, Type="String"
    )
    bucket = json.loads(record)["bucket"]
    s3.create_bucket(Bucket=bucket)
    for file in filter(Path.is_file, (directory / "bucket").rglob("*")):
        key = file.relative_to(directory / "bucket").as_posix()
        s3.put_object(Bucket=bucket, Key=key, Body=file.read_bytes())


@pytest.mark.parametrize("name", CLASSIFIER_BUNDLES)
def test_bundle_predicts_and_evaluates_as_released(bundles, name):
    expected = EXPECTED["bundles"][name]
    prediction = orchestrator.load(bundles / name, trust=True).predict(expected["inputs"])[0]
    assert prediction.probabilities == approximate(expected["probabilities"])
    metadata_file = bundles / name / "bundle.json"
    metadata_file.write_text(metadata_file.read_text().replace("/srv/project", str(Path.cwd())))
    evaluation = orchestrator.evaluate(bundles / name, trust=True, quiet=True)
    assert evaluation.loss == approximate(expected["test_loss"])


def test_user_module_bundle_loads_released_weights(bundles):
    network = orchestrator.load(bundles / "user-module", trust=True).network
    weight_sum = sum(parameter.sum().item() for parameter in network.parameters())
    assert weight_sum == approximate(EXPECTED["bundles"]["user-module"]["weight_sum"])


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["interrupted"])
def test_interrupted_command_resumes_to_released_result(released_project, fresh_home, name, capsys):
    expected = EXPECTED["interrupted"][name]
    restore_home(name, fresh_home)
    (stored_run,) = orchestrator.runs()
    assert (stored_run.key, stored_run.status) == (expected["key"], "interrupted")

    overrides = ["data.path=churn.csv"] if "churn.csv" in expected["command"] else []
    result = orchestrator.resume(expected["key"], overrides)

    assert (result.status, result.run_id) == ("finished", stored_run.run_id), result.reason
    assert "Resuming after step" in capsys.readouterr().err
    assert result.metrics == approximate(expected["metrics"])
    if "trials" in expected:
        trials = orchestrator.runs(result.run_id).trials
        for trial, expected_trial in zip(trials, expected["trials"], strict=True):
            assert trial.status == expected_trial["status"]
            assert trial.params == approximate(expected_trial["params"])
            assert trial.metrics == approximate(expected_trial["metrics"])
        contenders = result.to_json()["seed_check"]["contenders"]
        for contender, expected_contender in zip(
            contenders, expected["seed_check"]["contenders"], strict=True
        ):
            assert contender["score"] == approximate(expected_contender["score"])


@pytest.mark.slow
def test_cluster_record_opens(released_cluster):
    status = orchestrator.cluster_status("lab").to_json()
    assert (status["name"], status["budget_usd"], status["state"]) == ("lab", 10, "ended")
    assert status["results"] == EXPECTED["cluster"]["job"]["results"]
    assert {node["type"] for node in status["nodes"]} == {"m6i.xlarge", "m3.medium"}


@pytest.mark.slow
def test_stopped_job_opens_and_resumes_locally(released_cluster, released_project, capsys):
    expected = EXPECTED["cluster"]
    (job,) = orchestrator.jobs()
    assert job.to_json().items() >= expected["job"].items()
    assert "Saved the weights of epoch 20" in orchestrator.job_log(job)

    result = orchestrator.resume(job.id, ["data.path=churn.csv"])

    assert "Resuming after step" in capsys.readouterr().err
    assert result.metrics == approximate(expected["metrics"])
