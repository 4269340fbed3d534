"""Estimates the time and memory of a trial, alone and in a pack, on one CPU core and on a GPU.

The constants are not timed at run time, so that a sweep is always packed in the same way.
docs/benchmarks.md has the CPU measurements. The GPU constants are estimates from data sheets.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from orchestrator.data.batches import get_default_evaluation_batch_size
from orchestrator.data.manifest import Manifest
from orchestrator.models.build import has_batch_norm, has_convolution
from orchestrator.models.measure import COUNTED_LAYERS
from orchestrator.protocol import TrainingJob
from orchestrator.spec.model import NamedSpec
from orchestrator.spec.run import RunSpec
from orchestrator.training.hardware import is_cpu_bf16_faster
from orchestrator.training.preflight import TrainingComponents, build_components, count_parameters
from orchestrator.training.process_state import preserve_rng_state
from orchestrator.training.step.traits import inspect_network
from orchestrator.usercode.importing import activate_snapshot

# Fixed costs: of a step of one network, of a step of a stack, and of a validation.
_SINGLE_STEP_SECONDS, _STACK_STEP_SECONDS, _GPU_STEP_SECONDS = 2.2e-4, 8e-4, 2e-4
_VALIDATION_SECONDS = 2e-3
# The time that each member adds to the step of a stack.
_SECONDS_PER_MAC, _SECONDS_PER_PARAMETER, _SECONDS_PER_ACTIVATION = 7.5e-11, 3e-9, 5e-9
_GPU_SECONDS_PER_MAC, _GPU_SECONDS_PER_PARAMETER, _GPU_SECONDS_PER_ACTIVATION = 4e-14, 8e-12, 8e-12
_UNSTACKED_TIME_RATIO = 0.6  # of that time, for a network outside a stack
_BF16_TIME_RATIO = 0.4  # of the time of a MAC in fp32
GPU_STARTUP_SECONDS = 5  # creating a context and loading kernels, with a margin
# The weights, gradient, optimizer state, temporaries, best weights and bundle of a member.
_WEIGHT_COPY_COUNT = 12
_RUN_LENGTH_PER_PATIENCE = 3  # the expected validations of a run, as a multiple of train.patience


@dataclass(frozen=True)
class TrialCost:
    """The estimated time and memory of a trial that is not pruned."""

    single_seconds: float
    stack_seconds: float  # the fixed cost of a pack
    member_seconds: float  # the added cost of each member
    gpu_pack_seconds: float
    gpu_member_seconds: float
    member_bytes: int
    macs_per_batch: int  # of the forward pass
    batch_count: float
    is_complete: bool  # false if the network has layers whose MACs are not counted
    has_batch_norm: bool
    has_convolution: bool
    uses_global_rng: bool = False

    def estimate_seconds(self, pack_size: int, trained_fraction: float = 1) -> float:
        """Return the time of a pack on one core.

        `trained_fraction` is the part of a trial that runs before it is pruned. It does not reduce
        the fixed cost of a stack.
        """
        if pack_size == 1:
            return self.single_seconds * trained_fraction
        return self.stack_seconds + pack_size * self.member_seconds * trained_fraction

    def estimate_gpu_seconds(self, pack_size: int, trained_fraction: float = 1) -> float:
        """Return the time of a pack on a GPU, without the GPU's start-up."""
        fixed_seconds = self.gpu_pack_seconds * (trained_fraction if pack_size == 1 else 1)
        return fixed_seconds + pack_size * self.gpu_member_seconds * trained_fraction

    def is_faster_on_cpu(self, pack_size: int = 1) -> bool:
        """Return whether one core would finish before a GPU, including the GPU's start-up."""
        on_gpu = GPU_STARTUP_SECONDS + self.estimate_gpu_seconds(pack_size)
        return self.is_complete and self.estimate_seconds(pack_size) < on_gpu


