"""The steps before training: snapshotting user code, preparing data, and the preflight."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.dataset_resolver import DatasetResolver
from orchestrator.data.manifest import PreparedData
from orchestrator.data.preparation import prepare_data
from orchestrator.driver.listener import RunListener
from orchestrator.errors import ConfigError, DataError, is_out_of_memory
from orchestrator.formatting import format_list
from orchestrator.progress import ProgressReporter
from orchestrator.protocol import TrainingJob
from orchestrator.spec.data import PATH_KEYS, DataSpec
from orchestrator.spec.model import NamedSpec
from orchestrator.spec.run import RunSpec
from orchestrator.tracking.records import CodeRecord, DataRecord, StateRecord
from orchestrator.training import import_training_stack
from orchestrator.usercode.importing import activate_snapshot
from orchestrator.usercode.snapshot import CodeSnapshot, create_snapshot

# Prefixes of the settings that a user's LightningModule ignores.
_CLASSIFIER_ONLY_PREFIXES = ("optim", "train.label_smoothing", "train.class_weights", "train.top5")


class ChangedDataError(DataError):
    """The data's fingerprint differs from the one that a resumed run started with."""


class InputCache:
    """The datasets and code snapshots of a command's jobs, each prepared once.

    Each new snapshot and fingerprint is passed to `append_record`. A resume passes them back as
    `records`, so that it runs the same code and detects changed data. `data_copies` maps the
    origin of each uploaded data source to the URI of its upload.
    """

    def __init__(
        self,
        base_spec: RunSpec,
        reporter: ProgressReporter,
        *,
        append_record: Callable[[CodeRecord | DataRecord], None] = lambda record: None,
        records: Sequence[StateRecord] = (),
        data_copies: Mapping[str, str] | None = None,
    ) -> None:
        self._reporter, self._append_record = reporter, append_record
        self._data_copies = data_copies or {}
        self._base_paths = base_spec.data.model_dump(mode="json", include=set(PATH_KEYS))
        self._resolver = DatasetResolver()
        self._datasets: dict[str, PreparedData] = {}  # by dataset key
        self._snapshots: dict[tuple[str, ...], CodeSnapshot] = {}  # by targets
        self._saved_fingerprints = {
            record.dataset_key: record.fingerprint
            for record in records
            if isinstance(record, DataRecord)
        }
        self._saved_code = {
            record.targets: record for record in records if isinstance(record, CodeRecord)
        }

    def resolve_dataset(self, spec: RunSpec) -> RunSpec:
        """Return the spec that a job gets, in which a user's Dataset is a data source."""
        return self._resolver.resolve_spec(spec, self.get_code_snapshot(spec))

    def is_prepared(self, spec: RunSpec) -> bool:
        """Return whether a job for `spec` can be created without preparing more data."""
        data = self.resolve_dataset(spec).data
        return not isinstance(data, DataSpec) or self._get_dataset_key(data) in self._datasets

    def verify_fingerprints(self, specs: Sequence[RunSpec]) -> None:
        """Raise ChangedDataError if data of `specs` that an earlier command used has changed."""
        for spec in map(self.resolve_dataset, specs):
            data = spec.data
            if (
                isinstance(data, DataSpec)
                and self._get_dataset_key(data) in self._saved_fingerprints
            ):
                self.get_dataset(spec)

    def get_dataset(self, spec: RunSpec) -> PreparedData | None:
        """Return the prepared data of `spec`, or None if it uses the user's data loaders.

        `spec` must come from `resolve_dataset`.
        """
        if not isinstance(spec.data, DataSpec):
            return None
        if (key := self._get_dataset_key(spec.data)) not in self._datasets:
            data_spec = self._fetch_data_copies(spec.data)
            data = prepare_data(data_spec, self._reporter, self.get_code_snapshot(spec))
            fingerprint, expected = data.manifest.fingerprint, self._saved_fingerprints.get(key)
            if expected not in (None, fingerprint):
                copy_hint = "" if spec.data.dataset else " set data.path to a copy of it,"
                raise ChangedDataError(
                    f"{spec.data.path or data.manifest.name} has changed since the run started: "
                    f"its fingerprint was {expected} and is now {fingerprint}. "
                    f"Restore the original data,{copy_hint} or start a new run."
                )
            self._append_record(DataRecord(key, fingerprint))
            self._datasets[key] = data
        return self._datasets[key]

    def get_code_snapshot(self, spec: RunSpec) -> CodeSnapshot | None:
        """Return the snapshot of the user code in `spec`, or None if it has none.

        It is taken once, so that editing the files affects neither later trials nor a resume.
        """
        if not (targets := tuple(spec.list_user_targets())):
            return None
        if targets not in self._snapshots:
            if record := self._saved_code.get(targets):
                snapshot = self._restore_snapshot(record)
            else:
                snapshot = create_snapshot(targets, Path.cwd())
                directory = str(snapshot.working_directory)
                self._append_record(CodeRecord(targets, directory, snapshot.archive))
            self._snapshots[targets] = snapshot
        return self._snapshots[targets]

    def _restore_snapshot(self, record: CodeRecord) -> CodeSnapshot:
        snapshot = CodeSnapshot(Path(record.working_directory), record.archive)
        if snapshot.working_directory.is_dir() and (modified := snapshot.find_modified_files()):
            self._reporter.log_info(
                f"Ignoring the changes to {format_list(modified)} since the run started. "
                "To use the current code, add --new-code."
            )
        return snapshot

    def _fetch_data_copies(self, data: DataSpec) -> DataSpec:
        """Return `data` with each uploaded source replaced by a path that this machine can read."""
        if not self._data_copies:
            return data
        from orchestrator.remote.uploads import fetch_upload

        uris = {key: self._data_copies.get(origin) for key, origin in data.get_origins().items()}
        paths = {key: fetch_upload(uri, self._reporter) for key, uri in uris.items() if uri}
        return data.model_copy(update=paths)

    def _get_dataset_key(self, data: DataSpec) -> str:
        """Return the settings that identify `data`, without the paths that a resume may change."""
        settings: dict[str, Any] = data.get_preparation_settings()
        for key in PATH_KEYS:
            if settings[key] == self._base_paths.get(key):
                del settings[key]
        settings["download"] = settings["download"] and settings["download"]["md5"]
        return json.dumps(settings)


