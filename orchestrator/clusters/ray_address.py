"""The `ClusterBackend` for an existing Ray cluster, such as KubeRay's, at its dashboard URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from orchestrator.errors import CloudError, InputError
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import redact
from orchestrator.remote.submissions import ClusterReference
from orchestrator.spec.run import RunSpec

if TYPE_CHECKING:
    from orchestrator.remote.ray_jobs import RayJobClient


class RayAddressBackend:
    is_managed = False
    stop_timeout_seconds = 120

    def __init__(self, address: str) -> None:
        url = (address if "://" in address else f"http://{address}").rstrip("/")
        if not url.startswith(("http://", "https://")) or redact(url) != url:
            raise InputError(
                "--address must be the URL of the Ray dashboard, such as http://HEAD:8265, without "
                "credentials. Put the token in RAY_AUTH_TOKEN."
            )
        self._url = url
        self.reference = ClusterReference(address=url)

    @contextmanager
    def connect(self, reporter: ProgressReporter) -> Iterator["RayJobClient"]:
        from orchestrator.remote.ray_jobs import RayJobClient

        yield RayJobClient(self._url)

    @contextmanager
    def keep_cluster_alive(self, reporter: ProgressReporter) -> Iterator[None]:
        with self.connect(reporter):
            yield

    def get_shutdown_reason(self) -> str:
        return ""

    def get_default_results_location(self, reporter: ProgressReporter) -> str:
        from orchestrator.clusters.aws.bucket import ensure_default_results_uri

        try:
            return ensure_default_results_uri(reporter)
        except CloudError as error:
            raise InputError(
                "Results need a location that both this machine and the cluster can write to. Set "
                "checkpoint.path to s3://BUCKET/PREFIX or to a shared directory.\n"
                f"The default S3 bucket is unavailable: {error}"
            ) from None

    def validate_job(self, specs: tuple[RunSpec, ...], results_location: str) -> None:
        """Accept any job. The cluster's resources and permissions are unknown until it runs."""

    def find_missing_requirements(self) -> list[str]:
        return []

    def upload_mlflow_credentials(
        self, server_uri: str, credentials: dict[str, str], reporter: ProgressReporter
    ) -> None:
        reporter.log_info(
            f"Your credentials for {urlsplit(server_uri).hostname} are not sent. Set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the cluster's head."
        )
