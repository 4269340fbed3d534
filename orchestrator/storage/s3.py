"""An ObjectStore in S3, using boto3's standard lookup of credentials and endpoint."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from orchestrator.errors import DataError, InputError, StorageError, describe_root_cause
from orchestrator.redaction import redact

_MAX_ATTEMPTS = 5
_CLIENT_CONFIG = Config(
    max_pool_connections=32,
    connect_timeout=10,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": _MAX_ATTEMPTS},
)


def create_boto_session(region: str | None = None) -> Any:
    """Create a session that rereads the credentials but shares the slow-loading service models."""
    core_session = botocore.session.get_session()
    core_session.register_component("data_loader", _get_service_model_loader())
    return boto3.Session(botocore_session=core_session, region_name=region)


@cache
def _get_service_model_loader() -> Any:
    return botocore.session.get_session().get_component("data_loader")


class S3ObjectStore:
    """A thread-safe ObjectStore under the s3:// prefix `uri`."""

    _error_type: type[InputError] = StorageError
    _error_hint = "Check the path, the connection and AWS_PROFILE."

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._translate_errors("read", ""):
            self._client = create_boto_session().client("s3", config=_CLIENT_CONFIG)

    def list_objects(self, key_prefix: str = "") -> Iterator[tuple[str, int, str]]:
        """Yield the key, size and ETag of each object under `key_prefix`, in key order."""
        with self._translate_errors("read", key_prefix):
            for page in self._list_pages(key_prefix):
                for entry in page.get("Contents", ()):
                    yield entry["Key"].removeprefix(self._prefix), entry["Size"], entry["ETag"]

    def list_keys(self, directory: str) -> list[str]:
        return [key for key, _, _ in self.list_objects(f"{directory}/")]

    def list_directories(self, name_prefix: str) -> list[str]:
        with self._translate_errors("read", ""):
            return [
                entry["Prefix"].removeprefix(self._prefix).rstrip("/")
                for page in self._list_pages(name_prefix, Delimiter="/")
                for entry in page.get("CommonPrefixes", ())
            ]

    def exists(self, key: str) -> bool:
        return any(listed_key == key for listed_key, _, _ in self.list_objects(key))

    def read(self, key: str, etag: str | None = None) -> bytes:
        """Return the object's content. Fail if `etag` is given and the object no longer has it."""
        with self._translate_errors("read", key):
            return self._download(key, etag)

    def write(self, key: str, content: bytes) -> None:
        with self._translate_errors("write", key):  # uses a multipart upload for large content
            self._client.upload_fileobj(io.BytesIO(content), self._bucket, self._prefix + key)

    def put_if_absent(self, key: str, content: bytes) -> bytes:
        with self._translate_errors("write", key):
            try:
                self._client.put_object(**self._get_address(key), Body=content, IfNoneMatch="*")
            except ClientError as error:
                if error.response["Error"]["Code"] != "PreconditionFailed":
                    raise
                return self.read(key)
        return content

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key):
            self._client.delete_object(**self._get_address(key))

    # boto3 retries a failed request, but not a response whose body is truncated.
    @retry(
        retry=retry_if_exception_type((HTTPClientError, IncompleteReadError)),
        wait=wait_exponential(multiplier=0.2),
        stop=stop_after_attempt(_MAX_ATTEMPTS),
        reraise=True,
    )
    def _download(self, key: str, etag: str | None) -> bytes:
        condition = {"IfMatch": etag} if etag else {}
        return bytes(self._client.get_object(**self._get_address(key), **condition)["Body"].read())

    def _list_pages(self, key_prefix: str, **options: str) -> Any:
        paginator = self._client.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + key_prefix, **options)

    def _get_address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _translate_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            message = redact(f"Cannot {action} {self._uri}/{key}: {describe_root_cause(error)}.")
            raise self._error_type(f"{message} {self._error_hint}") from None


class S3DataStore(S3ObjectStore):
    """An S3ObjectStore of training data, which raises DataError instead of StorageError."""

    _error_type = DataError
    _error_hint = "Check the path, AWS_PROFILE, and that the data is not being changed."