def prepare_job(
    spec: RunSpec,
    listener: RunListener,
    inputs: InputCache | None = None,
    trains_locally: bool = True,
) -> TrainingJob:
    """Snapshot the user code and prepare the data of `spec`, and return the job that uses them.

    If `trains_locally` is true, PyTorch and Lightning are imported while the data is decoded.
    """
    inputs = inputs or InputCache(spec, listener)
    if isinstance(spec.model, NamedSpec):  # checked first, because preparing data can be slow
        with listener.track_task("Loading timm"):
            from orchestrator.models.named import check_model_name
        check_model_name(spec.model.name, spec.model.pretrained)
    code = inputs.get_code_snapshot(spec)
    if code and code.excluded_files:
        listener.log_info(
            "These files are ignored by git or contain a secret, so they are not copied to other "
            f"machines or into the bundle: {format_list(code.excluded_files)}."
        )
    spec = inputs.resolve_dataset(spec)
    if trains_locally and not spec.compute.needs_ray:
        listener.on_idle = import_training_stack
    if data := inputs.get_dataset(spec):
        listener.on_data_ready(data.manifest)
    return TrainingJob(spec, data, code)


def should_run_preflight(job: TrainingJob, swept_keys: Iterable[str]) -> bool:
    """Return whether a preflight failure of `job` would apply to the whole sweep.

    If a built-in network or the data is swept, an invalid combination must fail only its trial.
    """
    return bool(job.code) or all(key.startswith(("optim", "seed")) for key in swept_keys)


def run_preflight(
    job: TrainingJob, override_keys: Iterable[str], trains_locally: bool, reporter: ProgressReporter
) -> tuple[str, ...]:
    """Build the components of `job` once, so that config errors surface before a run is opened.

    Return the prefixes of the settings that `job` ignores, and raise ConfigError if one of
    `override_keys` is among them. If `trains_locally` is true, also check this machine's hardware.
    """
    with reporter.track_task("Loading PyTorch"):
        from orchestrator.training.plan import choose_plan
        from orchestrator.training.preflight import build_components
        from orchestrator.training.process_state import preserve_rng_state

    # Weight initialization must not consume the random numbers of a Python caller.
    with (
        reporter.track_task("Building the model"),
        activate_snapshot(job.code),
        preserve_rng_state(),
    ):
        try:
            components = build_components(job.spec, job.manifest)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ConfigError(
                f"The network {job.spec.model.target} does not fit in memory. "
                "Reduce its sizes in the model settings."
            ) from None
    if trains_locally:
        choose_plan(job, components)
    if not components.lightning_package:
        return ()
    if job.spec.compute.cuda_graphs is True:
        raise ConfigError(
            f"compute.cuda_graphs=true cannot capture the LightningModule {job.spec.model.target}. "
            "Use compute.cuda_graphs=auto."
        )
    if ignored_keys := [key for key in override_keys if key.startswith(_CLASSIFIER_ONLY_PREFIXES)]:
        raise ConfigError(
            f"{format_list(ignored_keys)} would have no effect: {job.spec.model.target} defines "
            "its own loss and optimizer. Set or sweep its arguments instead, as in "
            "model.lr=0.1,0.01."
        )
    return _CLASSIFIER_ONLY_PREFIXES
