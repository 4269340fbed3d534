"""The stages of a sweep. Stage 0 is the search, and each set of replicates is a later stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.resolution import SweepConfig
from orchestrator.driver.checkpoints import CheckpointManager
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import InputCache
from orchestrator.driver.results import SweepResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.signals import StopRequest
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.protocol import JobResult
from orchestrator.spec.space import SearchPlan
from orchestrator.sweeps.controller import SweepController
from orchestrator.sweeps.packing import PackPlanner
from orchestrator.sweeps.state import SweepState
from orchestrator.sweeps.trials import TrialJobFactory, TrialRegistry
from orchestrator.tracking.records import StateRecord, TrialSummary
from orchestrator.tracking.tracker import Tracker


class SweepStage:
    """The `Workload` that replays `records`, and then trains the remaining trials of `search`."""

    is_complete = False  # only the whole sweep is marked as complete

    def __init__(
        self,
        controller: SweepController,
        records: Sequence[StateRecord],
        result: SweepResult,
        search: SearchPlan,
        allocation: ResourceAllocation,
        listener: RunListener,
    ) -> None:
        self.controller = controller
        self._records, self._result, self._search = records, result, search
        self._allocation, self._listener = allocation, listener

    def start(self) -> SweepController:
        self.controller.restore(self._records)
        self._listener.on_sweep_start(self._result, self._search, self._allocation)
        return self.controller

    def restore_as_ended(self, incomplete_trials: Sequence[TrialSummary]) -> None:
        """Restore the stage without training, with the results of its `incomplete_trials`."""
        self.controller.restore(self._records)
        for summary in incomplete_trials:
            self.controller.state.trials.restore_result(summary, is_completed=False)

    def finish(self) -> JobResult:
        self._listener.on_sweep_end()
        return JobResult("interrupted" if self.controller.is_stopping else "finished")

    def abort(self, result: JobResult) -> None:
        self.controller.state.trials.abort_running_trials(result)


@dataclass(frozen=True, kw_only=True)
class StageFactory:
    """Builds the components of each stage from the collaborators that all stages share."""

    tracker: Tracker
    inputs: InputCache
    checkpoints: CheckpointManager
    allocation: ResourceAllocation
    stop: StopRequest
    listener: RunListener
    records: Sequence[StateRecord]  # from `load_sweep_records`
    ignored_prefixes: tuple[str, ...]  # from `run_preflight`

    def create_stage(
        self, index: int, config: SweepConfig, parent: RunLogger[SweepResult]
    ) -> SweepStage:
        """Return stage `index`, which trains the trials of `config` as nested runs of `parent`."""
        spec, search = config.base_spec, config.search
        trials = TrialRegistry(parent, index, self.ignored_prefixes, self.listener)
        controller = SweepController(
            SweepState(config, index, trials, self.tracker.append_state_record),
            TrialJobFactory(config, self.inputs),
            PackPlanner(search, spec, self.allocation, self.listener),
            self.checkpoints,
            self.stop,
            self.listener,
            self.tracker.raise_write_error,
            max_minutes=spec.sweep.max_minutes,
            uses_gpu=self.allocation.gpus > 0,
        )
        return SweepStage(
            controller, self.records, parent.result, search, self.allocation, self.listener
        )
