"""The best trial of a sweep: its model, its test metrics and the config that reproduces it."""

import shlex
from itertools import pairwise

from orchestrator.config.overrides import format_override
from orchestrator.config.settings import dump_settings, format_yaml
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import SweepResult, TrialResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.scoring import ScoredSplit, score_test_split
from orchestrator.protocol import TrainingJob, ValidationEvent
from orchestrator.redaction import redact_tree
from orchestrator.spec.objective import select_summary_metrics
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import Params
from orchestrator.tracking import names
from orchestrator.tracking.records import TrialComparison
from orchestrator.tracking.tracker import Tracker

# These settings describe how the sweep ran, not what it found.
_SWEEP_ONLY_PREFIXES = ("sweep.", "checkpoint.path", "compute.address", "tracking.wait_seconds")
_CONFIG_HEADER = """\
# @package _global_
# The sweep's winner. Save this as DIR/experiment/winner.yaml, and run
#   orchestrator train --config-dir DIR experiment=winner
"""


def promote_best_trial(
    sweep: RunLogger[SweepResult], best_run: RunLogger[TrialResult], tracker: Tracker
) -> None:
    """Make the bundle, metrics and epoch count of `best_run` those of `sweep`."""
    result, trial = sweep.result, best_run.result
    result.model, result.epochs = best_run.bundle_directory, trial.epochs
    result.metrics = dict(trial.metrics)
    tracker.log_artifact(sweep.key, best_run.bundle_directory)
    sweep.log_tags({names.BEST_TRIAL_TAG: str(trial.number), names.BEST_KEY_TAG: best_run.key})


def score_best_trial(
    sweep: RunLogger[SweepResult],
    best_run: RunLogger[TrialResult],
    job: TrainingJob,
    validation: ValidationEvent,
    listener: RunListener,
) -> ScoredSplit | None:
    """Log the final metrics of `sweep`, test its model, and copy the test metrics to `best_run`."""
    sweep.log_final_best(validation.metrics)
    sweep.log_scalar_metrics({"epoch": sweep.result.epochs})
    test_scores = score_test_split(job, validation, sweep, listener)
    metrics = sweep.result.metrics
    best_run.log_test_metrics({k: v for k, v in metrics.items() if k not in validation.metrics})
    return test_scores


def log_trial_comparison(
    sweep: RunLogger[SweepResult],
    metrics: dict[str, float],
    swept_keys: list[str],
    tracker: Tracker,
) -> None:
    """Log the MLflow view that ranks the trials, given the best trial's validation `metrics`."""
    objective = sweep.result.objective
    _, sign = objective.get_metric_and_sign(metrics)
    metric_names = select_summary_metrics(metrics, objective)
    comparison = TrialComparison(sweep.result.name, metric_names, sign > 0, swept_keys)
    tracker.log_comparison(sweep.key, comparison)


def log_best_trial_config(sweep: RunLogger[SweepResult], spec: RunSpec, overrides: Params) -> None:
    """Save the best trial's `spec` as an experiment file, and its `overrides` as a command."""
    settings = dump_settings(spec)
    del settings["sweep"], settings["tracking"]["uri"]
    del settings["checkpoint"]["path"], settings["compute"]["address"]
    sweep.save_artifact("winner.yaml", _CONFIG_HEADER + format_yaml(settings))
    arguments = ["orchestrator", "train"]
    for option, value in pairwise(shlex.split(sweep.shared_tags["command"])):
        if option == "--config-dir":
            arguments += [option, value]
    for key, value in redact_tree(overrides).items():
        if not key.startswith(_SWEEP_ONLY_PREFIXES) and (value or key != "tracking.uri"):
            arguments.append(format_override(key, value))
    sweep.result.train_command = shlex.join(arguments)
    sweep.log_tags({names.TRAIN_COMMAND_TAG: sweep.result.train_command})
