"""A Ray head and worker nodes on one machine, each with its own network and home directory.

The head runs in this process's network namespace, which must be private and have no external
route. Each worker has a namespace on a bridge, and sees the other nodes' home directories as empty.
"""

import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import psutil

from orchestrator.polling import wait_until
from testbed.servers import DUMMY_AWS_ENV, ServerProcess

BUCKET = "orchestrator"
_HEAD_ADDRESS = "10.77.0.1"
_S3_ADDRESS = "10.78.0.1"
_BRIDGE = "testbed"
_RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
_NODE_MARKER_VARIABLE = "ORCHESTRATOR_TESTBED_NODE"  # identifies the processes of a node
_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    # Ray then marks an unresponsive node as dead after about 15 s instead of a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
    "SPT_NOENV": "1",  # otherwise Ray workers overwrite their environment with process titles
    "PYTHONUNBUFFERED": "1",
}
# Waits for the veth link, configures it, and hides the files of the other nodes.
_WORKER_BOOT_SCRIPT = """
read _
ip link set lo up && ip addr add "$NODE_ADDRESS/24" dev eth0 && ip link set eth0 up &&
ip route add 10.78.0.0/24 via "$HEAD_ADDRESS" &&
mkdir -p "$HOME/ray" && mount --bind "$HOME/ray" "$CLUSTER_DIRECTORY/ray" &&
for node_home in "$CLUSTER_DIRECTORY"/home-*; do
    [ "$node_home" = "$HOME" ] || mount -t tmpfs none "$node_home" || exit
done &&
exec "$@"
"""


def enter_private_network() -> None:
    """Re-execute this program in a new network namespace, unless it has only loopback already."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        root_options = ["--map-root-user"] if os.getuid() else []
        os.execvp("unshare", ["unshare", "--net", *root_options, sys.executable, *sys.argv])
    run_ip_command("link set lo up")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, which kills the nodes


def run_ip_command(arguments: str, check: bool = True) -> None:
    subprocess.run(["ip", *arguments.split()], check=check, capture_output=not check)


def wait_for_network_namespace(pid: int) -> None:
    """Wait until the process `pid` has left this process's network namespace."""
    namespace, parent_namespace = Path(f"/proc/{pid}/ns/net"), Path("/proc/self/ns/net").readlink()
    wait_until(lambda: namespace.readlink() != parent_namespace, interval_seconds=0.01)


@contextmanager
def add_loopback_address(host: str) -> Iterator[str]:
    """Add the address `host` for one server, so that a fault can disconnect only that server."""
    run_ip_command(f"addr add {host}/32 dev lo")
    try:
        yield host
    finally:
        run_ip_command(f"addr delete {host}/32 dev lo", check=False)


