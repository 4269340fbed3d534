"""Lightning's DDP strategy, adapted to a process group that is already initialized.

A user's LightningModule validates on the whole validation set on every rank, because only the
module knows how its metrics would have to be reduced.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast, override

import pytorch_lightning as pl
import torch
from torchmetrics import Metric

from orchestrator.models.build import has_batch_norm
from orchestrator.training import lightning_compat
from orchestrator.training.checkpointing.state import get_rng_state, set_rng_state
from orchestrator.training.classifier import Classifier
from orchestrator.training.ddp.communicator import DistributedCommunicator
from orchestrator.training.ddp.samplers import ShardedBatchSampler, disable_sharding, shard_batches
from orchestrator.training.ddp.wrapper import DEFAULT_DDP_OPTIONS
from orchestrator.training.torch_compat import remove_autograd_hooks

# The classes below are mixins. Their bases come from the Lightning package that the user imports.
if TYPE_CHECKING:
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment
    from pytorch_lightning import Callback
    from pytorch_lightning.strategies import DDPStrategy
else:
    Callback = DDPStrategy = LightningEnvironment = object


def build_ddp_strategy(
    lightning: ModuleType, communicator: DistributedCommunicator, device: torch.device
) -> tuple[Any, Any]:
    """Return a strategy of the `lightning` package, and the callback that it needs."""

    def mix(mixin: type, base: type) -> Any:
        return type(base.__name__, (mixin, base), {})

    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
    environment_class = mix(_RankEnvironment, environments.LightningEnvironment)
    strategy_class = mix(_RankStrategy, lightning.strategies.DDPStrategy)
    strategy = strategy_class(communicator, device, environment_class(communicator))
    return strategy, mix(_DDPSyncCallback, lightning.Callback)(communicator, strategy)


class _RankEnvironment(LightningEnvironment):
    """Takes the ranks from the communicator, and stops Lightning from launching processes."""

    creates_processes_externally = True

    def __init__(self, communicator: DistributedCommunicator) -> None:
        super().__init__()
        self._communicator = communicator

    @override
    def world_size(self) -> int:
        return self._communicator.shard.world_size

    @override
    def global_rank(self) -> int:
        return self._communicator.shard.rank

    @override
    def local_rank(self) -> int:
        return self._communicator.local_rank

    @override
    def node_rank(self) -> int:
        return self._communicator.node_rank


class _RankStrategy(DDPStrategy):
    """Shards training batches, and disables collectives during validation."""

    def __init__(
        self, communicator: DistributedCommunicator, device: torch.device, environment: Any
    ) -> None:
        self._communicator, self._rank_device = communicator, device
        self.batch_sampler: ShardedBatchSampler | None = None  # of the first sharded loader
        super().__init__(cluster_environment=environment, **DEFAULT_DDP_OPTIONS)

    @property
    @override
    def root_device(self) -> torch.device:
        return self._rank_device

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _is_validating(self) -> bool:
        return self._module.trainer.validating or self._module.trainer.sanity_checking

    @override
    def setup_distributed(self) -> None:
        """Set the ranks. Skip Lightning's reseeding, which would change the data order."""
        self.set_world_ranks()

    @override
    def configure_ddp(self) -> None:
        self._parameters = list(self._module.parameters())
        self._requires_grad = [parameter.requires_grad for parameter in self._parameters]
        self.model = self._module  # discards the previous DDP wrapper, if there is one
        super().configure_ddp()

    def rewrap_if_frozen_parameters_changed(self) -> None:
        """Rebuild the DDP wrapper, which reduces only gradients required at its construction."""
        if self._requires_grad != [parameter.requires_grad for parameter in self._parameters]:
            remove_autograd_hooks(cast(Any, self.model))
            self.configure_ddp()

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self._is_validating:
            disable_sharding(dataloader)
        else:
            min_shard_size = 2 if has_batch_norm(self._module) else 1
            batch_sampler = shard_batches(dataloader, self._communicator, min_shard_size)
            self.batch_sampler = self.batch_sampler or batch_sampler
        return dataloader

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Bypass the DDP wrapper, which would wait for ranks that have fewer batches."""
        with self.precision_plugin.val_step_context():
            return self._module.validation_step(*args, **kwargs)

    @override
    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._is_validating else super().reduce(tensor, *args, **kwargs)

    @override
    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return tensor[None] if self._is_validating else super().all_gather(tensor, *args, **kwargs)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._communicator.all_gather_object(bool(decision))
        return min(decisions) if all else max(decisions)


class _DDPSyncCallback(Callback):
    """Keeps the gradients, validation and logged metrics equal to those of a single rank."""

    def __init__(self, communicator: DistributedCommunicator, strategy: _RankStrategy) -> None:
        self._communicator, self._strategy = communicator, strategy

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._strategy.rewrap_if_frozen_parameters_changed()
        if batch_sampler := self._strategy.batch_sampler:
            loss_weights = batch_sampler.loss_weights
            self._communicator.loss_weight = loss_weights[batch_idx % len(loss_weights)]

    @override
    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        """Weight the gradient by shard size, because DDP takes the unweighted mean over ranks."""
        scale = self._communicator.loss_weight * self._communicator.shard.world_size
        if scale != 1 and not isinstance(pl_module, Classifier):
            loss.register_hook(lambda gradient: gradient * scale)

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Give every rank the buffers and RNG state of rank 0, and stop metrics from syncing."""
        if isinstance(pl_module, Classifier):
            return
        self._communicator.broadcast_buffers(pl_module)
        self._local_rng_state = get_rng_state()
        set_rng_state(self._communicator.broadcast_object(self._local_rng_state))
        self._synced_metrics = [
            submodule
            for submodule in pl_module.modules()
            if isinstance(submodule, Metric) and lightning_compat.is_metric_synced(submodule)
        ]
        for metric in self._synced_metrics:
            lightning_compat.set_metric_synced(metric, False)

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(pl_module, Classifier):
            return
        if self._communicator.shard.rank:
            set_rng_state(self._local_rng_state)
        for metric in self._synced_metrics:
            lightning_compat.set_metric_synced(metric, True)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        local_states = lightning_compat.get_logged_metrics(trainer)
        states_by_rank = self._communicator.all_gather_object(local_states)
        lightning_compat.reduce_logged_metrics(trainer, states_by_rank)
