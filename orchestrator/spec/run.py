"""RunSpec, which holds all the settings of a run, and its sections other than data and model."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self, cast

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from orchestrator.errors import ConfigError
from orchestrator.formatting import suggest_name
from orchestrator.spec.base import (
    FractionBelowOne,
    FrozenModel,
    NonEmptyStr,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Seed,
    StrictBool,
)
from orchestrator.spec.data import DataSpec, is_s3_uri
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.objective import Objective, ObjectiveMode, infer_mode
from orchestrator.spec.target import TARGET_KEY, DataModuleSpec, TargetSpec, find_target_settings

RunStatus = Literal["finished", "pruned", "diverged", "failed", "interrupted"]
CLASSIFIER_METRICS = ("val_acc", "val_loss", "train_acc", "train_loss")
MAX_TRIALS = 100_000
MAX_PACK_SIZE = 1024
MAX_WORKERS = 10_000
# Error messages omit union tags that have this prefix.
_DATA_FILES_TAG, _DATA_MODULE_TAG = "orchestrator.files", "orchestrator.data_module"


class OptimSpec(FrozenModel):
    name: Literal["sgd", "nesterov", "adam", "adamw", "rmsprop", "adadelta", "muon"]
    lr: PositiveFloat
    momentum: FractionBelowOne
    beta2: FractionBelowOne | None
    eps: PositiveFloat | None
    weight_decay: NonNegativeFloat
    decay_biases: StrictBool
    schedule: Literal["constant", "cosine", "linear", "one_cycle", "step"]
    warmup: FractionBelowOne
    step_count: PositiveInt
    step_factor: Annotated[PositiveFloat, Field(le=1)]

    @model_validator(mode="after")
    def _validate_momentum(self) -> Self:
        if self.name == "nesterov" and self.momentum == 0:
            raise ValueError("nesterov requires optim.momentum above 0. Raise it, or use optim=sgd")
        return self

    @property
    def second_moment_decay(self) -> float:
        """Adam's beta2 or RMSprop's alpha, with PyTorch's default if `beta2` is unset."""
        default = 0.99 if self.name == "rmsprop" else 0.999
        return default if self.beta2 is None else self.beta2

    @property
    def epsilon(self) -> float:
        """The term added to the denominator, with PyTorch's default if `eps` is unset."""
        return self.eps or (1e-6 if self.name == "adadelta" else 1e-8)

    @property
    def is_scheduled(self) -> bool:
        return self.schedule != "constant" or self.warmup > 0


def _validate_class_weights(value: object) -> object:
    if value is None or value == "balanced":
        return value
    try:
        return TypeAdapter(dict[NonEmptyStr, PositiveFloat]).validate_python(value)
    except ValidationError:
        raise ValueError("must be null, balanced, or weights such as {yes:3,no:1}") from None


class TrainSpec(FrozenModel):
    epochs: PositiveInt
    steps: PositiveInt | None
    reports: PositiveInt
    monitor: NonEmptyStr
    mode: ObjectiveMode
    top5: StrictBool
    patience: PositiveInt | None
    stop_at_accuracy: Annotated[PositiveFloat, Field(le=1)] | None
    stop_at_loss: PositiveFloat | None
    stop_at_train_loss: PositiveFloat | None
    accumulate: PositiveInt
    clip_norm: PositiveFloat | None
    label_smoothing: FractionBelowOne
    class_weights: Annotated[
        Literal["balanced"] | dict[str, float] | None, PlainValidator(_validate_class_weights)
    ]

    @model_validator(mode="after")
    def _validate_objective(self) -> Self:
        if self.monitor.lower().startswith("test"):
            raise ValueError("train.monitor cannot be a test metric. Use a validation metric")
        if self.monitor == "auto" and self.mode != "auto":
            raise ValueError("train.mode needs train.monitor, the metric that it applies to")
        if self.monitor != "auto" and self.mode == "auto" and not infer_mode(self.monitor):
            raise ValueError(
                f"set train.mode=min or max, since the direction of {self.monitor} is unknown"
            )
        return self

    @property
    def objective(self) -> Objective:
        return Objective(self.monitor, self.mode)

    def validate_classifier_monitor(self) -> None:
        """Raise ConfigError unless `monitor` is a metric that a classifier logs."""
        metrics = [*CLASSIFIER_METRICS, "val_top5_acc"] if self.top5 else CLASSIFIER_METRICS
        if self.objective.find_monitored_metric(metrics) is None:
            hint = suggest_name(self.monitor, metrics)
            raise ConfigError(f"train.monitor={self.monitor} is not a metric of this run. {hint}")

    @property
    def steps_per_report(self) -> int | None:
        return None if self.steps is None else max(1, round(self.steps / self.reports))

    @property
    def validation_count(self) -> int:
        """The number of validations in a run that does not stop early."""
        if self.steps is None or self.steps_per_report is None:
            return self.epochs
        return math.ceil(self.steps / self.steps_per_report)


