"""The `_target_` names from outside this package that the process has resolved.

This is a separate module so that the CLI can read it at exit without importing pydantic.
"""

LOADED_USER_TARGETS: set[str] = set()
