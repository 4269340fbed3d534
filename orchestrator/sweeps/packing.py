"""The grouping of trials into packs, whose members share one training step.

Pack sizes come from a fixed cost model and not from timings, so that the same command always forms
the same packs and produces the same numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from orchestrator.inference.device import list_available_devices
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import (
    MEMBER_OPTIM_KEYS,
    STACK_VARYING_KEYS,
    Pack,
    TrainingJob,
    get_stack_key,
)
from orchestrator.spec.run import MAX_PACK_SIZE, RunSpec
from orchestrator.spec.space import SearchPlan, compute_grid_size
from orchestrator.training.cost import TrialCost, estimate_trial_cost
from orchestrator.training.hardware import MIN_MACS_FOR_GPU_AUTOCAST
from orchestrator.training.step.equivalence import find_vmap_incompatibility

# The settings in which the members of a stack, and of a GPU pack, may differ.
_STACK_MEMBER_KEYS = (*(f"optim.{key}" for key in MEMBER_OPTIM_KEYS), *STACK_VARYING_KEYS)
_GPU_MEMBER_SECTIONS = ("model", "optim", "seed")
_MIN_TPE_ROUNDS = 5  # how often TPE must be able to learn from results during a sweep
_MIN_SPEEDUP = 1.2
# Once the members cost this many times the pack's fixed overhead, more of them gain very little.
_MAX_MEMBER_TO_OVERHEAD_RATIO = 10
_MAX_MEMORY_FRACTION = 1 / 4
_MAX_GPU_MEMORY_FRACTION = 1 / 2
_MAX_CONCURRENT_GPU_NETWORKS = 32  # a stack counts as one
_MAX_CACHED_COSTS = 256


class PackPlanner:
    """Chooses how many trials of `search` to sample at once, and splits them into packs."""

    def __init__(
        self,
        search: SearchPlan,
        spec: RunSpec,
        allocation: ResourceAllocation,
        reporter: ProgressReporter | None = None,
    ) -> None:
        self._search, self._settings, self._allocation = search, spec.sweep, allocation
        self._reporter = reporter or ProgressReporter()
        self._has_reported_incompatibility = False
        self._costs: dict[str, TrialCost | None] = {}  # by stack key

    @property
    def trained_fraction(self) -> float:
        """The expected fraction of a trial that runs before it is pruned."""
        return 1 / self._settings.reduction if self._search.uses_pruning else 1

    def choose_sample_count(self, first_job: TrainingJob) -> int:
        """Return how many trials to sample together, including `first_job`, to fill packs."""
        if (size := self.estimate_pack_size(first_job)) <= 1:
            return 1
        return min(self._count_pack_groups(first_job) * size, self._max_sample_count)

    def estimate_pack_size(self, job: TrainingJob) -> int:
        """Return the expected size of the packs of trials like `job`."""
        job_count = math.ceil(self._max_sample_count / self._count_pack_groups(job))
        return self._choose_pack_size(job, job_count)

    def split_into_packs(self, jobs: Sequence[TrainingJob]) -> list[Pack]:
        """Return the packs of `jobs`, ordered by their first job's number."""
        groups: dict[object, list[TrainingJob]] = defaultdict(list)
        for job in jobs:
            groups[self._get_concurrency_key(job)].append(job)
        packs = list(self._split_into_stacks(groups.pop(None, []), STACK_VARYING_KEYS))
        for group in groups.values():
            packs += self._split_into_gpu_packs(group)
        return sorted(packs, key=lambda pack: pack[0].number)

    def estimate_cost(self, job: TrainingJob) -> TrialCost | None:
        """Return the cached cost of `job`, or None if the cost model does not cover its network."""
        if (key := get_stack_key(job)) not in self._costs:
            if len(self._costs) >= _MAX_CACHED_COSTS:
                self._costs.clear()
            self._costs[key] = estimate_trial_cost(job)
        return self._costs[key]

    @cached_property
    def _max_sample_count(self) -> int:
        trial_count = self._search.trial_count
        if isinstance(self._settings.pack, int):
            return trial_count
        round_count = _MIN_TPE_ROUNDS if self._search.sampler == "tpe" else 1
        trials_per_round = math.ceil(trial_count / self._allocation.concurrency / round_count)
        return min(trials_per_round, 4 * MAX_PACK_SIZE)

    def _count_pack_groups(self, job: TrainingJob) -> int:
        """Return how many groups of trials in the search space cannot share a pack."""
        member_sections = _GPU_MEMBER_SECTIONS if self._get_concurrency_key(job) else ()
        separating_space = {
            key: dimension
            for key, dimension in self._search.space.items()
            if key not in _STACK_MEMBER_KEYS and key.partition(".")[0] not in member_sections
        }
        return compute_grid_size(separating_space) or self._search.trial_count

    def _get_concurrency_key(self, job: TrainingJob) -> tuple[object, ...] | None:
        """Return a key that is equal for jobs that can run concurrently on the same GPU batches."""
        cost = self.estimate_cost(job) if self._is_on_gpu(job) and self._is_packable(job) else None
        # Networks that use the global RNG would change each other's random numbers.
        if cost is None or cost.uses_global_rng:
            return None
        settings = job.spec.model_dump_json(exclude={"name", *_GPU_MEMBER_SECTIONS})
        seed = job.spec.seed if job.is_streamed else None
        skips_autocast = cost.macs_per_batch < MIN_MACS_FOR_GPU_AUTOCAST
        return settings, seed, job.code, cost.has_batch_norm, skips_autocast

    def _split_into_gpu_packs(self, jobs: list[TrainingJob]) -> Iterator[Pack]:
        """Fill each pack up to its limits, keeping the `jobs` that can be stacked together."""
        stacks: dict[str, list[TrainingJob]] = defaultdict(list)
        for job in jobs:
            stacks[get_stack_key(job)].append(job)
        pack: list[TrainingJob] = []
        used_fraction, network_count = 0.0, 0
        for stack in stacks.values():
            cost = self.estimate_cost(stack[0])
            assert cost is not None
            max_size = self._choose_pack_size(stack[0], len(jobs))
            if cost.has_convolution:  # not stacked on a GPU, so each member is a network
                max_size = min(max_size, _MAX_CONCURRENT_GPU_NETWORKS)
            for chunk in _split_evenly(stack, max_size):
                chunk_fraction = len(chunk) / max_size
                chunk_network_count = len(chunk) if cost.has_convolution else 1
                if (
                    used_fraction + chunk_fraction > 1 + 1e-9
                    or network_count + chunk_network_count > _MAX_CONCURRENT_GPU_NETWORKS
                ):
                    yield _sort_by_number(pack)
                    pack, used_fraction, network_count = [], 0, 0
                pack += chunk
                used_fraction += chunk_fraction
                network_count += chunk_network_count
        yield _sort_by_number(pack)

    def _split_into_stacks(
        self, jobs: Sequence[TrainingJob], varying_keys: tuple[str, ...]
    ) -> Iterator[Pack]:
        """Yield stacks of `jobs` whose members may differ in `varying_keys`.

        A user's network may use its dropout rate or its seed in a way that a stack cannot
        reproduce. Its jobs are then split again, with one key fewer.
        """
        groups = defaultdict(list)
        for job in jobs:
            groups[get_stack_key(job, varying_keys)].append(job)
        for group in groups.values():
            size = self._choose_pack_size(group[0], len(group))
            # Every pack is checked again where it trains; only user code also needs it here.
            reason = find_vmap_incompatibility(group) if size > 1 and group[0].code else None
            if reason and varying_keys:
                yield from self._split_into_stacks(group, varying_keys[1:])
                if not self._has_reported_incompatibility:
                    self._has_reported_incompatibility = True
                    self._reporter.log_info(f"Using smaller packs, or none: {reason}.")
            else:
                yield from _split_evenly(group, 1 if reason else size)

    def _choose_pack_size(self, job: TrainingJob, job_count: int) -> int:
        """Return the maximum pack size for `job_count` jobs like `job`, or 1 for no packing."""
        settings, allocation = self._settings, self._allocation
        size = min(job_count, MAX_PACK_SIZE)
        if settings.parallel:
            max_concurrency = allocation.concurrency + allocation.autoscale_headroom
            size = min(size, settings.parallel // max_concurrency)
        if size < 2 or not self._is_packable(job):
            return 1
        if isinstance(settings.pack, int):
            return min(size, settings.pack)
        if (cost := self.estimate_cost(job)) is None:
            return 1
        limits = [_MAX_MEMORY_FRACTION * allocation.memory_bytes / cost.member_bytes]
        if self._is_on_gpu(job):
            uses_mps = "mps" in (job.spec.compute.device, list_available_devices()[0])
            if cost.uses_global_rng or uses_mps:
                return 1
            estimate_seconds = cost.estimate_gpu_seconds
            overhead_seconds, member_seconds = cost.gpu_pack_seconds, cost.gpu_member_seconds
            limits.append(
                _MAX_GPU_MEMORY_FRACTION * allocation.gpu_memory_bytes / cost.member_bytes
            )
        else:
            estimate_seconds = cost.estimate_seconds
            overhead_seconds, member_seconds = cost.stack_seconds, cost.member_seconds
        limits.append(_MAX_MEMBER_TO_OVERHEAD_RATIO * overhead_seconds / member_seconds)
        size = max(1, int(min(size, *limits)))
        unpacked_seconds = estimate_seconds(1, self.trained_fraction)
        packed_seconds = estimate_seconds(size, self.trained_fraction) / size
        return size if unpacked_seconds > _MIN_SPEEDUP * packed_seconds else 1

    def _is_packable(self, job: TrainingJob) -> bool:
        return self._settings.pack != "off" and job.spec.is_packable

    def _is_on_gpu(self, job: TrainingJob) -> bool:
        return self._allocation.gpus > 0 and job.spec.compute.device != "cpu"


def _split_evenly(jobs: list[TrainingJob], max_size: int) -> Iterator[Pack]:
    chunk_count = math.ceil(len(jobs) / max_size)
    bounds = [len(jobs) * index // chunk_count for index in range(chunk_count + 1)]
    return (tuple(jobs[start:end]) for start, end in pairwise(bounds))


def _sort_by_number(jobs: list[TrainingJob]) -> Pack:
    return tuple(sorted(jobs, key=lambda job: job.number))
