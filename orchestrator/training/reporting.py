"""The Lightning callbacks that report a pack's progress to the driver, and end its trials."""

import importlib
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast, override

import pytorch_lightning as pl
import torch

from orchestrator.errors import ConfigError
from orchestrator.formatting import format_list
from orchestrator.inference.bundle import copy_weights
from orchestrator.protocol import (
    EventChannel,
    JobResult,
    MetricsLoggedEvent,
    ProgressEvent,
    StopReason,
    TrainingEvent,
    ValidationEvent,
)
from orchestrator.spec.objective import find_metric
from orchestrator.training.classifier import Classifier
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.system_metrics import SystemMetricsSampler
from orchestrator.training.trial_state import TrialState, WeightSnapshot

_MAX_STEPS_BETWEEN_LOGS = 50  # Lightning's default


class StopTraining(Exception):
    """Exits the training loop immediately; `trainer.should_stop` would validate first."""

    def __init__(self, result: JobResult) -> None:
        self.result = result  # for the trials that have no result yet


class PackProgress:
    """The checkpointed counters and trials of a pack.

    This is separate from `ReportingCallback`, because Lightning would save and reload a callback's
    `state_dict` itself, and the built-in step does not use Lightning's checkpoints.
    """

    def __init__(self, trials: list[TrialState]) -> None:
        self.trials = trials
        self.batch_count = self.step_count = self.validation_count = 0
        self.batch_count_at_validation = 0
        self.log_count = 0  # of `MetricsLoggedEvent`s
        self._saved_log_count = 0
        self._interval_start_time = 0.0
        self._saved_interval_seconds = 0.0

    @property
    def interval_seconds(self) -> float:
        """The training time since the last validation, including the part before a resume."""
        return time.perf_counter() - self._interval_start_time

    def start_interval(self) -> None:
        self._interval_start_time = time.perf_counter() - self._saved_interval_seconds
        self._saved_interval_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        counts = self.batch_count, self.step_count, self.validation_count
        return {
            "counts": (*counts, self.batch_count_at_validation),
            "logged": self.log_count,
            "period_seconds": self.interval_seconds,
            "members": {trial.job.number: trial.state_dict() for trial in self.trials},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *counts, self.batch_count_at_validation = state["counts"]
        self.batch_count, self.step_count, self.validation_count = counts
        self._saved_log_count = state["logged"]
        self._saved_interval_seconds = state["period_seconds"]
        for trial in self.trials:
            trial.load_state_dict(state["members"][trial.job.number])

    def restore_log_count(self) -> None:
        """Continue the saved numbering of logged metrics, after the hooks that a resume repeats.

        Those hooks log under numbers that the driver has already seen, so it drops their values.
        """
        self.log_count = self._saved_log_count


class ReportingCallback(pl.Callback):
    """Sends a pack's events through `channel`, and applies the driver's stop requests.

    A trial is removed from the caller's `trials` list once its result has been sent.
    """

    def __init__(
        self, trials: list[TrialState], channel: EventChannel, communicator: Communicator
    ) -> None:
        self.progress = PackProgress(trials)
        # Set for prepared data, whose epochs may differ from Lightning's.
        self.batches_per_epoch: int | None = None
        self.is_interrupted = False  # if true, training stops at the next safe point
        self._trials, self._channel, self._communicator = trials, channel, communicator
        self._spec = trials[0].job.spec
        self._validated_weights: WeightSnapshot | None = None
        self._system_metrics = SystemMetricsSampler()

    def emit(self, event: TrainingEvent) -> Mapping[int, StopReason]:
        """Send an `event` that concerns the whole pack, under the number of its first trial."""
        return self._channel({self._trials[0].job.number: event})

    def emit_logged_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.progress.log_count += 1
        self.emit(MetricsLoggedEvent(metrics, step, self.progress.log_count))

    def report_progress(self, trainer: pl.Trainer) -> None:
        """Send the progress, and receive stop requests. Raise StopTraining after divergence."""
        self._check_divergence(trainer.lightning_module)
        self._report_system_metrics(trainer.lightning_module, has_validated=False)
        train, progress = self._spec.train, self.progress
        batches_per_epoch = self.batches_per_epoch or trainer.num_training_batches
        epochs = max(trainer.current_epoch, progress.batch_count / batches_per_epoch)
        fraction = progress.step_count / train.steps if train.steps else epochs / train.epochs
        self._record_interrupt(self.emit(ProgressEvent(fraction)))

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.progress.start_interval()

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        self._update_counts(trainer, pl_module)
        max_steps = self._spec.train.steps
        if max_steps and trainer.global_step >= max_steps:
            trainer.should_stop = True  # validates the last step, regardless of the interval

    @override
    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        """Snapshot the weights, because user code may swap in averaged ones only for validation."""
        has_user_code = self._spec.callbacks or not isinstance(pl_module, Classifier)
        if has_user_code and self._validated_weights is None and not trainer.sanity_checking:
            self._validated_weights = _snapshot_weights(pl_module, 0)

    def _update_counts(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.progress.batch_count += 1
        self.progress.step_count = trainer.global_step

    def _check_divergence(self, module: pl.LightningModule) -> None:
        """Raise StopTraining if every trial has diverged since the last validation."""

    def _report_system_metrics(self, module: pl.LightningModule, has_validated: bool) -> None:
        if event := self._system_metrics.sample_if_due(module.device, has_validated):
            self._channel({trial.job.number: event for trial in self._trials})

    def _record_interrupt(self, stop_reasons: Mapping[int, StopReason]) -> None:
        self.is_interrupted |= "interrupted" in stop_reasons.values()

    def _count_validation(self, trainer: pl.Trainer) -> Callable[..., ValidationEvent]:
        """Increment the validation count, and return the event's constructor for that position."""
        progress = self.progress
        progress.validation_count += 1
        epoch = trainer.current_epoch + 1
        if self.batches_per_epoch:
            epoch = math.ceil(progress.batch_count / self.batches_per_epoch)
        by_step = self._spec.train.steps is not None
        return partial(
            ValidationEvent, progress.validation_count, epoch, progress.step_count, by_step
        )

    def _report_validations(
        self, trainer: pl.Trainer, validations_by_row: Mapping[int, ValidationEvent]
    ) -> None:
        """Update each trial's best weights, send the validations, and end the trials that stop."""
        module, trials = trainer.lightning_module, self._trials

        def take_snapshot(row: int) -> WeightSnapshot:
            return self._validated_weights or _snapshot_weights(module, row)

        for row, validation in validations_by_row.items():
            trials[row].update_best(validation, partial(take_snapshot, row))
        self._validated_weights = None
        self._report_system_metrics(module, has_validated=True)
        stop_reasons = self._channel(
            {trials[row].job.number: validation for row, validation in validations_by_row.items()}
        )
        self._record_interrupt(stop_reasons)
        for row, validation in validations_by_row.items():
            trials[row].apply_stop_decision(stop_reasons.get(trials[row].job.number), validation)
        self._remove_finished_trials(trainer)
        self.progress.start_interval()

    def _remove_finished_trials(self, trainer: pl.Trainer) -> None:
        trials = self._trials
        active_rows = [row for row, trial in enumerate(trials) if trial.result is None]
        if not active_rows:
            trainer.should_stop = True
        elif len(active_rows) < len(trials):
            results = {t.job.number: t.build_result(t.result) for t in trials if t.result}
            trials[:] = [trials[row] for row in active_rows]
            self._channel(results)
            cast(Classifier, trainer.lightning_module).select_members(active_rows)


class ClassifierReportingCallback(ReportingCallback):
    """Reports the metrics that a `Classifier` accumulates for each of its networks."""

    _training_seconds = 0.0

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        cast(Classifier, pl_module).flush_train_metrics()  # also synchronizes with the device
        self._training_seconds = self.progress.interval_seconds

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module, create_event = cast(Classifier, pl_module), self._count_validation(trainer)
        train_metrics, validations = module.train_metrics, {}
        throughput = train_metrics.sample_count / self._training_seconds
        rows = zip(
            train_metrics.compute_interval_metrics(),
            module.validation_metrics.compute_evaluations(),
            module.get_learning_rates(),
            strict=True,
        )
        for row, (interval, evaluation, lr) in enumerate(rows):
            trial = self._trials[row]
            metrics = interval.metrics | evaluation.to_metrics("val", self._spec.train.top5)
            if not all(map(math.isfinite, metrics.values())):
                trial.mark_diverged()
                continue
            rates = {"lr": lr, "samples_per_second": throughput}
            validations[row] = create_event(metrics, rates, (evaluation.correct, evaluation.total))
            trial.collapse_detector.update(
                evaluation, train_metrics.batch_count, interval.spike_index
            )
        if self._spec.callbacks and validations:  # the user's callbacks may monitor these
            trainer.callback_metrics.update(
                {name: torch.tensor(value) for name, value in validations[0].metrics.items()}
            )
        self._report_validations(trainer, validations)
        train_metrics.reset()

    @override
    def _update_counts(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        classifier = cast(Classifier, module)
        self.progress.batch_count = classifier.train_metrics.total_batch_count
        self.progress.step_count = classifier.step_count

    @override
    def _check_divergence(self, module: pl.LightningModule) -> None:
        if cast(Classifier, module).has_only_nonfinite_losses():
            for trial in self._trials:
                trial.mark_diverged()
            raise StopTraining(JobResult("diverged"))


class UserModuleReportingCallback(ReportingCallback):
    """Reports the metrics that the user's LightningModule logs."""

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        # Log at least once per interval, so that a short run has training curves.
        interval = self._spec.train.steps_per_report or trainer.num_training_batches
        cast(Any, trainer).log_every_n_steps = int(max(1, min(_MAX_STEPS_BETWEEN_LOGS, interval)))

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        super().on_train_batch_end(trainer, pl_module)
        train = self._spec.train
        if train.steps_per_report and not any(trainer.num_val_batches):
            is_due = self.progress.batch_count % (train.steps_per_report * train.accumulate) == 0
            if is_due or trainer.should_stop:
                self._report_callback_metrics(trainer)

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._spec.train.steps and not trainer.sanity_checking:
            self._report_callback_metrics(trainer)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._spec.train.steps:
            self._report_callback_metrics(trainer)

    def _report_callback_metrics(self, trainer: pl.Trainer) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        metrics = self._communicator.broadcast_object(metrics)
        monitored_name = self._get_monitored_name(trainer, metrics)
        _check_finite(trainer.lightning_module, metrics, monitored_name)
        progress = self.progress
        batch_count = progress.batch_count - progress.batch_count_at_validation
        progress.batch_count_at_validation = progress.batch_count
        rates = {"batches_per_second": batch_count / progress.interval_seconds}
        self._report_validations(trainer, {0: self._count_validation(trainer)(metrics, rates)})

    def _get_monitored_name(self, trainer: pl.Trainer, metrics: dict[str, float]) -> str:
        train = self._spec.train
        name = train.objective.find_monitored_metric(metrics)
        # train.monitor=auto may fall back to the training loss only if there is no validation.
        is_fallback = train.monitor == "auto" and name == find_metric("train_loss", metrics)
        if name is None or (is_fallback and any(trainer.num_val_batches)):
            expected = "val_loss" if train.monitor == "auto" else train.monitor
            raise ConfigError(
                f"The module has not logged {expected}. Set train.monitor to a name that it passes "
                f"to self.log. Logged so far: {format_list(metrics, 30) or 'nothing'}."
            )
        return name


def build_reporting_callback(
    lightning_package: str | None,
    trials: list[TrialState],
    channel: EventChannel,
    communicator: Communicator,
) -> ReportingCallback:
    """Return the callback for a user module of `lightning_package`, or for a classifier if None."""
    if lightning_package is None:
        return ClassifierReportingCallback(trials, channel, communicator)
    # Lightning calls `Checkpoint` callbacks last, after the module has logged the epoch's metrics.
    checkpoint_class = importlib.import_module(lightning_package).callbacks.Checkpoint
    bases = UserModuleReportingCallback, checkpoint_class
    callback_class: type[ReportingCallback] = type(bases[0].__name__, bases, {})
    return callback_class(trials, channel, communicator)


def _snapshot_weights(module: pl.LightningModule, row: int) -> WeightSnapshot:
    if isinstance(module, Classifier):
        return module.snapshot_weights(row)
    weights = copy_weights(module)
    return lambda: weights


def _check_finite(
    module: pl.LightningModule, metrics: dict[str, float], monitored_name: str
) -> None:
    """Raise StopTraining if the monitored metric, the validation loss or a weight is not finite."""
    names = filter(None, [monitored_name, find_metric("val_loss", metrics)])
    subject = next((name for name in names if not math.isfinite(metrics[name])), None)
    if subject or any(parameter.isnan().any() for parameter in module.parameters()):
        reason = (
            f"Training diverged: {subject or 'a weight'} is not finite. "
            "Lower the learning rate, or set train.clip_norm=1."
        )
        raise StopTraining(JobResult("diverged", reason))
