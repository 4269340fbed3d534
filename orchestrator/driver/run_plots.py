"""The plots of one run or trial. Importing this module loads Matplotlib.

The driver plots at the end, from the journal and the saved bundle. The plots are therefore the
same after a resume, and are stored like any other artifact.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.data.inspection import get_sample_origins
from orchestrator.driver.results import RunResult
from orchestrator.driver.scoring import ScoredSplit, score_split
from orchestrator.errors import describe_root_cause
from orchestrator.plots.figures import use_plot_style
from orchestrator.plots.run_plots import plot_confusion_matrix, plot_curves, plot_misclassifications
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import TrainingJob, ValidationEvent
from orchestrator.tracking.history import MetricCurves

PlotFiles = dict[str, bytes]  # PNG data by file name


@contextmanager
def track_plotting(reporter: ProgressReporter) -> Iterator[None]:
    """Apply the plot style, and report an error in the block instead of failing the run."""
    try:
        with reporter.track_task("Plotting"), use_plot_style():
            yield
    except Exception as error:
        reporter.log_info(f"The plots could not be drawn: {describe_root_cause(error)}.")


def create_run_plots(
    job: TrainingJob,
    result: RunResult,
    curves: MetricCurves,
    best: ValidationEvent,
    test_scores: ScoredSplit | None,
) -> PlotFiles:
    """Plot `curves` and, for a classifier, its confusion matrix and misclassified samples.

    Without `test_scores`, the bundle of `result` is scored on the validation split.
    """
    position, unit = (best.position, best.unit) if best.score else (best.step - 1, "step")
    plots = {"curves.png": plot_curves(result.name, curves, result.objective, position, unit)}
    if best.score is None:
        return plots
    assert result.model is not None
    scored = test_scores or score_split(job, result.model, "val", lambda event: None)
    split_name = "test" if scored.split == "test" else "validation"
    plots["confusion.png"] = plot_confusion_matrix(scored.evaluation, split_name)
    if scored.misclassifications:
        indices = [sample.sample_index for sample in scored.misclassifications]
        origins = get_sample_origins(scored.data, scored.split, scored.features, indices)
        # An unreadable streamed file shifts the later indices, which makes the file names wrong.
        are_indices_exact = scored.evaluation.total == len(scored.features)
        file_names = [origin.rpartition("/")[2] if are_indices_exact else "" for origin in origins]
        plots["mistakes.png"] = plot_misclassifications(
            scored.misclassifications, file_names, scored.data.manifest, split_name
        )
    return plots
