"""Reads a tracking store through MLflow's own client, independently of the package's queries."""

from orchestrator.tracking.mlflow.store import TrackingStore


def open_mlflow_client(uri=None):
    from mlflow import MlflowClient

    return MlflowClient(TrackingStore.from_uri(uri).uri)


def get_metric_curve(client, run_id, name):
    """Return the metric's (step, value) pairs in step order."""
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))


def find_child_runs(client, run_id):
    experiment_id = client.get_run(run_id).info.experiment_id
    return client.search_runs([experiment_id], f"tags.mlflow.parentRunId = '{run_id}'")


def parse_run_id(url):
    return url.partition("/runs/")[2][:32]
