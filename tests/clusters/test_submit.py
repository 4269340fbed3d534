"""Validation by `submit`, the portability of its config, and the retrieval of results."""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.clusters.backend import load_mlflow_credentials, open_backend
from orchestrator.config.resolution import resolve_run_spec, resolve_specs
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.patching import patch_environment
from orchestrator.progress import ProgressReporter
from orchestrator.remote.submissions import ClusterReference
from orchestrator.spec.data import resolve_paths_against
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.store import TrackingStore
from support.aws import start_cluster
from support.commands import find_free_port, start_cli
from support.stores import open_mlflow_client

READABLE_URI = "s3://orchestrator-123456789012-mine/photos"
SMALL_RUN = ["train.epochs=2", "model.hidden=[8]"]
INVALID_SUBMISSIONS = [
    ("fit", [], "Choose from: train, sweep, resume"),
    ("train", ["optim.lrr=1"], "Did you mean optim.lr"),
    ("train", ["data=table", "data.path=none.csv", "data.target=y"], "none.csv does not exist"),
    ("train", ["model._target_=nets.Broken"], "constructor failed"),
    ("train", ["model._target_=nets.Net", "model.api_key=hunter2"], "api_key contains a secret"),
    ("sweep", ["compute.workers=5"], "lab is too small.*5 x 1 core and 1 GPU"),
    ("train", ["checkpoint.path=s3://other/runs"], "can write only to"),
    ("train", ["data=image_folder", f"data.path={READABLE_URI}2"], r"cluster.read=\[s3://"),
    ("train", ["tracking.uri=https://mlflow.example?token=abc"], "secret in its query"),
    ("resume", ["sweep.trials=3"], "requires a run id"),
]


def test_invalid_submission_is_rejected_before_upload(aws, project, fresh_home):
    bucket = start_cluster(f"cluster.read=[{READABLE_URI}]").cluster.bucket
    for verb, overrides, expected_error in INVALID_SUBMISSIONS:
        with pytest.raises(InputError, match=expected_error):
            orchestrator.submit(verb, overrides, cluster="lab", quiet=True)
    assert aws.create_client("s3").list_objects_v2(Bucket=bucket, Prefix="results")["KeyCount"] == 0
    assert not list(fresh_home.glob("journals/*"))


@pytest.mark.parametrize(
    ("destination", "expected_error"),
    [
        ({}, "either --cluster NAME or --address URL"),
        ({"cluster": "lob"}, "no cluster named lob"),
        ({"cluster": "../x"}, "lowercase letters"),
        ({"address": "ray://head:10001"}, "URL of the Ray dashboard"),
        ({"address": "http://me:hunter2@head:8265"}, "without credentials"),
        ({"address": f"127.0.0.1:{find_free_port()}"}, "Cannot use the Ray cluster.*refused"),
    ],
)
def test_invalid_or_unreachable_cluster_is_rejected(aws, destination, expected_error):
    with pytest.raises(InputError, match=expected_error):
        orchestrator.submit("train", quiet=True, **destination)


