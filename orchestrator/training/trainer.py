"""Builds every Lightning `Trainer`, and limits Lightning's side effects on the process."""

import importlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, override

import pytorch_lightning as pl
from pytorch_lightning.loggers.logger import DummyLogger

from orchestrator.patching import patch_environment
from orchestrator.protocol import TrainingJob
from orchestrator.spec.run import TrainSpec
from orchestrator.storage.local import ensure_home_subdirectory
from orchestrator.training.acceleration.batch_loader import enable_batch_fetching
from orchestrator.training.acceleration.overhead import reduce_step_overhead
from orchestrator.training.ddp.communicator import Communicator, DistributedCommunicator
from orchestrator.training.ddp.strategy import build_ddp_strategy
from orchestrator.training.lightning_compat import (
    check_trainer_attributes,
    disable_sigterm_handling,
)
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.preflight import TrainingComponents
from orchestrator.training.user_hooks import detach_dataloader_workers

MetricsHandler = Callable[[dict[str, float], int], None]  # receives the metrics and their step

_LIGHTNING_PRECISIONS = {"32": "32-true", "tf32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_PACKAGES = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


def build_trainer(
    job: TrainingJob,
    components: TrainingComponents,
    plan: ExecutionPlan,
    callback: pl.Callback,
    communicator: Communicator,
    on_metrics: MetricsHandler | None = None,
    completed_validation_count: int = 0,
) -> Any:
    """Return a trainer of the Lightning package that the network was written for.

    `callback` is added to the user's callbacks, and `on_metrics` receives what `self.log` logs.
    The built-in step runs one Lightning epoch for each validation that is not yet completed.
    """
    is_user_module = components.lightning_package is not None
    lightning = importlib.import_module(components.lightning_package or "pytorch_lightning")
    user_callbacks = [c for c in components.callbacks if not _is_progress_bar(c)]
    callbacks = [*user_callbacks, callback] if is_user_module else [callback, *user_callbacks]
    log_directory = None
    if is_user_module or user_callbacks:
        log_directory = ensure_home_subdirectory("runs", job.key, "lightning")
    options: dict[str, Any]
    if plan.uses_builtin_step:  # which applies precision, accumulation and clipping itself
        max_epochs = job.spec.train.validation_count - completed_validation_count
        options = {"precision": "32-true", "max_epochs": max_epochs}
    else:
        options = _get_loop_options(job.spec.train, plan)
    if isinstance(communicator, DistributedCommunicator) and not plan.uses_builtin_step:
        strategy, sync_callback = build_ddp_strategy(lightning, communicator, plan.device)
        options |= {"strategy": strategy, "use_distributed_sampler": False}
        callbacks.insert(0, sync_callback)
    else:
        # Without this plugin, Lightning detects SLURM or MPI and joins the surrounding job.
        environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
        options["plugins"] = [environments.LightningEnvironment()]
    trainer = lightning.Trainer(
        accelerator=plan.device.type,
        devices=1 if plan.device.index is None else [plan.device.index],
        callbacks=callbacks,
        logger=_ForwardingLogger(on_metrics, str(log_directory)) if log_directory else False,
        default_root_dir=log_directory,
        enable_checkpointing=any(isinstance(c, lightning.callbacks.Checkpoint) for c in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=2 if is_user_module and job.checkpoint is None else 0,
        **options,
    )
    check_trainer_attributes(trainer)
    disable_sigterm_handling(trainer)
    if job.data is None:
        detach_dataloader_workers(trainer.strategy)
        enable_batch_fetching(trainer.strategy)
    if is_user_module:
        reduce_step_overhead(trainer, lightning)
    return trainer


@contextmanager
def use_lightning_seed(seed: int) -> Iterator[None]:
    """Call `seed_everything`, and restore the environment variables that it sets on exit."""
    with patch_environment({"PL_GLOBAL_SEED": str(seed), "PL_SEED_WORKERS": "0"}):
        pl.seed_everything(seed, verbose=False)
        yield


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Hide Lightning's banners and warnings, which concern options that the user cannot set."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    # Use a filter, because importing a Lightning package resets the levels of its loggers.
    loggers = [
        logging.getLogger(f"{package}.{module}")
        for package in _PACKAGES
        for module in ("utilities.rank_zero", "accelerators.cuda")
    ]
    try:
        for logger in loggers:
            logger.addFilter(is_error)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_error)


def _get_loop_options(spec: TrainSpec, plan: ExecutionPlan) -> dict[str, Any]:
    """Return the `Trainer` arguments for a run whose optimizer steps Lightning takes."""
    return {
        "precision": _LIGHTNING_PRECISIONS[plan.precision],
        "max_epochs": -1 if spec.steps else spec.epochs,
        "max_steps": spec.steps or -1,
        "val_check_interval": spec.steps_per_report and spec.steps_per_report * spec.accumulate,
        "check_val_every_n_epoch": None if spec.steps else 1,
        "accumulate_grad_batches": spec.accumulate,
        "gradient_clip_val": spec.clip_norm,
    }


def _is_progress_bar(callback: object) -> bool:
    """Match by class name, because `callback` may come from either Lightning package."""
    return any(base.__name__ == "ProgressBar" for base in type(callback).__mro__)


class _ForwardingLogger(DummyLogger):
    """Passes logged metrics to a handler. Other logger calls, such as `add_image`, do nothing."""

    def __init__(self, on_metrics: MetricsHandler | None, directory: str) -> None:
        super().__init__()
        self._on_metrics = on_metrics
        self._directory = directory

    @property
    @override
    def save_dir(self) -> str:
        return self._directory

    log_dir = save_dir

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: float(value) for name, value in metrics.items() if name != "epoch"}
        if values and self._on_metrics:
            self._on_metrics(values, step or 0)
