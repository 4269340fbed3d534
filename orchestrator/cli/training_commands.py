"""The `train`, `sweep`, `resume`, `data` and `config` commands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ConfigDirOption, JsonOption, OverridesArgument
from orchestrator.commands.invocation import Invocation

if TYPE_CHECKING:
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.driver.listener import RunListener
    from orchestrator.driver.results import RunResult

app = typer.Typer()
config_app = typer.Typer(
    help="List the config groups, or show the resolved settings.", no_args_is_help=True
)
_EXIT_STATUS_BY_RUN_STATUS = {"finished": 0, "interrupted": 130}


@app.command()
def train(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Train one model, and test its best weights.

    Example: orchestrator train experiment=digits optim.lr=0.01
    """
    from orchestrator.commands.train import train

    _run_training_command(train, Invocation.from_overrides(overrides, config_dir), json)


@app.command()
def sweep(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Run a hyperparameter sweep, and test the best trial.

    Example: orchestrator sweep experiment=digits optim.lr=0.1,0.01
    """
    from orchestrator.commands.sweep import sweep

    _run_training_command(sweep, Invocation.from_overrides(overrides, config_dir), json)


@app.command()
def resume(
    run_id: Annotated[
        str, typer.Argument(metavar="ID", help="A run's or sweep's id or id prefix.")
    ],
    overrides: OverridesArgument = None,
    new_code: Annotated[
        bool, typer.Option("--new-code", help="Use the current source files, not the snapshot.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Resume a run or a sweep from its last checkpoint.

    Example: orchestrator resume 61366d11 train.epochs=40
    """
    from orchestrator.commands.resume import resume

    command = partial(resume, run_id, use_new_code=new_code)
    _run_training_command(command, Invocation.from_overrides(overrides), json)


@app.command()
def data(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    mosaic: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Output path for the mosaic of samples.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Validate and summarize the data, without training."""
    from orchestrator.commands.inspect_data import inspect_data
    from orchestrator.console.data_views import render_data_report
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.console.output import print_json, print_output

    with ProgressDisplay() as display:
        report = inspect_data(Invocation.from_overrides(overrides, config_dir), display, mosaic)
    if json:
        print_json(report.to_json())
    else:
        print_output(*render_data_report(report))


@config_app.command("list")
def list_options(config_dir: ConfigDirOption = None, json: JsonOption = False) -> None:
    """List the experiment, data, model, optimizer and cluster configs."""
    from orchestrator.commands.config import list_options
    from orchestrator.console.output import print_json, print_output

    groups = list_options(config_dir)
    if json:
        print_json(groups)
        return
    for group, options in groups.items():
        lines = (f"{f'{group}={name}':<27} {summary}".rstrip() for name, summary in options.items())
        print_output(*lines, "")


@config_app.command("show")
def show_settings(
    overrides: OverridesArgument = None,
    config_dir: ConfigDirOption = None,
    json: JsonOption = False,
) -> None:
    """Validate the overrides, and print the resolved settings."""
    from orchestrator.commands.config import resolve_settings
    from orchestrator.config.settings import format_yaml
    from orchestrator.console.output import print_json, print_output

    settings = resolve_settings(Invocation.from_overrides(overrides, config_dir))
    if json:
        print_json(settings)
    else:
        print_output(format_yaml(settings).rstrip())


def exit_with_result(result: "RunResult", display: "ProgressDisplay", json: bool) -> None:
    """Print `result`, and exit with the status that corresponds to `result.status`."""
    from orchestrator.console.output import print_json

    display.print_summary(result)
    if json:
        print_json(result.to_json())
    raise typer.Exit(_EXIT_STATUS_BY_RUN_STATUS.get(result.status, 1))


def _run_training_command(
    command: "Callable[[Invocation, RunListener], RunResult]", invocation: Invocation, json: bool
) -> None:
    from orchestrator.console.display import ProgressDisplay
    from orchestrator.driver.results import Interrupted

    try:
        with ProgressDisplay() as display:
            result = command(invocation, display)
    except Interrupted as interrupted:
        result = interrupted.result
    exit_with_result(result, display, json)
