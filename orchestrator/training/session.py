"""Builds the Lightning module, trainer and checkpoint state for a pack's trials, and runs them."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from orchestrator.errors import OrchestratorError
from orchestrator.protocol import (
    EventChannel,
    FileSkippedEvent,
    MessageEvent,
    Pack,
    TrainingJob,
    TrainingStartedEvent,
)
from orchestrator.training.checkpointing.loop_state import LoopState
from orchestrator.training.checkpointing.migrations import migrate_step_state
from orchestrator.training.checkpointing.scheduler import CheckpointScheduler
from orchestrator.training.checkpointing.state import CheckpointState
from orchestrator.training.checkpointing.step_state import StepState
from orchestrator.training.classifier import CallbackClassifier
from orchestrator.training.ddp.communicator import Communicator
from orchestrator.training.loaders import PreparedDataLoaders
from orchestrator.training.plan import ExecutionPlan, SavedPlan, apply_plan, choose_plan
from orchestrator.training.preflight import (
    TrainingComponents,
    build_components,
    count_parameters,
    overrides_hook,
)
from orchestrator.training.reporting import ReportingCallback, build_reporting_callback
from orchestrator.training.step.builder import FastPathReporter, LearnerBuilder
from orchestrator.training.step.module import ChunkLoader, StepClassifier
from orchestrator.training.step.traits import build_seeded_network
from orchestrator.training.trainer import build_trainer
from orchestrator.training.trial_state import TrialState
from orchestrator.training.user_hooks import serialize_prepare_data

_MAX_UNCOLLECTED_PARAMETERS = 2_000_000
_OBJECT_OVERHEAD_PARAMETERS = 1000  # the memory of a network's Python objects, in parameters
# Version 1 checkpoints have no plan. That version always used the best device, and fp32 on a GPU.
_VERSION_1_PLAN = (None, None, False)


class GcThrottle:
    """Frees the networks of earlier fits, which Lightning leaves in reference cycles.

    Python's collector counts objects, not bytes, so it runs too late. A collection takes about
    0.1 s, which is too slow to run for every small trial.
    """

    def __init__(self) -> None:
        self._uncollected_parameters = 0

    def collect_if_needed(self, network_count: int, parameter_count: int) -> None:
        """Collect if earlier fits left enough garbage, then count the networks of the next fit."""
        if self._uncollected_parameters > _MAX_UNCOLLECTED_PARAMETERS:
            gc.collect()
            self._uncollected_parameters = 0
        network_size = parameter_count + _OBJECT_OVERHEAD_PARAMETERS
        self._uncollected_parameters += network_count * network_size


_GC_THROTTLE = GcThrottle()


def train_trials(
    pack: Pack,
    trials: list[TrialState],
    checkpoint: CheckpointState | None,
    channel: EventChannel,
    communicator: Communicator,
) -> None:
    """Train `trials`, which are some or all of `pack`, from `checkpoint` or from the start.

    The global generators must be seeded with the first trial's seed. A trial that ends early is
    reported through `channel` and removed from `trials`.
    """
    job = trials[0].job
    components = build_components(job.spec, job.manifest)
    saved_plan = SavedPlan(*checkpoint.get("plan", _VERSION_1_PLAN)) if checkpoint else None
    plan = choose_plan(job, components, len(pack), saved_plan)
    reporter = build_reporting_callback(components.lightning_package, trials, channel, communicator)
    if checkpoint:
        reporter.progress.load_state_dict(checkpoint.pop("monitor"))
        if checkpoint["has_stopped"]:
            reporter.emit(MessageEvent("Training had already stopped early, so it is not resumed."))
            return
        reporter.emit(MessageEvent(f"Resuming after step {reporter.progress.step_count:,}"))
    _GC_THROTTLE.collect_if_needed(len(trials), count_parameters(components.network))
    communicator.loss_weight = 1 / communicator.shard.world_size
    session = _TrainingSession(trials, components, plan, reporter, channel, communicator)
    loaders = session.build_loaders()  # before `apply_plan` lowers the thread count
    with apply_plan(plan):
        if plan.uses_builtin_step:
            assert loaders is not None
            session.train_with_builtin_step(pack, loaders, checkpoint)
        else:
            session.train_with_lightning_step(loaders, checkpoint)
    if not all(trial.has_best_weights or trial.result for trial in trials):
        raise OrchestratorError(
            "Training ended with no result. Check that the data loaders yield batches."
        )


@dataclass
class _TrainingSession:
    trials: list[TrialState]
    components: TrainingComponents  # of the first trial
    plan: ExecutionPlan
    reporter: ReportingCallback
    channel: EventChannel
    communicator: Communicator

    def build_loaders(self) -> PreparedDataLoaders | None:
        """Return None if the user's code supplies the data loaders."""
        job, trials, channel = self.trials[0].job, self.trials, self.channel
        if job.data is None:
            return None
        loaders = PreparedDataLoaders(
            job.spec,
            job.data,
            self.components.network,
            self.plan.device,
            lambda file: channel({trial.job.number: FileSkippedEvent(file) for trial in trials}),
            self.communicator,
        )
        self.reporter.batches_per_epoch = loaders.batch_plan.batches_per_epoch
        return loaders

    def train_with_builtin_step(
        self, pack: Pack, loaders: PreparedDataLoaders, checkpoint: CheckpointState | None
    ) -> None:
        """Train plain networks with `StepClassifier`, in many steps per Lightning batch."""
        components, plan, communicator = self.components, self.plan, self.communicator
        first_job, *other_jobs = jobs = [trial.job for trial in self.trials]
        networks = {first_job.number: components.network}
        for job in other_jobs:
            networks[job.number] = build_seeded_network(job.spec, loaders.manifest)
        builder = self._create_learner_builder(loaders)
        state = StepState(self.trials, networks, communicator, plan.device)
        if checkpoint:
            is_same_device = checkpoint.get("plan", ("cpu",))[0] == plan.device.type
            if "plan" not in checkpoint:
                checkpoint = migrate_step_state(checkpoint, pack, networks)
            builder.previously_stacked = checkpoint["stacked"] if is_same_device else None
            state.load_state_dict(checkpoint)
        groups, learners = zip(*builder.build_learners(jobs, networks), strict=True)
        rows = {job.number: row for row, job in enumerate(job for group in groups for job in group)}
        self.trials.sort(key=lambda trial: rows[trial.job.number])
        # This determines the validation batch size, which must not change in an exact resume.
        saved_activation_count = checkpoint and checkpoint.get("activation_count")
        activation_count = saved_activation_count or self._count_activations(groups)
        fast_paths = builder.fast_paths
        self._report_start(networks, fast_paths.get_step_name)
        fast_paths.report_change()
        module = StepClassifier(
            list(learners), loaders, plan, communicator, components.macs_per_batch, fast_paths
        )
        with closing(module):
            state.attach(module)
            completed_count = self.reporter.progress.validation_count
            if completed_count >= first_job.spec.train.validation_count:
                return
            trainer = build_trainer(
                first_job, components, plan, self.reporter, communicator, None, completed_count
            )
            self._schedule_checkpoints(
                trainer, lambda _: state.state_dict() | {"activation_count": activation_count}
            )
            validation_loader = loaders.build_evaluation_loader("val", activation_count)
            trainer.fit(module, ChunkLoader(module), validation_loader)

    def train_with_lightning_step(
        self, loaders: PreparedDataLoaders | None, checkpoint: CheckpointState | None
    ) -> None:
        """Train the user's LightningModule, or a plain network that has callbacks."""
        job, components, reporter = self.trials[0].job, self.components, self.reporter
        module = components.network
        self._report_start({job.number: module}, lambda _: "lightning")
        if components.lightning_package:
            serialize_prepare_data(components)
        elif loaders:
            builder = self._create_learner_builder(loaders)
            network = builder.build_single_network(job, module)
            builder.fast_paths.set_paths({job.number: ["lightning"]})
            builder.fast_paths.report_change()
            module = CallbackClassifier(network, job.spec, loaders, self.plan, self.communicator)
        trainer = build_trainer(
            job, components, self.plan, reporter, self.communicator, reporter.emit_logged_metrics
        )
        data_arguments: dict[str, Any] = {"datamodule": components.datamodule}
        if loaders:
            get_epoch = partial(getattr, trainer, "current_epoch")
            data_arguments = {"train_dataloaders": loaders.build_train_loader(get_epoch)}
            if overrides_hook(module, "validation_step"):
                data_arguments["val_dataloaders"] = loaders.build_evaluation_loader(
                    "val", components.activation_count
                )
        state = LoopState(
            trainer, loaders, self.communicator, job.spec.seed, reporter.progress.restore_log_count
        )
        state.install()
        if checkpoint:
            state.load_state_dict(checkpoint)
        self._schedule_checkpoints(trainer, state.state_dict)
        with self.plan.allow_tf32():
            trainer.fit(module, ckpt_path=state.ckpt_path, **data_arguments)

    def _schedule_checkpoints(
        self, trainer: Any, get_state: Callable[[bool], CheckpointState]
    ) -> None:
        def get_state_with_plan(is_mid_epoch: bool) -> CheckpointState:
            return get_state(is_mid_epoch) | {"plan": tuple(self.plan.to_saved())}

        CheckpointScheduler(
            self.trials[0].job, trainer, self.reporter, get_state_with_plan, self.communicator
        ).install()

    def _count_activations(self, groups: Sequence[Sequence[TrainingJob]]) -> int:
        """Return the layer outputs per sample in the largest stack or single network."""
        if len(groups) == 1:
            return self.components.activation_count * len(groups[0])
        return max(
            build_components(group[0].spec, group[0].manifest).activation_count * len(group)
            for group in groups
        )

    def _create_learner_builder(self, loaders: PreparedDataLoaders) -> LearnerBuilder:
        batch_plan = loaders.batch_plan
        shard_size = len(batch_plan.get_rank_range(batch_plan.batch_size))
        batch_size = max(2 if batch_plan.avoid_single_sample else 1, shard_size)
        fast_paths = FastPathReporter(self.channel)
        return LearnerBuilder(
            loaders.manifest, self.plan, self.communicator, fast_paths, batch_size
        )

    def _report_start(
        self, networks: Mapping[int, nn.Module], get_step_name: Callable[[int], str]
    ) -> None:
        self.channel(
            {
                number: TrainingStartedEvent(
                    device=self.plan.device.type,
                    precision=self.plan.precision,
                    threads=self.plan.threads,
                    parameters=count_parameters(network),
                    pack=len(networks),
                    workers=self.communicator.shard.world_size,
                    step=get_step_name(number),
                )
                for number, network in networks.items()
            }
        )
