"""Boots each EC2 instance that moto creates, by running its user data in new Linux namespaces.

Only `poweroff` is replaced. The image contains this virtual environment, but neither the
orchestrator package nor the user's directories. The calling process must be root, in a private
network namespace.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends

import orchestrator
from testbed.aws import metadata
from testbed.aws.server import REGION, AwsEmulator
from testbed.cluster import add_loopback_address, run_ip_command, wait_for_network_namespace

_GATEWAY_ADDRESS = "172.31.255.254"  # in moto's default VPC
_SERVER_ADDRESS = "10.79.0.1"
_SYNC_INTERVAL_SECONDS = 0.2
# The cluster settings that emulated instances require.
EMULATOR_OVERRIDES = [
    f"cluster.metadata_endpoint=http://127.0.0.1:{metadata.PORT}",
    f"cluster.ssh_from={_GATEWAY_ADDRESS}",
    "cluster.ssh_user=root",
    "cluster.worker.type=m3.medium",
]
_PACKAGE_DIRECTORY = Path(orchestrator.__file__).parent
# The init process of an instance. Its arguments are the directories to hide.
_INIT_SCRIPT = f"""
set -e
read _
ip link set lo up && ip link set eth0 up
ip addr add "$PRIVATE_IP/16" dev eth0 && ip addr add "$PUBLIC_IP/32" dev eth0
ip route add {_SERVER_ADDRESS} via {_GATEWAY_ADDRESS}
case "$INTERPRETER" in /opt/*)  # the instance's disk is mounted over /opt
    python_root=$(echo "$INTERPRETER" | cut -d/ -f3)
    mkdir "$DISK/$python_root" && mount --bind "/opt/$python_root" "$DISK/$python_root"
esac
mount --rbind "$DISK" /opt && cd /opt
for directory in /var/lib /run /etc/ssh "$@"; do mount -t tmpfs none "$directory"; done
mkdir /run/changes /run/work
mount -t overlay -o "lowerdir=$IMAGE,upperdir=/run/changes,workdir=/run/work" none orchestrator/venv
python metadata.py metadata &
if [ -e authorized_keys ]; then
    mkdir /run/sshd && ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
    /usr/sbin/sshd -f /dev/null -o AuthorizedKeysFile=/opt/authorized_keys -o StrictModes=no
fi
sh /opt/user-data &
wait
"""


class EmulatedInstance:
    """The processes and disk of `moto_instance`. The disk is under `parent_directory`."""

    def __init__(self, moto_instance: object, parent_directory: Path) -> None:
        self.id, self.directory = moto_instance.id, parent_directory / moto_instance.id
        self.role = {tag["key"]: tag["value"] for tag in moto_instance.get_tags()}["ray-node-type"]
        self.is_spot = moto_instance.lifecycle == "spot"
        self._moto_instance = moto_instance

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def has_requested_power_off(self) -> bool:
        return (self.directory / "off").exists()

    def boot(self, aws_uri: str, hidden_directories: list[Path]) -> None:
        self._populate_disk()
        private_ip, public_ip = self._moto_instance.private_ip, self._moto_instance.public_ip
        variables = {
            "PATH": f"/opt/bin:{Path(sys.executable).parent}:{os.defpath}:/usr/sbin:/sbin",
            "AWS_ENDPOINT_URL": aws_uri,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "UV_OFFLINE": "1",
            "IMAGE": sys.prefix,
            "INTERPRETER": str(Path(sys.executable).resolve()),
            "DISK": str(self.directory),
            "PRIVATE_IP": private_ip,
            "PUBLIC_IP": public_ip,
        }
        unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        source_directories = [_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.with_name("conf")]
        with (self.directory / "console.log").open("w") as console_log:
            self._process = subprocess.Popen(
                [*unshare, "sh", "-c", _INIT_SCRIPT, "-", *hidden_directories, *source_directories],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=console_log,
                stderr=console_log,
                start_new_session=True,
            )
        wait_for_network_namespace(self._process.pid)
        link = f"v{self.id[-8:]}"
        run_ip_command(f"link add {link} type veth peer name eth0 netns {self._process.pid}")
        run_ip_command(f"link set {link} master vpc up")
        run_ip_command(f"route replace {public_ip} via {private_ip}")
        self._process.stdin.write(b"\n")
        self._process.stdin.close()

    def read_log(self) -> str:
        paths = (self.directory / "console.log", self.directory / "orchestrator" / "node.log")
        return "".join(path.read_text() for path in paths if path.exists())

    def send_spot_notice(self) -> None:
        self._write_file("metadata/spot/instance-action", '{"action": "terminate", "time": "soon"}')

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _populate_disk(self) -> None:
        instance = self._moto_instance
        role_name = instance.iam_instance_profile["Arn"].rpartition("/")[2]
        credentials = {
            "AccessKeyId": role_name,
            "SecretAccessKey": "testing",
            "Token": "testing",
            "Code": "Success",
            "Expiration": "2100-01-01T00:00:00Z",
        }
        self._write_file("metadata/instance-id", instance.id)
        self._write_file("metadata/local-ipv4", instance.private_ip)
        self._write_file("metadata/iam/security-credentials/index", role_name)
        self._write_file(f"metadata/iam/security-credentials/{role_name}", json.dumps(credentials))
        self._write_file("metadata.py", Path(metadata.__file__).read_text())
        self._write_file("user-data", base64.b64decode(str(instance.user_data)).decode())
        self._write_file("bin/poweroff", "#!/bin/sh\ntouch /opt/off\n")
        (self.directory / "bin" / "poweroff").chmod(0o755)
        (self.directory / "orchestrator" / "venv").mkdir(parents=True)
        if instance.key_name:
            key_pair = ec2_backends[DEFAULT_ACCOUNT_ID][REGION].key_pairs[instance.key_name]
            self._write_file("authorized_keys", key_pair.material_public.decode())

    def _write_file(self, relative_path: str, text: str) -> None:
        file = self.directory / relative_path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


class EmulatedCloud:
    def __init__(self, aws: AwsEmulator, directory: Path, hidden_directories: list[Path]) -> None:
        self.aws, self.instances = aws, list[EmulatedInstance]()
        self.directory, self._hidden_directories = directory, hidden_directories

    def list_running(self, role: str) -> list[EmulatedInstance]:
        return [node for node in self.instances if node.is_running and node.role == role]

    def sync_with_moto(self) -> None:
        """Boot and kill instances to match moto, and terminate in moto those that powered off."""
        ec2 = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        instances_by_id = {instance.id: instance for instance in self.instances}
        with self.aws.moto_lock:
            for moto_instance in ec2.all_instances():
                instance = instances_by_id.get(moto_instance.id)
                should_run = moto_instance.state == "running"
                if instance is None:
                    if should_run:
                        instance = EmulatedInstance(moto_instance, self.directory)
                        instance.boot(self.aws.uri, self._hidden_directories)
                        self.instances.append(instance)
                elif instance.has_requested_power_off or not (should_run and instance.is_running):
                    instance.kill()
                    if should_run:
                        ec2.terminate_instances([moto_instance.id])


@contextmanager
def start_emulated_cloud(hidden_directories: list[Path]) -> Iterator[EmulatedCloud]:
    """Start an emulated AWS whose instances cannot see the user's `hidden_directories`."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cloud-")))
        run_ip_command("link add vpc address 02:00:00:00:01:01 type bridge")
        stack.callback(run_ip_command, "link delete vpc")
        run_ip_command(f"addr add {_GATEWAY_ADDRESS}/16 dev vpc")
        run_ip_command("link set vpc up")
        host = stack.enter_context(add_loopback_address(_SERVER_ADDRESS))
        cloud = EmulatedCloud(stack.enter_context(AwsEmulator(host)), directory, hidden_directories)
        stop_event = threading.Event()

        def sync_until_stopped() -> None:
            while not stop_event.wait(_SYNC_INTERVAL_SECONDS):
                cloud.sync_with_moto()

        sync_thread = threading.Thread(target=sync_until_stopped)
        sync_thread.start()
        try:
            yield cloud
        finally:
            stop_event.set()
            sync_thread.join()
            for instance in cloud.instances:
                instance.kill()
