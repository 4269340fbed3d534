"""The `runs`, `ui`, `sync` and `doctor` commands."""

from dataclasses import asdict
from typing import Annotated

import typer

from orchestrator.cli.options import ConfigDirOption, JsonOption, OverridesArgument
from orchestrator.commands.invocation import Invocation

app = typer.Typer()


@app.command()
def runs(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID] [KEY=VALUE]...",
            help="An id or id prefix, and overrides such as tracking.uri.",
        ),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, help="The maximum number of runs or trials to show.")
    ] = 20,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """List recent runs, or show one run or a sweep's leaderboard."""
    from orchestrator.commands.runs import get_run, get_store, list_runs
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output
    from orchestrator.console.run_views import render_run_list, render_summary

    overrides = list(arguments or ())
    run_id = overrides.pop(0) if overrides and "=" not in overrides[0] else None
    store = get_store(Invocation.from_overrides(overrides, config_dir))
    with ProgressDisplay() as display:
        result = get_run(run_id, store, display) if run_id else list_runs(store, limit, display)
    if not isinstance(result, list):
        if json:
            print_json(result.to_json())
        else:
            print_output(*render_summary(result, limit))
    elif json:
        print_json([run.to_json() for run in result])
    elif result:
        print_output(render_run_list(result))
    else:
        print_output("No runs yet. Try `orchestrator train experiment=digits`.")


@app.command()
def ui(
    overrides: OverridesArgument = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Default: the last port used, or 5000.")
    ] = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Serve the MLflow UI for the tracking store, on loopback."""
    from orchestrator.commands.ui import run_ui
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json

    def print_url(url: str) -> None:
        if json:
            print_json({"url": url})
        else:
            display.log_info(f"The MLflow UI is at {url}")

    with ProgressDisplay() as display:
        run_ui(Invocation.from_overrides(overrides, config_dir), port, display, print_url)


@app.command()
def sync(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Download cluster results, and export pending runs to MLflow."""
    from orchestrator.commands.runs import run_sync
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output
    from orchestrator.console.run_views import format_sync_result

    with ProgressDisplay() as display:
        result = run_sync(Invocation.from_overrides(overrides, config_dir), display)
    if json:
        print_json(asdict(result))
    else:
        print_output(*format_sync_result(result))


@app.command()
def doctor(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Compare each GPU fast path with the eager step instead.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Check the installation, device, tracking store and Ray."""
    from orchestrator.commands.doctor import run_doctor
    from orchestrator.console.output import print_json, print_output

    checks = []
    for check in run_doctor(Invocation.from_overrides(overrides, config_dir), gpu):
        checks.append(check)
        if not json:
            print_output(f"{'ok' if check.ok else 'FAILED':<7}{check.name:<9}{check.detail}")
    if json:
        print_json([asdict(check) for check in checks])
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)
