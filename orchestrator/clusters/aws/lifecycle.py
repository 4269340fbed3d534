"""Launch, readiness and teardown of a cluster."""

import json
from contextlib import suppress

from orchestrator.clusters.aws import iam, parameter_store, security_group
from orchestrator.clusters.aws.account import AwsAccount, translate_aws_errors
from orchestrator.clusters.aws.bucket import create_bucket
from orchestrator.clusters.aws.control_channel import (
    HEAD_STATUS_INTERVAL_SECONDS,
    HEAD_STATUS_TIMEOUT_SECONDS,
    HeadStatus,
    S3ControlChannel,
)
from orchestrator.clusters.aws.instances import (
    Ec2Instance,
    find_active_head,
    get_termination_diagnostics,
    list_instances,
    terminate_cluster_instances,
)
from orchestrator.clusters.aws.plan import ClusterPlan
from orchestrator.clusters.aws.ray_config import build_ray_config
from orchestrator.clusters.aws.record import ClusterRecord, ResourceNames
from orchestrator.clusters.aws.status import HEAD_LAUNCH_TIMEOUT_SECONDS, fetch_cluster_status
from orchestrator.errors import (
    ClusterError,
    ClusterTerminatedError,
    OrchestratorError,
    StorageError,
)
from orchestrator.formatting import pluralize
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.remote.packaging import build_bootstrap_archive

_BOOT_TIMEOUT_SECONDS = 1500
_MAX_MISSED_LISTINGS = 5  # EC2 may omit a new instance even after listing it once
_POLL_INTERVAL_SECONDS = 2


def launch_cluster(
    account: AwsAccount,
    plan: ClusterPlan,
    previous_cluster: ClusterRecord | None,
    reporter: ProgressReporter,
    wait: bool,
) -> ClusterRecord:
    """Create the resources of `plan` and launch the head. If `wait`, block until it accepts jobs.

    `previous_cluster` is a terminated or terminating cluster of the same name, which is replaced.
    After any failure, including Ctrl-C, every resource except the bucket is deleted.
    """
    names = plan.cluster.resource_names
    parameter_store.save_region(names)
    if parameter_store.find_cluster_record(account, names) != previous_cluster:
        raise ClusterError(f"Another command started or deleted cluster {names.name} meanwhile.")
    if previous_cluster:
        with suppress(StorageError):
            drain_jobs(account, previous_cluster, reporter)
        may_be_launching = bool(list_instances(account, names))
        _delete_compute_resources(account, names, reporter, may_be_launching)
    with reporter.track_task("Waiting until the cluster name can be reused"):
        parameter_store.wait_until_name_is_reusable(names)
    min_start_time = previous_cluster.start_time + 1 if previous_cluster else 0
    start_time = max(int(account.get_current_time()), min_start_time)
    cluster = plan.cluster.model_copy(update={"start_time": start_time})
    parameter_store.save_cluster_record(account, cluster, overwrite=previous_cluster is not None)
    try:
        with reporter.track_task("Creating the IAM roles and the security group"):
            if not plan.has_bucket:
                create_bucket(account, cluster.bucket)
            security_group_id = security_group.create_security_group(account, cluster)
            iam.create_roles(account, cluster, security_group_id)
            parameter_store.create_secrets(account, cluster)
        with reporter.track_task("Starting the head"):
            _start_head(cluster, security_group_id)
        if wait:
            wait_until_ready(account, cluster, reporter)
    except BaseException:
        _roll_back_launch(account, names, reporter)
        raise
    return cluster


def wait_until_ready(
    account: AwsAccount,
    cluster: ClusterRecord,
    reporter: ProgressReporter,
    allow_draining: bool = False,
) -> HeadStatus:
    """Wait until the head of `cluster` accepts jobs, and return its status.

    With `allow_draining`, also accept a head that is stopping its jobs and still serves them.
    """
    channel, name = S3ControlChannel(cluster), cluster.name
    ready_phases = ("ready", "ending") if allow_draining else ("ready",)
    last_seen_head: Ec2Instance | None = None
    missed_listing_count = 0

    def poll_head() -> HeadStatus | None:
        nonlocal last_seen_head, missed_listing_count
        status, age_seconds = channel.find_status(), account.get_current_time() - cluster.start_time
        head = find_active_head(account, cluster.resource_names)
        last_seen_head = head or last_seen_head
        missed_listing_count = 0 if head else missed_listing_count + 1
        if head and status and status.phase in ready_phases:
            return status
        if log := channel.read_failure_log_tail("head"):
            raise ClusterTerminatedError(f"The head of {name} failed. Its log ends:\n{log}")
        if status and status.shutdown_reason:
            raise build_terminated_error(name, status.shutdown_reason)
        if last_seen_head and missed_listing_count >= _MAX_MISSED_LISTINGS:
            diagnostics = get_termination_diagnostics(account, last_seen_head)
            raise ClusterTerminatedError(
                f"The head of {name} terminated during boot. {diagnostics}"
            )
        if not last_seen_head and (status or age_seconds > HEAD_LAUNCH_TIMEOUT_SECONDS):
            raise build_terminated_error(name, "its head was lost")
        if age_seconds > _BOOT_TIMEOUT_SECONDS:
            raise ClusterError(
                f"The head of {name} was not ready after {_BOOT_TIMEOUT_SECONDS // 60} min. Check "
                "that its subnet reaches the internet, and that its image runs user data."
            )
        return None

    with reporter.track_task("Waiting for the head"):
        ready_status = wait_until(poll_head, interval_seconds=_POLL_INTERVAL_SECONDS)
    assert ready_status is not None
    return ready_status


