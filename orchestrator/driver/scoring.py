"""The evaluation of a run's saved bundle.

The bundle is scored, not the network in memory, so that the metrics describe the file that is used.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.data.manifest import PreparedData
from orchestrator.driver.listener import RunListener
from orchestrator.driver.run_logger import RunLogger
from orchestrator.inference.results import Evaluation
from orchestrator.protocol import (
    EventEmitter,
    FileSkippedEvent,
    TrainingEvent,
    TrainingJob,
    ValidationEvent,
)
from orchestrator.spec.data import DataSpec, Split
from orchestrator.spec.run import RunSpec

if TYPE_CHECKING:
    from orchestrator.data.tiers import SplitFeatures
    from orchestrator.inference.scoring import Misclassification


@dataclass(frozen=True)
class ScoredSplit:
    """The evaluation of a bundle on one split, with the samples that its plots need."""

    data: PreparedData
    split: Split
    features: "SplitFeatures"
    evaluation: Evaluation
    misclassifications: "list[Misclassification]"  # the most confident ones


def score_test_split(
    job: TrainingJob, best: ValidationEvent, run: RunLogger[Any], listener: RunListener
) -> ScoredSplit | None:
    """Test the bundle of `run`, and log the test metrics to `run`.

    Return None if there is no test split, or if the user's LightningModule runs its own test loop.
    """
    bundle_directory = run.result.model

    def emit(event: TrainingEvent) -> None:
        run.log_event(event)
        listener.on_run_event(event)

    if best.score is None:
        from orchestrator.training.fit import run_test_loop

        with listener.track_task("Testing"):
            local_job = replace(job, spec=_adapt_to_local_devices(job.spec))
            run.log_test_metrics(run_test_loop(local_job, bundle_directory, emit))
    elif job.manifest and job.manifest.get_sample_count("test"):
        with listener.track_task("Testing"):
            scored = score_split(job, bundle_directory, "test", emit)
        listener.on_test_end(scored.evaluation)
        run.log_test_metrics(scored.evaluation.to_metrics("test", job.spec.train.top5))
        return scored
    return None


def score_split(
    job: TrainingJob, bundle_directory: Path, split: Split, emit: EventEmitter
) -> ScoredSplit:
    """Score the bundle on `split` of the data of `job`, and `emit` each unreadable file."""
    from orchestrator.data.tiers import open_split
    from orchestrator.inference.model import Model
    from orchestrator.inference.scoring import MisclassificationTracker
    from orchestrator.training.process_state import retain_freed_memory

    assert job.data is not None
    assert isinstance(job.spec.data, DataSpec)
    features, labels = open_split(
        job.data, split, job.spec.data, lambda file: emit(FileSkippedEvent(file))
    )
    model = Model(bundle_directory, _choose_scoring_device(job))
    misclassifications = MisclassificationTracker()
    with retain_freed_memory():
        evaluation = model.score(features, labels, misclassifications)
    return ScoredSplit(job.data, split, features, evaluation, misclassifications.most_confident)


def _choose_scoring_device(job: TrainingJob) -> str:
    """Return "cpu" if `job` is so small that initializing CUDA would take longer, else "auto"."""
    import torch

    from orchestrator.training.cost import estimate_trial_cost

    compute = job.spec.compute
    if compute.may_choose_cpu and torch.cuda.is_available() and not torch.cuda.is_initialized():
        cost = estimate_trial_cost(job)
        return "cpu" if cost and cost.is_faster_on_cpu() else "auto"
    return "cpu" if compute.device == "cpu" else "auto"


def _adapt_to_local_devices(spec: RunSpec) -> RunSpec:
    """Return `spec` with CPU settings if this machine, such as a head node, has no GPU."""
    from orchestrator.inference.device import list_available_devices

    compute = spec.compute
    if list_available_devices() == ["cpu"]:
        precision = "32" if compute.precision in ("16", "tf32") else compute.precision
        compute = compute.model_copy(update={"device": "cpu", "precision": precision})
    return spec.model_copy(update={"compute": compute})
