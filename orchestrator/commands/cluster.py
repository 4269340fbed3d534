"""The `cluster plan`, `up`, `status`, `down` and `dashboard` commands."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.clusters.aws import lifecycle
from orchestrator.clusters.aws.account import AwsAccount, translate_aws_errors
from orchestrator.clusters.aws.backend import AwsBackend
from orchestrator.clusters.aws.instances import list_instances
from orchestrator.clusters.aws.parameter_store import (
    find_cluster_record,
    list_cluster_records,
    load_saved_regions,
)
from orchestrator.clusters.aws.plan import ClusterPlan, build_cluster_plan
from orchestrator.clusters.aws.record import ClusterRecord, ResourceNames
from orchestrator.clusters.aws.status import ClusterStatus, fetch_cluster_status
from orchestrator.commands.invocation import Invocation
from orchestrator.config.resolution import compose_cluster
from orchestrator.config.settings import flatten_settings
from orchestrator.driver.signals import handle_stop_signals
from orchestrator.errors import ClusterError, InputError
from orchestrator.formatting import format_list
from orchestrator.polling import wait_until
from orchestrator.progress import ProgressReporter
from orchestrator.spec.cluster import ClusterSpec


@dataclass(frozen=True)
class TeardownResult:
    """The result of `cluster down`. The field names are the keys of its JSON output."""

    name: str
    region: str
    removed: list[str]  # a description of each deleted resource
    usd_spent: float | None  # an upper bound; None if the cluster had no record
    results: str | None  # the S3 URI of the results, which are kept
    others: list[str]  # the names of the region's remaining clusters


@translate_aws_errors()
def plan_cluster(invocation: Invocation, reporter: ProgressReporter) -> ClusterPlan:
    settings, account, _ = _resolve_cluster(invocation)
    with reporter.track_task("Querying AWS"):
        return build_cluster_plan(account, settings)


@translate_aws_errors()
def start_cluster(
    invocation: Invocation,
    reporter: ProgressReporter,
    confirm_plan: Callable[[ClusterPlan], bool],
    wait: bool,
) -> ClusterStatus:
    """Launch a cluster if `confirm_plan` returns True. If `wait`, block until it accepts jobs.

    A cluster that is already running with the same settings is left unchanged, as is its deadline.
    """
    settings, account, names = _resolve_cluster(invocation)
    _check_name_unused_in_other_region(names)
    existing_cluster = find_cluster_record(account, names)
    if existing_cluster and lifecycle.is_cluster_active(account, existing_cluster):
        _check_settings_unchanged(existing_cluster, settings)
        reporter.log_info(f"Cluster {names.name} is already running.")
        if wait:
            lifecycle.wait_until_ready(account, existing_cluster, reporter)
        return fetch_cluster_status(account, existing_cluster)
    with reporter.track_task("Querying AWS"):
        plan = build_cluster_plan(account, settings)
    if not confirm_plan(plan):
        raise InputError("The plan was declined, so nothing was started.")
    cluster = lifecycle.launch_cluster(account, plan, existing_cluster, reporter, wait)
    return fetch_cluster_status(account, cluster)


@translate_aws_errors()
def get_cluster_status(invocation: Invocation) -> ClusterStatus | list[ClusterStatus]:
    """Return the status of the named cluster, or of all clusters if `invocation` names none.

    Without cluster.region, the list also covers the other regions that this machine has used.
    """
    settings, account, names = _resolve_cluster(invocation)
    is_named_by_preset = settings.name != compose_cluster([]).name
    if "cluster.name" in invocation.override_keys or is_named_by_preset:
        return fetch_cluster_status(account, AwsBackend(names.name, names.region).cluster)
    saved_regions = set() if settings.region else set(load_saved_regions().values())
    accounts = [account, *map(AwsAccount, sorted(saved_regions - {account.region}))]
    return [
        fetch_cluster_status(regional_account, cluster)
        for regional_account in accounts
        for cluster in list_cluster_records(regional_account)
    ]


@translate_aws_errors()
def tear_down_cluster(
    invocation: Invocation, reporter: ProgressReporter, now: bool
) -> TeardownResult:
    """Delete a cluster's resources. Unless `now`, first wait for its jobs to checkpoint."""
    _, account, names = _resolve_cluster(invocation)
    cluster, usd_spent = None, None
    try:
        with translate_aws_errors():
            if cluster := find_cluster_record(account, names):
                if not now:
                    lifecycle.drain_jobs(account, cluster, reporter)
                usd_spent = fetch_cluster_status(account, cluster).usd_so_far
    except (InputError, ValueError, KeyError) as error:
        # A corrupt record or a missing bucket must not leave the instances running.
        reporter.log_info(str(error))
    deleted = lifecycle.delete_cluster(account, names, reporter, may_be_launching=bool(cluster))
    return TeardownResult(
        names.name,
        names.region,
        removed=deleted,
        usd_spent=usd_spent,
        results=cluster.results if cluster else None,
        others=[other.name for other in list_cluster_records(account)],
    )


def serve_dashboard(invocation: Invocation, reporter: ProgressReporter) -> None:
    """Keep a tunnel to the Ray dashboard open until Ctrl-C."""
    _, _, names = _resolve_cluster(invocation)
    with (
        AwsBackend(names.name, names.region).open_dashboard(reporter) as (address, token),
        tempfile.NamedTemporaryFile("w", prefix="ray-token-") as token_file,
        handle_stop_signals() as stop_request,
    ):
        print(token, file=token_file, flush=True)  # in a file, to keep the token out of logs
        reporter.log_info(f"The Ray dashboard is at {address}; its token is in {token_file.name}")
        reporter.log_info("Ctrl-C closes the tunnel.")
        wait_until(lambda: stop_request.is_requested)


def _resolve_cluster(invocation: Invocation) -> tuple[ClusterSpec, AwsAccount, ResourceNames]:
    settings = compose_cluster(invocation.overrides, invocation.config_dir)
    account = AwsAccount(settings.region or load_saved_regions().get(settings.name))
    return settings, account, ResourceNames(name=settings.name, region=account.region)


def _check_name_unused_in_other_region(names: ResourceNames) -> None:
    """Reject a name that is running elsewhere, because only one region is saved per name."""
    saved_region = load_saved_regions().get(names.name, names.region)
    if saved_region != names.region and list_instances(AwsAccount(saved_region), names):
        raise ClusterError(
            f"Cluster {names.name} is running in {saved_region}. Run `orchestrator cluster down "
            f"{names.name}`, or use another cluster.name."
        )


def _check_settings_unchanged(cluster: ClusterRecord, requested_settings: ClusterSpec) -> None:
    current, requested = (
        flatten_settings(settings.model_dump(exclude={"region"}))
        for settings in (cluster.settings, requested_settings)
    )
    conflicts = [
        f"cluster.{key}={value}" for key, value in current.items() if value != requested[key]
    ]
    if conflicts:
        raise ClusterError(
            f"Cluster {cluster.name} is running with {format_list(conflicts)}, and settings cannot "
            f"change after launch. Run `orchestrator cluster down {cluster.name}`, or use another "
            "cluster.name."
        )
