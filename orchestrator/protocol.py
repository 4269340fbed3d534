"""The messages between a driver and a worker: training jobs, their events and their results.

This module does not import torch, so a driver can use it without loading the training stack.
"""

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from orchestrator.data.manifest import Manifest, PreparedData, SkippedFile
from orchestrator.errors import OrchestratorError, is_peer_connection_error
from orchestrator.spec.run import RunSpec, RunStatus
from orchestrator.usercode.snapshot import CodeSnapshot

# The `optim` settings that may differ between the members of a stack.
MEMBER_OPTIM_KEYS = ("lr", "momentum", "beta2", "eps", "weight_decay")
# The other settings that may differ. They are dropped in this order if a network requires it.
STACK_VARYING_KEYS = ("model.dropout", "seed")


@dataclass(frozen=True)
class TrainingJob:
    """The input of one run or trial, with everything that a worker needs to train it."""

    spec: RunSpec
    data: PreparedData | None  # None if the user's code supplies the data loaders
    code: CodeSnapshot | None = None
    key: str = ""  # the run key, which names the run's output directory
    number: int = 0  # the trial number, which identifies the job in an `EventBatch`
    # Validation numbers at which the driver may prune. A remote worker waits for the decision.
    rungs: frozenset[int] = frozenset()
    # The checkpoint to resume from. It covers the whole pack, and is set on the pack's first job.
    checkpoint: bytes | None = field(default=None, repr=False)
    is_extendable: bool = False  # if true, the end of training is also checkpointed
    # The sweep-wide resolution of compute.device=auto. If None, the job's size decides.
    uses_gpu: bool | None = None

    @property
    def manifest(self) -> Manifest | None:
        return self.data.manifest if self.data else None

    @property
    def is_streamed(self) -> bool:
        """True if the files are decoded in every epoch, which supports only one seed's order."""
        return self.manifest is not None and bool(self.manifest.streamed_from)


@dataclass(frozen=True)
class TrainingStartedEvent:
    """The resolved execution settings. Each field is stored as the MLflow tag `run.<field>`."""

    device: str
    precision: str
    threads: int
    parameters: int
    pack: int = 1  # the number of jobs that train together
    workers: int = 1
    step: str = "eager"  # the fast paths in use, joined by "+"


@dataclass(frozen=True)
class StepChangedEvent:
    """A fast path of the training step passed its equivalence check, or was disabled."""

    step: str
    fallbacks: tuple[str, ...]  # the reason for each disabled path


@dataclass(frozen=True)
class MessageEvent:
    """An informational message for the user."""

    message: str


@dataclass(frozen=True)
class CheckpointEvent:
    """A serialized checkpoint of the job's whole pack.

    The driver stores it, so workers need no storage, and one mechanism serves a run, a pack and a
    DDP group.
    """

    content: bytes = field(repr=False)


@dataclass(frozen=True)
class ProgressEvent:
    fraction: float  # of the whole run, from 0 to 1


@dataclass(frozen=True)
class ValidationEvent:
    """The result of one validation. Journals and checkpoints store the fields under these names."""

    number: int  # starts at 1
    epoch: int  # the number of epochs started
    step: int
    by_step: bool  # true if train.steps sets the length of the run
    metrics: dict[str, float]
    rates: dict[str, float]  # the learning rate and the throughput
    # The correct and total sample counts. None for a user's LightningModule, whose metric curves
    # come from `MetricsLoggedEvent`.
    score: tuple[int, int] | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), score=fields["score"] and tuple(fields["score"]))

    @property
    def finite_metrics(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if math.isfinite(value)}

    @property
    def unit(self) -> str:
        return "step" if self.by_step else "epoch"

    @property
    def position(self) -> int:
        """The step or the epoch, according to `unit`."""
        return self.step if self.by_step else self.epoch


@dataclass(frozen=True)
class MetricsLoggedEvent:
    """Metrics that the user's code logged with `self.log`."""

    metrics: dict[str, float]
    step: int
    number: int  # starts at 1; identifies a point that a resume repeats


@dataclass(frozen=True)
class SystemMetricsEvent:
    """The CPU, memory and GPU usage of the worker's machine."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class FileSkippedEvent:
    """A streamed file could not be read, and was skipped."""

    file: SkippedFile


@dataclass(frozen=True)
class JobResult:
    """The final status of a job, with its best validation and the bundle of those weights."""

    status: RunStatus
    reason: str = ""
    best: ValidationEvent | None = None
    bundle: dict[str, bytes] = field(default_factory=dict)  # contents by file name
    traceback: str = ""
    is_worker_lost: bool = False  # a process or a connection failed, so a retry may succeed

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        # Lightning turns a signal into SystemExit, with the original exception as its context.
        type_names = {type(cause).__name__ for cause in (error, error.__context__)}
        if type_names & {"KeyboardInterrupt", "SIGTERMException"}:
            return cls("interrupted")
        if isinstance(error, OrchestratorError):
            return cls("failed", str(error))
        return cls(
            "failed",
            f"{type(error).__name__}: {error}",
            traceback="".join(traceback.format_exception(error)),
            is_worker_lost=is_peer_connection_error(error),
        )


TrainingEvent = (
    TrainingStartedEvent
    | StepChangedEvent
    | MessageEvent
    | CheckpointEvent
    | ProgressEvent
    | ValidationEvent
    | MetricsLoggedEvent
    | SystemMetricsEvent
    | FileSkippedEvent
    | JobResult
)
StopReason = Literal["pruned", "interrupted"]
# Jobs that share one training step, as a stack or as concurrent networks. Most packs have one job.
Pack = tuple[TrainingJob, ...]
# Simultaneous events of some of a pack's jobs, by job number.
EventBatch = Mapping[int, TrainingEvent]
# The only connection between a pack and its driver, so workers need no tracker and no credentials.
# It sends events, and returns the driver's stop requests by job number.
EventChannel = Callable[[EventBatch], Mapping[int, StopReason]]
# Sends one event that needs no reply.
EventEmitter = Callable[[TrainingEvent], object]


def get_stack_key(job: TrainingJob, varying_keys: tuple[str, ...] = STACK_VARYING_KEYS) -> str:
    """Return a key that is equal for jobs that can share a stack in which `varying_keys` differ."""
    excluded: dict[str, Any] = {"name": True, "optim": set(MEMBER_OPTIM_KEYS)}
    if "model.dropout" in varying_keys:
        excluded["model"] = {"dropout"}
    if "seed" in varying_keys and not job.is_streamed:
        excluded["seed"] = True
    return job.spec.model_dump_json(exclude=excluded)


def format_out_of_memory_hint(spec: RunSpec, pack_size: int = 1) -> str:
    """Return a sentence that names the settings to lower after an out-of-memory error."""
    if pack_size > 1:
        return f"Its pack had {pack_size} trials. Set sweep.pack={pack_size // 2}."
    batch_size = getattr(spec.data, "batch_size", None)
    if not isinstance(batch_size, int) or batch_size < 2:
        return "Lower the batch size, the size of the network or the size of its inputs."
    image_hint = " Or lower data.image_size." if getattr(spec.data, "image_size", None) else ""
    return (
        f"Lower data.batch_size from {batch_size}: data.batch_size={batch_size // 2} "
        f"train.accumulate={2 * spec.train.accumulate} keeps the effective batch size.{image_hint}"
    )
