"""Saved views for MLflow's run list, as the experiment tags that its Views menu stores."""

import json
from typing import Any

from orchestrator.tracking import names
from orchestrator.tracking.records import TrialComparison, get_time_ms

OVERVIEW_VIEW_ID = "orchestrator"
_MAX_PARAM_COLUMNS = 10


def get_view_tag(view_id: str) -> str:
    return f"mlflow.sharedViewState.{view_id}"


def build_overview_tags() -> dict[str, str]:
    """Build a view without trials. The UI loads 100 runs, so one sweep would hide all others."""
    metrics = [f"metrics.`{name}`" for name in ("best_val_acc", "best_val_loss", "test_acc")]
    columns = ["attributes.`Models`", *metrics, f"tags.`{names.KIND_TAG}`"]
    state = {"searchFilter": names.TOP_LEVEL_RUNS_FILTER, "selectedColumns": columns}
    return _build_view_tags(OVERVIEW_VIEW_ID, "Runs and sweeps", state)


def build_comparison_tags(sweep_id: str, comparison: TrialComparison) -> dict[str, str]:
    """Build a view of the sweep's ranked trials, with their curves and parallel coordinates."""
    metrics = [names.sanitize_name(name) for name in comparison.metrics]
    best_metrics = [names.BEST_PREFIX + name for name in metrics]
    params = [names.sanitize_name(key) for key in comparison.settings[:_MAX_PARAM_COLUMNS]]
    line_chart = {"type": "LINE", "xAxisKey": "step", "lineSmoothness": 0}
    parallel_chart = {"type": "PARALLEL", "showAllRuns": True}
    charts = [
        *(line_chart | {"metricKey": name} for name in metrics),
        parallel_chart | {"selectedParams": params, "selectedMetrics": best_metrics[:1]},
    ]
    state = {
        "searchFilter": f"tags.`{names.PARENT_TAG}` = '{sweep_id}' AND "
        f"tags.`{names.KIND_TAG}` = 'trial'",
        "orderByKey": f"metrics.`{best_metrics[0]}`",
        "orderByAsc": not comparison.is_higher_better,
        "selectedColumns": [f"metrics.`{name}`" for name in (*best_metrics, "epoch")]
        + [f"params.`{key}`" for key in params],
        "compareRunSections": [{"uuid": "trials", "name": "Trials", "display": True, "columns": 2}],
        "compareRunCharts": [
            chart | {"uuid": f"trials-{index}", "metricSectionId": "trials"}
            for index, chart in enumerate(charts)
        ],
    }
    return _build_view_tags(sweep_id, f"{comparison.name} {sweep_id[:8]}", state)


def _build_view_tags(view_id: str, name: str, state: dict[str, Any]) -> dict[str, str]:
    view = {"name": name, "createdAt": get_time_ms(), "state": json.dumps(state)}
    return {get_view_tag(view_id): json.dumps(view)}
