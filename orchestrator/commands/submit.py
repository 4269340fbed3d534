"""The `submit` command: validate a run or sweep locally, and start it as a job on a cluster.

`submit` writes the plan and the code snapshot to the journal, and the head starts the job through
the resume code path. A new job, a lost job and a job that never started therefore take the same
path, and no setting passes through a shell. Results return through the journal's replica.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.clusters.backend import ClusterBackend, open_backend
from orchestrator.clusters.payload import SubmissionPayload
from orchestrator.commands.invocation import Invocation
from orchestrator.commands.jobs import JobInfo, follow_job_log, get_job_result
from orchestrator.commands.resume import load_finished_result, open_resume_request
from orchestrator.config.overrides import format_override
from orchestrator.config.resolution import resolve_specs
from orchestrator.config.settings import dump_settings, find_masked_keys
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import RunResult
from orchestrator.driver.session import RunRequest, build_plan_record
from orchestrator.errors import ClusterError, ConfigError, InputError
from orchestrator.formatting import format_list
from orchestrator.redaction import MASK
from orchestrator.remote.packaging import read_package_files
from orchestrator.remote.requirements import find_requirements, get_base_requirements
from orchestrator.remote.submissions import RAY_METADATA_KEY, ClusterReference, JobSubmission
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import Params
from orchestrator.storage.checkpoints import CheckpointStore
from orchestrator.tracking import names
from orchestrator.tracking.history import JournalHistory
from orchestrator.tracking.journal import Journal, get_run_directory
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.provenance import build_origin_tags
from orchestrator.tracking.records import JobPlan, PlanRecord, RunKind
from orchestrator.tracking.remote_journals import publish_journal

_VERBS = ("train", "sweep", "resume")
_JOB_ENTRY_POINT = "python -m orchestrator.cli.job"
_DEFAULT_NODE_WAIT_MINUTES = 30  # for a worker to launch, boot and install its packages
_MIN_TRACKING_WAIT_SECONDS = 60  # the head may terminate soon after the job exits


@dataclass(frozen=True)
class SubmitOptions:
    verb: str
    invocation: Invocation  # for `resume`, the first override is the run id
    cluster: str | None = None
    address: str | None = None
    requirements_file: Path | None = None
    install_base_requirements: bool = False
    use_new_code: bool = False

    @property
    def cluster_reference(self) -> ClusterReference:
        return ClusterReference(cluster=self.cluster, address=self.address)


def submit_job(options: SubmitOptions, listener: RunListener, wait: bool) -> JobInfo | RunResult:
    """Submit a job. If `wait`, follow its log and return its result; otherwise return the job.

    Resuming a run that has already finished submits nothing, and returns that run's result.
    """
    if options.verb not in _VERBS:
        raise InputError(f"Cannot submit {options.verb}. Choose from: {format_list(_VERBS)}.")
    if options.requirements_file:  # a resume changes to the run's original working directory
        options = replace(options, requirements_file=options.requirements_file.absolute())
    submit = _submit_resume if options.verb == "resume" else _submit_new_run
    outcome = submit(options, listener)
    if isinstance(outcome, RunResult):
        return outcome
    job, store = outcome
    job_id = job.short_id
    listener.log_info(
        f"Submitted {job_id} to {job.destination}. Its results go to {job.location}/{job.key}"
    )
    hint = f"See `orchestrator jobs logs --follow {job_id}` and `orchestrator runs {job_id}`."
    if not wait:
        listener.log_info(hint)
        return JobInfo(job, "pending")
    listener.log_info("Ctrl-C detaches and leaves the job running.")
    try:
        with listener.track_task(f"Running on {job.destination}"):
            exit_record = follow_job_log(job, listener, listener.log_info)
    except KeyboardInterrupt:
        listener.log_info(
            f"The job is still running. {hint} To stop it: orchestrator jobs stop {job_id}"
        )
        raise
    return get_job_result(job, exit_record, store, listener)


def _submit_new_run(
    options: SubmitOptions, listener: RunListener
) -> tuple[JobSubmission, TrackingStore]:
    invocation = options.invocation
    kind: RunKind = "run" if options.verb == "train" else "sweep"
    compose = UnresolvedConfig.for_run if kind == "run" else UnresolvedConfig.for_sweep
    config = compose(invocation.overrides, invocation.config_dir)
    resolve_specs(kind, config)  # report invalid settings before contacting the cluster
    command = invocation.format_command(options.verb)
    request = RunRequest(kind, config, command, invocation.override_keys)
    return _submit_request(request, options, open_backend(options.cluster_reference), listener)


def _submit_resume(
    options: SubmitOptions, listener: RunListener
) -> tuple[JobSubmission, TrackingStore] | RunResult:
    run_id, *overrides = options.invocation.overrides or [""]
    if not run_id or "=" in run_id:
        raise InputError("`submit resume` requires a run id. See `orchestrator jobs list`.")
    backend = open_backend(options.cluster_reference)
    has_location = "checkpoint.path" in options.invocation.override_keys
    if not Journal.find_by_prefix(run_id.lower()) and not has_location:
        location = backend.get_default_results_location(listener)
        overrides.append(format_override("checkpoint.path", location))
    resume_request = open_resume_request(
        run_id, Invocation(overrides), listener, options.use_new_code
    )
    with resume_request as (request, is_complete):
        if not is_complete:
            return _submit_request(request, options, backend, listener)
    return load_finished_result(request, listener)


def _submit_request(
    request: RunRequest, options: SubmitOptions, backend: ClusterBackend, listener: RunListener
) -> tuple[JobSubmission, TrackingStore]:
    """Validate `request`, upload its data and journal, and submit the Ray job."""
    history = JournalHistory(request.journal) if request.journal else None
    plans = history.get_state_records(PlanRecord) if history else []
    specs = resolve_specs(request.kind, request.config)
    location = _choose_results_location(specs[0], options, backend, listener)
    _check_no_secrets(specs)
    backend.validate_job(specs, location)
    store = TrackingStore.from_uri(specs[0].tracking.uri)
    with backend.keep_cluster_alive(listener):
        payload = SubmissionPayload(request, specs, history, listener)
        imported_modules, run_name = payload.snapshot_code(), payload.validate()
        user_requirements, installs_base = _choose_requirements(
            options, imported_modules, plans, backend, listener
        )
        base_requirements = (
            get_base_requirements() if installs_base else backend.find_missing_requirements()
        )
        _check_tracking_store(store, listener)
        upload_uris = payload.upload_data(location)
        config = payload.resolve_remote_config(upload_uris)
        request = replace(request, config=config.with_overrides({"checkpoint.path": location}))
        spec = resolve_specs(request.kind, request.config)[0]
        if store.is_shared and (credentials := store.read_credentials()):
            backend.upload_mlflow_credentials(store.uri_without_credentials, credentials, listener)

        with backend.connect(listener) as client, _open_journal(request) as journal:
            job = JobSubmission.create(
                journal.key, request.kind, run_name, location, backend.reference
            )
            plan = build_plan_record(request, spec, store, plans)
            plan.job = JobPlan(
                job_id=job.ray_id,
                submit_time=job.submit_time,
                submission_json=job.model_dump_json(),
                submit_command=request.command,
                tags=build_origin_tags() | {names.CLUSTER_TAG: job.destination},
                home_directory=str(Path.home()),
                overrides=_build_head_overrides(spec, store, backend),
                data_copies=upload_uris,
                user_requirements=user_requirements,
                installs_base_requirements=installs_base,
            )
            if plans and plans[-1].checkpoint_path != location:
                _copy_latest_checkpoints(journal.key, plans[-1].checkpoint_path, location, listener)
            publish_journal(journal, [*payload.state_records, plan], location, store)
            job.save()
            client.submit_job(
                job.ray_id,
                f"{_JOB_ENTRY_POINT} {shlex.join([job.key, location, job.ray_id])}",
                read_package_files(),
                base_requirements + user_requirements,
                backend.stop_timeout_seconds,
                {RAY_METADATA_KEY: job.model_dump_json()},
            )
    return job, store


def _choose_results_location(
    spec: RunSpec, options: SubmitOptions, backend: ClusterBackend, listener: RunListener
) -> str:
    # A resumed run moves to the managed cluster's bucket, the only location that it can write to.
    must_move = options.verb == "resume" and backend.is_managed
    if spec.checkpoint.path and not must_move:
        return spec.checkpoint.path
    return backend.get_default_results_location(listener)


def _choose_requirements(
    options: SubmitOptions,
    imported_modules: set[str],
    plans: list[PlanRecord],
    backend: ClusterBackend,
    listener: RunListener,
) -> tuple[list[str], bool]:
    """Return the user code's requirements, and whether the job also installs orchestrator's.

    A resume reuses the last job's requirements, unless it has a requirements file or new code.
    """
    last_job = next((plan.job for plan in reversed(plans) if plan.job), None)
    if last_job and not (options.requirements_file or options.use_new_code):
        requirements = last_job.user_requirements
    else:
        requirements = find_requirements(imported_modules, options.requirements_file, listener)
    if requirements:
        listener.log_info(f"The job installs {format_list(requirements)}.")
    installed_base = bool(last_job and last_job.installs_base_requirements)
    installs_base = (options.install_base_requirements or installed_base) and not backend.is_managed
    return requirements, installs_base


def _check_no_secrets(specs: tuple[RunSpec, ...]) -> None:
    masked_keys = {key for spec in specs for key in find_masked_keys(dump_settings(spec))}
    if secret_keys := sorted(masked_keys - {"tracking.uri"}):
        raise ConfigError(
            f"{format_list(secret_keys)} contains a secret, and secrets are never sent with a job. "
            "Read it on the node from your code instead."
        )


def _check_tracking_store(store: TrackingStore, listener: RunListener) -> None:
    """Raise if `store` rejects requests. Only warn if it is unreachable: the head may reach it."""
    if store.is_shared and MASK in str(TrackingStore(store.uri_without_credentials)):
        raise ConfigError(
            "tracking.uri has a secret in its query string. Use MLFLOW_TRACKING_TOKEN instead."
        )
    if store.is_server:
        with listener.track_task("Checking the MLflow server"):
            if outage := store.detect_outage():
                listener.log_info(f"Cannot reach {store} from this machine: {outage}.")


def _build_head_overrides(spec: RunSpec, store: TrackingStore, backend: ClusterBackend) -> Params:
    """Return the overrides that apply on the head, but not to a later resume elsewhere."""
    overrides: Params = {
        "tracking.uri": store.uri_without_credentials if store.is_shared else None,
        "tracking.wait_seconds": max(spec.tracking.wait_seconds, _MIN_TRACKING_WAIT_SECONDS),
    }
    if backend.is_managed:
        overrides["compute.wait_minutes"] = spec.compute.wait_minutes or _DEFAULT_NODE_WAIT_MINUTES
    return overrides


@contextmanager
def _open_journal(request: RunRequest) -> Iterator[Journal]:
    """Yield the resumed run's journal, or a new locked one that is deleted unless published."""
    if request.journal:
        yield request.journal
        return
    journal = Journal.create()
    try:
        with journal.command_lock:
            yield journal
    except ClusterError as error:
        if not journal.remote_source_path.exists():
            raise
        raise ClusterError(f"{error}\nTo retry, submit `resume {journal.key[:8]}`.") from None
    finally:
        if not journal.remote_source_path.exists():
            journal.delete()


def _copy_latest_checkpoints(
    key: str, old_location: str | None, new_location: str, listener: RunListener
) -> None:
    """Copy each pack's latest checkpoint, because the cluster may not reach `old_location`."""
    source_path = f"{old_location}/{key}" if old_location else str(get_run_directory(key))
    source, destination = CheckpointStore(source_path), CheckpointStore(f"{new_location}/{key}")
    with listener.track_task("Uploading checkpoints"):
        for pack_id in sorted(source.list_pack_ids()):
            if content := source.load_latest(pack_id, listener.log_info):
                destination.save(pack_id, content, keep=1)
