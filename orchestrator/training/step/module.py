"""The LightningModule that runs the built-in step.

Lightning's loop takes longer than the step of a small network, so each Lightning batch is a chunk
of many optimizer steps.
"""

from collections.abc import Iterator

import torch
from torch import nn

from orchestrator.data.batches import VALUES_PER_BLOCK
from orchestrator.training.classifier import Classifier
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.loaders import PreparedDataLoaders
from orchestrator.training.plan import ExecutionPlan
from orchestrator.training.step.builder import FastPathReporter
from orchestrator.training.step.capture import CudaGraphRecorder, ReplayRunner
from orchestrator.training.step.feed import BatchFeed, DeviceFeed, HostFeed
from orchestrator.training.step.learner import Learner
from orchestrator.training.step.step import StepTimeline, TrainingStep
from orchestrator.training.trial_state import WeightSnapshot

# A chunk is the batches between two opportunities to report, write a checkpoint or stop.
MAX_CHUNK_LENGTH = 128
_MACS_PER_CHUNK, _GPU_CHUNK_FACTOR = 4 * 10**9, 4
_GPU_MACS_PER_CHUNK = 4 * 10**11
# A block is the batches that share one gather and one metric update. On a GPU it is one graph.
_MAX_BLOCK_LENGTH, _MAX_GPU_BLOCK_LENGTH = 64, 16
_GPU_MACS_PER_BLOCK, _GPU_VALUES_PER_BLOCK = 10**10, 2**25


