"""Builds the learners of a pack on the fastest paths that pass their checks, and reports them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from orchestrator.data.manifest import Manifest
from orchestrator.models.build import has_convolution
from orchestrator.protocol import EventChannel, StepChangedEvent, TrainingJob, get_stack_key
from orchestrator.spec.target import TargetSpec
from orchestrator.training.ddp.communicator import Communicator, DistributedCommunicator
from orchestrator.training.ddp.wrapper import wrap_for_ddp
from orchestrator.training.loss import ClassificationLoss
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.step.equivalence import EquivalenceCheck, find_vmap_incompatibility
from orchestrator.training.step.learner import Learner
from orchestrator.training.step.networks import NetworkGroup, SingleNetwork
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.step.traits import NetworkTraits, inspect_network

_PATH_DESCRIPTIONS = {
    "stacked": "stacking the trials",
    "compiled": "torch.compile",
    "cuda_graph": "a CUDA graph",
}


class FastPathReporter:
    """Tracks the fast paths of each job, and reports changes and fallbacks to the driver."""

    def __init__(self, channel: EventChannel) -> None:
        self._channel = channel
        self._paths: dict[int, list[str]] = {}  # by job number
        self._fallbacks: dict[str, str] = {}
        self._is_replaying = False

    @property
    def can_capture(self) -> bool:
        return "cuda_graph" not in self._fallbacks

    def get_step_name(self, number: int) -> str:
        """Return the value of the `run.step` tag of job `number`."""
        return "+".join([*self._paths[number], *["cuda_graph"] * self._is_replaying]) or "eager"

    def set_paths(self, paths: Mapping[int, list[str]]) -> None:
        self._paths = dict(paths)

    def add_fallback(self, path: str, reason: str) -> None:
        self._fallbacks[path] = f"Training without {_PATH_DESCRIPTIONS[path]}: {reason}."

    def report_capture(self, reason: str | None) -> None:
        """Record the check of a CUDA graph. `reason` is None, or why training continues eagerly."""
        if reason is not None:
            self.add_fallback("cuda_graph", reason)
        if reason is not None or not self._is_replaying:
            self._is_replaying = reason is None
            self.report_change()

    def report_change(self) -> None:
        """Send the paths to the driver, unless they are still those of the start event."""
        if self._fallbacks or self._is_replaying:
            fallbacks = tuple(self._fallbacks.values())
            self._channel(
                {
                    number: StepChangedEvent(self.get_step_name(number), fallbacks)
                    for number in self._paths
                }
            )


@dataclass
class LearnerBuilder:
    """Groups the members of a pack into learners."""

    manifest: Manifest
    plan: ExecutionPlan
    communicator: Communicator
    fast_paths: FastPathReporter
    batch_size: int  # of this rank's full batches
    # The numbers of the jobs that were stacked at the checkpoint; None without a checkpoint.
    previously_stacked: Collection[int] | None = None
    _traits: dict[str, NetworkTraits] = field(default_factory=dict)

    def build_learners(
        self, jobs: Sequence[TrainingJob], networks: Mapping[int, nn.Module]
    ) -> list[tuple[list[TrainingJob], Learner]]:
        """Return a learner for each stack and each unstacked job, with the jobs that it trains.

        `networks` is keyed by job number. On a GPU, the learners run concurrently.
        """
        groups = list(self._build_groups(jobs, networks))
        is_concurrent = len(groups) > 1 and self.plan.device.type == "cuda"
        paths: dict[int, list[str]] = {}
        learners = []
        for group_jobs, group in groups:
            specs, loss = [job.spec for job in group_jobs], self._build_loss(group_jobs[0])
            learners.append((group_jobs, Learner(group, specs, loss, self.plan, self.communicator)))
            is_used = {
                "stacked": isinstance(group, NetworkStack),
                "concurrent": is_concurrent,
                "compiled": isinstance(group, SingleNetwork) and group.is_compiled,
            }
            paths |= {job.number: [path for path in is_used if is_used[path]] for job in group_jobs}
            is_distributed = isinstance(self.communicator, DistributedCommunicator)
            if is_distributed and isinstance(group, SingleNetwork):
                shape = self.manifest.preprocessing.shape
                samples = torch.zeros(2, *shape, device=self.plan.device)
                group.forward = wrap_for_ddp(group.dispatcher, specs[0], samples)
        self.fast_paths.set_paths(paths)
        return learners

    def build_single_network(self, job: TrainingJob, network: Any) -> SingleNetwork:
        """Move `network` to the device, and compile it if the plan says so and its check passes."""
        traits, plan = self._get_traits(job), self.plan
        network.to(plan.device)
        # Tensor cores read this layout. The built-in networks have it on every device.
        if plan.device.type == "cuda" and plan.precision != "32" and traits.accepts_channels_last:
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)
        single = SingleNetwork(
            network, job.spec.optim, not traits.recomputes_dropout, traits.modifies_inputs
        )
        if plan.compile:
            local_reason = self._build_check(job).compile_network(single)
            reasons = self.communicator.all_gather_object(local_reason)
            if reason := next(filter(None, reasons), None):
                single.compile(None)
                self.fast_paths.add_fallback("compiled", reason)
        return single

    def _build_groups(
        self, jobs: Sequence[TrainingJob], networks: Mapping[int, nn.Module]
    ) -> Iterator[tuple[list[TrainingJob], NetworkGroup]]:
        jobs_by_key: dict[str, list[TrainingJob]] = defaultdict(list)
        for job in jobs:
            jobs_by_key[get_stack_key(job) if len(jobs) > 1 else ""].append(job)
        for group_jobs in jobs_by_key.values():
            if stack := self._build_stack(group_jobs, [networks[job.number] for job in group_jobs]):
                yield group_jobs, stack
            else:
                for job in group_jobs:
                    yield [job], self.build_single_network(job, networks[job.number])
            traits = self._get_traits(group_jobs[0]) if self.plan.cuda_graphs else NetworkTraits()
            if traits.capture_incompatibility:
                self.fast_paths.add_fallback("cuda_graph", traits.capture_incompatibility)

    def _build_stack(
        self, jobs: list[TrainingJob], networks: list[nn.Module]
    ) -> NetworkStack | None:
        """Return a stack of `networks`, or None if it would be slower or fails a check."""
        spec, device = jobs[0].spec, self.plan.device
        if self.previously_stacked is not None:
            # Follow the checkpoint, even for one remaining member, so that the rounding is equal.
            was_stacked = jobs[0].number in self.previously_stacked
            return NetworkStack(networks, spec.optim, device) if was_stacked else None
        # vmap makes grouped convolutions, which are slower on a GPU than concurrent plain ones.
        if len(jobs) == 1 or (device.type == "cuda" and has_convolution(networks[0])):
            return None
        reason = find_vmap_incompatibility(jobs) if isinstance(spec.model, TargetSpec) else None
        if reason is None:
            stack = NetworkStack(networks, spec.optim, device)
            if (reason := self._build_check(jobs[0]).compare_stack(stack, spec.optim)) is None:
                return stack
        self.fast_paths.add_fallback("stacked", reason)
        return None

    def _build_loss(self, job: TrainingJob) -> ClassificationLoss:
        return ClassificationLoss(job.spec.train, self.manifest).to(self.plan.device)

    def _build_check(self, job: TrainingJob) -> EquivalenceCheck:
        shape = self.batch_size, *self.manifest.preprocessing.shape
        return EquivalenceCheck(self.plan, self._build_loss(job), shape)

    def _get_traits(self, job: TrainingJob) -> NetworkTraits:
        if (key := repr(job.spec.model)) not in self._traits:
            self._traits[key] = inspect_network(job.spec, self.manifest, self.plan.device)
        return self._traits[key]
