"""Execution of a submitted job on the cluster's head, from the journal that `submit` published."""

import os
from pathlib import Path

from orchestrator.clusters.backend import load_mlflow_credentials
from orchestrator.commands.resume import execute_request
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import Interrupted
from orchestrator.driver.resume import lock_journal_for_resume
from orchestrator.driver.session import RunRequest
from orchestrator.errors import ClusterError, OrchestratorError
from orchestrator.remote.submissions import parse_submission
from orchestrator.spec.data import resolve_paths_against
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.records import PlanRecord
from orchestrator.tracking.remote_journals import STOPPED_BEFORE_TRAINING, JobExitRecord


def execute_job(key: str, location: str, job_id: str, listener: RunListener) -> JobExitRecord:
    """Run the Ray job `job_id`, whose journal `key` is replicated under `location`."""
    try:
        status = _execute_plan(key, location, job_id, listener)
    except Interrupted:
        status = "interrupted"
    except KeyboardInterrupt:
        return STOPPED_BEFORE_TRAINING
    except OrchestratorError as error:
        return JobExitRecord("failed", str(error))
    return JobExitRecord(status, is_delivered=not Journal(key).pending_path.exists())


def _execute_plan(key: str, location: str, job_id: str, listener: RunListener) -> str:
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # the plan determines the tracking store
    locked_journal = lock_journal_for_resume(key, {"checkpoint.path": location}, listener)
    with locked_journal as (journal, history):
        plan = history.get_state_records(PlanRecord)[-1]
        if plan.job is None or plan.job.job_id != job_id:
            raise ClusterError(f"Run {key[:8]} was resumed elsewhere after this job was submitted.")
        if server_uri := plan.job.overrides["tracking.uri"]:
            submission = parse_submission(plan.job.submission_json)
            load_mlflow_credentials(submission.cluster_reference, server_uri)
        # With compute.address set, even a single run trains on a worker and not on the head.
        overrides = plan.job.overrides | {"compute.address": os.environ["RAY_ADDRESS"]}
        config = UnresolvedConfig.from_yaml(plan.config_yaml).with_overrides(overrides)
        request = RunRequest(
            plan.run_kind, config, plan.job.submit_command, journal=journal, plan=plan
        )
        with resolve_paths_against(Path(plan.working_directory), Path(plan.job.home_directory)):
            return execute_request(request, listener).status
