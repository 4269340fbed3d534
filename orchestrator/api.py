"""The public Python API: one function for each command.

Common parameters:

- `overrides` are Hydra overrides, as on the command line. A single string is split as by a shell.
- `config_dir` is a directory with additional config groups and experiments.
- `quiet` suppresses the progress and messages that are otherwise printed on standard error.
- `model` is a `RunResult`, a `Registered`, a bundle directory, a run's or sweep's id or id prefix,
  or `models:/NAME@ALIAS`.
- `trust` allows running the code in a bundle that was not trained in this home directory.

An invalid setting or input raises `InputError`. Each function imports its command when called, so
that training does not load the cluster or serving libraries.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from orchestrator.commands.invocation import Invocation
from orchestrator.console.display import MessagePrinter, ProgressDisplay
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import RunResult, SweepResult
from orchestrator.errors import BundleError, InputError
from orchestrator.tracking.mlflow.registry import Registered
from orchestrator.usercode.importing import restore_user_modules

if TYPE_CHECKING:
    from orchestrator.clusters.aws.plan import ClusterPlan
    from orchestrator.clusters.aws.status import ClusterStatus
    from orchestrator.commands.cluster import TeardownResult
    from orchestrator.commands.doctor import DoctorCheck
    from orchestrator.commands.inspect_data import DataReport
    from orchestrator.commands.jobs import JobInfo
    from orchestrator.exports.result import Export
    from orchestrator.inference.model import Model
    from orchestrator.inference.results import Evaluation
    from orchestrator.remote.submissions import JobSubmission
    from orchestrator.serving.server import PredictionServer
    from orchestrator.tracking.mlflow.sync import SyncResult

Overrides = Sequence[str]
ModelReference = str | Path | RunResult | Registered
OptionalPath = str | Path | None


# Training


def train(
    overrides: Overrides = (), *, config_dir: OptionalPath = None, quiet: bool = False
) -> RunResult:
    """Train one model with `overrides`, and test its best weights.

    A run that fails or diverges does not raise; check the result's `status` and `reason`. Ctrl-C
    saves a checkpoint and raises `Interrupted`, whose `result` can be passed to `resume`.
    """
    from orchestrator.commands.train import train

    return _run_training_command(train, Invocation.from_overrides(overrides, config_dir), quiet)


def sweep(
    overrides: Overrides = (), *, config_dir: OptionalPath = None, quiet: bool = False
) -> SweepResult:
    """Run a hyperparameter sweep, such as `["optim.lr=0.1,0.01"]`, and test the best trial.

    The result's `metrics` and `model` are the best trial's. Failures and Ctrl-C behave as in
    `train`.
    """
    from orchestrator.commands.sweep import sweep

    return _run_training_command(sweep, Invocation.from_overrides(overrides, config_dir), quiet)


def resume(
    run: str | RunResult, overrides: Overrides = (), *, new_code: bool = False, quiet: bool = False
) -> RunResult:
    """Resume `run`, a result or an id, from its last checkpoint. A sweep returns a `SweepResult`.

    `overrides` may change only resumable settings, such as `train.epochs`. With `new_code`, use
    the current source files instead of the run's code snapshot.
    """
    from orchestrator.commands.resume import resume

    command = partial(resume, run if isinstance(run, str) else run.key, use_new_code=new_code)
    return _run_training_command(command, Invocation.from_overrides(overrides), quiet)


def inspect_data(
    overrides: Overrides = (), *, config_dir: OptionalPath = None, quiet: bool = False
) -> "DataReport":
    """Prepare the data that `overrides` select, and report its splits, classes and duplicates."""
    from orchestrator.commands.inspect_data import inspect_data

    with restore_user_modules(), _open_listener(quiet) as listener:
        return inspect_data(Invocation.from_overrides(overrides, config_dir), listener)


# Trained models


def load(model: ModelReference, overrides: Overrides = (), *, trust: bool = False) -> "Model":
    """Load `model` for prediction.

    `model` is a result, a bundle directory, an id or `models:/NAME@ALIAS`. A bundle that contains
    code and was trained elsewhere requires `trust`.
    """
    from orchestrator.commands.load import load_model

    invocation = Invocation.from_overrides(overrides)
    return load_model(_get_model_location(model), invocation, MessagePrinter(), trust)


def evaluate(
    model: ModelReference, overrides: Overrides = (), *, trust: bool = False, quiet: bool = False
) -> "Evaluation":
    """Evaluate `model` on its test split, or on the labeled data in the `data.path` override."""
    from orchestrator.commands.evaluate import evaluate_model

    invocation = Invocation.from_overrides(overrides)
    with restore_user_modules(), _open_listener(quiet) as listener:
        return evaluate_model(_get_model_location(model), invocation, listener, trust)


def register(model: ModelReference, name: str, overrides: Overrides = ()) -> Registered:
    """Add `model` to MLflow's registry as the next version of `name`, `NAME` or `NAME@ALIAS`."""
    from orchestrator.commands.register import register_bundle

    # Prefer the run id to the bundle directory, so that the version links to its run.
    run_id = model.run_id if isinstance(model, RunResult) else None
    location = run_id or _get_model_location(model)
    return register_bundle(location, name, Invocation.from_overrides(overrides), MessagePrinter())