def estimate_cost(spec: RunSpec, manifest: Manifest, components: TrainingComponents) -> TrialCost:
    train, batch_size, shape = spec.train, components.batch_size, manifest.preprocessing.shape
    patience = train.patience or math.inf
    validation_count = min(train.validation_count, _RUN_LENGTH_PER_PATIENCE * patience)
    batches_per_epoch = math.ceil(manifest.get_sample_count("train") / batch_size)
    period_length = (train.steps_per_report or 0) * train.accumulate or batches_per_epoch
    batch_count, macs = validation_count * period_length, components.macs_per_batch
    parameter_count = count_parameters(components.network)
    activation_count = components.activation_count * batch_size
    member_seconds = batch_count * (
        macs * _SECONDS_PER_MAC * (_BF16_TIME_RATIO if is_cpu_bf16_faster(macs) else 1)
        + parameter_count * _SECONDS_PER_PARAMETER
        + activation_count * _SECONDS_PER_ACTIVATION
    )
    gpu_member_seconds = batch_count * (
        macs * _GPU_SECONDS_PER_MAC
        + parameter_count * _GPU_SECONDS_PER_PARAMETER
        + activation_count * _GPU_SECONDS_PER_ACTIVATION
    )
    val_sample_count = manifest.get_sample_count("val")
    val_batch_size = min(val_sample_count, get_default_evaluation_batch_size(shape))
    value_count = (
        _WEIGHT_COPY_COUNT * parameter_count
        + 4 * components.activation_count * max(2 * batch_size, val_batch_size)
        + 2 * batch_size * (math.prod(shape) + 64 * len(manifest.classes))
        + 4 * val_sample_count
    )
    val_seconds = validation_count * _VALIDATION_SECONDS
    return TrialCost(
        single_seconds=(
            val_seconds
            + batch_count * _SINGLE_STEP_SECONDS
            + member_seconds * _UNSTACKED_TIME_RATIO
        ),
        stack_seconds=val_seconds + batch_count * _STACK_STEP_SECONDS,
        member_seconds=member_seconds,
        gpu_pack_seconds=val_seconds + batch_count * _GPU_STEP_SECONDS,
        gpu_member_seconds=gpu_member_seconds,
        member_bytes=4 * value_count,
        macs_per_batch=macs,
        batch_count=batch_count,
        is_complete=_are_macs_counted(components.network),
        has_batch_norm=has_batch_norm(components.network),
        has_convolution=has_convolution(components.network),
    )


def estimate_trial_cost(job: TrainingJob) -> TrialCost | None:
    """Build the network of `job` and return its cost, or None if that is unknown or slow."""
    spec, manifest = job.spec, job.manifest
    if manifest is None or isinstance(spec.model, NamedSpec):
        return None
    try:
        with activate_snapshot(job.code), preserve_rng_state():
            components = build_components(spec, manifest)
            if components.lightning_package or not _are_macs_counted(components.network):
                return None
            # Autograd saves a layer's output about twice. Other operations may save far more.
            saved_value_count = _count_saved_values(components.network, manifest)
            activation_count = max(components.activation_count, saved_value_count // 3)
            traits = inspect_network(spec, manifest, torch.device("cpu"))
    except Exception:  # the trial then runs unpacked and reports the error
        return None
    cost = estimate_cost(spec, manifest, replace(components, activation_count=activation_count))
    return replace(cost, uses_global_rng=traits.uses_global_rng)


def _are_macs_counted(network: nn.Module) -> bool:
    """Return whether `measure_forward_pass` counts every layer that has a weight matrix."""
    uncounted = (layer for layer in network.modules() if not isinstance(layer, COUNTED_LAYERS))
    return not any(p.ndim > 1 for layer in uncounted for p in layer.parameters(recurse=False))


def _count_saved_values(network: nn.Module, manifest: Manifest) -> int:
    """Return the number of values that autograd saves for each sample, excluding the input."""
    shape, sizes = manifest.preprocessing.shape, list[int]()

    def count_for_batch(batch_size: int) -> int:
        sizes.clear()
        with saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), torch.as_tensor):
            network(torch.zeros(batch_size, *shape))
        return sum(sizes)

    return count_for_batch(3) - count_for_batch(2) - math.prod(shape)
