"""Server startup and shutdown, from the command line and from Python."""

import asyncio
import json
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
import torch
from data.writers import RecordingReporter

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.serve import serve_until_signaled, start_server
from orchestrator.errors import InputError
from orchestrator.serving.listener import open_listening_socket
from support.commands import find_free_port, run_cli, start_cli, wait_until
from support.processes import ProcessTracker

LIBRARY_LOGGERS = (
    "uvicorn.error",
    "uvicorn.access",
    "python_multipart",
    "python_multipart.multipart",
)


def start_test_server(bundle, *overrides, host="127.0.0.1", port=0, reporter=None):
    invocation = Invocation.from_overrides(overrides)
    return start_server(bundle, invocation, host, port, reporter or RecordingReporter(), trust=True)


def test_cli_serves_on_loopback_until_sigint(table_server):
    tracker, port = ProcessTracker(), find_free_port()
    arguments = table_server.model.folder, "compute.device=cpu", "--port", port, "--json"
    with start_cli("serve", *arguments, env=tracker.environment) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            connections = psutil.Process(process.pid).net_connections()
            assert [connection.laddr for connection in connections] == [("127.0.0.1", port)]
            stalled_connection = socket.create_connection(("127.0.0.1", port))
            stalled_connection.sendall(
                b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
                b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n"
            )
            assert requests.get(f"{url}/model", timeout=60).json()["name"] == "members.csv"
        finally:
            os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    stalled_connection.close()
    assert (process.returncode, stdout) == (0, "")
    assert stderr.splitlines()[-1].endswith("Press Ctrl-C to stop.")
    wait_until(lambda: not tracker.list_processes())


def test_sigterm_stops_server(digit_server):
    server = start_test_server(digit_server.model.folder)
    serve_until_signaled(server, lambda url: signal.raise_signal(signal.SIGTERM))
    assert not server.is_running


def test_cli_rejects_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        process = run_cli("serve", "any", "--port", bound_socket.getsockname()[1], status=2)
    assert process.stderr.splitlines()[-1].endswith("Choose another with --port.")


def test_default_port_is_first_free_from_8000():
    first, second = (open_listening_socket("127.0.0.1", None) for _ in range(2))
    with first.socket, second.socket:
        assert 8000 <= first.socket.getsockname()[1] < second.socket.getsockname()[1]


def test_server_runs_beside_event_loop_and_preserves_thread_count(digit_server):
    async def run_notebook_cell():
        thread_count = torch.get_num_threads()
        with start_test_server(digit_server.model.folder) as server:
            assert requests.get(f"{server.url}/health", timeout=60).json() == {"status": "ok"}
            assert await asyncio.to_thread(torch.get_num_threads) == thread_count
        return server

    with ThreadPoolExecutor(1) as kernel:
        server = kernel.submit(asyncio.run, run_notebook_cell()).result()
    with pytest.raises(requests.ConnectionError):
        requests.get(server.url, timeout=60)


def test_server_suppresses_library_logs_only_on_its_thread(digit_server, caplog):
    def get_logger_states():
        loggers = map(logging.getLogger, LIBRARY_LOGGERS)
        return [(logger.level, logger.propagate, logger.filters[:]) for logger in loggers]

    caplog.set_level(logging.INFO)
    expected_states = get_logger_states()
    with start_test_server(digit_server.model.folder) as server:
        caplog.clear()
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        response = requests.post(f"{server.url}/predict", b"invalid", headers=headers, timeout=60)
        assert response.status_code == 400
        logging.getLogger("uvicorn.error").warning("from the caller")
    assert caplog.messages == ["from the caller"]
    assert get_logger_states() == expected_states


def test_non_loopback_server_accepts_any_host_header_and_warns(digit_server):
    reporter = RecordingReporter()
    with start_test_server(digit_server.model.folder, host="0.0.0.0", reporter=reporter) as server:
        assert requests.get(server.url, headers={"Host": "box.example"}, timeout=60).ok
    assert "no authentication" in reporter.notes[0]


def test_failed_startup_raises_and_releases_port(digit_server, project, train_bundle):
    bundle, port = digit_server.model.folder, find_free_port()
    user_loaders = (
        "model._target_=autoencoder.AutoencoderWithLoaders",
        "model.in_features=5",
        "data=own",
    )
    user_loader_bundle = train_bundle(*user_loaders, "train.steps=1")
    autoencoder_bundle = train_bundle("model._target_=autoencoder.Autoencoder", "train.steps=1")
    for arguments, options, message in (
        ([autoencoder_bundle], {}, "not a classifier"),
        ([user_loader_bundle], {}, "your own loaders"),
        ([bundle, "optim.lr=1"], {}, "Cannot override optim.lr"),
        ([bundle], {"host": ""}, "host is empty"),
        ([bundle], {"host": "192.0.2.1"}, "Cannot listen"),  # a local bind() that fails
    ):
        with pytest.raises(InputError, match=message):
            start_test_server(*arguments, port=port, **options)
