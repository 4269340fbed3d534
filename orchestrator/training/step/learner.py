"""The forward pass, backward pass and weight update of one network or one stack."""

from collections.abc import Sequence

import numpy as np
import torch

from orchestrator.spec.run import RunSpec
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.loss import ClassificationLoss
from orchestrator.training.optimizers import compute_lr_factor
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.step.feed import BatchBlock
from orchestrator.training.step.networks import NetworkGroup
from orchestrator.training.step.optimizer import DeviceOptimizer


class Learner:
    """Trains a `NetworkGroup`. An epoch's learning rates and metrics stay on the device."""

    def __init__(
        self,
        networks: NetworkGroup,
        specs: Sequence[RunSpec],
        loss: ClassificationLoss,
        plan: ExecutionPlan,
        communicator: Communicator,
    ) -> None:
        self.networks, self.specs = networks, list(specs)
        self._loss, self._plan, self._communicator = loss, plan, communicator
        train, optim_specs = specs[0].train, [spec.optim for spec in specs]
        self._accumulate = train.accumulate
        self.optimizer = DeviceOptimizer(
            networks, optim_specs, train.clip_norm, plan.precision == "16", plan.device
        )

    def allocate_tables(self, batches_per_epoch: int, seeds: list[int]) -> None:
        """Allocate the tables for the current members. `seeds` are those of the feed's blocks."""
        device, shape = self._plan.device, (batches_per_epoch, *self.networks.member_shape)
        self._learning_rates = torch.zeros(shape, dtype=self.optimizer.lr_dtype, device=device)
        # The loss and the number of correct predictions, for each batch and member.
        self.metrics = torch.zeros(batches_per_epoch, 2, len(self.specs), device=device)
        indices = [seeds.index(spec.seed) for spec in self.specs]
        self._seed_index = indices[0] if len(set(indices)) == 1 else None
        self._seed_indices = torch.tensor(indices, device=device)

    def load_epoch(self, steps: Sequence[int], step_count: int) -> None:
        """Upload the learning rates. `steps` has the optimizer step of each batch of the epoch."""
        table = self._learning_rates
        values = torch.from_numpy(self.compute_learning_rates(steps, step_count))
        table.copy_(values.to(table.dtype).view(table.shape))

    def compute_learning_rates(self, steps: Sequence[int], step_count: int) -> np.ndarray:
        """Return a row for each of `steps`, with a column for each member."""
        schedule = self.specs[0].optim
        factors = np.ones(len(steps))
        if schedule.is_scheduled:
            factors[:] = [compute_lr_factor(schedule, step_count, step) for step in steps]
        return np.outer(factors, [spec.optim.lr for spec in self.specs])

    def train_block(
        self, block: BatchBlock, positions: torch.Tensor, updates: Sequence[bool]
    ) -> None:
        """Train on each batch of `block`. `updates` marks those that end an optimizer step."""
        is_shared, world_size = self._seed_index is not None, self._communicator.shard.world_size
        features, labels = self._select_seeds(block.features), self._select_seeds(block.labels)
        keys: Sequence[torch.Tensor | None] = [None] * len(updates)
        if block.dropout_keys is not None and self.networks.has_dropout:
            keys = self._select_seeds(block.dropout_keys).unbind()
        learning_rates = self._learning_rates.index_select(0, positions)
        all_losses, all_logits = [], []
        # Undo DDP's unweighted mean over ranks, which is wrong for uneven shards.
        weight = world_size / self._accumulate
        for batch, targets, batch_keys, lr, is_update in zip(
            features, labels, keys, learning_rates, updates, strict=True
        ):
            with self.networks.defer_gradient_sync(not is_update):
                with self._plan.autocast():
                    logits = self.networks(batch, batch_keys, is_shared)
                losses = self._loss.compute(logits, targets)
                if world_size > 1:
                    losses = losses * self._communicator.loss_weight
                weighted_losses = losses if weight == 1 else losses * weight
                scaled_losses = self.optimizer.scale_losses(weighted_losses)
                (scaled_losses.sum() if scaled_losses.ndim else scaled_losses).backward()
            if is_update:
                self.update_weights(lr)
            all_losses.append(losses.detach())
            all_logits.append(logits.detach())
        if is_shared and self.networks.member_shape:
            labels = labels[:, None]
        correct_counts = self._loss.count_correct(torch.stack(all_logits), labels)
        rows = torch.stack([torch.stack(all_losses), correct_counts.float()], 1)
        self.metrics.index_copy_(0, positions, rows.view(len(rows), 2, -1))

    def skip_batch(self, position: int, is_update: bool) -> None:
        """Skip an empty batch, but apply the accumulated gradients if it ends an optimizer step."""
        if is_update and self._accumulate > 1:
            self.update_weights(self._learning_rates[position])

    def update_weights(self, lr: torch.Tensor) -> None:
        self.optimizer.step(lr)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for block in self.networks.blocks:
            if self._accumulate == 1:
                block.tensor.grad = None
            elif block.tensor.grad is not None:  # several graphs accumulate at its address
                block.tensor.grad.zero_()

    def get_state_tensors(self) -> list[torch.Tensor]:
        """Return every tensor that `train_block` changes."""
        weights = [block.tensor for block in self.networks.blocks]
        gradients = [tensor.grad for tensor in weights if tensor.grad is not None]
        return [
            *(tensor.detach() for tensor in weights),
            *(gradients if self._accumulate > 1 else ()),
            *self.networks.get_buffers(),
            *self.optimizer.get_state_tensors(),
            self.metrics,
        ]

    def select_members(self, rows: list[int]) -> None:
        """Keep only the members at `rows`. Call `allocate_tables` afterwards."""
        self.specs = [self.specs[row] for row in rows]
        self.networks.select_members(rows)
        self.optimizer.select_members(rows)

    def _select_seeds(self, by_seed: torch.Tensor) -> torch.Tensor:
        if self._seed_index is None:
            return by_seed.index_select(1, self._seed_indices)
        return by_seed[:, self._seed_index]
