"""Context managers that change process-wide state temporarily and restore it on exit."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def patch_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables`, for libraries that have no other configuration API."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace the attribute `name` of the module, class or instance `owner` with `value`.

    Raise AttributeError if the attribute does not exist, because a plain assignment would silently
    have no effect after an upstream rename.
    """
    getattr(owner, name)
    is_inherited = name not in vars(owner)
    original = vars(owner).get(name)  # getattr would bind a method or unwrap a staticmethod.
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
