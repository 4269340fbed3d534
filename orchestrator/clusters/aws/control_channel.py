"""Communication between the head and the user's machines through S3, without a connection."""

import uuid
from typing import Literal

from pydantic import ConfigDict, Field

from orchestrator.clusters.aws.instances import Ec2Instance
from orchestrator.clusters.aws.record import ClusterRecord, NodeRole
from orchestrator.spec.base import FrozenModel
from orchestrator.storage.s3 import S3ObjectStore

# Keys under `ClusterRecord.control_uri`. Running clusters depend on them.
HEAD_STATUS_KEY = "report.json"
BOOTSTRAP_ARCHIVE_KEY = "kit.zip"
LOGS_PREFIX = "logs"
_COMMANDS_PREFIX = "orders/"

HEAD_STATUS_INTERVAL_SECONDS = 15
HEAD_STATUS_TIMEOUT_SECONDS = 4 * HEAD_STATUS_INTERVAL_SECONDS
_LOG_TAIL_LINE_COUNT = 15

ControlCommand = Literal["end", "stay"]  # shut down; reset the idle timer


class HeadStatus(FrozenModel):
    """The state that the head publishes periodically, and whenever it changes."""

    model_config = ConfigDict(validate_by_name=True)

    time: float
    phase: Literal["starting", "ready", "ending", "ended"]
    shutdown_reason: str = Field(default="", alias="reason")  # a clause, such as "it was idle"
    autoscaler_error: str = Field(default="", alias="problem")
    address: str  # the head's private IP address, which the workers join
    host_keys: tuple[str, ...]  # of the head's SSH server
    job_count: int = Field(default=0, alias="jobs")
    instances: dict[str, Ec2Instance] = Field(default_factory=dict, alias="machines")


class S3ControlChannel:
    def __init__(self, cluster: ClusterRecord) -> None:
        self._store = S3ObjectStore(cluster.control_uri)

    def find_status(self) -> HeadStatus | None:
        """Return the head's status, or None if the head has not published one yet."""
        return self.read_status() if self._store.exists(HEAD_STATUS_KEY) else None

    def read_status(self) -> HeadStatus:
        """Read the head's status without listing the bucket, which workers may not do."""
        return HeadStatus.model_validate_json(self._store.read(HEAD_STATUS_KEY))

    def publish_status(self, status: HeadStatus) -> None:
        self._store.write(HEAD_STATUS_KEY, status.model_dump_json().encode())

    def send_command(self, command: ControlCommand) -> None:
        self._store.write(_COMMANDS_PREFIX + command, uuid.uuid4().bytes)

    def list_commands(self) -> dict[str, str]:
        """Return each sent command with its ETag, which changes whenever it is sent again."""
        objects = self._store.list_objects(_COMMANDS_PREFIX)
        return {key.removeprefix(_COMMANDS_PREFIX): etag for key, _, etag in objects}

    def write_bootstrap_archive(self, archive: bytes) -> None:
        self._store.write(BOOTSTRAP_ARCHIVE_KEY, archive)

    def find_bootstrap_archive(self) -> bytes | None:
        """Return the archive, or None if `cluster up` has not uploaded it yet."""
        exists = self._store.exists(BOOTSTRAP_ARCHIVE_KEY)
        return self._store.read(BOOTSTRAP_ARCHIVE_KEY) if exists else None

    def list_failure_logs(self) -> list[str]:
        """Return the keys of the logs that failed nodes uploaded, sorted by role and time."""
        return self._store.list_keys(LOGS_PREFIX)

    def read_failure_log_tail(self, role: NodeRole) -> str:
        """Return the last lines of the latest failure log for `role`, or "" if there is none."""
        keys = [key for key in self.list_failure_logs() if key.startswith(f"{LOGS_PREFIX}/{role}-")]
        log = self._store.read(keys[-1]).decode(errors="replace") if keys else ""
        return "\n".join(log.splitlines()[-_LOG_TAIL_LINE_COUNT:])