def _validate_precision(value: object) -> str:
    if str(value) not in ("auto", "32", "tf32", "bf16", "16"):
        raise ValueError("must be auto, 32, tf32, bf16 or 16")
    return str(value)


def _validate_auto_flag(value: object) -> object:
    if value != "auto" and type(value) is not bool:
        raise ValueError("must be auto, true or false")
    return value


def _validate_gpu_share(value: object) -> object:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value != "auto" and not (is_number and 0.01 <= cast(float, value) <= 1):
        raise ValueError("must be auto, or a fraction from 0.01 to 1")
    return float(cast(float, value)) if is_number else value


AutoFlag = Annotated[Literal["auto"] | bool, PlainValidator(_validate_auto_flag)]


class ComputeSpec(FrozenModel):
    workers: Annotated[PositiveInt, Field(le=MAX_WORKERS)]
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Annotated[str, PlainValidator(_validate_precision)]
    threads: Annotated[PositiveInt, Field(le=1024)] | None
    compile: AutoFlag
    cuda_graphs: AutoFlag
    deterministic: StrictBool
    gpu_share: Annotated[Literal["auto"] | float, PlainValidator(_validate_gpu_share)]
    address: NonEmptyStr | None
    retries: Annotated[int, Field(strict=True, ge=0, le=1000)]
    wait_minutes: PositiveFloat | None

    @property
    def needs_ray(self) -> bool:
        return self.address is not None or self.workers > 1

    @property
    def gpu_fraction(self) -> float:
        """The fraction of a GPU that a worker reserves."""
        return 1 if self.gpu_share == "auto" else self.gpu_share

    @property
    def may_choose_cpu(self) -> bool:
        """Whether no setting requires the GPU, so that small work may stay on the CPU."""
        requires_gpu = self.cuda_graphs is True or self.precision in ("16", "tf32")
        is_shared = self.workers > 1 or self.gpu_fraction < 1
        return self.device == "auto" and not (requires_gpu or is_shared)


def _validate_every_epochs(value: object) -> object:
    if value != "auto" and not (type(value) is int and value >= 1):
        raise ValueError("must be auto, or a positive integer")
    return value


def _resolve_checkpoint_path(path: str) -> str:
    if "://" in path and not (is_s3_uri(path) and path.removeprefix("s3://").partition("/")[0]):
        raise ValueError("must be a local directory, or s3://BUCKET/PREFIX")
    return path.rstrip("/") if is_s3_uri(path) else str(Path(path).expanduser().absolute())


class CheckpointSpec(FrozenModel):
    path: Annotated[NonEmptyStr, AfterValidator(_resolve_checkpoint_path)] | None
    every_seconds: NonNegativeFloat
    every_epochs: Annotated[Literal["auto"] | int, PlainValidator(_validate_every_epochs)]
    keep: Annotated[int, Field(strict=True, ge=0, le=1000)]


def _validate_pack(value: object) -> object:
    if value is False:  # YAML parses `off` as false
        return "off"
    if value not in ("auto", "off") and not (type(value) is int and 1 <= value <= MAX_PACK_SIZE):
        raise ValueError(f"must be auto, off, or a number of trials up to {MAX_PACK_SIZE}")
    return value


