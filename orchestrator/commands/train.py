"""The `train` command."""

from orchestrator.commands.invocation import Invocation
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.driver.controller import execute_run
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import RunResult
from orchestrator.driver.session import RunRequest


def train(invocation: Invocation, listener: RunListener) -> RunResult:
    """Start a new run with the overrides of `invocation`."""
    config = UnresolvedConfig.for_run(invocation.overrides, invocation.config_dir)
    command = invocation.format_command("train")
    return execute_run(RunRequest("run", config, command, invocation.override_keys), listener)
