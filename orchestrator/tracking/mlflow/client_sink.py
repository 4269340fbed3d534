"""A sink that writes to any store through MLflow's client, with concurrent calls to a server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from orchestrator.tracking import names
from orchestrator.tracking.mlflow.sink import RunsCreatedCallback, RunUpdate
from orchestrator.tracking.mlflow.store import TrackingStore

# `log_batch` accepts 1,000 entries in total, including at most 100 params and 100 tags.
_METRICS_PER_BATCH = 800
_PARAMS_PER_BATCH = _TAGS_PER_BATCH = 100
_MAX_CONCURRENT_CALLS = 10  # the size of MLflow's HTTP connection pool
_ClientCall = Callable[[], object]


class ClientSink:
    """An MlflowSink. Set `runs_may_exist` if an earlier export may have created some runs."""

    def __init__(
        self, store: TrackingStore, client: MlflowClient, experiment_id: str, runs_may_exist: bool
    ) -> None:
        self._client = client
        self._experiment_id = experiment_id
        self._runs_may_exist = runs_may_exist
        self._logged_digests: set[str] = set()
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS if store.is_server else 1)

    def write_updates(
        self,
        updates: Sequence[RunUpdate],
        run_ids: Mapping[str, str],
        on_created: RunsCreatedCallback,
    ) -> None:
        def create_run(update: RunUpdate) -> None:
            on_created({update.key: self._get_or_create_run(update, run_ids)})

        new_runs = [update for update in updates if update.key not in run_ids]
        for has_parent in (False, True):
            self._run_calls(
                partial(create_run, update)
                for update in new_runs
                if update.creation and bool(update.creation.parent_key) == has_parent
            )
        self._create_datasets(updates, run_ids)
        self._run_calls(
            partial(self._call_unless_deleted, run_ids[update.key], call)
            for update in updates
            for call in self._build_calls(update, run_ids[update.key])
        )

    def upload_artifacts(self, artifacts: Sequence[tuple[str, Path]]) -> None:
        calls = []
        for run_id, path in artifacts:
            directory_name = path.name if path.is_dir() else None
            for file in sorted(path.iterdir()) if directory_name else [path]:
                upload = partial(self._client.log_artifact, run_id, str(file), directory_name)
                calls.append(partial(self._call_unless_deleted, run_id, upload))
        self._run_calls(calls)

    def _run_calls(self, calls: Iterable[_ClientCall]) -> None:
        """Run `calls` concurrently. A failure cancels the queued ones, which might all time out."""
        futures = [self._executor.submit(call) for call in calls]
        try:
            for future in futures:
                future.result()
        except BaseException:
            self._runs_may_exist = True
            wait([future for future in futures if not future.cancel()])
            raise

    def _get_or_create_run(self, update: RunUpdate, run_ids: Mapping[str, str]) -> str:
        creation, experiment_id = update.creation, self._experiment_id
        assert creation is not None
        if self._runs_may_exist:  # an earlier attempt may have died before recording the run's id
            key_filter = f"tags.`{names.KEY_TAG}` = '{update.key}'"
            if runs := self._client.search_runs([experiment_id], key_filter, ViewType.ALL, 1):
                return str(runs[0].info.run_id)
        parent_key = creation.parent_key
        tags = creation.tags | ({names.PARENT_TAG: run_ids[parent_key]} if parent_key else {})
        run = self._client.create_run(experiment_id, creation.start_time_ms, tags, creation.name)
        return str(run.info.run_id)

    def _create_datasets(self, updates: Sequence[RunUpdate], run_ids: Mapping[str, str]) -> None:
        """Log new datasets serially, because concurrent calls that create one would conflict."""
        by_digest = {dataset.digest: update for update in updates for dataset in update.datasets}
        by_key = {
            update.key: update
            for digest, update in by_digest.items()
            if digest not in self._logged_digests
        }
        for key, update in by_key.items():
            log_datasets = partial(self._log_datasets, update, run_ids[key])
            self._run_calls([partial(self._call_unless_deleted, run_ids[key], log_datasets)])
        self._logged_digests |= by_digest.keys()

    def _build_calls(self, update: RunUpdate, run_id: str) -> list[_ClientCall]:
        calls: list[_ClientCall] = [partial(self._log_batches, update, run_id)]
        if update.datasets:
            calls.append(partial(self._log_datasets, update, run_id))
        if update.end_time_ms is not None:
            end_run = self._client.set_terminated
            calls.append(partial(end_run, run_id, update.status, update.end_time_ms))
        elif update.status:
            calls.append(partial(self._client.update_run, run_id, update.status))
        return calls

    def _log_batches(self, update: RunUpdate, run_id: str) -> None:
        metrics = [Metric(*point) for point in update.points]
        params = [Param(*pair) for pair in update.params.items()]
        tags = [RunTag(*pair) for pair in update.tags.items()]
        while metrics or params or tags:
            batch = metrics[:_METRICS_PER_BATCH], params[:_PARAMS_PER_BATCH], tags[:_TAGS_PER_BATCH]
            self._client.log_batch(run_id, *batch, synchronous=True)
            del metrics[:_METRICS_PER_BATCH], params[:_PARAMS_PER_BATCH], tags[:_TAGS_PER_BATCH]

    def _log_datasets(self, update: RunUpdate, run_id: str) -> None:
        inputs = [
            DatasetInput(
                Dataset(info.name, info.digest, info.source_type, info.source, None, info.profile),
                [InputTag(names.DATASET_CONTEXT_TAG, info.context)],
            )
            for info in update.datasets
        ]
        self._client.log_inputs(run_id, inputs)

    def _call_unless_deleted(self, run_id: str, call: _ClientCall) -> None:
        """Ignore a failure of `call` if the user has deleted the run, so that others proceed."""
        try:
            call()
        except MlflowException as error:
            is_missing = error.error_code == "RESOURCE_DOES_NOT_EXIST"
            if not is_missing and self._client.get_run(run_id).info.lifecycle_stage != "deleted":
                raise