class NamespaceNode:
    """A `ray start` process at the address 10.77.0.`node_number`. Number 1 is the head."""

    def __init__(
        self, cluster: "NamespaceCluster", node_number: int, ray_options: list[str]
    ) -> None:
        self.address = f"10.77.0.{node_number}"
        self.home = cluster.directory / f"home-{node_number}"
        self.home.mkdir()
        # Without this file, Ray queries cloud metadata services.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self._cluster, self._ray_options = cluster, ray_options
        self._link = f"node{node_number}"
        # Constant across restarts, because the other nodes keep it in their ARP caches.
        self._mac_address = f"02:00:00:00:00:{node_number:02}"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None and bool(self.find_processes("raylet"))

    def start(self) -> None:
        is_head = self.address == _HEAD_ADDRESS
        command = [_RAY_EXECUTABLE, "start", "--block", f"--node-ip-address={self.address}"]
        if not is_head:
            command = ["unshare", "-nm", "sh", "-c", _WORKER_BOOT_SCRIPT, "-", *command]
        node_env = dict.fromkeys(
            ("HOME", "ORCHESTRATOR_HOME", _NODE_MARKER_VARIABLE), str(self.home)
        )
        node_env |= {
            "NODE_ADDRESS": self.address,
            "HEAD_ADDRESS": _HEAD_ADDRESS,
            "CLUSTER_DIRECTORY": str(self._cluster.directory),
        }
        log_path = self.home / "ray.log"
        with log_path.open("w") as log_file:
            self._process = subprocess.Popen(
                [*command, *self._ray_options],
                env=os.environ | self._cluster.environ | _RAY_ENV | node_env,
                cwd=self.home,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        if not is_head:
            self._attach_to_bridge()
        self._process.stdin.close()

        def has_started() -> bool:
            return "--block" in log_path.read_text()  # the heading of Ray's last startup message

        wait_until(lambda: has_started() or self._process.poll() is not None)
        if not has_started():
            raise RuntimeError(log_path.read_text())

    def find_processes(self, title: str = "") -> list[psutil.Process]:
        """Return this node's processes whose first command-line argument contains `title`."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_on_node = process.environ().get(_NODE_MARKER_VARIABLE) == str(self.home)
                if is_on_node and title in "".join(process.cmdline()[:1]):
                    processes.append(process)
        return processes

    def kill(self) -> None:
        """Simulate a power failure: disconnect first, so that no peer sees its sockets close."""
        self.disconnect()
        while processes := self.find_processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        if self._process:
            self._process.wait()

    def drain(self) -> None:
        """Send SIGTERM, on which Ray drains the node and exits once it is idle."""
        self._process.terminate()

    def disconnect(self) -> None:
        run_ip_command(f"link set {self._link} down", check=False)

    def reconnect(self) -> None:
        run_ip_command(f"link set {self._link} up", check=False)

    def _attach_to_bridge(self) -> None:
        wait_for_network_namespace(self._process.pid)
        run_ip_command(f"link delete {self._link}", check=False)
        peer = f"peer name eth0 address {self._mac_address} netns {self._process.pid}"
        run_ip_command(f"link add {self._link} type veth {peer}")
        run_ip_command(f"link set {self._link} master {_BRIDGE} up")


class NamespaceCluster:
    def __init__(
        self,
        directory: Path,
        s3: ServerProcess,
        worker_count: int,
        cpus_per_worker: int,
        include_dashboard: bool,
    ) -> None:
        self.directory, self.s3, self.address = directory, s3, f"{_HEAD_ADDRESS}:6379"
        (directory / "ray").mkdir()
        common_options = ["--num-gpus=0", f"--object-store-memory={5 * 10**8}"]
        head_options = [
            *("--head", "--num-cpus=0", f"--include-dashboard={include_dashboard}"),
            f"--temp-dir={directory}/ray",
        ]
        worker_options = [f"--address={self.address}", f"--num-cpus={cpus_per_worker}"]
        self.head = NamespaceNode(self, 1, head_options + common_options)
        self.workers = [
            NamespaceNode(self, 2 + index, worker_options + common_options)
            for index in range(worker_count)
        ]
        # The environment variables with which a command uses this cluster.
        self.environ = DUMMY_AWS_ENV | {
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "AWS_ENDPOINT_URL": s3.uri,
            "PYTHONUSERBASE": site.getuserbase(),
            "ORCHESTRATOR_HOME": str(self.head.home),
        }

    def restart_dead_workers(self) -> None:
        for node in self.workers:
            if not node.is_running:
                node.kill()
                node.start()


@contextmanager
def start_ray_cluster(
    worker_count: int = 2, cpus_per_worker: int = 1, include_dashboard: bool = False
) -> Iterator[NamespaceCluster]:
    """Start a head with no CPUs, the workers, and an S3 server with the empty bucket `BUCKET`.

    The Jobs API requires `include_dashboard`.
    """
    with ExitStack() as stack:
        # Under /tmp, because the length of Ray's socket paths is limited.
        temporary_directory = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")
        directory = Path(stack.enter_context(temporary_directory))
        run_ip_command(f"link add {_BRIDGE} address 02:00:00:00:00:01 type bridge")
        stack.callback(run_ip_command, f"link delete {_BRIDGE}")
        run_ip_command(f"addr add {_HEAD_ADDRESS}/24 dev {_BRIDGE}")
        run_ip_command(f"link set {_BRIDGE} up")
        s3_host = stack.enter_context(add_loopback_address(_S3_ADDRESS))
        s3 = stack.enter_context(ServerProcess("s3", directory / "s3", s3_host))
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        boto3.client("s3", "us-east-1", endpoint_url=s3.uri, **keys).create_bucket(Bucket=BUCKET)
        cluster = NamespaceCluster(directory, s3, worker_count, cpus_per_worker, include_dashboard)
        for node in (cluster.head, *cluster.workers):
            stack.callback(node.kill)
            node.start()
        yield cluster
