"""The callbacks through which the driver reports the progress of runs and sweeps."""

from orchestrator.data.manifest import Manifest
from orchestrator.driver.results import RunResult, SweepResult, TrialResult
from orchestrator.inference.results import Evaluation
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import TrainingEvent
from orchestrator.spec.space import SearchPlan


class RunListener(ProgressReporter):
    """A listener that shows nothing. `console.display` has the subclass that prints."""

    def on_data_ready(self, manifest: Manifest) -> None: ...

    def on_run_start(self, run: RunResult) -> None: ...

    def on_run_url(self, url: str) -> None:
        """Receive the MLflow UI link of the run or sweep, once it has been exported."""
        self.log_info(url)

    def on_run_event(self, event: TrainingEvent) -> None:
        """Receive `event` from a single run or a test. Trials forward only skipped files."""

    def on_sweep_start(
        self, sweep: SweepResult, search: SearchPlan, allocation: ResourceAllocation
    ) -> None:
        """Receive `sweep`, which the driver keeps updating in place as its trials progress."""

    def on_trial_end(self, trial: TrialResult) -> None: ...

    def on_sweep_end(self) -> None: ...

    def on_test_end(self, evaluation: Evaluation) -> None: ...
