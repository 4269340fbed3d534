"""Acquisition of cluster resources, including the wait for an autoscaler to add nodes."""

import time
from contextlib import suppress
from dataclasses import replace

import ray

from orchestrator.errors import ClusterError
from orchestrator.launchers.ray_compat import get_autoscaler_status
from orchestrator.launchers.ray_session import get_node_resources
from orchestrator.launchers.resources import (
    InsufficientResourcesError,
    ResourceAllocation,
    allocate_resources,
    get_min_resources,
)
from orchestrator.polling import wait_until
from orchestrator.progress import DeduplicatingReporter, ProgressReporter
from orchestrator.spec.run import ComputeSpec
from orchestrator.storage.local import (
    LocalObjectStore,
    ensure_home_subdirectory,
    get_home_directory,
)

DEFAULT_WAIT_MINUTES = 10
_POLL_INTERVAL_SECONDS = 0.5
_ERROR_FILE = "launch-problem.txt"
_ERROR_TTL_SECONDS = 120


def acquire_resources(
    compute: ComputeSpec, max_concurrency: int, is_private: bool, reporter: ProgressReporter
) -> ResourceAllocation:
    """Allocate the connected cluster's resources for up to `max_concurrency` packs.

    If no job fits, wait for nodes when there is an autoscaler or `compute.wait_minutes` is set.
    A private Ray instance (`is_private`) never grows.
    """
    has_autoscaler = not is_private and get_autoscaler_status().is_enabled
    try:
        allocation = allocate_resources(
            get_node_resources(), compute, max_concurrency, allow_oversubscription=is_private
        )
    except InsufficientResourcesError as error:
        if is_private or not (compute.wait_minutes or has_autoscaler):
            raise
        _wait_for_nodes(compute, max_concurrency, error.summary, reporter)
        allocation = allocate_resources(get_node_resources(), compute, max_concurrency)
    if has_autoscaler:
        return replace(allocation, autoscale_headroom=max_concurrency - allocation.concurrency)
    return allocation


def get_max_pending_groups(world_size: int) -> int:
    """Return how many worker groups of `world_size` may wait for resources at the same time.

    Each pending Ray Train group keeps two processes on the driver's node.
    """
    return 64 if world_size == 1 else 4


def write_autoscaler_error(message: str) -> None:
    """Store why the node provider failed to launch a node; Ray's status omits the cause."""
    LocalObjectStore(ensure_home_subdirectory()).write(_ERROR_FILE, message.encode())


def read_autoscaler_error() -> str:
    """Return the last message from `write_autoscaler_error`, or "" if there is no recent one."""
    path = get_home_directory() / _ERROR_FILE
    with suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime < _ERROR_TTL_SECONDS:
            return path.read_text()
    return ""


def _wait_for_nodes(
    compute: ComputeSpec, max_concurrency: int, shortage: str, reporter: ProgressReporter
) -> None:
    """Wait until one job fits, while requesting more so that all nodes start in parallel."""
    wait_minutes = compute.wait_minutes or DEFAULT_WAIT_MINUTES
    reporter.log_info(
        f"{shortage}\nWaiting up to {wait_minutes:g} min for the autoscaler to add nodes."
    )
    error_reporter = DeduplicatingReporter(reporter)
    bundles = [get_min_resources(get_node_resources(), compute)] * compute.workers
    group_count = min(max_concurrency, get_max_pending_groups(compute.workers))
    placement_groups = [ray.util.placement_group(bundles) for _ in range(group_count)]

    def is_any_group_scheduled() -> bool:
        if any(group.wait(_POLL_INTERVAL_SECONDS / group_count) for group in placement_groups):
            return True
        error_reporter.log_info(read_autoscaler_error())
        group_ids = [group.id.hex() for group in placement_groups]
        if not compute.wait_minutes and _are_all_infeasible(group_ids):
            raise ClusterError(
                f"{shortage} The autoscaler's limits do not allow enough nodes.\n"
                "Request fewer resources, or raise the cluster's max_workers."
            )
        return False

    try:
        with reporter.track_task("Waiting for nodes"):
            is_scheduled = wait_until(is_any_group_scheduled, 60 * wait_minutes, 0)
    finally:
        for group in placement_groups:
            ray.util.remove_placement_group(group)
    if not is_scheduled:
        cause = read_autoscaler_error() or "See `ray status`."
        raise ClusterError(
            f"{shortage} Not enough nodes started within {wait_minutes:g} min. {cause}\n"
            "Try again later, or raise compute.wait_minutes."
        )


def _are_all_infeasible(placement_group_ids: list[str]) -> bool:
    """Return True if the autoscaler rejected every placement group and is starting no node."""
    status = get_autoscaler_status()
    return not status.has_pending_nodes and all(
        group_id in status.infeasible_requests for group_id in placement_group_ids
    )
