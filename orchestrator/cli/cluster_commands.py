"""The Typer commands `cluster`, `submit` and `jobs`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ConfigDirOption, JsonOption
from orchestrator.commands.invocation import Invocation
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.clusters.aws.plan import ClusterPlan

app = typer.Typer()
cluster_app = typer.Typer(
    help="Plan, start, inspect and terminate a cluster on AWS.", no_args_is_help=True
)
jobs_app = typer.Typer(
    help="List submitted jobs, read their logs, or stop one.", no_args_is_help=True
)

ClusterSettingsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME] [KEY=VALUE]...",
        help="The cluster's name, then cluster=PRESET and cluster.* overrides.",
        show_default=False,
    ),
]
ClusterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A cluster started by `cluster up`.")
]
AddressOption = Annotated[
    str | None, typer.Option(metavar="URL", help="The dashboard URL of any Ray cluster.")
]
JobIdArgument = Annotated[str, typer.Argument(metavar="ID", help="A job id, or a prefix of it.")]


@cluster_app.command("plan")
def run_cluster_plan(
    settings: ClusterSettingsArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Show the resources to create and the maximum cost, without creating anything."""
    from orchestrator.commands.cluster import plan_cluster
    from orchestrator.console.cluster_views import render_cluster_plan
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        plan = plan_cluster(_build_invocation(settings, config_dir), display)
    if json:
        print_json(plan.to_json())
    else:
        print_output(*render_cluster_plan(plan))