def export(
    model: ModelReference,
    overrides: Overrides = (),
    *,
    format: str | None = None,
    out: OptionalPath = None,
    int8: bool = False,
    trust: bool = False,
    quiet: bool = False,
) -> "Export":
    """Export `model` to the file `out`, after verifying its outputs against `Model.predict`.

    `format` is "onnx" or "executorch"; by default it follows the extension of `out`, or else is
    "onnx". `int8` quantizes the model, and reports the change in size, latency and accuracy.
    """
    from orchestrator.commands.export import export_model

    location, invocation = _get_model_location(model), Invocation.from_overrides(overrides)
    with restore_user_modules(), _open_listener(quiet) as listener:
        return export_model(
            location, invocation, listener, format=format, out=out, int8=int8, trust=trust
        )


def serve(
    model: ModelReference,
    overrides: Overrides = (),
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    trust: bool = False,
    wait: bool = True,
) -> "PredictionServer":
    """Serve a web page and a JSON API for `model` on `host`, until interrupted.

    `port` defaults to 8000 or the next free port; 0 selects any free port. If `wait` is false,
    return at once; the server then runs until its `stop()` is called.
    """
    from orchestrator.commands.serve import serve_until_signaled, start_server

    printer, invocation = MessagePrinter(), Invocation.from_overrides(overrides)
    server = start_server(_get_model_location(model), invocation, host, port, printer, trust)
    if wait:
        serve_until_signaled(server, printer.log_info)
    return server


# Tracking and diagnostics


@overload
def runs(*, overrides: Overrides = (), limit: int = 20) -> list[RunResult]: ...
@overload
def runs(run_id: str, *, overrides: Overrides = ()) -> RunResult: ...
def runs(
    run_id: str | None = None, *, overrides: Overrides = (), limit: int = 20
) -> RunResult | list[RunResult]:
    """Return the `limit` most recent runs and sweeps, or the one with the id or prefix `run_id`.

    A sweep includes its trials only when it is requested by `run_id`. The `tracking.uri` override
    selects another store.
    """
    from orchestrator.commands.runs import get_run, get_store, list_runs

    store = get_store(Invocation.from_overrides(overrides))
    if run_id is None:
        return list_runs(store, limit, MessagePrinter())
    return get_run(run_id, store, MessagePrinter())


def ui(overrides: Overrides = (), *, port: int | None = None) -> None:
    """Serve the MLflow UI on loopback until interrupted. `port` defaults to the last one used."""
    from orchestrator.commands.ui import run_ui

    with ProgressDisplay() as display:
        run_ui(Invocation.from_overrides(overrides), port, display, display.log_info)


def sync(overrides: Overrides = ()) -> "SyncResult":
    """Download cluster jobs' results, and export to MLflow what an outage or crash left pending."""
    from orchestrator.commands.runs import run_sync

    return run_sync(Invocation.from_overrides(overrides), MessagePrinter())


def doctor(overrides: Overrides = (), *, gpu: bool = False) -> "list[DoctorCheck]":
    """Check the packages, home directory, device, tracking store, Ray and AWS configuration.

    With `gpu`, compare each GPU fast path with the eager training step instead. A failed check
    does not raise; its `ok` is false.
    """
    from orchestrator.commands.doctor import run_doctor

    return list(run_doctor(Invocation.from_overrides(overrides), gpu))


# Clusters and jobs


def cluster_plan(overrides: Overrides = (), *, config_dir: OptionalPath = None) -> "ClusterPlan":
    """Return the AWS resources and the maximum cost of a cluster, without creating anything."""
    from orchestrator.commands.cluster import plan_cluster

    return plan_cluster(Invocation.from_overrides(overrides, config_dir), MessagePrinter())


def cluster_up(
    overrides: Overrides = (),
    *,
    yes: bool = False,
    wait: bool = True,
    config_dir: OptionalPath = None,
    quiet: bool = False,
) -> "ClusterStatus":
    """Start a cluster on AWS, and with `wait`, block until its head node accepts jobs.

    Without `yes`, create nothing and raise `InputError` with the maximum cost.
    """
    from orchestrator.commands.cluster import start_cluster

    def confirm_cost(plan: "ClusterPlan") -> bool:
        if not yes:
            raise InputError(
                f"The cluster may cost up to ${plan.max_usd:,.2f}. To confirm, pass yes=True."
            )
        return True

    invocation = Invocation.from_overrides(overrides, config_dir)
    with _open_listener(quiet) as listener:
        return start_cluster(invocation, listener, confirm_cost, wait)


