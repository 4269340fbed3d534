"""The user code and data of a submitted job: validated as for a local run, and then uploaded."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.settings import flatten_settings
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.data.sources import LocalDataSource, find_local_sources
from orchestrator.driver.listener import RunListener
from orchestrator.driver.preparation import (
    InputCache,
    prepare_job,
    run_preflight,
    should_run_preflight,
)
from orchestrator.driver.run_logger import get_base_name
from orchestrator.driver.session import RunRequest
from orchestrator.errors import DataError
from orchestrator.launchers.factory import check_targets_importable
from orchestrator.remote.uploads import is_archive, upload_source
from orchestrator.spec.data import PATH_KEYS, DataSpec, is_s3_uri
from orchestrator.spec.run import RunSpec
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.records import CodeRecord, PlanRecord, RetryRecord, StateRecord

_MAX_PATH_LENGTH = 255


class SubmissionPayload:
    """The inputs of the runs in `specs`. `history` is the journal of a resumed run, or None."""

    def __init__(
        self,
        request: RunRequest,
        specs: tuple[RunSpec, ...],
        history: JournalHistory | None,
        listener: RunListener,
    ) -> None:
        self._request, self._specs, self._listener = request, specs, listener
        self._history = history
        # The records to append to the journal before the plan.
        self.state_records: list[StateRecord] = [RetryRecord()] if request.use_new_code else []
        earlier_records = request.filter_state_records(history.state_records if history else [])
        self._inputs = InputCache(
            specs[0], listener, append_record=self._collect_record, records=earlier_records
        )

    def snapshot_code(self) -> set[str]:
        """Add the user code to `state_records`, and return the external modules that it imports."""
        for spec in self._specs:
            check_targets_importable(spec)
        target_modules = {
            target.partition(".")[0] for spec in self._specs for target in spec.list_user_targets()
        }
        snapshots = set(filter(None, map(self._inputs.get_code_snapshot, self._specs)))
        user_modules = {name for snapshot in snapshots for name in snapshot.list_modules()}
        imports = (snapshot.list_external_imports() for snapshot in snapshots)
        return (target_modules - user_modules).union(*imports)

    def validate(self) -> str:
        """Prepare the data and run the preflight unless the run has started. Return its name."""
        if self._history and self._history.name:
            return self._history.name
        spec, swept_keys = self._specs[0], self._request.config.overrides.swept
        job = prepare_job(spec, self._listener, self._inputs, trains_locally=False)
        if should_run_preflight(job, swept_keys):
            run_preflight(job, [*self._request.override_keys, *swept_keys], False, self._listener)
        for key, path in _find_local_path_arguments(spec):
            self._listener.log_info(
                f"{key}={path} is not uploaded; only data.path is. It must exist on the nodes."
            )
        return get_base_name(job)

    def upload_data(self, location: str) -> dict[str, str]:
        """Upload the local data under `location`, and return each upload's URI by its origin.

        A resume reuses earlier uploads to `location`, and then needs no local copy of the data.
        """
        plans = self._history.get_state_records(PlanRecord) if self._history else []
        upload_uris = {
            origin: uri
            for plan in plans
            if plan.job and plan.checkpoint_path == location
            for origin, uri in plan.job.data_copies.items()
        }
        sources: dict[str, LocalDataSource] = {}
        for data in self._list_distinct_data_specs():
            origins = data.get_origins().values()
            if all(is_s3_uri(origin) or origin in upload_uris for origin in origins):
                continue
            for origin, source in find_local_sources(data, self._listener).items():
                if source.is_streamed or origin not in sources:
                    sources[origin] = source
        if sources and self._history and self._history.runs:
            self._inputs.verify_fingerprints(self._specs)
            streamed_origins = [origin for origin, source in sources.items() if source.is_streamed]
            if streamed_origins and is_s3_uri(location):
                raise DataError(
                    "Cannot resume this run on a cluster: it streams images from the local path "
                    f"{streamed_origins[0]}. Resume it on this machine."
                )
        for origin, source in sources.items():
            upload_uris[origin] = upload_source(source, location, self._listener)
        return upload_uris

    def resolve_remote_config(self, upload_uris: Mapping[str, str]) -> UnresolvedConfig:
        """Return the config with interpolations resolved and streamed data at its `upload_uris`.

        The run then records the uploaded copy as its data path, from which `evaluate` can stream.
        """
        config, overrides = self._request.config.resolve_interpolations(), {}
        data_specs = self._list_distinct_data_specs()
        for key in PATH_KEYS:
            uris = {upload_uris.get(data.get_origins().get(key, "")) for data in data_specs}
            is_swept = f"data.{key}" in config.overrides.swept
            if not is_swept and len(uris) == 1 and (uri := uris.pop()) and not is_archive(uri):
                overrides[f"data.{key}"] = uri
        return config.with_overrides(overrides)

    def _list_distinct_data_specs(self) -> list[DataSpec]:
        data_specs = (spec.data for spec in self._specs if isinstance(spec.data, DataSpec))
        return list({repr(data.get_preparation_settings()): data for data in data_specs}.values())

    def _collect_record(self, record: StateRecord) -> None:
        # Data fingerprints are dropped, because the head may decode a JPEG slightly differently.
        if isinstance(record, CodeRecord):
            self.state_records.append(record)


def _find_local_path_arguments(spec: RunSpec) -> Iterator[tuple[str, str]]:
    """Yield the key and value of each argument of user code that is an existing local path."""
    if not spec.list_user_targets():
        return
    sections: dict[str, Any] = {"model": True, "callbacks": True}
    sections["data"] = {"dataset"} if isinstance(spec.data, DataSpec) else True
    for key, value in flatten_settings(spec.model_dump(include=sections)).items():
        is_path = (
            isinstance(value, str) and 0 < len(value) <= _MAX_PATH_LENGTH and "\0" not in value
        )
        if is_path and Path(value).exists():
            yield key, value
