"""The `sweep` command."""

from orchestrator.commands.invocation import Invocation
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.driver.listener import RunListener
from orchestrator.driver.results import SweepResult
from orchestrator.driver.session import RunRequest
from orchestrator.sweeps.execution import execute_sweep


def sweep(invocation: Invocation, listener: RunListener) -> SweepResult:
    """Start a new sweep with the overrides of `invocation`."""
    config = UnresolvedConfig.for_sweep(invocation.overrides, invocation.config_dir)
    command = invocation.format_command("sweep")
    return execute_sweep(RunRequest("sweep", config, command, invocation.override_keys), listener)
