"""Rendering of cluster plans, cluster statuses and job lists."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table

from orchestrator.clusters.aws.plan import UNCAPPED_COSTS, ClusterPlan
from orchestrator.clusters.aws.record import NodeType
from orchestrator.clusters.aws.status import ClusterStatus
from orchestrator.console.output import add_row, create_table
from orchestrator.formatting import format_list, pluralize

if TYPE_CHECKING:
    from orchestrator.commands.cluster import TeardownResult
    from orchestrator.commands.jobs import JobInfo

_MARKET_LABELS = {
    "spot_or_on_demand": "spot, else on demand",
    "spot": "spot",
    "on_demand": "on demand",
}


def render_cluster_plan(plan: ClusterPlan) -> Iterator[RenderableType]:
    cluster, settings = plan.cluster, plan.cluster.settings
    yield f"{cluster.name}, in {cluster.region} of account {cluster.account}\n"
    table = create_table("nodes", "type", "per node", "market", "image", ">$ per node-hour")
    for label, node_type, market in (
        ("1 head", cluster.head, "on_demand"),
        (f"0 to {pluralize(settings.max_workers, 'worker')}", cluster.worker, settings.market),
    ):
        add_row(
            table,
            label,
            node_type.instance_type,
            _format_hardware(node_type),
            _MARKET_LABELS[market],
            node_type.image,
            f"{node_type.usd_per_hour:.3f}",
        )
    yield from (table, "")
    max_cost = (
        f"${plan.max_usd_per_hour:,.2f} an hour, with disks and addresses, for "
        f"{_format_duration(plan.max_hours)}: ${plan.max_usd:,.2f} of a budget of "
        f"${settings.budget_usd:,.2f}"
    )
    spot_price = plan.spot_usd_per_hour and (
        f"${plan.spot_usd_per_hour:.3f} an hour per worker instance now, against "
        f"${cluster.worker.instance_usd_per_hour:.3f} on demand"
    )
    yield from _format_fields(
        {
            "at most": max_cost,
            "spot price": spot_price,
            "shutdown": f"at that limit, or after {settings.idle_minutes:g} min without a job",
            "not capped": UNCAPPED_COSTS,
            "results": cluster.results,
        }
    )
    yield "\nBesides the instances, it creates:"
    yield from _format_fields({kind: format_list(names) for kind, names in plan.creates.items()})
    yield from (f"\n{warning}" for warning in plan.notes)


def render_cluster_status(status: ClusterStatus) -> Iterator[RenderableType]:
    cluster = status.cluster
    yield f"{status.name}, in {cluster.region}: {status.state}. {status.reason}".rstrip()
    if live_nodes := [node for node in status.nodes if node.state != "terminated"]:
        table = create_table("node", "id", "type", "market", "state", ">uptime", ">$ at most")
        for node in live_nodes:
            market = "spot" if node.is_spot else "on demand"
            uptime = _format_duration((node.last_seen_time - node.launch_time) / 3600)
            cost = f"{node.compute_max_cost(cluster):.2f}"
            add_row(table, node.role, node.id, node.type, market, node.state, uptime, cost)
        yield from ("", table, "")
    spent = f"at most ${status.usd_so_far:,.2f} of ${cluster.settings.budget_usd:,.2f}"
    if live_nodes and (terminated_count := len(status.nodes) - len(live_nodes)):
        spent += f", including {pluralize(terminated_count, 'terminated node')}"
    deadline = datetime.fromtimestamp(cluster.deadline)
    time_left = f"{_format_duration(status.hours_left)}, until {deadline:%a %H:%M}"
    cleanup_hint = f"only free resources; `orchestrator cluster down {status.name}` deletes them"
    yield from _format_fields(
        {
            "spent": spent,
            "time left": status.hours_left and time_left,
            "jobs": status.state == "ready" and (status.jobs or "none"),
            "results": cluster.results,
            "remaining": status.state == "ended" and cleanup_hint,
        }
    )


def render_teardown_result(result: "TeardownResult") -> Iterator[str]:
    if not result.removed:
        yield f"{result.region} has no cluster named {result.name}."
    else:
        yield from (f"Deleted {resource}" for resource in result.removed)
        cost = f" It cost at most ${result.usd_spent:,.2f}." if result.usd_spent else ""
        yield f"\nEC2 lists no instances of {result.name}.{cost}"
    if result.results:
        yield f"Its results are kept in {result.results}."
    if result.others:
        yield f"Other clusters: {format_list(result.others)}. See `orchestrator cluster status`."


def render_job_list(jobs: Sequence["JobInfo"]) -> Table:
    table = create_table("id", "submitted", "kind", "name", "cluster", "status")
    for info in jobs:
        job = info.submission
        submitted = f"{datetime.fromtimestamp(job.submit_time):%Y-%m-%d %H:%M}"
        add_row(table, job.short_id, submitted, job.kind, job.name, job.destination, info.status)
    return table


def _format_hardware(node_type: NodeType) -> str:
    gpus = f"{pluralize(node_type.gpus, 'GPU')}, " if node_type.gpus else ""
    memory_gib, disk_gb = node_type.memory_mib / 1024, sum(node_type.disks.values())
    return f"{gpus}{pluralize(node_type.cpus, 'vCPU')}, {memory_gib:g} GiB, {disk_gb} GB disk"


def _format_duration(hours: float) -> str:
    hour_count, minute_count = divmod(int(60 * hours + 1e-6), 60)
    if not hour_count:
        return f"{minute_count} min"
    return f"{hour_count} h {minute_count} min" if minute_count else f"{hour_count} h"


def _format_fields(fields: Mapping[str, object]) -> Iterator[str]:
    """Format `fields` as two aligned columns, omitting those with a false value."""
    width = max(len(label) for label, value in fields.items() if value) + 2
    return (f"{label:<{width}}{value}" for label, value in fields.items() if value)
