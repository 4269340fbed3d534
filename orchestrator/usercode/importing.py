"""Imports the code of a snapshot, regardless of what has been edited or imported since."""

import hashlib
import importlib
import io
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

from orchestrator.storage.local import build_directory_atomically, ensure_home_subdirectory
from orchestrator.usercode.snapshot import CodeSnapshot

# The names and modules that were imported from a snapshot, as opposed to by the caller.
_SNAPSHOT_MODULES: set[tuple[str, ModuleType]] = set()


@dataclass
class _ImportState:
    """The sys.path entries of one snapshot, and the modules that have been imported from it."""

    search_path: list[str]
    top_level_names: set[str]
    is_modified: bool  # the working directory differs from the snapshot
    modules: dict[str, ModuleType] = field(default_factory=dict)


@contextmanager
def activate_snapshot(code: CodeSnapshot | None) -> Iterator[None]:
    """Make the modules in `code` replace any of the same names for the duration of the block.

    sys.path and the caller's modules are restored afterwards. The snapshot's modules stay in
    sys.modules, as after a normal import, if they match the working directory and shadow none of
    the caller's: pickling their objects requires that. `restore_user_modules` removes them.
    """
    if code is None:
        yield
        return
    state = _get_import_state(code)
    shadowed_modules = _pop_modules(state.top_level_names)
    sys.modules.update(state.modules)
    sys.path[:0] = state.search_path
    try:
        yield
    finally:
        for entry in state.search_path:
            sys.path.remove(entry)
        state.modules = _pop_modules(state.top_level_names)
        can_stay = not state.is_modified and _SNAPSHOT_MODULES.issuperset(shadowed_modules.items())
        _SNAPSHOT_MODULES.update(state.modules.items())
        sys.modules.update(state.modules if can_stay else shadowed_modules)


@contextmanager
def restore_user_modules() -> Iterator[None]:
    """Undo, on exit, the changes that `activate_snapshot` made to sys.modules in the block.

    Use this around a Python API call that returns no instance of the user's classes. A later
    import by the caller then creates a separate module, as if the call had not been made.
    """
    previous_modules = _find_installed_snapshot_modules()
    try:
        yield
    finally:
        for name in _find_installed_snapshot_modules():
            sys.modules.pop(name, None)  # a prediction server's thread may have just removed it
        for name, module in previous_modules.items():
            sys.modules.setdefault(name, module)


@cache
def _get_import_state(code: CodeSnapshot) -> _ImportState:
    # Prefer the working directory while it is unmodified, since code may read files next to itself.
    search_path = [str(code.working_directory)]
    if is_modified := bool(code.find_modified_files()):
        digest = hashlib.sha256(code.archive).hexdigest()[:24]
        directory = ensure_home_subdirectory("cache") / f"code-{digest}"
        extract_files = zipfile.ZipFile(io.BytesIO(code.archive)).extractall
        search_path.insert(0, str(build_directory_atomically(directory, extract_files)))
    importlib.invalidate_caches()
    return _ImportState(search_path, code.list_modules(), is_modified)


def _find_installed_snapshot_modules() -> dict[str, ModuleType]:
    return {
        name: module for name, module in list(_SNAPSHOT_MODULES) if sys.modules.get(name) is module
    }


def _pop_modules(top_level_names: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in top_level_names]
    return {name: sys.modules.pop(name) for name in names}
