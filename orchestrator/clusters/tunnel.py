"""An SSH tunnel to a port that a cluster's head binds on loopback only."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from orchestrator.errors import ClusterError

_SSH_OPTIONS = (
    *("BatchMode=yes", "IdentitiesOnly=yes", "StrictHostKeyChecking=yes", "HostKeyAlias=head"),
    *("ExitOnForwardFailure=yes", "ConnectTimeout=10", "ControlPath=none", "ForwardAgent=no"),
    *("ServerAliveInterval=10", "ServerAliveCountMax=3", "RequestTTY=no"),
)


@contextmanager
def open_ssh_tunnel(
    user: str, host: str, remote_port: int, private_key: str, host_keys: tuple[str, ...]
) -> Iterator[int]:
    """Forward a free local port to `remote_port` on `host`, and yield the local port.

    The connection fails unless `host` presents one of `host_keys`.
    """
    with tempfile.TemporaryDirectory() as directory:
        key_file, known_hosts_file = Path(directory, "key"), Path(directory, "hosts")
        key_file.touch(0o600)
        key_file.write_text(private_key)
        known_hosts_file.write_text("".join(f"head {host_key}\n" for host_key in host_keys))
        options = [*_SSH_OPTIONS, f'UserKnownHostsFile="{known_hosts_file}"', f"User={user}"]
        command = ["ssh", "-i", str(key_file), *(f"-o{option}" for option in options)]
        process, local_port = _start_ssh(command, host, remote_port)
    try:
        yield local_port
    finally:
        process.terminate()
        process.communicate()


# A new firewall rule takes a few seconds to apply.
@retry(
    retry=retry_if_exception_type(ClusterError),
    stop=stop_after_attempt(3),
    wait=wait_exponential(),
    reraise=True,
)
def _start_ssh(
    command: list[str], host: str, remote_port: int
) -> tuple[subprocess.Popen[str], int]:
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        local_port = free_socket.getsockname()[1]
    # `cat` reads EOF when this process exits, even by SIGKILL, and that closes the tunnel.
    process = subprocess.Popen(
        [*command, f"-L127.0.0.1:{local_port}:127.0.0.1:{remote_port}", host, "echo up; cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    if "up\n" in (process.stdout or ()):  # blocks until that line or EOF
        return process, local_port
    last_error_line = (process.communicate()[1].strip().splitlines() or [""])[-1]
    raise ClusterError(
        f"Cannot reach the head at {host} by SSH: {last_error_line}\nCheck that your network "
        "allows outbound SSH, and check cluster.ssh_from and cluster.ssh_user if you set them."
    )
