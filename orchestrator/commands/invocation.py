"""The arguments that every command takes, from a shell or from Python."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.redaction import redact


@dataclass(frozen=True)
class Invocation:
    """A command's Hydra overrides and its `--config-dir`."""

    overrides: list[str]
    config_dir: Path | None = None

    @classmethod
    def from_overrides(
        cls, overrides: Sequence[str] | None, config_dir: str | Path | None = None
    ) -> Self:
        """Create an invocation. If `overrides` is a single string, split it as a shell would."""
        arguments = shlex.split(overrides) if isinstance(overrides, str) else list(overrides or ())
        return cls(arguments, Path(config_dir) if config_dir else None)

    @property
    def override_keys(self) -> list[str]:
        return [override.partition("=")[0].lstrip("+") for override in self.overrides]

    def format_command(self, name: str) -> str:
        """Return the command line of the subcommand `name`, with secrets redacted."""
        options = ["--config-dir", str(self.config_dir)] if self.config_dir else []
        return shlex.join(["orchestrator", name, *options, *map(redact, self.overrides)])
