"""Connection to a Ray cluster, or startup of a private Ray instance that uses only loopback."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.errors import ClusterError
from orchestrator.launchers import ray_compat
from orchestrator.patching import patch_environment
from orchestrator.redaction import redact
from orchestrator.spec.run import ComputeSpec

_CONNECT_TIMEOUT_SECONDS = 5
_SESSION_ENV = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, workers would rebuild the environment.
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def open_ray_session(address: str | None) -> Iterator[bool]:
    """Connect to the cluster at `address`, or start a private instance for None or "local".

    Yield True for a private instance, whose workers are known to be on this machine. If the caller
    has already initialized Ray, as in a notebook, use that session and leave it open.
    """
    with patch_environment(_SESSION_ENV), ExitStack() as stack:
        if is_ray_initialized():
            yield False
        elif address is None or address == "local":
            _start_private_instance(stack)
            yield True
        else:
            _connect_to_cluster(stack, address)
            yield False


def get_ray_address(compute: ComputeSpec) -> str | None:
    return compute.address or os.environ.get("RAY_ADDRESS") or None


def is_ray_initialized() -> bool:
    """Return True if this process has called `ray.init`, without importing Ray."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def get_node_resources() -> list[dict[str, float]]:
    """Return the total resources of each node that is alive and not draining."""
    import ray

    draining_nodes = ray_compat.get_draining_nodes()
    return [
        node["Resources"]
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in draining_nodes
    ]


def _start_private_instance(stack: ExitStack) -> None:
    from loky import cpu_count

    # Ignore TMPDIR, because the paths of Ray's Unix sockets have a length limit.
    directory = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
    )
    # Ray queries three clouds' metadata services unless its home directory has this file.
    Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
    startup_env = {"HOME": directory, "RAY_TMPDIR": directory, "PYTHONUSERBASE": site.getuserbase()}
    stack.enter_context(ray_compat.disable_cluster_mode())
    stack.enter_context(
        patch_environment(
            {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        )
    )
    # Ray caches the token, and each session in this process has a different one.
    ray_compat.reset_auth_token_cache()
    stack.callback(ray_compat.reset_auth_token_cache)
    # A signal to the driver's process group must not kill the workers before they checkpoint. Only
    # on Linux does Ray exit with its parent; other platforms rely on the shared process group.
    is_linux = sys.platform == "linux"
    with (
        patch_environment(startup_env),
        ray_compat.start_processes_in_new_session() if is_linux else nullcontext(),
    ):
        # Ray's default CPU count includes cores outside this process's affinity mask.
        _initialize_ray(stack, address="local", num_cpus=cpu_count(), include_dashboard=False)


def _connect_to_cluster(stack: ExitStack, address: str) -> None:
    from ray.exceptions import RayError

    try:
        if address != "auto":
            _check_reachable(address)
        _initialize_ray(stack, address=address)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise ClusterError(
            redact(f"Cannot use the Ray cluster at {address}: {error}\n")
            + "Set compute.address or RAY_ADDRESS to the head node's HOST:PORT, and RAY_AUTH_TOKEN "
            "to its token; or use compute.address=local."
        ) from None


def _check_reachable(address: str) -> None:
    """Raise if nothing listens at `address`, where `ray.init` would retry for minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme.startswith("http") or not (url.hostname and url.port):
        raise ValueError("the address is not a head node's HOST:PORT.")
    socket.create_connection((url.hostname, url.port), timeout=_CONNECT_TIMEOUT_SECONDS).close()


def _initialize_ray(stack: ExitStack, **options: Any) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    stack.enter_context(ray_compat.suppress_worker_error_output())  # RayLauncher reports these.
    stack.callback(ray.shutdown, wait_for_processes=True)
    ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaced the handler.
