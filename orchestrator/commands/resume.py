"""The `resume` command, which continues a run or a sweep from its journal and checkpoints."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.runs import get_run
from orchestrator.config.resolution import resolve_specs
from orchestrator.driver.controller import execute_run
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import RunResult
from orchestrator.driver.resume import (
    build_resumed_config,
    has_remaining_work,
    lock_journal_for_resume,
    parse_resume_overrides,
)
from orchestrator.driver.session import RunRequest
from orchestrator.errors import InputError
from orchestrator.patching import patch_environment
from orchestrator.redaction import redact
from orchestrator.storage.local import get_home_directory
from orchestrator.sweeps.execution import execute_sweep
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.records import JobPlan, PlanRecord


def resume(
    run_id: str, invocation: Invocation, listener: RunListener, use_new_code: bool = False
) -> RunResult:
    """Continue the run or sweep `run_id`, or return its stored result if it is complete."""
    with open_resume_request(run_id, invocation, listener, use_new_code) as (request, is_complete):
        if not is_complete:
            return execute_request(request, listener)
    return load_finished_result(request, listener)


@contextmanager
def open_resume_request(
    run_id: str, invocation: Invocation, listener: RunListener, use_new_code: bool
) -> Iterator[tuple[RunRequest, bool]]:
    """Yield the request that resumes `run_id`, and whether the run is already complete.

    The block holds the journal's lock, and runs in the run's working directory if that exists.
    """
    overrides = parse_resume_overrides(invocation.overrides)
    with ExitStack() as stack:
        # ORCHESTRATOR_HOME may be a relative path, and the working directory is about to change.
        stack.enter_context(patch_environment({"ORCHESTRATOR_HOME": str(get_home_directory())}))
        journal, history = stack.enter_context(lock_journal_for_resume(run_id, overrides, listener))
        plan = history.get_state_records(PlanRecord)[-1]
        if plan.job:
            _check_job_inactive(plan.job, listener)
        if Path(plan.working_directory).is_dir():
            stack.enter_context(chdir(plan.working_directory))
        config = build_resumed_config(history, journal.key, overrides)
        command = shlex.join(["orchestrator", "resume", run_id, *map(redact, invocation.overrides)])
        request = RunRequest(
            plan.run_kind, config, command, journal=journal, use_new_code=use_new_code
        )
        yield request, not (use_new_code or has_remaining_work(history, config, overrides))


def execute_request(request: RunRequest, listener: RunListener) -> RunResult:
    """Execute `request` as a run or as a sweep, according to its kind."""
    return (execute_run if request.kind == "run" else execute_sweep)(request, listener)


def load_finished_result(request: RunRequest, listener: RunListener) -> RunResult:
    """Report that the resumed run is already complete, and read its result from MLflow."""
    assert request.journal is not None
    setting = "train.epochs" if request.kind == "run" else "sweep.trials"
    listener.log_info(f"The {request.kind} has finished already. To extend it, raise {setting}.")
    store = TrackingStore.from_uri(resolve_specs(request.kind, request.config)[0].tracking.uri)
    return get_run(request.journal.key, store, listener)


def _check_job_inactive(job_plan: JobPlan, listener: RunListener) -> None:
    """Raise InputError if the submitted job is pending or running.

    A job's journal has no heartbeat until training starts, so the cluster has to be queried.
    """
    from orchestrator.commands.jobs import describe_jobs
    from orchestrator.remote.submissions import parse_submission

    submission = parse_submission(job_plan.submission_json)
    (job,) = describe_jobs([submission], listener)
    if job.status in ("pending", "running"):
        raise InputError(
            f"Job {submission.short_id} is {job.status} on {submission.destination}. "
            f"To stop it, run: orchestrator jobs stop {submission.short_id}"
        )
