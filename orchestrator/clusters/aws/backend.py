"""The `ClusterBackend` for a cluster that `cluster up` started on AWS."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from orchestrator.clusters.aws import parameter_store
from orchestrator.clusters.aws.account import AwsAccount, translate_aws_errors
from orchestrator.clusters.aws.control_channel import S3ControlChannel
from orchestrator.clusters.aws.instances import find_active_head
from orchestrator.clusters.aws.lifecycle import (
    build_terminated_error,
    format_start_hint,
    wait_until_ready,
)
from orchestrator.clusters.aws.record import DASHBOARD_PORT, ClusterRecord, ResourceNames
from orchestrator.clusters.aws.security_group import authorize_ssh
from orchestrator.clusters.tunnel import open_ssh_tunnel
from orchestrator.errors import ClusterError, ClusterTerminatedError, InputError, StorageError
from orchestrator.formatting import format_list
from orchestrator.launchers.resources import allocate_resources
from orchestrator.progress import ProgressReporter
from orchestrator.remote.packaging import find_requirements_missing_from
from orchestrator.remote.submissions import UPLOADS_PREFIX, ClusterReference
from orchestrator.spec.cluster import validate_cluster_name
from orchestrator.spec.data import DataSpec, is_s3_uri
from orchestrator.spec.run import RunSpec

if TYPE_CHECKING:
    from orchestrator.remote.ray_jobs import RayJobClient

_MAX_KEEP_ALIVE_INTERVAL_SECONDS = 60


class AwsBackend:
    """The cluster `name`, in `region` or else in the region where this machine last started it.

    The constructor raises `ClusterTerminatedError` if the cluster has no record.
    """

    is_managed = True

    def __init__(self, name: str, region: str | None = None) -> None:
        region = region or parameter_store.load_saved_regions().get(validate_cluster_name(name))
        self._account = AwsAccount(region)
        self._names = ResourceNames(name=name, region=self._account.region)
        self.cluster = self._load_record()
        self.reference = ClusterReference(cluster=name, region=self._account.region)
        self.stop_timeout_seconds = int(60 * self.cluster.settings.save_minutes)

    @contextmanager
    def open_dashboard(self, reporter: ProgressReporter) -> Iterator[tuple[str, str]]:
        """Open an SSH tunnel to the Ray dashboard, and yield its local URL and its token."""
        account, names = self._account, self._names
        with translate_aws_errors():
            status = wait_until_ready(account, self.cluster, reporter, allow_draining=True)
            head = find_active_head(account, names)
            private_key = parameter_store.get_secret(account, names, "ssh-key")
            token = parameter_store.get_secret(account, names, "token")
            if not (head and head.public_address and private_key and token):
                raise build_terminated_error(names.name)
            authorize_ssh(account, self.cluster)
        user, host = self.cluster.settings.ssh_user, head.public_address
        with open_ssh_tunnel(user, host, DASHBOARD_PORT, private_key, status.host_keys) as port:
            yield f"http://127.0.0.1:{port}", token

    @contextmanager
    def connect(self, reporter: ProgressReporter) -> Iterator["RayJobClient"]:
        from orchestrator.remote.ray_jobs import RayJobClient

        with self.open_dashboard(reporter) as (address, token):
            yield RayJobClient(address, token)

    @contextmanager
    def keep_cluster_alive(self, reporter: ProgressReporter) -> Iterator[None]:
        if reason := self.get_shutdown_reason():
            raise build_terminated_error(self.cluster.name, reason)
        channel, stop_event = S3ControlChannel(self.cluster), threading.Event()
        idle_timeout_seconds = 60 * self.cluster.settings.idle_minutes

        def send_keep_alives() -> None:
            while not stop_event.is_set():
                with suppress(StorageError):
                    channel.send_command("stay")
                stop_event.wait(min(_MAX_KEEP_ALIVE_INTERVAL_SECONDS, idle_timeout_seconds / 3))

        threading.Thread(target=send_keep_alives, daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def get_shutdown_reason(self) -> str:
        status = S3ControlChannel(self.cluster).find_status()
        return status.shutdown_reason if status else ""

    def get_default_results_location(self, reporter: ProgressReporter) -> str:
        return self.cluster.results

    def validate_job(self, specs: tuple[RunSpec, ...], results_location: str) -> None:
        """Check that `specs` fit the workers, and that the IAM roles can access every S3 path."""
        cluster, settings = self.cluster, self.cluster.settings
        if results_location != cluster.results:
            raise InputError(
                f"Cluster {cluster.name} can write only to {cluster.results}, not to "
                f"checkpoint.path={results_location}. Remove that setting, or start a cluster with "
                "another cluster.bucket."
            )
        readable_uris = (*settings.read, f"{results_location}/{UPLOADS_PREFIX}")
        readable_prefixes = tuple(f"{uri.rstrip('/')}/" for uri in readable_uris)
        nodes = [cluster.worker.resources] * settings.max_workers
        for spec in specs:
            try:
                allocate_resources(nodes, spec.compute, max_concurrency=1)
            except ClusterError as error:
                raise ClusterError(
                    f"Cluster {cluster.name} is too small, even at "
                    f"cluster.max_workers={settings.max_workers}. {error}"
                ) from None
            for path in spec.data.get_origins().values() if isinstance(spec.data, DataSpec) else ():
                if is_s3_uri(path) and not f"{path}/".startswith(readable_prefixes):
                    raise InputError(
                        f"Cluster {cluster.name} has no permission to read {path}. Start it with "
                        f"'cluster.read=[{path}]'."
                    )

    def find_missing_requirements(self) -> list[str]:
        archive = S3ControlChannel(self.cluster).find_bootstrap_archive()
        return find_requirements_missing_from(archive) if archive else []

    @translate_aws_errors()
    def upload_mlflow_credentials(
        self, server_uri: str, credentials: dict[str, str], reporter: ProgressReporter
    ) -> None:
        """Put `credentials` in Parameter Store until `cluster down`. Workers cannot read them."""
        by_server = _read_mlflow_credentials(self._account, self._names) | {server_uri: credentials}
        parameter_store.put_secret(self._account, self._names, "mlflow", json.dumps(by_server))

    @translate_aws_errors()
    def _load_record(self) -> ClusterRecord:
        if cluster := parameter_store.find_cluster_record(self._account, self._names):
            return cluster
        name, region = self._names.name, self._names.region
        other_names = [other.name for other in parameter_store.list_cluster_records(self._account)]
        hint = f"It has {format_list(other_names)}." if other_names else format_start_hint(name)
        raise ClusterTerminatedError(f"{region} has no cluster named {name}. {hint}")


@translate_aws_errors()
def load_mlflow_credentials(name: str, region: str, server_uri: str) -> None:
    """On the head of cluster `name`, put the uploaded credentials for `server_uri` in `os.environ`.

    The MLflow exporter process inherits them, but the job's Ray workers do not.
    """
    names = ResourceNames(name=name, region=region)
    os.environ.update(_read_mlflow_credentials(AwsAccount(region), names).get(server_uri, {}))


def _read_mlflow_credentials(
    account: AwsAccount, names: ResourceNames
) -> dict[str, dict[str, str]]:
    """Return the credentials' environment variables, by server URI."""
    return dict(json.loads(parameter_store.get_secret(account, names, "mlflow") or "{}"))
