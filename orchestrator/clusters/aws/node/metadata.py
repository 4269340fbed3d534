"""A client for the EC2 instance metadata service (IMDSv2)."""

import time
from http import HTTPStatus

import requests
from requests.adapters import HTTPAdapter

_TOKEN_TTL_SECONDS = 3600


class InstanceMetadataClient:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._session = requests.Session()
        self._session.trust_env = False  # never send these requests through a proxy
        self._session.mount("http://", HTTPAdapter(max_retries=3))
        self._token_renewal_time = 0.0

    def get_value(self, path: str) -> str:
        """Return the metadata at `path`, which is relative to `meta-data/`."""
        if time.monotonic() >= self._token_renewal_time:
            ttl_header = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_TTL_SECONDS)}
            token = self._send_request("PUT", "api/token", ttl_header)
            self._session.headers["X-aws-ec2-metadata-token"] = token
            self._token_renewal_time = time.monotonic() + _TOKEN_TTL_SECONDS / 2
        return self._send_request("GET", f"meta-data/{path}", {})

    def has_spot_interruption_notice(self) -> bool:
        try:
            return bool(self.get_value("spot/instance-action"))
        except requests.RequestException:  # 404 until EC2 issues its two-minute notice
            return False

    def _send_request(self, method: str, path: str, headers: dict[str, str]) -> str:
        url = f"{self._endpoint}/latest/{path}"
        response = self._session.request(method, url, headers=headers, timeout=2)
        if response.status_code == HTTPStatus.UNAUTHORIZED:
            self._token_renewal_time = 0
        response.raise_for_status()
        return response.text