@cluster_app.command("up")
def run_cluster_up(
    settings: ClusterSettingsArgument = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the cost confirmation.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until the head accepts jobs.")] = True,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Start a cluster, which terminates itself when it is idle or its budget is spent.

    For example: orchestrator cluster up cluster=aws cluster.name=lab cluster.budget_usd=20
    """
    from orchestrator.commands.cluster import start_cluster
    from orchestrator.console.cluster_views import render_cluster_plan, render_cluster_status
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json

    def confirm_plan(plan: "ClusterPlan") -> bool:
        with display.pause():
            display.print_renderables(*render_cluster_plan(plan), "")
            if not (yes or sys.stdin.isatty()):
                raise InputError(
                    "Cannot prompt, because standard input is not a terminal. To accept this "
                    "plan, add --yes."
                )
            return yes or typer.confirm(f"Spend up to ${plan.max_usd:,.2f}?", err=True)

    with ProgressDisplay() as display:
        status = start_cluster(_build_invocation(settings, config_dir), display, confirm_plan, wait)
    if json:
        print_json(status.to_json())
    display.print_renderables(*render_cluster_status(status), "")
    display.log_info(f"Next: orchestrator submit --cluster {status.name} sweep experiment=...")


@cluster_app.command("status")
def run_cluster_status(
    settings: ClusterSettingsArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Show the nodes, cost so far and remaining time of one cluster, or of all clusters."""
    from orchestrator.commands.cluster import get_cluster_status
    from orchestrator.console.cluster_views import render_cluster_status
    from orchestrator.console.output import print_json, print_output

    result = get_cluster_status(_build_invocation(settings, config_dir))
    statuses = result if isinstance(result, list) else [result]
    if json:
        documents = [status.to_json() for status in statuses]
        print_json(documents if isinstance(result, list) else documents[0])
    elif statuses:
        lines = [line for status in statuses for line in ("", *render_cluster_status(status))]
        print_output(*lines[1:])
    else:
        print_output("No clusters.")


@cluster_app.command("down")
def run_cluster_down(
    settings: ClusterSettingsArgument = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for jobs to checkpoint.")] = False,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Terminate a cluster and delete its AWS resources. Its results are kept."""
    from orchestrator.commands.cluster import tear_down_cluster
    from orchestrator.console.cluster_views import render_teardown_result
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        result = tear_down_cluster(_build_invocation(settings, config_dir), display, now)
    if json:
        print_json(asdict(result))
    else:
        print_output(*render_teardown_result(result))


@cluster_app.command("dashboard")
def run_cluster_dashboard(
    settings: ClusterSettingsArgument = None, config_dir: ConfigDirOption = None
) -> None:
    """Open an SSH tunnel to a cluster's Ray dashboard."""
    from orchestrator.commands.cluster import serve_dashboard
    from orchestrator.console.display import ProgressDisplay

    with ProgressDisplay() as display:
        serve_dashboard(_build_invocation(settings, config_dir), display)


@app.command("submit")
def run_submit(
    verb: Annotated[str, typer.Argument(metavar="train|sweep|resume", show_default=False)],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID] [KEY=VALUE]...", help="That command's arguments.", show_default=False
        ),
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    wait: Annotated[bool, typer.Option(help="Follow the job's log, then show its result.")] = True,
    requirements: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Install these requirements instead of inferred ones."),
    ] = None,
    install: Annotated[
        bool,
        typer.Option(
            "--install", help="Install orchestrator's dependencies on nodes with only Ray."
        ),
    ] = False,
    new_code: Annotated[
        bool, typer.Option("--new-code", help="Resume with your current code, not the snapshot.")
    ] = False,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Run a command on a cluster. Ctrl-C leaves it running there.

    For example: orchestrator submit --cluster lab sweep experiment=mnist_cnn sweep.trials=64
    """
    from orchestrator.cli.training_commands import exit_with_result
    from orchestrator.commands.jobs import JobInfo
    from orchestrator.commands.submit import SubmitOptions, submit_job
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json

    invocation = Invocation.from_overrides(arguments, config_dir)
    options = SubmitOptions(verb, invocation, cluster, address, requirements, install, new_code)
    with ProgressDisplay() as display:
        outcome = submit_job(options, display, wait)
    if not isinstance(outcome, JobInfo):
        exit_with_result(outcome, display, json)
    elif json:
        print_json(outcome.to_json())


@jobs_app.command("list")
def run_jobs_list(
    cluster: ClusterOption = None,
    address: AddressOption = None,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number of jobs to show.")] = 20,
    json: JsonOption = False,
) -> None:
    """List the jobs submitted from this machine, or all jobs of one cluster."""
    from orchestrator.commands.jobs import describe_jobs, list_submissions
    from orchestrator.console.cluster_views import render_job_list
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        jobs = describe_jobs(list_submissions(cluster, address, display)[:limit], display)
    if json:
        print_json([job.to_json() for job in jobs])
    elif jobs:
        print_output(render_job_list(jobs))
    else:
        print_output("No jobs yet. `orchestrator submit` starts one.")


@jobs_app.command("logs")
def run_jobs_logs(
    job_id: JobIdArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new lines until the job exits.")
    ] = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
) -> None:
    """Print a job's log, even after its cluster has terminated."""
    from orchestrator.commands.jobs import find_submission, follow_job_log, get_job_log
    from orchestrator.console.display import MessagePrinter
    from orchestrator.console.output import print_output

    printer = MessagePrinter()
    job = find_submission(job_id, cluster, address, printer)
    if follow:
        follow_job_log(job, printer, print_output)
    else:
        print_output(get_job_log(job, printer).rstrip())


@jobs_app.command("stop")
def run_jobs_stop(
    job_id: JobIdArgument,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    json: JsonOption = False,
) -> None:
    """Checkpoint and stop a job. It can be resumed later."""
    from orchestrator.commands.jobs import find_submission, format_resume_hint, stop_job
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        job = stop_job(find_submission(job_id, cluster, address, display), display)
    if json:
        print_json(job.to_json())
    else:
        hint = f" {format_resume_hint(job.submission)}" if job.status != "finished" else ""
        print_output(f"{job.submission.short_id} is {job.status}.{hint}")


def _build_invocation(settings: list[str] | None, config_dir: Path | None) -> Invocation:
    """Parse `settings`, whose first argument may be NAME as a shorthand for cluster.name=NAME."""
    overrides = list(settings or ())
    if overrides and "=" not in overrides[0]:
        overrides[0] = f"cluster.name={overrides[0]}"
    return Invocation.from_overrides(overrides, config_dir)