class StepClassifier(Classifier):
    """Runs `TrainingStep` in Lightning's loop. A Lightning epoch is one validation interval."""

    def __init__(
        self,
        learners: list[Learner],
        loaders: PreparedDataLoaders,
        plan: ExecutionPlan,
        communicator: Communicator,
        macs_per_batch: int,
        fast_paths: FastPathReporter,
    ) -> None:
        """Size the chunks and blocks by `macs_per_batch`, of one member's forward pass."""
        member_count = sum(len(learner.specs) for learner in learners)
        super().__init__(loaders.manifest.classes, member_count, communicator)
        self.automatic_optimization = False
        self.learners, self.plan = learners, plan
        train_spec = learners[0].specs[0].train
        self.timeline = StepTimeline(train_spec, loaders.batch_plan.batches_per_epoch)
        self._loaders, self._macs_per_batch, self._fast_paths = loaders, macs_per_batch, fast_paths
        self._previous_chunk: tuple[torch.cuda.Event, torch.Tensor] | None = None
        self._has_finite_member = True
        self._build_step()

    @property
    def step_count(self) -> int:
        return self.timeline.count_steps(self.train_metrics.total_batch_count)

    def iter_chunks(self) -> Iterator[range]:
        """Yield ranges of batch indices, from the current batch to the next validation."""
        first, period = self.train_metrics.total_batch_count, self.timeline.period_length
        stop = min((first // period + 1) * period, self.timeline.batch_count)
        for start in range(first, stop, self._chunk_length):
            yield range(start, min(start + self._chunk_length, stop))

    def training_step(self, chunk: range) -> None:
        with self.plan.allow_tf32():
            # A rank's dummy batch does not count in the metrics.
            self.step.run(chunk, lambda size: size * bool(self.communicator.loss_weight))
        if self.plan.device.type == "cuda":
            self._wait_for_previous_chunk()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits = [learner.networks(features) for learner in self.learners]
        if len(logits) == 1:
            return logits[0]
        return torch.cat([rows.reshape(-1, *rows.shape[-2:]) for rows in logits])

    def configure_optimizers(self) -> None:
        """Return no optimizer, because each learner has one."""

    def on_validation_model_zero_grad(self) -> None:
        """Keep the gradient tensors, because the graphs hold their addresses."""

    def flush_train_metrics(self) -> None:
        self.step.flush_metrics()

    def has_only_nonfinite_losses(self) -> bool:
        if self.plan.device.type == "cuda" and self.communicator.shard.world_size == 1:
            return not self._has_finite_member
        self.flush_train_metrics()
        return super().has_only_nonfinite_losses()

    def get_learning_rates(self) -> list[float]:
        position = [self.step_count], self.timeline.step_count
        rates = (learner.compute_learning_rates(*position)[0] for learner in self.learners)
        return [rate for member_rates in rates for rate in member_rates.tolist()]

    def snapshot_weights(self, row: int) -> WeightSnapshot:
        learner, index = self.member_rows[row]
        return learner.networks.snapshot_weights(index)

    def select_members(self, rows: list[int]) -> None:
        rows_by_learner: dict[Learner, list[int]] = {}
        for learner, index in (self.member_rows[row] for row in rows):
            rows_by_learner.setdefault(learner, []).append(index)
        self.step.close()
        for learner, indices in rows_by_learner.items():
            learner.select_members(indices)
        self.learners = list(rows_by_learner)
        self.train_metrics.select_members(rows)
        self._build_step()

    def close(self) -> None:
        """Free the graphs and weights now, because Lightning keeps the module in a cycle."""
        self.step.close()
        del self.step, self.learners, self.member_rows, self.networks, self._loaders

    def _build_step(self) -> None:
        learners, device, batch_plan = self.learners, self.plan.device, self._loaders.batch_plan
        self.member_rows = [
            (learner, row) for learner in learners for row in range(len(learner.specs))
        ]
        # Lightning restores their modes after validation by name, so a name must not change.
        self.networks = nn.ModuleDict(
            {str(id(learner)): learner.networks.module for learner in learners}
        )
        seeds = sorted({spec.seed for learner in learners for spec in learner.specs})
        for learner in learners:
            learner.allocate_tables(batch_plan.batches_per_epoch, seeds)
        feed, block_length = self._build_feed(seeds)
        self._chunk_length = self._choose_chunk_length(block_length)
        block_length = min(block_length, self._chunk_length)
        self.step = TrainingStep(
            learners, feed, self.timeline, self.train_metrics, block_length, device
        )
        if self.plan.cuda_graphs and self._fast_paths.can_capture:
            self.step.runner = ReplayRunner(
                CudaGraphRecorder(device),
                self.step,
                self.plan.deterministic,
                self._fast_paths.report_capture,
            )

    def _build_feed(self, seeds: list[int]) -> tuple[BatchFeed, int]:
        """Return the feed and the maximum number of batches in a block."""
        loaders, batch_plan = self._loaders, self._loaders.batch_plan
        has_dropout = any(learner.networks.has_dropout for learner in self.learners)
        if (source := loaders.get_resident_samples()) is None:
            return HostFeed(loaders.iter_batches, batch_plan, seeds, has_dropout), 1
        feed = DeviceFeed(source, batch_plan, seeds, len(self.classes), has_dropout)
        if self.timeline.train.accumulate > 1 and self.plan.cuda_graphs:
            return feed, 1  # each pattern of updates in a block would need a graph
        member_count = len(self.member_rows)
        input_size = source.features[0].numel() * (member_count if len(seeds) > 1 else 1)
        output_size = len(self.classes) * member_count
        value_count = batch_plan.batch_size * max(input_size, output_size // 16)
        limits = [_MAX_BLOCK_LENGTH, VALUES_PER_BLOCK // value_count]
        if self.plan.device.type == "cuda":
            limits = [
                _MAX_GPU_BLOCK_LENGTH // len(self.learners),
                _GPU_VALUES_PER_BLOCK // value_count,
                _GPU_MACS_PER_BLOCK // (self._macs_per_batch * member_count),
            ]
        full_batch_count = batch_plan.sample_count // batch_plan.batch_size
        return feed, max(1, min(*limits, full_batch_count, self.timeline.period_length))

    def _choose_chunk_length(self, block_length: int) -> int:
        pack_macs = self._macs_per_batch * len(self.member_rows)
        length = min(_MACS_PER_CHUNK // pack_macs, MAX_CHUNK_LENGTH)
        if self.plan.device.type == "cuda":
            length = min(_GPU_MACS_PER_CHUNK // pack_macs, MAX_CHUNK_LENGTH * _GPU_CHUNK_FACTOR)
        # End on an optimizer step, because a checkpoint holds no gradients.
        if (accumulate := self.timeline.train.accumulate) > 1:
            return max(1, length // accumulate) * accumulate
        return max(1, length // block_length * block_length or length)

    def _wait_for_previous_chunk(self) -> None:
        """Keep the host at most one chunk ahead of the device, which always has queued work."""
        previous, event = self._previous_chunk, torch.cuda.Event()
        self._previous_chunk = event, self.step.has_finite_member().to("cpu", non_blocking=True)
        event.record()
        if previous:
            previous[0].synchronize()
            self._has_finite_member = bool(previous[1])


class ChunkLoader:
    """Lightning's train loader. It has no length, because a run can resume within an epoch."""

    def __init__(self, module: StepClassifier) -> None:
        self._module = module

    def __iter__(self) -> Iterator[range]:
        return self._module.iter_chunks()
