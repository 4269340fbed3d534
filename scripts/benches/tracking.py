"""Measures how long a command waits for tracking, with a local store and a remote server."""

import asyncio
import statistics
import threading
from contextlib import suppress
from pathlib import Path

from measurement import INSTRUMENTED, get_median_seconds, measure_command, print_header, print_row
from testbed.servers import ServerProcess

from benches.rows import ROWS

_ROUND_TRIP_SECONDS = 0.1


def measure_overhead(titanic: Path, mnist: Path, scratch: Path) -> None:
    print_header("Work", "Store", "Time", "Waited for tracking")
    workloads = {
        "`mnist_mlp`": ["train", "experiment=mnist_mlp", f"data.path={mnist}"],
        ROWS[0].work: ["sweep", *ROWS[0].overrides.split(), f"data.path={titanic}"],
    }
    with ServerProcess("mlflow", scratch) as server:
        remote_uri = f"http://127.0.0.1:{_start_delaying_proxy(server.port)}"
        for work, command in workloads.items():
            for store, uri in (("SQLite", "null"), ("A server 100 ms away", remote_uri)):
                runs = [
                    measure_command([*INSTRUMENTED, *command, f"tracking.uri={uri}"])
                    for _ in range(3)
                ]
                seconds = get_median_seconds(runs)
                waited = statistics.median(run.result["waited"] for run in runs)
                wait_summary = f"{waited:.2f} s, {waited / seconds:.1%}"
                print_row(work, store, f"{seconds:.1f} s", wait_summary)


def _start_delaying_proxy(port: int) -> int:
    """Start a proxy to `port` that delays each direction by half a round trip; return its port."""
    loop = asyncio.new_event_loop()

    async def forward_bytes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while chunk := await reader.read(2**20):
                loop.call_later(_ROUND_TRIP_SECONDS / 2, writer.write, chunk)
        loop.call_later(_ROUND_TRIP_SECONDS / 2, writer.close)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(_ROUND_TRIP_SECONDS)
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            forward_bytes(reader, server_writer), forward_bytes(server_reader, writer)
        )

    proxy = loop.run_until_complete(asyncio.start_server(handle_connection, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return proxy.sockets[0].getsockname()[1]
