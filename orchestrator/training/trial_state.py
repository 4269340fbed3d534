"""The per-trial state in a pack: best weights, early stopping and divergence detection."""

import math
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from orchestrator.errors import ConfigError
from orchestrator.inference.bundle import BundleMetadata, StateDict, serialize_bundle
from orchestrator.inference.results import Evaluation
from orchestrator.protocol import JobResult, StopReason, TrainingJob, ValidationEvent
from orchestrator.redaction import redact_tree
from orchestrator.spec.objective import find_metric
from orchestrator.spec.run import TrainSpec
from orchestrator.training.loss import LOSS_SPIKE_FACTOR

# Returns the weights as they were when the snapshot was taken. It is lazy, so that a stack builds
# a `state_dict` only for the weights that are saved.
WeightSnapshot = Callable[[], StateDict]

_MAX_BATCHES_AT_CHANCE = 200
_TARGET_METRICS = {
    "stop_at_accuracy": "val_acc",
    "stop_at_loss": "val_loss",
    "stop_at_train_loss": "train_loss",
}


class _ReachedTarget(NamedTuple):
    reason: str
    is_validation_metric: bool


class EarlyStopping:
    """Tracks the best validation, and applies `train.patience` and the `train.stop_at_*` keys."""

    def __init__(self, spec: TrainSpec) -> None:
        self._spec = spec
        self.best: ValidationEvent | None = None
        self._best_rank_key: tuple[float, ...] = ()

    def update(self, validation: ValidationEvent) -> str | None:
        """Record `validation`, and return the reason to stop after it, if there is one."""
        objective, metrics = self._spec.objective, validation.metrics
        target = self._find_reached_target(metrics)
        rank_key = objective.compute_rank_key(metrics)
        # The saved weights must meet a validation target, even if they are not the best.
        must_save = target is not None and target.is_validation_metric
        if self.best is None or rank_key > self._best_rank_key or must_save:
            self.best, self._best_rank_key = validation, rank_key
        if target:
            return target.reason
        if self._spec.patience and validation.number - self.best.number >= self._spec.patience:
            metric = objective.find_monitored_metric(metrics)
            return f"no better {metric} since {self.best.unit} {self.best.position}"
        return None

    def set_best(self, best: ValidationEvent) -> None:
        self.best, self._best_rank_key = best, self._spec.objective.compute_rank_key(best.metrics)

    def _find_reached_target(self, metrics: dict[str, float]) -> _ReachedTarget | None:
        for setting, metric in _TARGET_METRICS.items():
            if (target := getattr(self._spec, setting)) is None:
                continue
            if (name := find_metric(metric, metrics)) is None:
                raise ConfigError(
                    f"train.{setting}={target:g} needs the module to log {metric}. "
                    f"Log it with self.log, or remove train.{setting}."
                )
            if metric == "val_acc" and metrics[name] >= target:
                return _ReachedTarget(f"{name} reached {target:g}", True)
            if metric != "val_acc" and metrics[name] <= target:
                return _ReachedTarget(f"{name} fell to {target:g}", metric == "val_loss")
        return None


@dataclass
class CollapseDetector:
    """Detects a classifier that stays at chance level after a loss spike.

    A run that only learns slowly has no spike. Checkpoints store the fields in this order.
    """

    _has_spiked: bool = False
    _batches_at_chance: int = 0
    _has_learned: bool = False

    def update(self, evaluation: Evaluation, batch_count: int, spike_index: int | None) -> None:
        """Record a validation after `batch_count` batches, the first spike at `spike_index`."""
        self._has_spiked |= spike_index is not None
        if self._has_learned and not self._has_spiked:
            return
        if not _is_at_chance_level(evaluation):
            self._has_learned, self._batches_at_chance = True, 0
        elif self._has_spiked:
            batches_before_spike = 0 if self._batches_at_chance else spike_index or 0
            self._batches_at_chance += batch_count - batches_before_spike

    def has_collapsed(self, is_last_validation: bool) -> bool:
        has_never_recovered = is_last_validation and self._has_spiked and not self._has_learned
        return self._batches_at_chance >= _MAX_BATCHES_AT_CHANCE or has_never_recovered


