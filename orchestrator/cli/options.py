"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def _reserve_stdout_for_json(is_json: bool) -> bool:
    if is_json:
        from orchestrator.console.output import reserve_stdout

        reserve_stdout()
    return is_json


OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Hydra overrides.", show_default=False),
]
ConfigDirOption = Annotated[
    Path | None,
    typer.Option(
        "--config-dir", metavar="DIR", help="A directory of extra config groups and experiments."
    ),
]
JsonOption = Annotated[
    bool,
    typer.Option(
        "--json", callback=_reserve_stdout_for_json, help="Print one JSON value on standard output."
    ),
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run's or sweep's id or id prefix, a bundle directory, or models:/NAME@ALIAS.",
    ),
]
TrustOption = Annotated[
    bool, typer.Option("--trust", help="Allow running the code in a bundle trained elsewhere.")
]
