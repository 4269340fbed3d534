"""Resolves the `auto` settings from the hardware and the size of the job, and applies them.

No choice depends on a timing or on the machine's load, so a command is reproducible.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from orchestrator.errors import ConfigError
from orchestrator.inference.device import count_usable_threads, yield_cores_under_contention
from orchestrator.protocol import TrainingJob, format_out_of_memory_hint
from orchestrator.spec.run import RunSpec
from orchestrator.training.cost import TrialCost, estimate_cost
from orchestrator.training.hardware import (
    check_hardware,
    choose_precision,
    estimate_useful_threads,
    get_compute_capability,
    get_physical_memory,
)
from orchestrator.training.preflight import TrainingComponents
from orchestrator.training.process_state import (
    configure_cudnn,
    retain_freed_memory,
    use_tf32_matmul,
    use_threads,
)

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}
# Compiling takes a minute or two and saves about a fifth, so it is repaid after ten minutes.
_MIN_SECONDS_FOR_COMPILING = 600
# Rough multiply-adds a second in mixed precision, by compute capability: T4, A10G, H100.
_GPU_MACS_PER_SECOND = {7: 5e12, 8: 1.5e13, 9: 4e13}
_PASSES_PER_STEP = 3  # the backward pass is twice the forward pass


class SavedPlan(NamedTuple):
    """The choices that affect a run's results. A resumed run reuses them where it can."""

    device: str | None  # None selects the best available device
    precision: str | None
    compile: bool


@dataclass(frozen=True)
class ExecutionPlan:
    """The resolved `compute` settings of a pack."""

    device: torch.device
    precision: str
    threads: int
    uses_builtin_step: bool  # false if Lightning runs each step
    compile: bool = False
    cuda_graphs: bool = False
    deterministic: bool = True

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision not in _AUTOCAST_DTYPES:
            return nullcontext()
        # A CUDA graph cannot capture autocast's cached copies of the weights.
        dtype = _AUTOCAST_DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, cache_enabled=False)

    def allow_tf32(self) -> AbstractContextManager[None]:
        """Run matrix products in TF32 if that is the precision. Validation runs outside this."""
        return use_tf32_matmul() if self.precision == "tf32" else nullcontext()

    def to_saved(self) -> SavedPlan:
        return SavedPlan(self.device.type, self.precision, self.compile)


def choose_plan(
    job: TrainingJob,
    components: TrainingComponents,
    pack_size: int = 1,
    saved: SavedPlan | None = None,
) -> ExecutionPlan:
    """Resolve the `compute` settings of `job`. `saved` is the plan of a checkpoint to resume.

    Raise ConfigError if this machine cannot run them.
    """
    spec, compute, macs = job.spec, job.spec.compute, components.macs_per_batch
    cost = estimate_cost(spec, job.manifest, components) if job.manifest and macs else None
    device = check_hardware(compute)
    if compute.may_choose_cpu and _prefers_cpu(job, cost, pack_size, saved):
        device = torch.device("cpu")
    if saved and saved.device not in (None, device.type):
        saved = None
    # Ray sets a worker's default thread count to its allocated cores.
    precision, threads = "32", count_usable_threads()
    if components.macs_per_sample is not None:
        threads = min(threads, estimate_useful_threads(macs * pack_size // compute.workers))
        # Ignore pack_size, so that a trial has the same precision in a pack as in a single run.
        precision = choose_precision(device, macs)
    if saved and device.type == "cuda":
        precision = saved.precision or "32"
    if device.type == "cpu":
        _check_memory(spec, components)
    uses_builtin_step = not (components.lightning_package or spec.has_callbacks)
    has_cuda_step = uses_builtin_step and device.type == "cuda"
    should_compile = compute.compile is True
    if compute.compile == "auto" and has_cuda_step and pack_size == 1:
        should_compile = saved.compile if saved else _should_compile(cost, device, compute.workers)
    return ExecutionPlan(
        device,
        precision if compute.precision == "auto" else compute.precision,
        compute.threads or threads,
        uses_builtin_step,
        compile=should_compile and not components.lightning_package,
        cuda_graphs=has_cuda_step and compute.workers == 1 and compute.cuda_graphs is not False,
        deterministic=compute.deterministic,
    )


@contextmanager
def apply_plan(plan: ExecutionPlan) -> Iterator[None]:
    """Apply the process-wide settings of `plan` within the block."""
    with (
        retain_freed_memory(),
        use_threads(plan.threads),
        configure_cudnn(plan.deterministic),
        yield_cores_under_contention(),
    ):
        yield


def _prefers_cpu(
    job: TrainingJob, cost: TrialCost | None, pack_size: int, saved: SavedPlan | None
) -> bool:
    if saved:
        return saved.device == "cpu"
    if job.uses_gpu is not None:
        return not job.uses_gpu
    return cost is not None and cost.is_faster_on_cpu(pack_size)


def _should_compile(cost: TrialCost | None, device: torch.device, worker_count: int) -> bool:
    """Return whether the run is long enough to recover the time of `torch.compile`."""
    capability = min(get_compute_capability(device), max(_GPU_MACS_PER_SECOND))
    if cost is None or capability not in _GPU_MACS_PER_SECOND:  # Triton needs capability 7
        return False
    macs = _PASSES_PER_STEP * cost.macs_per_batch * cost.batch_count / worker_count
    return macs / _GPU_MACS_PER_SECOND[capability] > _MIN_SECONDS_FOR_COMPILING


def _check_memory(spec: RunSpec, components: TrainingComponents) -> None:
    """Raise ConfigError if the layer outputs of a batch, at two bytes each, exceed the RAM.

    The kernel would otherwise kill the process without an error message.
    """
    required_bytes = 2 * components.activation_count * components.batch_size // spec.compute.workers
    if required_bytes > get_physical_memory():
        raise ConfigError(
            f"data.batch_size={components.batch_size} needs over {required_bytes / 1e9:.0f} GB, "
            f"which exceeds this machine's {get_physical_memory() / 1e9:.0f} GB of memory. "
            + format_out_of_memory_hint(spec)
        )
