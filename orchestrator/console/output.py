"""Printing to standard output and standard error. Rich markup is off, so user text is literal."""

import json
import os
import re
from functools import cache
from typing import Any, TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NON_TERMINAL_WIDTH = 240


def create_console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not (console.is_terminal or console.is_jupyter):
        console.width = _NON_TERMINAL_WIDTH
    return console


def sanitize_text(text: object) -> str:
    """Replace the control characters in `text`, so a file or class name cannot send escapes."""
    return _CONTROL_CHARACTERS.sub("?", str(text).encode(errors="replace").decode())


def print_line(console: Console, text: str, style: str = "") -> None:
    """Print `text` without wrapping, so that URLs and paths can be copied."""
    console.print(sanitize_text(text), style=style, soft_wrap=True)


def create_table(*headers: str) -> Table:
    """Create a table with `headers`. A header that starts with ">" right-aligns its column."""
    columns = [
        Column(
            sanitize_text(header.removeprefix(">")),
            justify="right" if header.startswith(">") else "left",
            overflow="fold",
        )
        for header in headers
    ]
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )


def add_row(table: Table, *cells: object, style: str = "") -> None:
    table.add_row(*map(sanitize_text, cells), style=style)


def print_output(*renderables: RenderableType) -> None:
    """Print a command's result on standard output."""
    console = create_console(stderr=False)
    for renderable in renderables:
        if isinstance(renderable, str):
            print_line(console, renderable)
        else:
            console.print(renderable)


@cache
def reserve_stdout() -> TextIO:
    """Return the original standard output, and redirect file descriptor 1 to standard error.

    This keeps the output of Ray and of user code out of a command's JSON.
    """
    original_stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return original_stdout


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), file=reserve_stdout(), flush=True)
