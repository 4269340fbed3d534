"""Measures `serve`: throughput against other servers, and accuracy on strokes and photos."""

import asyncio
import gzip
import io
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import requests
from measurement import ORCHESTRATOR, PEERS, measure_command, print_header, print_row
from PIL import Image

_CLIENT_COUNT, _ROUND_COUNT, _ROUND_SECONDS = 50, 5, 1
_DIGIT_COUNT = 2000
_STARTUP_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class _Endpoint:
    port: int
    path: str
    bodies: list[bytes]


def measure_throughput(mnist: Path, scratch: Path) -> None:
    digits = _load_test_set(mnist)[0][:100]
    arrays = [json.dumps({"inputs": [[digit.tolist()]]}).encode() for digit in digits]
    drawings = [json.dumps({"strokes": _generate_strokes(seed)}).encode() for seed in range(100)]
    print_header(
        "Model", "Server", "One client: median", "99%", f"{_CLIENT_COUNT} clients", "Errors"
    )
    for experiment in ("mnist_mlp", "mnist_cnn"):
        bundle = _train_bundle(experiment, scratch, f"data.path={mnist}", "train.steps=20")
        mlflow = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local"]
        commands = (
            [*ORCHESTRATOR, "serve", bundle, "--port"],
            [sys.executable, PEERS / "plain_fastapi.py", bundle],
            [*mlflow, "-m", bundle, "--port"],
        )
        with ExitStack() as servers:
            our_port, fastapi_port, mlflow_port = (
                servers.enter_context(_run_server(command, scratch)) for command in commands
            )
            endpoints = {
                "orchestrator": _Endpoint(our_port, "/predict", arrays),
                "orchestrator, from strokes": _Endpoint(our_port, "/digit", drawings),
                "FastAPI and torch": _Endpoint(fastapi_port, "/predict", arrays),
                "`mlflow models serve`": _Endpoint(mlflow_port, "/invocations", arrays),
            }
            rounds = [
                [_measure_round(endpoint) for endpoint in endpoints.values()]
                for _ in range(_ROUND_COUNT)
            ]
        for name, results in zip(endpoints, zip(*rounds, strict=True), strict=True):
            latencies, rates, errors = zip(*results, strict=True)
            times = (
                f"{1000 * latency:.2f} ms"
                for latency in np.percentile(np.hstack(latencies), (50, 99))
            )
            rate = f"{statistics.median(rates):,.0f}/s"
            print_row(f"`{experiment}`", name, *times, rate, sum(errors))


def measure_recognition(mnist: Path, scratch: Path) -> None:
    digits, labels = (part[:_DIGIT_COUNT] for part in _load_test_set(mnist))
    random = np.random.default_rng(0)
    drawings = [{"json": {"strokes": _convert_to_strokes(digit, random)}} for digit in digits]
    photos = [{"files": {"files": _render_photo(digit, random)}} for digit in digits]
    print_header("Model", "As thin strokes", "As photos", "As MNIST arrays")
    for experiment in ("mnist_cnn", "mnist_mlp", "digits"):
        is_mnist = experiment != "digits"
        bundle = _train_bundle(experiment, scratch, *[f"data.path={mnist}"] * is_mnist)
        with _run_server([*ORCHESTRATOR, "serve", bundle, "--port"], scratch) as port:
            accuracies = [
                _measure_accuracy(port, "/digit", payloads, labels)
                for payloads in (drawings, photos)
            ]
            unchanged = [{"json": {"inputs": digit.tolist()}} for digit in digits]
            accuracies.append(
                _measure_accuracy(port, "/predict", unchanged, labels) if is_mnist else ""
            )
        print_row(f"`{experiment}`", *accuracies)


