"""Cluster records and secrets in SSM Parameter Store, where all of the user's machines find them.

Each cluster's region and deletion time are stored locally, under `clusters/` in the home directory.
"""

import json
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

from botocore.exceptions import ClientError

from orchestrator.clusters.aws.account import AwsAccount, get_error_code, suppress_error_codes
from orchestrator.clusters.aws.record import (
    FORMAT_VERSION,
    RECORD_PARAMETER_PATH,
    SECRET_NAMES,
    ClusterRecord,
    ResourceNames,
    SecretName,
)
from orchestrator.errors import CloudError, InputError
from orchestrator.storage.local import (
    LocalObjectStore,
    ensure_home_subdirectory,
    get_home_directory,
)

_PARAMETER_NOT_FOUND = "ParameterNotFound"
_NAME_REUSE_DELAY_SECONDS = 30  # required by Parameter Store after a parameter is deleted


def save_cluster_record(account: AwsAccount, cluster: ClusterRecord, overwrite: bool) -> None:
    """Store `cluster`. Without `overwrite`, only one of several concurrent calls succeeds."""
    name = cluster.resource_names.record_parameter
    try:
        _put_parameter(account, name, cluster.model_dump_json(), "String", overwrite)
    except ClientError as error:
        if get_error_code(error) != "ParameterAlreadyExists":
            raise
        raise CloudError(f"Another command is starting cluster {cluster.name}.") from None


def find_cluster_record(account: AwsAccount, names: ResourceNames) -> ClusterRecord | None:
    text = _get_parameter(account, names.record_parameter)
    return parse_cluster_record(text) if text else None


def list_cluster_records(account: AwsAccount) -> list[ClusterRecord]:
    """Return the records of all clusters in the region of `account`, oldest first."""
    texts = account.list_items(
        "ssm", "get_parameters_by_path", "Parameters[].Value", Path=RECORD_PARAMETER_PATH
    )
    return sorted(map(parse_cluster_record, texts), key=lambda cluster: cluster.start_time)


def parse_cluster_record(text: str) -> ClusterRecord:
    if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"A cluster record has format_version={version}, from a newer orchestrator. "
            "Upgrade orchestrator to read it."
        )
    return ClusterRecord.model_validate_json(text)


def create_secrets(account: AwsAccount, cluster: ClusterRecord) -> None:
    """Create Ray's token, empty MLflow credentials, and the SSH key pair for the tunnel."""
    names = cluster.resource_names
    put_secret(account, names, "token", secrets.token_hex(32))
    put_secret(account, names, "mlflow", "{}")
    with tempfile.TemporaryDirectory() as directory:
        key_file = Path(directory, "key")
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key_file], check=True
        )
        put_secret(account, names, "ssh-key", key_file.read_text())
        account.get_client("ec2").import_key_pair(
            KeyName=cluster.unique_name,
            PublicKeyMaterial=key_file.with_suffix(".pub").read_bytes(),
            TagSpecifications=[{"ResourceType": "key-pair", "Tags": names.tags}],
        )


def put_secret(
    account: AwsAccount, names: ResourceNames, secret_name: SecretName, value: str
) -> None:
    parameter = names.get_secret_parameter(secret_name)
    _put_parameter(account, parameter, value, "SecureString", overwrite=True)


def get_secret(account: AwsAccount, names: ResourceNames, secret_name: SecretName) -> str | None:
    return _get_parameter(account, names.get_secret_parameter(secret_name))


def delete_key_pairs(account: AwsAccount, names: ResourceNames) -> list[str]:
    """Delete the cluster's EC2 key pairs, and return their descriptions."""
    ec2 = account.get_client("ec2")
    key_pairs = ec2.describe_key_pairs(Filters=[names.tag_filter])["KeyPairs"]
    for key_pair in key_pairs:
        ec2.delete_key_pair(KeyName=key_pair["KeyName"])
    return [f"key pair {key_pair['KeyName']}" for key_pair in key_pairs]


def delete_parameters(account: AwsAccount, names: ResourceNames) -> list[str]:
    """Delete the cluster's secrets and record, and return their descriptions.

    The record is deleted last, so that `cluster status` lists the cluster while anything remains.
    """
    deleted = []
    for parameter in [*map(names.get_secret_parameter, SECRET_NAMES), names.record_parameter]:
        with suppress_error_codes(_PARAMETER_NOT_FOUND):
            account.get_client("ssm").delete_parameter(Name=parameter)
            deleted.append(f"parameter {parameter}")
    if deleted:
        _get_deletion_marker(names).touch()
    return deleted


def wait_until_name_is_reusable(names: ResourceNames) -> None:
    """Sleep for the rest of the reuse delay if this machine just deleted the same parameters."""
    if (marker := _get_deletion_marker(names)).exists():
        time.sleep(max(0, _NAME_REUSE_DELAY_SECONDS - abs(time.time() - marker.stat().st_mtime)))


def save_region(names: ResourceNames) -> None:
    store = LocalObjectStore(ensure_home_subdirectory("clusters"))
    store.write(f"{names.name}.region", names.region.encode())


def load_saved_regions() -> dict[str, str]:
    """Return the region in which this machine last started each cluster, by cluster name."""
    files = get_home_directory().glob("clusters/[!.]*.region")
    return {file.stem: file.read_text() for file in files}


def _get_deletion_marker(names: ResourceNames) -> Path:
    return ensure_home_subdirectory("clusters") / f"{names.name}.removed"


def _put_parameter(
    account: AwsAccount, name: str, value: str, parameter_type: str, overwrite: bool
) -> None:
    # The standard tier is free, but the account's default tier may be a paid one.
    account.get_client("ssm").put_parameter(
        Name=name, Value=value, Type=parameter_type, Tier="Standard", Overwrite=overwrite
    )


def _get_parameter(account: AwsAccount, name: str) -> str | None:
    with suppress_error_codes(_PARAMETER_NOT_FOUND):
        response = account.get_client("ssm").get_parameter(Name=name, WithDecryption=True)
        return str(response["Parameter"]["Value"])
    return None
