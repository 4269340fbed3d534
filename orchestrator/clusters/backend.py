"""The interface between job commands and clusters, and the choice of its implementation."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from orchestrator.errors import InputError
from orchestrator.progress import ProgressReporter
from orchestrator.remote.submissions import ClusterReference
from orchestrator.spec.run import RunSpec

if TYPE_CHECKING:
    from orchestrator.remote.ray_jobs import RayJobClient


class ClusterBackend(Protocol):
    """A Ray cluster that accepts jobs.

    Methods raise `ClusterTerminatedError` if the cluster is known to have terminated, and another
    `InputError` if it cannot be reached.
    """

    reference: ClusterReference  # stored with each job, and accepted by `open_backend`
    stop_timeout_seconds: int  # the time that a stopped job has to checkpoint
    # True if orchestrator provisions the nodes. They then have its dependencies, and can write only
    # to the default results location.
    is_managed: bool

    def connect(self, reporter: ProgressReporter) -> AbstractContextManager["RayJobClient"]:
        """Connect to the cluster's Jobs API, waiting for a head that is still booting."""

    def keep_cluster_alive(self, reporter: ProgressReporter) -> AbstractContextManager[None]:
        """Fail early if the cluster is unusable, and suspend its idle timeout during an upload."""

    def get_shutdown_reason(self) -> str:
        """Return a clause that says why the cluster shut down, or "" if no reason is known."""

    def get_default_results_location(self, reporter: ProgressReporter) -> str:
        """Return the directory or S3 URI for the results of a job without a checkpoint.path."""

    def validate_job(self, specs: tuple[RunSpec, ...], results_location: str) -> None:
        """Raise `InputError` if the cluster is known to be unable to run one of `specs`."""

    def find_missing_requirements(self) -> list[str]:
        """Return the requirements of this orchestrator version that the nodes are known to lack."""

    def upload_mlflow_credentials(
        self, server_uri: str, credentials: dict[str, str], reporter: ProgressReporter
    ) -> None:
        """Make `credentials` available to `load_mlflow_credentials`, or log that it cannot."""


def open_backend(reference: ClusterReference) -> ClusterBackend:
    if bool(reference.cluster) == bool(reference.address):
        raise InputError("Specify either --cluster NAME or --address URL.")
    if reference.cluster:
        from orchestrator.clusters.aws.backend import AwsBackend

        return AwsBackend(reference.cluster, reference.region)
    from orchestrator.clusters.ray_address import RayAddressBackend

    return RayAddressBackend(reference.address or "")


def load_mlflow_credentials(reference: ClusterReference, server_uri: str) -> None:
    """On the head, load the credentials that the backend uploaded for `server_uri`, if any.

    This is not a `ClusterBackend` method, because a head has no permission to open its backend.
    """
    if reference.cluster and reference.region:
        from orchestrator.clusters.aws import backend as aws_backend

        aws_backend.load_mlflow_credentials(reference.cluster, reference.region, server_uri)
