"""The placement of a sweep on this machine: CPU or GPU, and with or without Ray.

Like pack sizes, it comes from a fixed cost model, so that a command is reproducible.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.protocol import TrainingJob
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import SearchPlan
from orchestrator.sweeps.packing import PackPlanner
from orchestrator.training.cost import GPU_STARTUP_SECONDS
from orchestrator.training.hardware import estimate_useful_threads

_RAY_OVERHEAD_SECONDS = 7  # to start and to shut down Ray and its workers
# A longer CPU sweep always uses workers, so that a crash loses only one trial.
_MAX_IN_PROCESS_SECONDS = 60


class SweepPlacement(NamedTuple):
    """Where a sweep is estimated to finish soonest."""

    uses_ray: bool
    uses_gpu: bool


class _SweepDuration(NamedTuple):
    """The estimated seconds for a whole sweep in the driver process."""

    one_core: float
    all_threads: float
    one_gpu: float


def choose_placement(
    search: SearchPlan,
    spec: RunSpec,
    example_jobs: Sequence[TrainingJob],
    allocation: ResourceAllocation,
    gpu_count: int,
) -> SweepPlacement:
    """Return the fastest placement of `search`.

    `example_jobs` span the search space, and are empty if unknown. `allocation` describes this
    process, and `gpu_count` this machine.
    """
    has_gpu = allocation.gpus > 0
    seconds = _estimate_duration(search, example_jobs, allocation) if example_jobs else None
    # User code may crash its process, so it must not run in the driver.
    has_user_code = bool(spec.list_user_targets()) or any(job.code for job in example_jobs)
    needs_workers = has_user_code or (has_gpu and spec.compute.gpu_fraction < 1)
    if seconds is None:
        return SweepPlacement(needs_workers or gpu_count != 1, has_gpu)
    may_choose_cpu = all(job.spec.compute.may_choose_cpu for job in example_jobs)
    prefers_cpu = may_choose_cpu and seconds.one_core < GPU_STARTUP_SECONDS + seconds.one_gpu
    if has_gpu and not prefers_cpu:
        ray_seconds = _RAY_OVERHEAD_SECONDS + seconds.one_gpu / min(gpu_count, search.trial_count)
        return SweepPlacement(needs_workers or ray_seconds < seconds.one_gpu, uses_gpu=True)
    max_parallel = spec.sweep.parallel or search.trial_count
    worker_count = min(allocation.threads, search.trial_count, max_parallel)
    ray_seconds = _RAY_OVERHEAD_SECONDS + seconds.one_core / worker_count
    prefers_ray = min(_MAX_IN_PROCESS_SECONDS, ray_seconds) <= seconds.all_threads
    return SweepPlacement(needs_workers or prefers_ray, uses_gpu=False)


def _estimate_duration(
    search: SearchPlan, example_jobs: Sequence[TrainingJob], allocation: ResourceAllocation
) -> _SweepDuration | None:
    """Return the mean estimate over `example_jobs`, or None if the cost of one is unknown."""
    spec, trial_count = example_jobs[0].spec, search.trial_count
    cpu_planner = PackPlanner(search, spec, replace(allocation, gpus=0))
    gpu_planner = PackPlanner(search, spec, allocation) if allocation.gpus else cpu_planner
    fraction = cpu_planner.trained_fraction
    estimates = []
    for job in example_jobs:
        if (cost := cpu_planner.estimate_cost(job)) is None:
            return None
        cpu_size, gpu_size = (
            cpu_planner.estimate_pack_size(job),
            gpu_planner.estimate_pack_size(job),
        )
        one_core = trial_count * cost.estimate_seconds(cpu_size, fraction) / cpu_size
        threads = min(allocation.threads, estimate_useful_threads(cost.macs_per_batch * cpu_size))
        one_gpu = trial_count * cost.estimate_gpu_seconds(gpu_size, fraction) / gpu_size
        estimates.append(_SweepDuration(one_core, one_core / math.sqrt(threads), one_gpu))
    return _SweepDuration(*map(mean, zip(*estimates, strict=True)))