def is_cluster_active(account: AwsAccount, cluster: ClusterRecord) -> bool:
    """Return True unless `cluster` is terminating or has terminated."""
    try:
        return fetch_cluster_status(account, cluster).state not in ("ending", "ended")
    except StorageError:  # the bucket was never created, or was deleted
        return find_active_head(account, cluster.resource_names) is not None


def drain_jobs(account: AwsAccount, cluster: ClusterRecord, reporter: ProgressReporter) -> None:
    """Tell a running head to shut down, and wait until its jobs have checkpointed and exited."""
    channel = S3ControlChannel(cluster)
    if not find_active_head(account, cluster.resource_names):
        return
    channel.send_command("end")
    has_logged_jobs = False

    def is_drained() -> bool:
        nonlocal has_logged_jobs
        status = channel.find_status()
        if status is None or status.phase in ("starting", "ended"):
            return True
        if account.get_current_time() - status.time > HEAD_STATUS_TIMEOUT_SECONDS:
            return True
        if status.job_count and not has_logged_jobs:
            has_logged_jobs = True
            reporter.log_info(f"Stopping {pluralize(status.job_count, 'job')}. --now skips this.")
        return False

    timeout_seconds = 60 * cluster.settings.save_minutes + HEAD_STATUS_INTERVAL_SECONDS
    with reporter.track_task("Waiting for the jobs to checkpoint"):
        wait_until(is_drained, timeout_seconds, interval_seconds=1)


def delete_cluster(
    account: AwsAccount,
    names: ResourceNames,
    reporter: ProgressReporter,
    may_be_launching: bool = True,
) -> list[str]:
    """Delete each resource with the cluster's tag or path, and return their descriptions.

    Instances are terminated first. See `terminate_cluster_instances` for `may_be_launching`.
    """
    deleted = _delete_compute_resources(account, names, reporter, may_be_launching)
    return deleted + parameter_store.delete_parameters(account, names)


def format_start_hint(name: str) -> str:
    return f"Start it with `orchestrator cluster up cluster.name={name}`."


def build_terminated_error(name: str, reason: str = "") -> ClusterTerminatedError:
    suffix = f": {reason}" if reason else ""
    return ClusterTerminatedError(
        f"Cluster {name} has terminated{suffix}. {format_start_hint(name)}"
    )


def _delete_compute_resources(
    account: AwsAccount, names: ResourceNames, reporter: ProgressReporter, may_be_launching: bool
) -> list[str]:
    with reporter.track_task("Terminating the instances"):
        deleted = terminate_cluster_instances(account, names, may_be_launching)
    with reporter.track_task("Deleting the IAM roles and the security group"):
        deleted += iam.delete_roles(account, names)
        deleted += security_group.delete_security_groups(account, names)
        return deleted + parameter_store.delete_key_pairs(account, names)


def _start_head(cluster: ClusterRecord, security_group_id: str) -> None:
    from orchestrator.clusters.aws.node_provider import bootstrap_ray_config, launch_head

    config = bootstrap_ray_config(build_ray_config(cluster, security_group_id))
    config_files = {"cluster.json": cluster.model_dump_json(), "ray.json": json.dumps(config)}
    S3ControlChannel(cluster).write_bootstrap_archive(build_bootstrap_archive(config_files))
    launch_head(config)


def _roll_back_launch(
    account: AwsAccount, names: ResourceNames, reporter: ProgressReporter
) -> None:
    reporter.log_info("Deleting the resources that were created.")
    try:
        with translate_aws_errors():
            delete_cluster(account, names, reporter)
    except OrchestratorError:
        reporter.log_info(
            f"Some resources remain. Run `orchestrator cluster down cluster.name={names.name}`."
        )
