"""Text views of runs and sweeps."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table

from orchestrator.config.overrides import format_short_value
from orchestrator.console.output import add_row, create_table
from orchestrator.driver.results import RunResult, SeedCheck, SweepResult, TrialResult
from orchestrator.spec.objective import clamp_to_metric_range, format_metric, select_summary_metrics

if TYPE_CHECKING:
    from orchestrator.tracking.mlflow.sync import SyncResult

SHORT_ID_LENGTH = 8
_STATUS_STYLES = {"running": "cyan", "pruned": "dim", "diverged": "yellow", "failed": "red"}


def format_score(correct: int, total: int, loss: float) -> str:
    return f"{correct}/{total} ({correct / total:.2%})  loss {loss:.3f}"


def format_params(trial: TrialResult) -> str:
    return " ".join(f"{key}={format_short_value(value)}" for key, value in trial.params.items())


def format_metrics(metrics: dict[str, float], names: Iterable[str]) -> str:
    return "  ".join(f"{name} {format_metric(name, metrics[name])}" for name in names)


def format_best_metrics(run: RunResult, max_count: int) -> str:
    """Format up to `max_count` metrics of the weights that `run` saved."""
    names = select_summary_metrics(run.metrics, run.objective, max_count=max_count)
    return format_metrics(run.metrics, names)


def is_replicate(trial: TrialResult) -> bool:
    """Return True if `trial` repeats another trial with a new seed."""
    return "trial" in trial.params


def render_leaderboard(trials: Sequence[TrialResult]) -> Table:
    param_keys = list(trials[0].params) if trials else []
    scored = next((trial for trial in trials if trial.metrics), None)
    metric_names = select_summary_metrics(scored.metrics, scored.objective) if scored else []
    table = create_table(
        ">trial",
        *param_keys,
        *(f">{name}" for name in metric_names),
        ">epochs",
        "status",
        "id" if any(trial.run_id for trial in trials) else "",
    )
    for trial in trials:
        add_row(
            table,
            trial.number,
            *(format_short_value(trial.params[key]) for key in param_keys),
            *(format_metric(name, trial.metrics.get(name, math.nan)) for name in metric_names),
            trial.epochs,
            trial.status,
            (trial.run_id or "")[:SHORT_ID_LENGTH],
            style=_STATUS_STYLES.get(trial.status, ""),
        )
    return table


def render_seed_check(check: SeedCheck) -> Table:
    table = create_table(
        ">trial", ">new seeds", f">mean {check.metric}", "95% interval", "best trial's lead"
    )
    for contender in check.contenders:
        mean = interval = lead = ""
        if contender.score:
            mean, low, high = (
                format_metric(check.metric, value)
                for value in clamp_to_metric_range(check.metric, astuple(contender.score))
            )
            interval = f"{low} to {high}"
        if difference := contender.behind:
            scale, unit = (100, " points") if mean.endswith("%") else (1, "")
            margin = difference.high - difference.mean
            lead = f"{scale * difference.mean:+.3g} ± {scale * margin:.3g}{unit}"
        seed_count = f"{contender.results} of {check.seeds}"
        add_row(table, contender.number, seed_count, mean, interval, lead)
    return table


def render_run_list(runs: Sequence[RunResult]) -> Table:
    table = create_table("id", "started", "kind", "name", "status", "best", "test")
    for run in runs:
        add_row(
            table,
            (run.run_id or "")[:SHORT_ID_LENGTH],
            f"{run.started:%Y-%m-%d %H:%M}",
            "sweep" if isinstance(run, SweepResult) else "run",
            run.name,
            run.status,
            format_best_metrics(run, max_count=1),
            _format_test_metrics(run, max_count=1),
            style=_STATUS_STYLES.get(run.status, ""),
        )
    return table


def render_summary(run: RunResult, max_trials: int = 20) -> list[RenderableType]:
    """Render the labeled fields of `run`, after a leaderboard of `max_trials` for a sweep."""
    tables: list[RenderableType] = []
    fields = {"status": f"{run.status}: {run.reason}" if run.reason else run.status}
    if isinstance(run, SweepResult) and run.trials:
        tables += [render_leaderboard(run.leaderboard[:max_trials]), ""]
        tables += [render_seed_check(run.seed_check), ""] if run.seed_check else []
        counts = Counter(trial.status for trial in run.trials)
        fields["trials"] = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        if (best := run.best) and not is_replicate(best):
            fields["best"] = f"trial {best.number}: {format_params(best)}"
        fields["seeds"] = run.seed_check.summary if run.seed_check else ""
        fields["retrain"] = run.train_command
    if isinstance(run, TrialResult):
        fields["params"] = format_params(run)
    fields["saved"] = format_best_metrics(run, max_count=4)
    fields["tested"] = _format_test_metrics(run, max_count=4)
    fields |= {"id": run.run_id or run.key, "model": str(run.model or ""), "link": run.link or ""}
    if isinstance(run, SweepResult):
        fields["compare"] = run.trials_link or ""
    if run.status in ("interrupted", "failed") and not isinstance(run, TrialResult):
        fields["resume"] = f"orchestrator resume {fields['id'][:SHORT_ID_LENGTH]}"
    return tables + [f"{label:<8}{value}" for label, value in fields.items() if value]


def format_sync_result(result: "SyncResult") -> Iterator[str]:
    yield f"Runs exported to MLflow: {len(result.run_ids)}"
    if result.closed:
        yield f"Runs closed after a heartbeat timeout: {len(result.closed)}"
    if result.in_use:
        yield f"Running commands, which export their own results: {result.in_use}"
    yield from (f"More runs are pending for tracking.uri={uri}" for uri in result.other_stores)


def _format_test_metrics(run: RunResult, max_count: int) -> str:
    """Format up to `max_count` test metrics of `run`, accuracy first."""
    names = [name for name in run.metrics if name.startswith("test")]
    names.sort(key=lambda name: (not name.endswith("acc"), name))
    return format_metrics(run.metrics, names[:max_count])
