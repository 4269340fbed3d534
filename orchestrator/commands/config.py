"""The `config` command: lists the config groups and resolves overrides, without importing torch."""

from pathlib import Path
from typing import Any

from orchestrator.commands.invocation import Invocation
from orchestrator.config.catalog import find_options
from orchestrator.config.overrides import format_dimension
from orchestrator.config.resolution import compose_cluster, compose_sweep
from orchestrator.config.settings import dump_settings
from orchestrator.redaction import redact_tree


def list_options(config_dir: Path | None) -> dict[str, dict[str, str]]:
    """Return a one-line summary of each option, by group and option name."""
    return {
        group: {name: option.summary for name, option in options.items()}
        for group, options in find_options(config_dir).items()
    }


def resolve_settings(invocation: Invocation) -> dict[str, Any]:
    """Validate the overrides as `train`, `sweep` or `cluster` would, and return all the settings.

    A swept key has its first value.
    """
    if any(key.partition(".")[0] == "cluster" for key in invocation.override_keys):
        cluster = compose_cluster(invocation.overrides, invocation.config_dir)
        return {"cluster": cluster.model_dump(mode="json")}
    config = compose_sweep(invocation.overrides, invocation.config_dir)
    settings = dump_settings(config.base_spec)
    space = {key: format_dimension(dimension) for key, dimension in config.requested_space.items()}
    settings["sweep"]["space"] = redact_tree(space)
    return settings
