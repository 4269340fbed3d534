"""Tracking to a real MLflow server."""

import json
import os
import signal
import threading

import pytest
from testbed.servers import ServerProcess
from werkzeug import Response
from werkzeug.serving import make_server

import orchestrator
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.store import TrackingStore
from support.commands import find_free_port, read_until, run_cli, start_cli, wait_until
from support.processes import ProcessTracker
from support.stores import get_metric_curve, open_mlflow_client, parse_run_id


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess("mlflow", tmp_path_factory.mktemp("server")) as server:
        yield server


def test_run_and_model_are_readable_from_another_machine(server, fresh_home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    result = orchestrator.train(["train.epochs=2", "tracking.experiment=it's mine"], quiet=True)
    assert result.link.startswith(server.uri)
    assert not (fresh_home / "mlflow.db").exists()
    monkeypatch.setenv("ORCHESTRATOR_HOME", str(fresh_home / "elsewhere"))
    assert orchestrator.runs(result.run_id[:8]).metrics == result.metrics
    evaluation = orchestrator.evaluate(result.run_id, quiet=True)
    assert evaluation.accuracy == result.metrics["test_acc"]
    registered = orchestrator.register(result.run_id, "digits@best")
    assert open_mlflow_client().get_model_version_by_alias("digits", "best").run_id == result.run_id
    assert orchestrator.evaluate(registered, quiet=True).loss == evaluation.loss
    assert len(open_mlflow_client().get_run(result.run_id).inputs.dataset_inputs) == 3


def test_password_is_not_printed_or_stored(server, fresh_home):
    uri = server.uri.replace("://", "://me:hunter2@")
    process = run_cli("train", "train.epochs=1", f"tracking.uri={uri}")
    assert "hunter2" not in process.stdout + process.stderr
    files = [file for root in (fresh_home, server.directory) for file in root.rglob("*.*")]
    assert len([file for file in files if file.name == "config.yaml"]) >= 2
    assert not [file for file in files if file.is_file() and b"hunter2" in file.read_bytes()]


def test_outage_does_not_block_training_and_export_resumes(server, fresh_home):
    uri_override = f"tracking.uri={server.uri}"
    with start_cli("train", "train.epochs=100000", uri_override, "--json") as command:
        run_id = parse_run_id(read_until(command, "http://"))
        read_until(command, "epoch ")
        server.send_signal(signal.SIGSTOP)
        for _ in range(20):
            read_until(command, "epoch ")
        os.killpg(command.pid, signal.SIGINT)
        stdout, stderr = command.communicate()
    assert "orchestrator sync" in stderr
    assert orchestrator.sync().other_stores == [server.uri]

    server.send_signal(signal.SIGCONT)
    wait_until(lambda: not Journal.list_pending())
    client, epochs = open_mlflow_client(server.uri), json.loads(stdout)["epochs"]
    curve = get_metric_curve(client, run_id, "val_acc")
    assert [step for step, _ in curve] == list(range(1, epochs + 1))
    assert client.get_run(run_id).info.status == "KILLED"
    assert client.list_artifacts(run_id, "bundle")


def test_run_for_unreachable_server_finishes_and_can_move_to_another(server, fresh_home):
    processes = ProcessTracker()
    process = run_cli(
        *("train", "train.epochs=3", f"tracking.uri=http://127.0.0.1:{find_free_port()}", "--json"),
        env=processes.environment,
    )
    assert "Connection refused. Results are kept on disk" in process.stderr
    result = json.loads(process.stdout)
    assert (result["status"], result["run_id"]) == ("finished", None)
    moved = orchestrator.resume(result["key"], [f"tracking.uri={server.uri}"])
    client = open_mlflow_client(server.uri)
    assert [step for step, _ in get_metric_curve(client, moved.run_id, "val_acc")] == [1, 2, 3]
    assert client.get_run(moved.run_id).info.status == "FINISHED"
    run_by_key = orchestrator.runs(result["key"][:9], overrides=[f"tracking.uri={server.uri}"])
    assert run_by_key.epochs == 3
    wait_until(lambda: not processes.list_processes())


def test_rejecting_store_fails_before_training(server):
    process = run_cli("train", f"tracking.uri={server.uri}/no/such/path", status=2)
    assert "Cannot use the tracking store" in process.stderr
    assert "epoch" not in process.stderr


@pytest.mark.parametrize(
    ("status", "body", "expected_error"),
    [
        (502, "Bad Gateway", None),
        (503, '{"error_code": "TEMPORARILY_UNAVAILABLE", "message": "no database"}', None),
        (521, "Web server is down", None),
        (405, "Method Not Allowed", "Check tracking.uri"),
        (403, "Forbidden", "MLFLOW_TRACKING_PASSWORD"),
        (401, "You are not authenticated.", "MLFLOW_TRACKING_PASSWORD"),
        (404, "Not Found", "Check tracking.uri"),
    ],
)
def test_detect_outage_distinguishes_outage_from_rejection(
    status, body, expected_error, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    server = make_server("127.0.0.1", 0, Response(body, status))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    store = TrackingStore.from_uri(f"http://127.0.0.1:{server.port}")
    if expected_error:
        with pytest.raises(orchestrator.InputError, match=expected_error):
            store.detect_outage()
    else:
        assert store.detect_outage()
    server.shutdown()
