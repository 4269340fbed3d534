"""The Typer commands: argument parsing and exit status.

Each command imports its implementation when it runs, so that `--help` loads no heavy library.
"""
