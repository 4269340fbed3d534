"""Wraps hooks of the user's module, data module and loaders. Lightning calls them as usual."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from filelock import FileLock
from pytorch_lightning.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from orchestrator.storage.local import ensure_home_subdirectory
from orchestrator.training.lightning_compat import wrap_method
from orchestrator.training.preflight import TrainingComponents, overrides_hook


def serialize_prepare_data(components: TrainingComponents) -> None:
    """Run `prepare_data` under a file lock, and restore the RNG state after it.

    The lock prevents concurrent downloads. Only the first trial downloads, so without the restore
    its random numbers could differ from those of later trials.
    """
    _wrap_hook(components, "prepare_data", _prepare_data_under_lock)


def prepend_fit_setup(components: TrainingComponents) -> None:
    """Call `setup("fit")` before each `setup`, because a test may need its scaler or split."""
    _wrap_hook(components, "setup", _set_up_fit_then_stage)


def detach_dataloader_workers(strategy: Any) -> None:
    """Start the DataLoader workers of `strategy` in process groups of their own.

    A SIGTERM to the command's process group would otherwise kill them before the checkpoint.
    """

    def detach_and_process(
        process_dataloader: Callable[[object], object], loader: object
    ) -> object:
        if isinstance(loader, DataLoader) and loader.num_workers:
            loader.worker_init_fn = partial(_init_detached_worker, loader.worker_init_fn)
            # Python's default start method would import Lightning in each worker, every epoch.
            if sys.platform == "linux" and loader.multiprocessing_context is None:
                loader.multiprocessing_context = "fork"
        return process_dataloader(loader)

    wrap_method(strategy, "process_dataloader", lambda method: partial(detach_and_process, method))


def _init_detached_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    os.setpgrp()  # the worker still exits when its parent does
    if worker_init_fn:
        worker_init_fn(worker_id)


def _wrap_hook(
    components: TrainingComponents, hook_name: str, wrapper: Callable[..., None]
) -> None:
    for owner in (components.datamodule, components.network):
        if overrides_hook(owner, hook_name):
            setattr(owner, hook_name, partial(wrapper, getattr(owner, hook_name)))


def _prepare_data_under_lock(prepare_data: Callable[[], None]) -> None:
    lock = FileLock(ensure_home_subdirectory("cache") / ".prepare_data.lock")
    with lock, isolate_rng(include_cuda=False):
        prepare_data()


def _set_up_fit_then_stage(setup: Callable[[str], None], stage: str) -> None:
    with isolate_rng(include_cuda=False):  # a repeated random split then gives the same result
        setup("fit")
    setup(stage)
