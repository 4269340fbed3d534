"""The Lightning modules around any network that returns one logit per class."""

from functools import partial
from typing import Any, override

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler

from orchestrator.data.batches import Batch
from orchestrator.inference.scoring import EvaluationAccumulator
from orchestrator.spec.run import RunSpec
from orchestrator.training.ddp.communicator import Communicator, DistributedCommunicator
from orchestrator.training.loaders import PreparedDataLoaders
from orchestrator.training.loss import ClassificationLoss, TrainMetricAccumulator
from orchestrator.training.optimizers import build_optimizer, compute_lr_factor
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.step.feed import get_dropout_keys
from orchestrator.training.step.networks import SingleNetwork
from orchestrator.training.step.step import StepTimeline
from orchestrator.training.trial_state import WeightSnapshot

_BATCHES_PER_FLUSH = 64


class Classifier(pl.LightningModule):
    """The base class, which implements validation. Subclasses implement the training step.

    It accumulates its own metrics, because `self.log` costs more than a small network's whole step.
    The metrics have one row per network; only a pack has more than one.
    """

    def __init__(
        self, classes: tuple[str, ...], member_count: int, communicator: Communicator
    ) -> None:
        super().__init__()
        self.classes, self.communicator = classes, communicator
        self.train_metrics = TrainMetricAccumulator(communicator, member_count)
        self.validation_metrics = EvaluationAccumulator(classes)

    @property
    def step_count(self) -> int:
        """The number of optimizer steps taken."""
        raise NotImplementedError

    def flush_train_metrics(self) -> None:
        """Add the pending batches to `train_metrics`. This synchronizes with the device."""
        raise NotImplementedError

    def get_learning_rates(self) -> list[float]:
        raise NotImplementedError

    def snapshot_weights(self, row: int) -> WeightSnapshot:
        raise NotImplementedError

    def select_members(self, rows: list[int]) -> None:
        """Continue with only the networks at `rows`."""

    def has_only_nonfinite_losses(self) -> bool:
        return self.train_metrics.has_only_nonfinite_losses

    @override
    def on_validation_start(self) -> None:
        if isinstance(self.communicator, DistributedCommunicator):
            self.communicator.broadcast_buffers(self)
        self.validation_metrics = EvaluationAccumulator(self.classes)

    @override
    def validation_step(self, batch: Batch) -> None:
        features, labels = batch
        if not len(labels):
            return
        # Validate in full precision, so that the saved model reproduces the metrics.
        with torch.autocast(self.device.type, enabled=False):
            self.validation_metrics.add_batch(self.forward(features), labels)

    @override
    def on_validation_epoch_end(self) -> None:
        if isinstance(self.communicator, DistributedCommunicator):
            # Move the metrics to the CPU first, because other ranks may not see this GPU.
            local = EvaluationAccumulator.merge_on_cpu([self.validation_metrics])
            gathered = self.communicator.all_gather_object(local)
            self.validation_metrics = EvaluationAccumulator.merge_on_cpu(gathered)

    @override
    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch  # the loaders create batches on the device


class CallbackClassifier(Classifier):
    """A classifier that Lightning steps, because callbacks need its hooks and a torch optimizer."""

    def __init__(
        self,
        single_network: SingleNetwork,
        spec: RunSpec,
        loaders: PreparedDataLoaders,
        plan: ExecutionPlan,
        communicator: Communicator,
    ) -> None:
        super().__init__(loaders.manifest.classes, 1, communicator)
        # Checkpoints store the weights under the prefixes "network." and "loss.".
        self.network = single_network.module
        self.loss = ClassificationLoss(spec.train, loaders.manifest)
        self.spec, self.plan = spec, plan
        self._single_network, self._batch_plan = single_network, loaders.batch_plan
        # The loss, correct count and size of each batch since the last flush.
        self._pending_batches: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    @property
    @override
    def step_count(self) -> int:
        return self.trainer.global_step

    @override
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.network(features)
        return logits

    @override
    def training_step(self, batch: Batch) -> torch.Tensor:
        (features, labels), dropout_keys = batch, None
        if self._single_network.has_dropout:
            batch_index = self.train_metrics.total_batch_count
            dropout_keys = get_dropout_keys(
                self._batch_plan, batch_index, len(labels), features.device
            )
        logits = self._single_network(features, dropout_keys)
        # Weight by shard size, because DDP takes the unweighted mean over ranks.
        loss_weight = self.communicator.loss_weight
        loss = self.loss.compute(logits, labels) * loss_weight
        correct_count = self.loss.count_correct(logits.detach(), labels)
        batch_size = len(labels) if loss_weight else 0  # a rank's dummy batch has weight 0
        self._pending_batches.append((loss.detach(), correct_count, batch_size))
        self.train_metrics.total_batch_count += 1
        if len(self._pending_batches) == _BATCHES_PER_FLUSH:
            self.flush_train_metrics()
        return loss * self.communicator.shard.world_size

    @override
    def flush_train_metrics(self) -> None:
        if self._pending_batches:
            *metrics, sizes = zip(*self._pending_batches, strict=True)
            self._pending_batches.clear()
            losses, correct = (torch.stack(m)[:, None].cpu().double().numpy() for m in metrics)
            self.train_metrics.add_batches(losses, correct, np.array(sizes))

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.flush_train_metrics()
        checkpoint["totals"] = self.train_metrics.state_dict()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.train_metrics.load_state_dict(checkpoint["totals"])

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optim, train = self.spec.optim, self.spec.train
        # Lightning cannot clip gradients for a fused optimizer in mixed precision.
        can_fuse = train.clip_norm is None or self.plan.precision in ("32", "tf32")
        optimizer = build_optimizer(optim, self.network, can_fuse and self.device.type != "mps")
        if not optim.is_scheduled:
            return optimizer
        step_count = StepTimeline(train, self._batch_plan.batches_per_epoch).step_count
        get_factor = partial(compute_lr_factor, optim, step_count)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_factor)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    @override
    def get_learning_rates(self) -> list[float]:
        return [self.trainer.optimizers[0].param_groups[0]["lr"]]

    @override
    def snapshot_weights(self, row: int) -> WeightSnapshot:
        return self._single_network.snapshot_weights(row)