def test_config_resolves_identically_on_head(tmp_path, monkeypatch):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\nname: ${oc.env:TITLE}\ndata: {path: photos, val_path: ~/val}\n"
    )
    monkeypatch.setenv("TITLE", "tuesday")
    config = UnresolvedConfig.for_run(["experiment=mine"], tmp_path)
    local_spec, working_directory, home = resolve_run_spec(config), Path.cwd(), Path.home()
    config_yaml = config.resolve_interpolations().to_yaml()
    monkeypatch.delenv("TITLE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with resolve_paths_against(working_directory, home):
        assert resolve_run_spec(UnresolvedConfig.from_yaml(config_yaml)) == local_spec


def test_swept_config_groups_keep_separate_interpolations(tmp_path):
    (tmp_path / "data").mkdir()
    for name, extra_line in (("small", ""), ("big", "batch_size: ${oc.decode:${oc.env:BATCH}}")):
        path = f"${{oc.env:TABLES}}/{name}-${{seed}}.csv"
        (tmp_path / "data" / f"{name}.yaml").write_text(f"path: {path}\n{extra_line}\n")
    with patch_environment({"TABLES": "/tables", "BATCH": "7"}):
        config = UnresolvedConfig.for_sweep(["data=small,big", "seed=3"], tmp_path)
        config_yaml = config.resolve_interpolations().to_yaml()
    specs = resolve_specs("sweep", UnresolvedConfig.from_yaml(config_yaml))
    actual = [(spec.data.path, spec.data.batch_size) for spec in specs]
    assert actual == [("/tables/small-3.csv", 64), ("/tables/big-3.csv", 7)]


@pytest.mark.parametrize(
    ("uri", "is_shared"),
    [
        ("https://mlflow.example/team", True),
        ("http://me:pw@10.0.0.5:5000", True),
        ("http://localhost:5000", False),
        ("http://127.0.0.1:5000", False),
        ("http://[::1]:5000", False),
        ("postgresql://db.example/mlflow", False),
    ],
)
def test_head_writes_directly_only_to_remote_servers(uri, is_shared):
    assert TrackingStore.from_uri(uri).is_shared == is_shared


def test_mlflow_credentials_are_readable_only_by_head(aws, monkeypatch):
    store = TrackingStore.from_uri("https://me:p%40ss@mlflow.example")
    cluster, backend = start_cluster().cluster, open_backend(ClusterReference(cluster="lab"))
    backend.upload_mlflow_credentials(
        store.uri_without_credentials, store.read_credentials(), ProgressReporter()
    )
    monkeypatch.setattr("os.environ", environ := dict(aws.environ))
    environ["AWS_ACCESS_KEY_ID"] = cluster.get_iam_role_name("worker")
    with pytest.raises(InputError, match="not authorized"):
        load_mlflow_credentials(backend.reference, "https://mlflow.example")
    environ["AWS_ACCESS_KEY_ID"] = cluster.get_iam_role_name("head")
    load_mlflow_credentials(backend.reference, "https://other.example")
    assert "MLFLOW_TRACKING_PASSWORD" not in environ
    load_mlflow_credentials(backend.reference, "https://mlflow.example")
    assert environ["MLFLOW_TRACKING_PASSWORD"] == "p@ss"


def test_dependency_added_after_cluster_launch_is_reported_missing(aws, monkeypatch):
    from orchestrator.remote import packaging

    start_cluster(name="current")
    requirements = packaging.get_package_requirements()
    dependencies = packaging.get_transitive_dependencies()
    with monkeypatch.context() as patch:
        older_requirements = [item for item in requirements if item.name != "tenacity"]
        patch.setattr(packaging, "get_package_requirements", lambda: older_requirements)
        patch.setattr(packaging, "get_transitive_dependencies", lambda: dependencies - {"tenacity"})
        start_cluster(name="older")
    current, older = (open_backend(ClusterReference(name)) for name in ("current", "older"))
    assert current.find_missing_requirements() == []
    assert older.find_missing_requirements() == [packaging.pin_installed_version("tenacity")]


def test_cluster_still_launching_has_no_missing_requirements(aws):
    cluster = start_cluster().cluster
    archive_key = f"{cluster.control_prefix}/kit.zip"
    aws.create_client("s3").delete_object(Bucket=cluster.bucket, Key=archive_key)
    assert open_backend(ClusterReference("lab")).find_missing_requirements() == []


def test_remote_results_sync_incrementally_without_duplicates(tmp_path, monkeypatch):
    location = tmp_path / "results"
    sweep = orchestrator.sweep(
        [*SMALL_RUN, "optim.lr=0.1,0.01", f"checkpoint.path={location}"], quiet=True
    )
    replica_directory = location / sweep.key / "journal"
    segments = sorted(replica_directory.iterdir())
    lines = b"".join(segment.read_bytes() for segment in segments).splitlines(keepends=True)
    for segment in segments:
        segment.unlink()
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    first_trial_index = next(
        index for index, line in enumerate(lines) if json.loads(line).get("parent")
    )
    for start, end in pairwise([0, first_trial_index + 1, len(lines) - 3, len(lines)]):
        byte_offset = sum(map(len, lines[:start]))
        (replica_directory / f"{byte_offset:012}.jsonl").write_bytes(b"".join(lines[start:end]))
        if not start:
            orchestrator.sync([f"checkpoint.path={location}"])
            with pytest.raises(InputError, match="running on another machine"):
                orchestrator.resume(sweep.key)
        with start_cli("sync") as concurrent_sync:  # must not hide records from `runs`
            synced_sweep = orchestrator.runs(sweep.key)
            stderr = concurrent_sync.communicate()[1]
        assert concurrent_sync.returncode == 0, stderr
        assert synced_sweep.status == ("finished" if end == len(lines) else "running")
    expected_metrics = [trial.metrics for trial in sweep.trials]
    assert [trial.metrics for trial in synced_sweep.trials] == expected_metrics
    assert orchestrator.evaluate(sweep.key, quiet=True).accuracy == sweep.metrics["test_acc"]
    orchestrator.sync()
    for trial in synced_sweep.trials:
        assert len(open_mlflow_client().get_metric_history(trial.run_id, "val_acc")) == 2
        assert open_mlflow_client().list_artifacts(trial.run_id, "bundle")
    assert not list(tmp_path.glob("home/journals/*/followed.json"))


class PendingJobClient:
    """A fake `RayJobClient` whose jobs never start."""

    status = "PENDING"
    requirements = None

    def submit_job(self, job_id, command, files, requirements, *_):
        self.status, self.requirements = "PENDING", requirements

    def get_job_details(self, job_id):
        status = SimpleNamespace(value=self.status)
        return SimpleNamespace(status=status, message="", driver_exit_code=0)

    def stop_job(self, job_id):
        self.status = "STOPPED"

    def get_job_log(self, job_id):
        return ""


def test_pending_job_can_be_stopped_and_resumed(tmp_path, monkeypatch):
    client, ray_jobs = PendingJobClient(), pytest.importorskip("orchestrator.remote.ray_jobs")
    monkeypatch.setattr(ray_jobs, "RayJobClient", lambda address: client)
    location_override = f"checkpoint.path={tmp_path}/results"

    def submit_job(verb, *overrides, **options):
        return orchestrator.submit(verb, overrides, address="head:8265", wait=False, **options)

    job = submit_job("train", location_override, f"tracking.uri=sqlite:///{tmp_path}/other.db")
    with pytest.raises(InputError, match="has not started training"):
        orchestrator.runs(job.id)
    for resume in (orchestrator.resume, lambda key: submit_job("resume", key)):
        with pytest.raises(InputError, match="is pending on http://head:8265"):
            resume(job.id)
    orchestrator.sync([location_override])
    assert "other.db" in Journal(job.id).remote_source_path.read_text()
    orchestrator.stop_job(job)
    orchestrator.sync()

    run = orchestrator.train(SMALL_RUN, quiet=True)
    monkeypatch.chdir(tmp_path)
    Path("extra.txt").write_text("absent==1")
    job = submit_job(
        "resume", run.key, "train.epochs=3", location_override, requirements="extra.txt"
    )
    assert list(tmp_path.glob(f"results/{run.key}/checkpoints/0/*.ckpt"))
    assert orchestrator.stop_job(job).status == "interrupted"
    job = submit_job("resume", run.key)
    assert (job.status, client.requirements) == ("pending", ["absent==1"])
    orchestrator.stop_job(job)
    assert orchestrator.resume(run, quiet=True).epochs == 3
