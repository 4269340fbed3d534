"""Progress on standard error: live in a terminal or notebook, and plain lines otherwise."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, Self

from rich import filesize, progress
from rich.console import Group, RenderableType
from rich.live import Live

from orchestrator.config.overrides import format_dimension
from orchestrator.console import data_views, run_views
from orchestrator.console.output import create_console, print_line, sanitize_text
from orchestrator.data.manifest import Manifest
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import RunResult, SweepResult, TrialResult
from orchestrator.formatting import pluralize
from orchestrator.inference.results import Evaluation
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.progress import AdvanceProgress, DeduplicatingReporter
from orchestrator.protocol import (
    FileSkippedEvent,
    JobResult,
    MessageEvent,
    ProgressEvent,
    StepChangedEvent,
    TrainingEvent,
    TrainingStartedEvent,
    ValidationEvent,
)
from orchestrator.redaction import redact
from orchestrator.spec.objective import Objective, select_summary_metrics
from orchestrator.spec.space import SearchPlan

_LIVE_LEADERBOARD_ROWS = 10
_MIN_LOGGED_TASK_TOTAL = 100  # Without a live display, smaller tasks print nothing.
_MAX_DIMENSION_LINE_LENGTH = 200


class MessagePrinter(RunListener):
    """A listener that prints messages, but no progress."""

    def __init__(self) -> None:
        self._console = create_console(stderr=True)

    def log_info(self, message: str) -> None:
        print_line(self._console, message)


class ProgressDisplay(MessagePrinter):
    """A listener that prints events, with live progress bars while used as a context manager."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=30),
            progress.TextColumn("{task.fields[amount]}", markup=False),
            progress.TimeElapsedColumn(),
            console=self._console,
        )
        self._run_bar: progress.TaskID | None = None  # For the current run or sweep.
        self._sweep: SweepResult | None = None
        self._fallback_reporter = DeduplicatingReporter(self)
        self._objective = Objective("auto", "auto")
        self._trial_count = self._completed_trial_count = 0
        if self._console.is_jupyter:  # Without ipywidgets, Rich warns at every refresh.
            self._is_live = bool(find_spec("ipywidgets"))
        else:
            self._is_live = self._console.is_interactive
        self._live = Live(
            console=self._console,
            get_renderable=self._render_live_view,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
        )

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Suspend the live display, which would overwrite an interactive prompt."""
        self._live.stop()
        yield
        self.__enter__()

    def print_renderables(self, *renderables: RenderableType) -> None:
        for renderable in renderables:
            if isinstance(renderable, str):
                self.log_info(renderable)
            else:
                self._console.print(renderable)

    def print_summary(self, result: RunResult) -> None:
        self.print_renderables("", *run_views.render_summary(result))
        if result.link and result.link.startswith("http://127.0.0.1"):
            self.log_info("\nRun `orchestrator ui` to serve the MLflow UI at that address.")

    @contextmanager
    def track_task(
        self, label: str, total: int | None = None, unit: Literal["items", "bytes"] = "items"
    ) -> Iterator[AdvanceProgress]:
        format_amount = filesize.decimal if unit == "bytes" else "{:,}".format
        bar = self._progress.add_task(sanitize_text(label), total=total, amount="")
        if total and total >= _MIN_LOGGED_TASK_TOTAL and not self._is_live:
            self.log_info(f"{label} ({format_amount(total)})")
        completed, suffix = 0, f" of {format_amount(total)}" if total else ""

        def advance(amount: int) -> None:
            nonlocal completed
            completed += amount
            self._progress.update(
                bar, completed=completed, amount=format_amount(completed) + suffix
            )

        try:
            yield advance
        finally:
            self._progress.remove_task(bar)

    def on_data_ready(self, manifest: Manifest) -> None:
        summary = data_views.format_data_summary(manifest)
        self.print_renderables(summary, *data_views.format_data_warnings(manifest))

    def on_run_start(self, run: RunResult) -> None:
        self._objective = run.objective

    def on_run_event(self, event: TrainingEvent) -> None:
        match event:
            case TrainingStartedEvent():
                self.log_info(_format_training_setup(event))
                self._remove_run_bar()  # A previous attempt may have been lost.
                self._run_bar = self._progress.add_task("Training", total=1, amount="")
            case ProgressEvent(fraction=fraction) if self._run_bar is not None:
                self._progress.update(self._run_bar, completed=fraction, amount=f"{fraction:.0%}")
            case ValidationEvent():
                self.log_info(f"{event.unit} {event.position}  {self._format_validation(event)}")
            case StepChangedEvent():
                for reason in event.fallbacks:
                    self._fallback_reporter.log_info(reason)
            case MessageEvent():
                self.log_info(event.message)
            case FileSkippedEvent():
                self.log_info(str(event.file))
            case JobResult():
                self._remove_run_bar()
                if event.traceback:
                    self.log_info(redact(event.traceback))
                if event.best:
                    self.log_info(f"Saved the weights of {event.best.unit} {event.best.position}")

    def on_sweep_start(
        self, sweep: SweepResult, search: SearchPlan, allocation: ResourceAllocation
    ) -> None:
        self.on_run_start(sweep)
        for key, dimension in search.space.items():
            line = f"Sweeping {key}={format_dimension(dimension)}"
            self.log_info(line[:_MAX_DIMENSION_LINE_LENGTH])
        self.log_info(_format_sweep_setup(search, allocation))
        completed_count = sum(trial.status != "interrupted" for trial in sweep.trials)
        if completed_count:
            self.log_info(f"{pluralize(completed_count, 'trial')} already completed")
        self._sweep, self._trial_count = sweep, search.trial_count
        self._completed_trial_count = completed_count
        self._run_bar = self._progress.add_task(
            "Trials", total=search.trial_count, completed=completed_count, amount=""
        )

    def on_trial_end(self, trial: TrialResult) -> None:
        self._completed_trial_count += 1
        if self._run_bar is not None:
            amount = f"{self._completed_trial_count} of {self._trial_count}"
            self._progress.update(self._run_bar, advance=1, amount=amount)
        if trial.status == "failed" or not self._is_live:
            label = "rerun" if run_views.is_replicate(trial) else f"trial {trial.number}"
            result = run_views.format_best_metrics(trial, 1) if trial.is_rankable else trial.reason
            self.log_info(f"{label}  {run_views.format_params(trial)}  {trial.status}  {result}")

    def on_sweep_end(self) -> None:
        self._sweep = None
        self._remove_run_bar()

    def on_test_end(self, evaluation: Evaluation) -> None:
        score = run_views.format_score(evaluation.correct, evaluation.total, evaluation.loss)
        self.log_info(f"test {score}")

    def _format_validation(self, validation: ValidationEvent) -> str:
        metrics = validation.metrics
        if validation.score is None:
            names = select_summary_metrics(metrics, self._objective, max_count=4)
            return run_views.format_metrics(metrics, names)
        top5 = f"  top-5 {metrics['val_top5_acc']:.2%}" if "val_top5_acc" in metrics else ""
        return f"val {run_views.format_score(*validation.score, metrics['val_loss'])}{top5}"

    def _remove_run_bar(self) -> None:
        if self._run_bar is not None:
            self._progress.remove_task(self._run_bar)
            self._run_bar = None

    def _render_live_view(self) -> RenderableType:
        """Render the progress bars, below the best and the running trials during a sweep."""
        sweep = self._sweep  # Rich calls this on its own thread, so read shared state only once.
        if sweep is None or not (trials := list(sweep.trials)):
            return self._progress
        best_trials = heapq.nlargest(_LIVE_LEADERBOARD_ROWS, trials, key=TrialResult.get_sort_key)
        best_numbers = {trial.number for trial in best_trials}
        running_trials = [
            trial
            for trial in trials
            if trial.status == "running" and trial.number not in best_numbers
        ]
        rows = best_trials + running_trials[:_LIVE_LEADERBOARD_ROWS]
        return Group("", run_views.render_leaderboard(rows), "", self._progress)


def _format_training_setup(event: TrainingStartedEvent) -> str:
    device = f"{event.workers} workers, each {event.device}" if event.workers > 1 else event.device
    threads = f", {pluralize(event.threads, 'thread')}" if event.device == "cpu" else ""
    precision = f"fp{event.precision}" if event.precision.isdigit() else event.precision
    return f"{event.parameters:,} parameters on {device}{threads}, {precision}"


def _format_sweep_setup(search: SearchPlan, allocation: ResourceAllocation) -> str:
    gpus, threads = allocation.gpus, allocation.threads
    resources = f"{gpus:g} GPU" if gpus else pluralize(threads, "thread")
    if allocation.world_size > 1:
        resources = f"{allocation.world_size} x {resources}"
    method = f"{search.sampler} with asha" if search.uses_pruning else search.sampler
    autoscaling = ", and on more as the cluster scales up" if allocation.autoscale_headroom else ""
    return (
        f"{pluralize(search.trial_count, 'trial')} by {method}, "
        f"on {pluralize(allocation.concurrency, 'worker')} of {resources}{autoscaling}"
    )