def _load_test_set(mnist: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((mnist / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    return images.reshape(-1, 28, 28), labels


def _train_bundle(experiment: str, home: Path, *overrides: str) -> str:
    command = [*ORCHESTRATOR, "train", f"experiment={experiment}", *overrides, "--json"]
    return measure_command(command, home=home).result["model"]


@contextmanager
def _run_server(command: list[object], home: Path) -> Iterator[int]:
    """Start `command` with a free port as its last argument, and yield that port."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    variables = {
        "ORCHESTRATOR_HOME": str(home),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    log = home / f"{port}.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, [*command, port])),
            cwd=home,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while not _is_responding(port):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(log.read_text())
            time.sleep(0.2)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _is_responding(port: int) -> bool:
    with suppress(requests.ConnectionError):
        return bool(requests.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code)
    return False


def _measure_round(endpoint: _Endpoint) -> tuple[list[float], float, int]:
    """Return one client's latencies, the throughput with many clients, and the error count."""
    latencies, _, errors = asyncio.run(_generate_load(endpoint, 1))
    concurrent_latencies, seconds, concurrent_errors = asyncio.run(
        _generate_load(endpoint, _CLIENT_COUNT)
    )
    return latencies, len(concurrent_latencies) / seconds, errors + concurrent_errors


async def _generate_load(endpoint: _Endpoint, client_count: int) -> tuple[list[float], float, int]:
    """Send requests over raw sockets, because an HTTP library would cost more than the server."""
    head = f"POST {endpoint.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    payloads = [
        f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in endpoint.bodies
    ]
    latencies, statuses, start = [], [], time.perf_counter()

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", endpoint.port)
        while (send_time := time.perf_counter()) < start + _ROUND_SECONDS:
            writer.write(payloads[len(latencies) % len(payloads)])
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            latencies.append(time.perf_counter() - send_time)
            statuses.append(headers.split()[1])
        writer.close()

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return latencies, time.perf_counter() - start, len(statuses) - statuses.count(b"200")


def _generate_strokes(seed: int) -> list[list[list[int]]]:
    """Generate as many points as one or two seconds of drawing produce."""
    return np.random.default_rng(seed).integers(-20, 21, (2, 60, 2)).cumsum(1).tolist()


def _measure_accuracy(port: int, path: str, payloads: list[dict], labels: np.ndarray) -> str:
    with requests.Session() as session:
        responses = [
            session.post(f"http://127.0.0.1:{port}{path}", **payload) for payload in payloads
        ]
    predicted = [int(response.json()[0]["label"]) if response.ok else -1 for response in responses]
    return f"{np.mean(predicted == labels):.1%}"


def _convert_to_strokes(digit: np.ndarray, random: np.random.Generator) -> list[list[list[float]]]:
    """Return the skeleton of `digit` as short strokes, at a random scale and position."""
    large = np.asarray(Image.fromarray(digit).resize((56, 56), Image.Resampling.BICUBIC))
    mask = np.pad(large > large.max() / 2, 1)
    offsets = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
    before = None
    while before != (before := mask.sum()):  # Zhang and Suen's thinning
        for first in (0, 4):
            neighbors = np.roll([np.roll(mask, (-y, -x), (0, 1)) for y, x in offsets], -first, 0)
            is_edge = (~neighbors & np.roll(neighbors, -1, 0)).sum(0) == 1
            is_open = ~(neighbors[2] & neighbors[4] & (neighbors[0] | neighbors[6]))
            mask = mask & ~(is_edge & is_open & (neighbors.sum(0) >= 2) & (neighbors.sum(0) <= 6))
    strokes = [
        [[x, y], [x + across, y + down]]
        for y, x in np.argwhere(mask)
        for down, across in offsets[2:6]
        if mask[y + down, x + across]
    ]
    return (np.array(strokes) * random.uniform(1, 15) + random.uniform(0, 700, 2)).round().tolist()


def _render_photo(digit: np.ndarray, random: np.random.Generator) -> bytes:
    """Render `digit` as a JPEG of noisy, unevenly lit paper, at a random scale and position."""
    side, page = random.integers(60, 400), np.zeros((480, 640))
    top, left = random.integers(0, np.subtract(page.shape, side))
    scaled = Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC)
    page[top : top + side, left : left + side] = np.asarray(scaled) / 255
    pixels = (1 - 0.7 * page) * np.linspace(150, 230, 640) + random.normal(0, 3, page.shape)
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
