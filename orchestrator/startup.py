"""Faster imports for the processes that orchestrator owns: the CLI, a cluster job, a Ray worker.

A program that calls the Python API never enables these, so its modules stay unchanged.
"""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_is_enabled = False


def enable_fast_startup() -> None:
    """Enable `defer_imports` and collect garbage less often, for the rest of this process."""
    global _is_enabled
    _is_enabled = True
    # Importing torch and Lightning creates a million long-lived objects, which the garbage
    # collector would otherwise scan repeatedly.
    gc.set_threshold(100_000)


@contextmanager
def defer_imports(names_by_module: Mapping[str, Sequence[str]]) -> Iterator[None]:
    """Within the block, put a placeholder in `sys.modules` for each key of `names_by_module`.

    This skips heavy modules that a library imports but does not use. A listed name imports the real
    module when it is used, and any other name imports it at once. `importlib.util.LazyLoader` would
    not help, because `from module import name` triggers it.
    """
    if not _is_enabled:
        yield
        return
    for module_name, names in names_by_module.items():
        placeholder = _Placeholder(module_name)
        # `from` only tests that __path__ exists; importing a submodule iterates over it.
        for name in (*names, "__path__"):
            setattr(placeholder, name, _LazyAttribute(module_name, name))
        sys.modules.setdefault(module_name, placeholder)
    try:
        yield
    finally:
        for module_name in names_by_module:
            _remove_placeholders(module_name)


class _LazyAttribute:
    def __init__(self, module_name: str, name: str) -> None:
        self._module_name, self._name = module_name, name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_import_attribute(self._module_name, self._name), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _import_attribute(self._module_name, self._name)(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        yield from _import_attribute(self._module_name, self._name)


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` reads these on every module
            raise AttributeError(name)
        return _import_attribute(self.__name__, name)


def _import_attribute(module_name: str, name: str) -> Any:
    _remove_placeholders(module_name)
    return getattr(import_module(module_name), name)


def _remove_placeholders(module_name: str) -> None:
    """Remove the placeholders in `module_name`'s package, whose modules import each other."""
    package = module_name.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if type(module) is _Placeholder and name.partition(".")[0] == package:
            del sys.modules[name]
