"""A client for the Ray Jobs API, with timeouts, authentication and user-facing errors."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails

from orchestrator.errors import ClusterError, describe_root_cause
from orchestrator.launchers.ray_compat import create_job_submission_client, has_auth_token
from orchestrator.patching import patch_environment
from orchestrator.redaction import redact

_CONNECT_TIMEOUT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 60
_INSTALL_TIMEOUT_SECONDS = 1800


class RayJobClient:
    """A connection to the dashboard at `address`. Every method may raise `ClusterError`.

    If `token` is None, the token comes from RAY_AUTH_TOKEN or Ray's other default locations.
    """

    def __init__(self, address: str, token: str | None = None) -> None:
        self._address = address
        headers = _build_auth_headers(token or os.environ.get("RAY_AUTH_TOKEN"))
        # Without this variable, RAY_ADDRESS would take precedence over `address`.
        with self._translate_errors(), patch_environment({"RAY_API_SERVER_ADDRESS": address}):
            self._client = create_job_submission_client(address, headers, _send_request)
            self._client.list_jobs()  # the first request that checks the token

    def submit_job(
        self,
        job_id: str,
        command: str,
        files: dict[str, bytes],
        requirements: list[str],
        stop_timeout_seconds: int,
        metadata: dict[str, str],
    ) -> None:
        """Run `command` on the head, with `files` as the working directory of it and its workers.

        When the job is stopped, Ray sends SIGKILL `stop_timeout_seconds` after SIGTERM.
        """
        with tempfile.TemporaryDirectory() as working_directory, self._translate_errors():
            for relative_path, content in files.items():
                file = Path(working_directory, relative_path)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            runtime_env = {
                "working_dir": working_directory,
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(stop_timeout_seconds)},
                "config": {"setup_timeout_seconds": _INSTALL_TIMEOUT_SECONDS},
            }
            self._client.submit_job(
                entrypoint=f"exec {command}",  # so that SIGTERM reaches the command, not a shell
                submission_id=job_id,
                runtime_env=runtime_env | ({"pip": requirements} if requirements else {}),
                metadata=metadata,
            )

    def list_jobs(self) -> list[JobDetails]:
        with self._translate_errors():
            return self._client.list_jobs()

    def list_active_job_ids(self) -> list[str | None]:
        """Return the ids of unfinished jobs, with None for a driver started directly on a node."""
        return [job.submission_id for job in self.list_jobs() if not job.status.is_terminal()]

    def get_job_details(self, job_id: str) -> JobDetails | None:
        """Return None if the cluster has no job `job_id`, as after its head was replaced."""
        with self._translate_errors():
            try:
                return self._client.get_job_info(job_id)
            except requests.HTTPError as error:
                if error.response is None or error.response.status_code != HTTPStatus.NOT_FOUND:
                    raise
        return None

    def get_job_log(self, job_id: str) -> str:
        with self._translate_errors():
            return self._client.get_job_logs(job_id)

    def stop_job(self, job_id: str) -> None:
        """Send SIGTERM to the job `job_id`, without waiting for it to exit."""
        with self._translate_errors():
            self._client.stop_job(job_id)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        address = redact(self._address)
        try:
            yield
        except AuthenticationError:
            raise ClusterError(
                f"The Ray cluster at {address} requires a valid token. Set RAY_AUTH_TOKEN."
            ) from None
        except (OSError, RuntimeError, KeyError) as error:
            cause = describe_root_cause(error)[:300]
            raise ClusterError(
                redact(f"Cannot use the Ray cluster at {address}: {cause}.")
            ) from None


def _build_auth_headers(token: str | None) -> dict[str, str] | None:
    if not token and has_auth_token():
        return None
    # Ray's client requires a token even if the cluster does not.
    return {"authorization": f"Bearer {token or 'none'}"}


def _send_request(request: Callable[..., requests.Response]) -> requests.Response:
    """Call `request` with timeouts, which Ray does not set, and without a proxy for loopback.

    A proxy would otherwise receive the token of a cluster behind an SSH tunnel.
    """
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct_hosts = ",".join(filter(None, [no_proxy, "127.0.0.1", "localhost"]))
    with patch_environment({"no_proxy": direct_hosts}):
        return request(timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS))