def _is_at_chance_level(evaluation: Evaluation) -> bool:
    """Return True if `evaluation` is no better than a constant prediction.

    Both mean recall and loss are compared, so that imbalanced classes do not affect the result.
    """
    class_counts = evaluation.confusion.sum(1)
    is_present = class_counts > 0
    if is_present.sum() < 2:
        return False
    recall = np.mean(evaluation.confusion.diagonal()[is_present] / class_counts[is_present])
    chance = 1 / is_present.sum()
    priors = class_counts[is_present] / class_counts.sum()
    constant_loss = -sum(prior * math.log(prior) for prior in priors)
    return bool(recall < chance + min(0.03, chance / 2) and evaluation.loss > 0.97 * constant_loss)


class TrialState:
    """One job's best weights and stopping state. A single run is a pack of one trial."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.result: JobResult | None = None  # set when this trial ends before the pack does
        self.collapse_detector = CollapseDetector()
        self._early_stopping = EarlyStopping(job.spec.train)
        self._best_weights: WeightSnapshot | None = None

    @property
    def has_best_weights(self) -> bool:
        return self._best_weights is not None

    def update_best(
        self, validation: ValidationEvent, take_snapshot: Callable[[], WeightSnapshot]
    ) -> None:
        """Call `take_snapshot` if `validation` is the new best, and apply early stopping."""
        stop_reason = self._early_stopping.update(validation)
        if self._early_stopping.best is validation:
            self._best_weights = take_snapshot()
        if stop_reason is not None:
            self.result = JobResult("finished", stop_reason)

    def apply_stop_decision(
        self, stop_reason: StopReason | None, validation: ValidationEvent
    ) -> None:
        """End the trial if it has collapsed, or if the driver pruned it at `validation`."""
        validation_count = self.job.spec.train.validation_count
        is_last = self.result is not None or validation.number >= validation_count
        if self.collapse_detector.has_collapsed(is_last):
            self.mark_diverged(
                f"train_loss exceeded {LOSS_SPIKE_FACTOR}x its initial value, and validation "
                "recall has stayed at chance level since."
            )
        elif stop_reason == "pruned" and not is_last:
            self.result = JobResult("pruned")

    def mark_diverged(self, symptom: str = "the loss is not finite.") -> None:
        lr = self.job.spec.optim.lr
        hint = f"Lower optim.lr from {lr:.3g} (try {lr / 10:.3g}), or set train.clip_norm=1."
        self.result = JobResult("diverged", f"Training diverged: {symptom} {hint}")

    def build_result(self, result: JobResult) -> JobResult:
        """Return `result` with the best validation and the bundle of its weights, if any."""
        job, manifest, best = self.job, self.job.manifest, self._early_stopping.best
        if best is None or self._best_weights is None:
            return result
        metadata = BundleMetadata(
            model=redact_tree(job.spec.model.model_dump()),
            classes=manifest.classes if manifest else (),
            preprocessing=manifest.preprocessing if manifest else None,
            metrics=best.finite_metrics,
            data_settings=redact_tree(job.spec.data.model_dump(mode="json")),
            data_fingerprint=manifest.fingerprint if manifest else None,
            code_folder=str(job.code.working_directory) if job.code else None,
        )
        bundle = serialize_bundle(metadata, self._best_weights(), job.code)
        return replace(result, best=best, bundle=bundle)

    def state_dict(self) -> dict[str, Any]:
        best, get_weights, result = self._early_stopping.best, self._best_weights, self.result
        return {
            "best": best and get_weights and (asdict(best), get_weights()),
            "collapse": astuple(self.collapse_detector),
            "ending": result and (result.status, result.reason),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["best"]:
            best, weights = state["best"]
            self._early_stopping.set_best(ValidationEvent.from_json(best))
            self._best_weights = lambda: weights
        self.collapse_detector = CollapseDetector(*state["collapse"])
        self.result = state["ending"] and JobResult(*state["ending"])
