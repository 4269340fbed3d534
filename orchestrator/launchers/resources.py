"""Allocation of a cluster's CPUs, GPUs and memory to workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.errors import ClusterError
from orchestrator.formatting import pluralize
from orchestrator.spec.run import ComputeSpec

# A head node advertises this custom resource if the workers that it can start have GPUs.
GPU_WORKERS_RESOURCE = "gpu_workers"
_WORKER_MEMORY_BYTES = 700 * 2**20  # With torch and Lightning imported.
_DEFAULT_DEVICE_MEMORY_BYTES = 15 * 10**9  # Ray does not report GPU memory, so assume a T4.
_OVERSUBSCRIBED_CPUS = 0.5

NodeResources = Sequence[Mapping[str, float]]  # Ray's resource amounts, for each node.


class InsufficientResourcesError(ClusterError):
    """The cluster's current nodes cannot run one job. `summary` omits the suggested fix."""

    def __init__(self, summary: str, fix: str = "") -> None:
        super().__init__(f"{summary}\n{fix}".rstrip())
        self.summary = summary


@dataclass(frozen=True)
class ResourceAllocation:
    """How many packs train concurrently, and the resources of each worker process."""

    concurrency: int
    cpus: float
    gpus: float
    memory_bytes: float = field(default=math.inf, compare=False)
    world_size: int = 1  # Worker processes per pack.
    autoscale_headroom: int = 0  # Additional concurrency to request from an autoscaler.
    # The total memory of one GPU.
    device_memory_bytes: float = field(default=_DEFAULT_DEVICE_MEMORY_BYTES, compare=False)

    @property
    def gpu_memory_bytes(self) -> float:
        return self.device_memory_bytes * self.gpus

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


def allocate_resources(
    nodes: NodeResources,
    compute: ComputeSpec,
    max_concurrency: int,
    allow_oversubscription: bool = False,
) -> ResourceAllocation:
    """Maximize concurrency on `nodes` up to `max_concurrency`, and then the CPUs per worker.

    With `allow_oversubscription`, two ranks may share a core, so that a small machine can run DDP.
    Raise InsufficientResourcesError if no job fits.
    """
    min_resources, world_size = get_min_resources(nodes, compute), compute.workers
    cpus, gpus = min_resources["CPU"], min_resources.get("GPU", 0)

    def count_groups(cpus_per_worker: float) -> int:
        return count_schedulable_groups(nodes, world_size, cpus_per_worker, gpus)

    if allow_oversubscription and not (compute.threads or count_groups(cpus)):
        cpus = min(cpus, _OVERSUBSCRIBED_CPUS)
    if not (concurrency := min(max_concurrency, count_groups(cpus))):
        raise _build_shortage_error(nodes, world_size, min_resources["CPU"], gpus)
    while not compute.threads and count_groups(int(cpus) + 1) >= concurrency:
        cpus = int(cpus) + 1
    usable_nodes = [node for node in nodes if _count_workers_on_node(node, cpus, gpus)]
    memory_bytes = min(node.get("memory", math.inf) * cpus / node["CPU"] for node in usable_nodes)
    return ResourceAllocation(concurrency, cpus, gpus, memory_bytes, world_size)


def get_min_resources(nodes: NodeResources, compute: ComputeSpec) -> dict[str, float]:
    """Return the smallest Ray resource request for one worker process."""
    gpu_nodes = [node for node in nodes if node.get("GPU") and node.get("CPU")]
    has_gpus = gpu_nodes or any(GPU_WORKERS_RESOURCE in node for node in nodes)
    if not (compute.device == "cuda" or (has_gpus and compute.device == "auto")):
        return {"CPU": compute.threads or 1}
    gpus = compute.gpu_fraction
    # Request a fraction of a core if a whole one would leave a GPU idle.
    cpus_per_worker = [
        int(node["CPU"] / _count_workers_on_node(node, 1e-4, gpus) * 1000) / 1000
        for node in gpu_nodes
    ]
    return {"CPU": compute.threads or min([1, *cpus_per_worker]), "GPU": gpus}


def count_schedulable_groups(
    nodes: NodeResources, world_size: int, cpus: float, gpus: float
) -> int:
    """Return how many groups of `world_size` workers, each with `cpus` and `gpus`, fit `nodes`."""
    return sum(_count_workers_on_node(node, cpus, gpus) for node in nodes) // world_size


def describe_request(world_size: int, cpus: float, gpus: float) -> str:
    per_worker = pluralize(cpus, "core") + (f" and {pluralize(gpus, 'GPU')}" if gpus else "")
    if world_size == 1:
        return f"A worker needs {per_worker}"
    return f"compute.workers={world_size} needs {world_size} x {per_worker}"


def _count_workers_on_node(node: Mapping[str, float], cpus: float, gpus: float) -> int:
    limits = [int(node.get("CPU", 0) / cpus + 1e-9)]
    if gpus:  # A fractional request never spans two GPUs.
        limits.append(int(node.get("GPU", 0)) * int(1 / gpus + 1e-9))
    if "memory" in node:
        limits.append(max(1, int(node["memory"] // _WORKER_MEMORY_BYTES)))
    return min(limits)


def _build_shortage_error(
    nodes: NodeResources, world_size: int, cpus: float, gpus: float
) -> InsufficientResourcesError:
    total_cpus, total_gpus, total_memory = (
        sum(node.get(resource, 0) for node in nodes) for resource in ("CPU", "GPU", "memory")
    )
    worker_capacity = count_schedulable_groups(nodes, 1, cpus, gpus)
    if gpus and not total_gpus:
        fix = "Use compute.device=auto"
    else:
        fix = "Lower compute.workers" if worker_capacity else "Lower compute.threads"
    return InsufficientResourcesError(
        f"{describe_request(world_size, cpus, gpus)}, but Ray can schedule "
        f"{pluralize(worker_capacity, 'worker')}: {pluralize(len(nodes), 'node')} with "
        f"{pluralize(total_cpus, 'core')}, {pluralize(total_gpus, 'GPU')} and "
        f"{total_memory / 1e9:.0f} GB in total.",
        f"{fix}, or add nodes.",
    )
