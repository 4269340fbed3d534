"""Access to the user's AWS account in one region, with retries and error translation."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from orchestrator.errors import CloudError, describe_root_cause
from orchestrator.redaction import redact
from orchestrator.storage.s3 import create_boto_session

ACCESS_DENIED_CODES = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")
_EXPIRED_CREDENTIAL_CODES = ("ExpiredToken", "ExpiredTokenException", "RequestExpired")
_INVALID_CREDENTIAL_CODES = (
    *("InvalidClientTokenId", "SignatureDoesNotMatch", "AuthFailure"),
    *("UnrecognizedClientException", "InvalidAccessKeyId"),
)
_PRICING_API_REGION = "us-east-1"  # few regions serve this API, and each covers all regions
# The standard retry mode backs off on throttling.
_CLIENT_CONFIG = Config(
    connect_timeout=10, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 6}
)
_CONSISTENCY_TIMEOUT_SECONDS = 120
_LOGIN_HINT = (
    "Log in with `aws sso login` or `aws configure`, or select a profile with AWS_PROFILE."
)


class _CallerIdentity(NamedTuple):
    account_id: str
    partition: str
    clock_offset_seconds: float


class AwsAccount:
    """A boto3 session for `region`, or for the configured default region if that is None."""

    def __init__(self, region: str | None) -> None:
        with translate_aws_errors():
            self._session = create_boto_session(region)
        if not self._session.region_name:
            raise CloudError(
                "No AWS region is configured. Set one, as in cluster.region=us-east-1."
            )
        self.region: str = self._session.region_name
        self._clients: dict[str, Any] = {}

    @property
    def id(self) -> str:
        return self._identity.account_id

    @property
    def partition(self) -> str:
        return self._identity.partition

    def get_client(self, service: str) -> Any:
        if service not in self._clients:
            region = _PRICING_API_REGION if service == "pricing" else None
            self._clients[service] = self._session.client(service, region, config=_CLIENT_CONFIG)
        return self._clients[service]

    def list_items(self, service: str, operation: str, jmespath: str, **query: Any) -> list[Any]:
        """Call the paginated `operation`, and return the matches of `jmespath` on all pages."""
        pages = self.get_client(service).get_paginator(operation).paginate(**query)
        return [item for item in pages.search(jmespath) if item is not None]

    def get_current_time(self) -> float:
        """Return Unix time by AWS's clock, which the nodes use. The local clock may be skewed."""
        return time.time() + self._identity.clock_offset_seconds

    @cached_property
    def _identity(self) -> _CallerIdentity:
        response = self.get_client("sts").get_caller_identity()
        server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        partition = response["Arn"].split(":")[1]
        return _CallerIdentity(
            response["Account"], partition, server_time.timestamp() - time.time()
        )


def get_error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


@contextmanager
def suppress_error_codes(*error_codes: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if get_error_code(error) not in error_codes:
            raise


def retry_with_backoff[Result](request: Callable[[], Result], *error_codes: str) -> Result:
    """Retry `request` while it fails with one of `error_codes`, for AWS's eventual consistency."""
    retrying = Retrying(
        retry=retry_if_exception(
            lambda error: isinstance(error, ClientError) and get_error_code(error) in error_codes
        ),
        wait=wait_exponential(multiplier=0.5, max=8),
        stop=stop_after_delay(_CONSISTENCY_TIMEOUT_SECONDS),
        reraise=True,
    )
    return retrying(request)


@contextmanager
def translate_aws_errors() -> Iterator[None]:
    """Raise botocore's exceptions as `CloudError`, with a fix and without secrets."""
    try:
        yield
    except ClientError as error:
        raise CloudError(redact(_describe_client_error(error))) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise CloudError(f"No AWS credentials were found. {_LOGIN_HINT}") from None
    except (exceptions.SSOError, exceptions.TokenRetrievalError, exceptions.LoginError):
        raise CloudError(f"Your AWS login has expired. {_LOGIN_HINT}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        message = f"Cannot reach AWS: {error}. Check the connection and cluster.region."
        raise CloudError(redact(message)) from None
    except BotoCoreError as error:
        message = f"Cannot use AWS: {describe_root_cause(error)}. {_LOGIN_HINT}"
        raise CloudError(redact(message)) from None


def trim_error_message(message: str) -> str:
    """Remove the long encoded authorization details and the final period from `message`."""
    return message.partition(" Encoded authorization")[0].rstrip(".")


def _describe_client_error(error: ClientError) -> str:
    code = get_error_code(error)
    if code in _EXPIRED_CREDENTIAL_CODES:
        return f"Your AWS credentials have expired, or the local clock is wrong. {_LOGIN_HINT}"
    if code in _INVALID_CREDENTIAL_CODES:
        return f"AWS rejected your credentials, or the region is not enabled. {_LOGIN_HINT}"
    message = trim_error_message(error.response.get("Error", {}).get("Message", ""))
    description = f"AWS rejected {error.operation_name} ({code}): {message}."
    if code in ACCESS_DENIED_CODES:
        return f"{description} deploy/aws/policy.yaml grants the required permissions."
    return description
