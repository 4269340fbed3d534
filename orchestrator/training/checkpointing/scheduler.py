"""Decides when to save a checkpoint, report progress and honor an interrupt.

All three happen at safe points: the start of an epoch, and the start of a batch that follows an
optimizer step. There the previous batch, its validation and its scheduler steps are complete.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.protocol import CheckpointEvent, JobResult, MessageEvent, TrainingJob
from orchestrator.training.checkpointing.state import CheckpointState, serialize_checkpoint
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.lightning_compat import (
    LoopStage,
    get_epoch_batch_count,
    wrap_loop_stage,
)
from orchestrator.training.reporting import ReportingCallback, StopTraining

# A check reports progress, receives stop requests and reads the clock.
_CHECK_INTERVAL_SECONDS = 0.2
_MAX_SAFE_POINTS_PER_CHECK = 64
# With checkpoint.every_epochs=auto, an epoch is saved only if both intervals have passed since the
# last checkpoint. The second is a multiple of the time that the last checkpoint took.
_MIN_AUTO_INTERVAL_SECONDS = 2
_MIN_AUTO_INTERVAL_RATIO = 100


class CheckpointScheduler:
    """Runs the checks and saves at safe points, once `install` has been called.

    All ranks must act at the same batch. They therefore count safe points, and rank 0 alone
    converts the clock into a count.
    """

    def __init__(
        self,
        job: TrainingJob,
        trainer: Any,
        reporter: ReportingCallback,
        get_state: Callable[[bool], CheckpointState],
        communicator: Communicator,
    ) -> None:
        """Call `get_state(is_mid_epoch)` on every rank to collect the content of a checkpoint."""
        self._job, self._spec = job, job.spec.checkpoint
        self._trainer, self._get_state, self._communicator = trainer, get_state, communicator
        self._reporter, self._progress = reporter, reporter.progress
        self._can_save = self._spec.keep > 0
        self._last_check_time = self._last_save_time = time.monotonic()
        self._last_save_seconds = 0.0
        self._points_since_check, self._points_per_check = 0, 1
        self._seen_validation_count = self._progress.validation_count
        self._saved_batch_count = self._progress.batch_count

    def install(self) -> None:
        """Wrap the trainer's loop. Call this after `LoopState.install`, to run before it."""
        wrap_loop_stage(self._trainer, LoopStage.EPOCH_START, self._wrap_epoch_start)
        wrap_loop_stage(self._trainer, LoopStage.BATCH, self._wrap_batch)
        wrap_loop_stage(self._trainer, LoopStage.FIT_END, self._wrap_fit_end)

    @contextmanager
    def _wrap_epoch_start(self) -> Iterator[None]:
        if self._progress.batch_count > self._saved_batch_count:
            self._handle_safe_point(is_mid_epoch=False)
        yield

    @contextmanager
    def _wrap_batch(self) -> Iterator[None]:
        batch_count = get_epoch_batch_count(self._trainer)
        follows_step = batch_count and batch_count % self._trainer.accumulate_grad_batches == 0
        if follows_step and self._progress.batch_count > self._saved_batch_count:
            self._handle_safe_point(is_mid_epoch=True)
        yield

    @contextmanager
    def _wrap_fit_end(self) -> Iterator[None]:
        if self._job.is_extendable:
            self._save_checkpoint(is_mid_epoch=False)
        yield

    def _handle_safe_point(self, is_mid_epoch: bool) -> None:
        has_validated = self._progress.validation_count > self._seen_validation_count
        self._seen_validation_count = self._progress.validation_count
        self._points_since_check += 1
        is_check_due = self._points_since_check >= self._points_per_check
        if is_check_due:
            self._reporter.report_progress(self._trainer)
        elif not has_validated:
            return
        is_save_due, points_per_check = self._communicator.broadcast_object(
            (self._is_save_due(has_validated), self._estimate_points_per_check())
        )
        if is_check_due:
            self._points_since_check, self._points_per_check = 0, points_per_check
            self._last_check_time = time.monotonic()
        if is_save_due or self._reporter.is_interrupted:
            self._save_checkpoint(is_mid_epoch)
        if self._reporter.is_interrupted:
            raise StopTraining(JobResult("interrupted"))

    def _is_save_due(self, has_validated: bool) -> bool:
        elapsed = time.monotonic() - self._last_save_time
        if elapsed >= self._spec.every_seconds:
            return True
        if not has_validated:
            return False
        if isinstance(self._spec.every_epochs, int):
            return self._seen_validation_count % self._spec.every_epochs == 0
        return elapsed >= max(
            _MIN_AUTO_INTERVAL_SECONDS, _MIN_AUTO_INTERVAL_RATIO * self._last_save_seconds
        )

    def _estimate_points_per_check(self) -> int:
        """Return the number of safe points that fit in one check interval, at most doubling it."""
        seconds_per_point = (time.monotonic() - self._last_check_time) / self._points_since_check
        interval = min(_CHECK_INTERVAL_SECONDS, self._spec.every_seconds)
        estimate = int(interval / max(seconds_per_point, 1e-6))
        return min(estimate, 2 * self._points_since_check, _MAX_SAFE_POINTS_PER_CHECK)

    def _save_checkpoint(self, is_mid_epoch: bool) -> None:
        if not self._can_save:
            return
        start_time = time.monotonic()
        state = self._get_state(is_mid_epoch)
        if self._communicator.shard.rank == 0:
            try:
                content = serialize_checkpoint(state | {"monitor": self._progress.state_dict()})
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                self._can_save = False
                message = f"Checkpoints are disabled: the state cannot be pickled ({error})."
                self._reporter.emit(MessageEvent(message))
            else:
                self._reporter.emit(CheckpointEvent(content))
        self._can_save = self._communicator.broadcast_object(self._can_save)
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time
        self._saved_batch_count = self._progress.batch_count
