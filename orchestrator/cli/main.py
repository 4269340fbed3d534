"""The entry point of the `orchestrator` command."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from orchestrator.cli import (
    cluster_commands,
    completion,
    model_commands,
    tracking_commands,
    training_commands,
)
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.startup import enable_fast_startup
from orchestrator.usercode.loaded_targets import LOADED_USER_TARGETS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (training_commands, model_commands, tracking_commands, cluster_commands, completion):
    app.add_typer(module.app)
app.add_typer(training_commands.config_app, name="config")
app.add_typer(cluster_commands.cluster_app, name="cluster")
app.add_typer(cluster_commands.jobs_app, name="jobs")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("orchestrator"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and sweep neural networks, with every run tracked in MLflow."""


def main() -> None:
    """Run the CLI. An `InputError` exits with status 2, any other `OrchestratorError` with 1."""
    enable_fast_startup()
    with skip_interpreter_teardown():
        try:
            app(prog_name="orchestrator")
        except OrchestratorError as error:
            from orchestrator.console.output import create_console, print_line

            print_line(create_console(stderr=True), f"Error: {error}", style="red")
            sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """After a `SystemExit`, exit without unloading PyTorch, which takes a second."""
    exit_status: object = None

    # Registered first, so that it runs after threads are joined and all other exit handlers ran.
    @atexit.register
    def exit_immediately() -> None:
        # User code may have left a file open, which only a full teardown flushes.
        if isinstance(exit_status, int) and not LOADED_USER_TARGETS:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    try:
        yield
    except SystemExit as system_exit:
        exit_status = system_exit.code
        raise