class SweepSpec(FrozenModel):
    trials: Annotated[PositiveInt, Field(le=MAX_TRIALS)] | None
    sampler: Literal["auto", "tpe", "random", "grid"]
    pruner: Literal["auto", "asha", "none"]
    grace: PositiveInt | None
    reduction: Annotated[PositiveInt, Field(ge=2)]
    parallel: PositiveInt | None
    max_minutes: PositiveFloat | None
    stop_at: Annotated[float, Field(strict=True)] | None
    pack: Annotated[Literal["auto", "off"] | int, PlainValidator(_validate_pack)]
    top: Annotated[PositiveInt, Field(le=15)]  # so that the seed check fits in an MLflow tag
    seeds: Annotated[PositiveInt, Field(ge=3, le=1000)] | None


class TrackingSpec(FrozenModel):
    uri: NonEmptyStr | None
    experiment: Annotated[NonEmptyStr, Field(max_length=500)]
    wait_seconds: NonNegativeFloat
    pictures: StrictBool


def _get_data_tag(data: object) -> str:
    has_target = TARGET_KEY in data if isinstance(data, dict) else isinstance(data, DataModuleSpec)
    return _DATA_MODULE_TAG if has_target else _DATA_FILES_TAG


class RunSpec(FrozenModel):
    name: Annotated[NonEmptyStr, Field(max_length=200)] | None
    seed: Seed
    data: Annotated[
        Annotated[DataSpec, Tag(_DATA_FILES_TAG)]
        | Annotated[DataModuleSpec, Tag(_DATA_MODULE_TAG)],
        Discriminator(_get_data_tag),
    ]
    model: ModelSpec
    optim: OptimSpec
    train: TrainSpec
    callbacks: dict[NonEmptyStr, TargetSpec | None]
    compute: ComputeSpec
    checkpoint: CheckpointSpec
    sweep: SweepSpec
    tracking: TrackingSpec

    def find_conflicts(self) -> list[str]:
        """Return an error message for each setting that other settings would make ineffective."""
        messages, pack, stop_at = [], self.sweep.pack, self.sweep.stop_at
        if isinstance(pack, int) and pack > 1 and not self.is_packable:
            messages.append(
                f"sweep.pack={pack} cannot be combined with callbacks, compute.compile=true or "
                "compute.workers. Remove one of them."
            )
        if self.compute.cuda_graphs is True and (self.has_callbacks or self.compute.workers > 1):
            messages.append(
                "compute.cuda_graphs=true cannot be combined with callbacks or compute.workers. "
                "Use compute.cuda_graphs=auto."
            )
        if self.compute.workers > 1 and (
            self.compute.gpu_fraction < 1 or self.compute.device == "mps"
        ):
            messages.append(
                f"compute.workers={self.compute.workers} requires CPUs, or a full CUDA GPU for "
                "each worker. Remove compute.gpu_share and compute.device=mps."
            )
        if isinstance(pack, int) and pack > (self.sweep.parallel or pack):
            messages.append(
                f"sweep.pack={pack} is more than sweep.parallel={self.sweep.parallel}. Lower it."
            )
        metric = self.train.objective.find_monitored_metric([*CLASSIFIER_METRICS, "val_top5_acc"])
        is_accuracy = metric is not None and metric.endswith("acc")
        if (stop_at or 0) > 1 and is_accuracy and not isinstance(self.model, TargetSpec):
            messages.append(
                f"sweep.stop_at={stop_at:g} is unreachable: {metric} ranges from 0 to 1."
            )
        return messages

    @property
    def has_callbacks(self) -> bool:
        return any(self.callbacks.values())

    @property
    def is_packable(self) -> bool:
        return not (self.has_callbacks or self.compute.compile is True or self.compute.workers > 1)

    def list_user_targets(self) -> list[str]:
        """Return every `_target_` in the settings that is outside this package."""
        settings = self.model_dump(include={"data", "model", "callbacks"})
        targets = [str(section[TARGET_KEY]) for section in find_target_settings(settings)]
        return [target for target in targets if not target.startswith("orchestrator.")]
