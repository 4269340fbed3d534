"""The private S3 bucket for results, which is shared by clusters and never deleted."""

from functools import partial

from botocore.exceptions import ClientError

from orchestrator.clusters.aws.account import (
    AwsAccount,
    get_error_code,
    retry_with_backoff,
    suppress_error_codes,
    translate_aws_errors,
)
from orchestrator.clusters.aws.record import get_results_uri
from orchestrator.errors import CloudError
from orchestrator.progress import ProgressReporter

_PUBLIC_ACCESS_BLOCKS = (
    *("BlockPublicAcls", "IgnorePublicAcls"),
    *("BlockPublicPolicy", "RestrictPublicBuckets"),
)
# The parts of an interrupted multipart upload are billed, but appear in no object listing.
_ABORT_INCOMPLETE_UPLOADS_RULE = {
    "ID": "abandoned-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


def get_default_bucket(account: AwsAccount) -> str:
    return f"orchestrator-{account.id}-{account.region}"


@translate_aws_errors()
def ensure_default_results_uri(reporter: ProgressReporter) -> str:
    """Return the results URI in the default bucket, creating the bucket if necessary."""
    account = AwsAccount(None)
    bucket = get_default_bucket(account)
    if not has_private_bucket(account, bucket):
        reporter.log_info(f"Creating the private bucket {bucket} for results.")
        create_bucket(account, bucket)
    return get_results_uri(bucket)


def has_private_bucket(account: AwsAccount, bucket: str) -> bool:
    """Return True if `bucket` exists. Raise `CloudError` if it is foreign or may be public.

    Bucket names are global and the default name is predictable, so the owner must be checked.
    """
    s3, query = account.get_client("s3"), {"Bucket": bucket, "ExpectedBucketOwner": account.id}
    try:
        s3.head_bucket(**query)
    except ClientError as error:
        if get_error_code(error) in ("404", "NoSuchBucket"):
            return False
        if get_error_code(error) != "403":
            raise
        raise CloudError(
            f"The bucket {bucket} belongs to another account, or you lack permission to list it. "
            "Choose another with cluster.bucket=NAME."
        ) from None
    blocks = {}
    with suppress_error_codes("NoSuchPublicAccessBlockConfiguration"):
        blocks = s3.get_public_access_block(**query)["PublicAccessBlockConfiguration"]
    if not all(map(blocks.get, _PUBLIC_ACCESS_BLOCKS)):
        raise CloudError(
            f"The bucket {bucket} may be public. Enable its Block Public Access settings, or "
            "choose another with cluster.bucket=NAME."
        )
    return True


def create_bucket(account: AwsAccount, bucket: str) -> None:
    """Create `bucket` with public access blocked. S3 enables encryption and disables ACLs."""
    s3 = account.get_client("s3")
    location = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
    with suppress_error_codes("BucketAlreadyOwnedByYou"):
        s3.create_bucket(Bucket=bucket, **{} if account.region == "us-east-1" else location)
    blocks = dict.fromkeys(_PUBLIC_ACCESS_BLOCKS, True)
    lifecycle = {"Rules": [_ABORT_INCOMPLETE_UPLOADS_RULE]}
    for request in (
        partial(s3.put_public_access_block, PublicAccessBlockConfiguration=blocks),
        partial(s3.put_bucket_lifecycle_configuration, LifecycleConfiguration=lifecycle),
    ):
        retry_with_backoff(partial(request, Bucket=bucket), "NoSuchBucket", "OperationAborted")
