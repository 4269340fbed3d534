"""The names of a run's MLflow tags, metrics and artifacts. They are a stored format."""

import re
from functools import lru_cache

from orchestrator.spec.run import RunStatus

FORMAT_VERSION = 1

FORMAT_TAG = "orchestrator.format_version"
KEY_TAG = "orchestrator.key"
KIND_TAG = "orchestrator.kind"  # run, sweep, trial, or reruns (the parent of a sweep's replicates)
STATUS_TAG = "orchestrator.status"
REASON_TAG = "orchestrator.reason"
TRIAL_TAG = "orchestrator.trial"
PARAMS_TAG = "orchestrator.swept"  # a trial's swept values, as JSON
BEST_TRIAL_TAG = "orchestrator.best_trial"
BEST_KEY_TAG = "orchestrator.best_key"
TRAIN_COMMAND_TAG = "orchestrator.train_command"
SEED_CHECK_TAG = "orchestrator.seed_check"  # as JSON
HEARTBEAT_TAG = "orchestrator.heartbeat"  # the time of the last heartbeat, in milliseconds
# The best metrics of a resumable run, as JSON. They are a tag because metrics cannot be deleted.
BEST_SO_FAR_TAG = "orchestrator.best_so_far"
RESUMED_TAG = "orchestrator.resumed_with"
CHECKPOINTS_TAG = "orchestrator.checkpoints"
CLUSTER_TAG = "orchestrator.cluster"  # the name or address that the job was submitted to
BUNDLE_TAG = "orchestrator.bundle"  # a hash, to detect that another machine replaced the bundle
PARENT_TAG = "mlflow.parentRunId"
DATASET_CONTEXT_TAG = "mlflow.data.context"
TOP_LEVEL_RUNS_FILTER = f"tags.`{KIND_TAG}` != 'trial' AND tags.`{KIND_TAG}` != 'reruns'"
# Makes the MLflow UI open the experiment on its runs instead of its GenAI traces.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}

HEARTBEAT_INTERVAL_SECONDS = 15
HEARTBEAT_TIMEOUT_SECONDS = 600
HEARTBEAT_TIMEOUT_REASON = "The machine that ran the command stopped sending heartbeats."

BEST_PREFIX = "best_"  # for the metrics of the saved weights; unprefixed names are curves
SYSTEM_PREFIX = "system/"
BUNDLE_ARTIFACT = "bundle"
PLOTS_ARTIFACT = "pictures"

# MLflow has no status for pruned or diverged runs, so STATUS_TAG holds the exact status.
MLFLOW_STATUS: dict[RunStatus, str] = {
    "finished": "FINISHED",
    "pruned": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


def is_run_key(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}", text) is not None


@lru_cache(4096)
def sanitize_name(name: str) -> str:
    """Convert `name` to a valid MLflow metric or param name.

    MLflow rejects a whole batch if one name has an invalid character or is not a normalized path.
    """
    segments = re.sub(r"[^\w./ :-]", "_", name[:200]).split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", segment) for segment in segments)
