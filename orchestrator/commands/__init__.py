"""One module per command, shared by the CLI and the Python API."""
