"""Comparable snapshots of the MLflow runs of a run or a sweep."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.tracking import names
from orchestrator.tracking.mlflow.store import TrackingStore

_RESULT_TAGS = (names.PARAMS_TAG, names.BEST_TRIAL_TAG, names.SEED_CHECK_TAG)
_THROUGHPUT_METRICS = ("samples_per_second", "batches_per_second")


def snapshot_experiment(uri: str, experiment: str) -> dict[str, Any]:
    """Return the results of each run in `experiment`, with any duplicate metric points."""
    with TrackingStore.from_uri(uri).open_client() as client, ThreadPoolExecutor(4) as executor:
        runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        snapshot: dict[str, Any] = {"runs": sorted(run.info.run_name for run in runs)}
        for values in executor.map(lambda run: _snapshot_run(client, run), runs):
            snapshot |= values
    return snapshot


def diff_snapshots(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return [
        f"{key}: {str(actual.get(key))[:300]}, expected {str(expected.get(key))[:300]}"
        for key in sorted(actual.keys() | expected.keys())
        if actual.get(key) != expected.get(key)
    ]


def _snapshot_run(client: Any, run: Any) -> dict[str, Any]:
    run_id, tags = run.info.run_id, run.data.tags
    values = {"status": (run.info.status, tags.get(names.STATUS_TAG))}
    values |= {name: tags.get(name) for name in _RESULT_TAGS}
    values["datasets"] = sorted(i.dataset.digest for i in run.inputs.dataset_inputs)
    for name in (name for name in run.data.metrics if not name.startswith(names.SYSTEM_PREFIX)):
        points = sorted((p.step, p.value) for p in client.get_metric_history(run_id, name))
        values[name] = [step for step, _ in points] if name in _THROUGHPUT_METRICS else points
        # The parent run's curve depends on the order in which the trials end.
        if tags[names.KIND_TAG] == "sweep" and name.startswith(names.BEST_PREFIX):
            values[name] = len({step for step, _ in points}) == len(points), points[-1]
    if client.list_artifacts(run_id, names.BUNDLE_ARTIFACT):
        with TemporaryDirectory() as directory:
            weights = client.download_artifacts(run_id, "bundle/weights.safetensors", directory)
            values["weights"] = hashlib.sha256(Path(weights).read_bytes()).hexdigest()
    return {f"{run.info.run_name}: {name}": value for name, value in values.items()}