@overload
def cluster_status(*, region: str | None = None) -> "list[ClusterStatus]": ...
@overload
def cluster_status(name: str, *, region: str | None = None) -> "ClusterStatus": ...
def cluster_status(
    name: str | None = None, *, region: str | None = None
) -> "ClusterStatus | list[ClusterStatus]":
    """Return the nodes, cost so far and remaining time of the cluster `name`, or of all."""
    from orchestrator.commands.cluster import get_cluster_status

    return get_cluster_status(_build_cluster_invocation(name, region))


def cluster_down(
    name: str, *, region: str | None = None, now: bool = False, quiet: bool = False
) -> "TeardownResult":
    """Terminate the cluster `name` and delete its AWS resources, but keep its results.

    Unless `now` is true, wait for its jobs to save a checkpoint first.
    """
    from orchestrator.commands.cluster import tear_down_cluster

    with _open_listener(quiet) as listener:
        return tear_down_cluster(_build_cluster_invocation(name, region), listener, now)


def submit(
    verb: Literal["train", "sweep", "resume"],
    overrides: Overrides = (),
    *,
    cluster: str | None = None,
    address: str | None = None,
    wait: bool = True,
    requirements: OptionalPath = None,
    install: bool = False,
    new_code: bool = False,
    config_dir: OptionalPath = None,
    quiet: bool = False,
) -> "RunResult | JobInfo":
    """Run the command `verb` on a cluster. Return its result, or the job if `wait` is false.

    `cluster` names a cluster from `cluster_up`; `address` is the dashboard URL of any Ray cluster.
    `requirements` is a requirements file that replaces the inferred packages. `install` also
    installs orchestrator's dependencies, for nodes that have only Ray. For "resume", the first
    item of `overrides` is the run's id, and `new_code` is as in `resume`.
    """
    from orchestrator.commands.submit import SubmitOptions, submit_job

    invocation = Invocation.from_overrides(overrides, config_dir)
    requirements_file = Path(requirements) if requirements else None
    options = SubmitOptions(
        verb, invocation, cluster, address, requirements_file, install, new_code
    )
    with restore_user_modules(), _open_listener(quiet) as listener:
        result = submit_job(options, listener, wait)
    if isinstance(listener, ProgressDisplay) and isinstance(result, RunResult):
        listener.print_summary(result)
    return result


def jobs(
    *, cluster: str | None = None, address: str | None = None, limit: int = 20
) -> "list[JobInfo]":
    """Return the `limit` newest jobs from this machine, or of `cluster` or `address` if given."""
    from orchestrator.commands.jobs import describe_jobs, list_submissions

    printer = MessagePrinter()
    return describe_jobs(list_submissions(cluster, address, printer)[:limit], printer)


def job_log(job: "str | JobInfo") -> str:
    """Return the log of `job`, a `JobInfo` or an id, even after its cluster has terminated."""
    from orchestrator.commands.jobs import get_job_log

    return get_job_log(_get_submission(job), MessagePrinter())


def stop_job(job: "str | JobInfo") -> "JobInfo":
    """Stop `job`, a `JobInfo` or an id, and wait until it has saved a checkpoint."""
    from orchestrator.commands.jobs import stop_job

    return stop_job(_get_submission(job), MessagePrinter())


def _run_training_command[Result: RunResult](
    command: Callable[[Invocation, RunListener], Result], invocation: Invocation, quiet: bool
) -> Result:
    with restore_user_modules(), _open_listener(quiet) as listener:
        result = command(invocation, listener)
    if isinstance(listener, ProgressDisplay):
        listener.print_summary(result)
    return result


def _open_listener(quiet: bool) -> AbstractContextManager[RunListener]:
    return nullcontext(RunListener()) if quiet else ProgressDisplay()


def _get_model_location(model: ModelReference) -> str | Path:
    if isinstance(model, Registered):
        return model.uri
    if not isinstance(model, RunResult):
        return model
    if (location := model.model or model.run_id) is None:
        raise BundleError(f"Run {model.name} ({model.status}) has no model. Choose another run.")
    return location


def _get_submission(job: "str | JobInfo") -> "JobSubmission":
    from orchestrator.commands.jobs import find_submission

    if isinstance(job, str):
        return find_submission(job, None, None, MessagePrinter())
    return job.submission


def _build_cluster_invocation(name: str | None, region: str | None) -> Invocation:
    settings = {"cluster.name": name, "cluster.region": region}
    return Invocation([f"{key}={value}" for key, value in settings.items() if value is not None])
