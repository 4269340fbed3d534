"""Saves and restores a run whose optimizer steps Lightning takes, at any batch.

Lightning restores weights, optimizers and callbacks. Its loop restart is not exact: it repeats an
epoch's batches, skips a plateau scheduler's step and loses the RNG state. This module therefore
restores the loop position itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities import CombinedLoader

from orchestrator.training import lightning_compat
from orchestrator.training.checkpointing.module_state import (
    AttributeTracker,
    get_module_state,
    set_module_state,
)
from orchestrator.training.checkpointing.state import (
    CheckpointState,
    derive_seed,
    get_rng_state,
    seed_cpu_generators,
    set_rng_state,
)
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.lightning_compat import LoopStage, wrap_loop_stage
from orchestrator.training.loaders import PreparedDataLoaders

# Stored checkpoint keys.
_RNG_KEY = "dice"
_EPOCH_START_RNG_KEY = "dice_at_epoch_start"
_CALLBACK_METRICS_KEY = "watched"

_IN_MEMORY_PATH = "orchestrator-in-memory-checkpoint"


class LoopState:
    """The state of a trainer between two batches.

    Call `install`, then `load_state_dict` to resume, and pass `ckpt_path` to `Trainer.fit`.
    """

    def __init__(
        self,
        trainer: Any,
        loaders: PreparedDataLoaders | None,
        communicator: Communicator,
        seed: int,
        on_restored: Callable[[], None],
    ) -> None:
        """Pass `loaders=None` if the user's code supplies the data loaders."""
        self._trainer, self._loaders, self._communicator = trainer, loaders, communicator
        self._seed, self._on_restored = seed, on_restored
        self._device = trainer.strategy.root_device
        self._checkpoint_io = _InMemoryCheckpointIO()
        self._is_seeded = False
        self._epoch_start_rng_state: CheckpointState | None = None
        self._pending_state: CheckpointState | None = None  # set until the restore is complete

    @property
    def ckpt_path(self) -> str | None:
        return _IN_MEMORY_PATH if self._pending_state else None

    def install(self) -> None:
        self._trainer.strategy.checkpoint_io = self._checkpoint_io
        wrap_loop_stage(self._trainer, LoopStage.FIT, self._wrap_fit)
        wrap_loop_stage(self._trainer, LoopStage.EPOCH_START, self._wrap_epoch_start)
        wrap_loop_stage(self._trainer, LoopStage.LOADER_START, self._wrap_loader_start)

    def state_dict(self, is_mid_epoch: bool) -> CheckpointState:
        """Collect the state. Every rank must call this; only rank 0's result is complete."""
        trainer = self._trainer
        trainer.save_checkpoint(_IN_MEMORY_PATH, weights_only=False)  # includes a DDP barrier
        lightning_checkpoint = {
            key: value
            for key, value in self._checkpoint_io.pop_checkpoint().items()
            # Hyperparameters come from the settings on resume, and may contain secrets.
            if key != "loops" and "hyper_parameters" not in key
        }
        rank_state = {
            _RNG_KEY: self._get_rng_state(),
            _EPOCH_START_RNG_KEY: self._epoch_start_rng_state,
            "module": get_module_state(trainer.lightning_module, self._attribute_tracker),
            "logged": lightning_compat.get_logged_metrics(trainer),
        }
        counters, logging_step = lightning_compat.get_progress_counters(trainer)
        callback_metrics = lightning_compat.get_cached_callback_metrics(trainer)
        return {
            "lightning": lightning_checkpoint,
            "mid_epoch": is_mid_epoch,
            "has_stopped": trainer.should_stop,
            "counters": counters,
            "logging_step": logging_step,
            _CALLBACK_METRICS_KEY: {name: value.cpu() for name, value in callback_metrics.items()},
            "ranks": self._communicator.all_gather_object(rank_state),
        }

    def load_state_dict(self, state: CheckpointState) -> None:
        """Begin to restore `state`, which this method consumes. `Trainer.fit` completes it."""
        self._restore_counters(state)
        self._pending_state = dict(state)
        # The caller keeps `state` for the whole fit, so remove the large tensors from it.
        self._checkpoint_io.checkpoint = state.pop("lightning")

    @contextmanager
    def _wrap_fit(self) -> Iterator[None]:
        self._attribute_tracker = AttributeTracker(self._trainer.lightning_module)
        yield

    @contextmanager
    def _wrap_epoch_start(self) -> Iterator[None]:
        state, trainer = self._pending_state, self._trainer
        callbacks = trainer.callbacks
        if not self._is_seeded:
            self._is_seeded = True
            self._seed_rank()
        if state and state["mid_epoch"]:
            # Repeat the epoch's start hooks, except for callbacks that checkpoint their effects.
            trainer.callbacks = [callback for callback in callbacks if not callback.state_dict()]
            module_state = self._get_rank_state(state).get("module")
            set_module_state(trainer.lightning_module, module_state, self._device)
        elif state:
            self._finish_restore(state)
        yield
        trainer.callbacks = callbacks

    @contextmanager
    def _wrap_loader_start(self) -> Iterator[None]:
        state = self._pending_state
        if self._loaders is None:
            # The user's loader shuffles as it did before only if it starts from the same RNG state.
            if state:
                self._set_rng_state(self._get_rank_state(state).get(_EPOCH_START_RNG_KEY))
            self._epoch_start_rng_state = self._get_rng_state()
        yield
        if state:
            self._restore_counters(state)
            self._skip_batches(lightning_compat.get_epoch_batch_count(self._trainer))
            # Undo what the repeated start hooks did to the weights, callbacks and optimizers.
            lightning_compat.reload_checkpoint(self._trainer, state.pop("lightning"))
            self._finish_restore(state)

    def _restore_counters(self, state: CheckpointState) -> None:
        lightning_compat.set_progress_counters(
            self._trainer, state["counters"], state["logging_step"]
        )

    def _skip_batches(self, batch_count: int) -> None:
        if self._loaders is None:
            lightning_compat.discard_batches(self._trainer, batch_count)
        else:
            self._loaders.skip_batches(batch_count)
            lightning_compat.mark_batches_fetched(self._trainer, batch_count)

    def _finish_restore(self, state: CheckpointState) -> None:
        trainer, rank_state = self._trainer, self._get_rank_state(state)
        set_module_state(trainer.lightning_module, rank_state.get("module"), self._device)
        lightning_compat.restore_logged_metrics(trainer, rank_state.get("logged", {}))
        lightning_compat.get_cached_callback_metrics(trainer).update(state[_CALLBACK_METRICS_KEY])
        self._set_rng_state(rank_state.get(_RNG_KEY))
        self._pending_state = None
        self._on_restored()

    def _get_rank_state(self, state: CheckpointState) -> CheckpointState:
        """Return this rank's state. A rank added since the save gets only the shared part."""
        rank = self._communicator.shard.rank
        rank_states: list[CheckpointState] = state["ranks"]
        if rank < len(rank_states):
            return rank_states[rank]
        return {"module": rank_states[0]["module"] | {"metrics": {}}}

    def _seed_rank(self) -> None:
        """Give each rank but rank 0 a different seed.

        This runs after `setup`, which may split the data randomly and must agree on all ranks.
        """
        if rank := self._communicator.shard.rank:
            seed = derive_seed(self._seed, rank, self._trainer.current_epoch)
            seed_cpu_generators(seed)
            torch.manual_seed(seed)  # also seeds the GPU

    def _get_rng_state(self) -> CheckpointState:
        loader_states = [generator.get_state() for generator in self._find_loader_generators()]
        return {"global": get_rng_state(), "loaders": loader_states}

    def _set_rng_state(self, rng_state: CheckpointState | None) -> None:
        if rng_state:
            set_rng_state(rng_state["global"])
            generators = self._find_loader_generators()
            for generator, state in zip(generators, rng_state["loaders"], strict=False):
                generator.set_state(state)

    def _find_loader_generators(self) -> list[torch.Generator]:
        loaders = CombinedLoader(self._trainer.train_dataloader).flattened
        owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]


class _InMemoryCheckpointIO(TorchCheckpointIO):
    """Keeps the checkpoint at `_IN_MEMORY_PATH` in memory. Other paths are ordinary files."""

    def __init__(self) -> None:
        self.checkpoint: dict[str, Any] = {}

    def pop_checkpoint(self) -> dict[str, Any]:
        checkpoint, self.checkpoint = self.checkpoint, {}
        return checkpoint

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if path == _IN_MEMORY_PATH:
            self.checkpoint = checkpoint
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    @override
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if path == _IN_MEMORY_PATH:
            return self.pop_checkpoint()
        return super().load_checkpoint(path, *args, **kwargs)
