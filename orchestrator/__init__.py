"""Train and sweep neural networks, with every run tracked in MLflow.

result = orchestrator.train(["experiment=digits"])
orchestrator.load(result.run_id).predict("seven.png")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api import (
        cluster_down,
        cluster_plan,
        cluster_status,
        cluster_up,
        doctor,
        evaluate,
        export,
        inspect_data,
        job_log,
        jobs,
        load,
        register,
        resume,
        runs,
        serve,
        stop_job,
        submit,
        sweep,
        sync,
        train,
        ui,
    )
    from orchestrator.driver.results import Interrupted, RunResult, SweepResult, TrialResult
    from orchestrator.errors import InputError, OrchestratorError
    from orchestrator.exports.result import Export
    from orchestrator.inference.model import Model
    from orchestrator.inference.results import Evaluation, Prediction
    from orchestrator.tracking.mlflow.registry import Registered

__all__ = [
    "Evaluation",
    "Export",
    "InputError",
    "Interrupted",
    "Model",
    "OrchestratorError",
    "Prediction",
    "Registered",
    "RunResult",
    "SweepResult",
    "TrialResult",
    "cluster_down",
    "cluster_plan",
    "cluster_status",
    "cluster_up",
    "doctor",
    "evaluate",
    "export",
    "inspect_data",
    "job_log",
    "jobs",
    "load",
    "register",
    "resume",
    "runs",
    "serve",
    "stop_job",
    "submit",
    "sweep",
    "sync",
    "train",
    "ui",
]
# Every other public name is a function in `orchestrator.api`.
_CLASS_MODULES = {
    "Evaluation": "inference.results",
    "Export": "exports.result",
    "InputError": "errors",
    "Interrupted": "driver.results",
    "Model": "inference.model",
    "OrchestratorError": "errors",
    "Prediction": "inference.results",
    "Registered": "tracking.mlflow.registry",
    "RunResult": "driver.results",
    "SweepResult": "driver.results",
    "TrialResult": "driver.results",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, because `--help` and every worker load this module."""
    if name not in __all__:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(f"orchestrator.{_CLASS_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
