"""A copy of the user code that a run imports from the working directory, for workers and bundles.

The copy follows the imports of the run's targets instead of taking the working directory, which
leaks less and works when that directory is a whole home directory.
"""

import ast
import hashlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.errors import ConfigError
from orchestrator.formatting import format_list
from orchestrator.redaction import contains_secret

MAX_SNAPSHOT_BYTES = 10 * 10**6
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".txt")
_MAX_CONFIG_BYTES = 64 * 1000  # larger files are assumed to be data
_SECRET_FILE_STEM = re.compile(
    r"secrets?|credentials?|passwords?|(api|private)[_-]?keys?|^(token|keys?|kaggle)$", re.I
)
_NON_USER_MODULES = {"orchestrator", *sys.stdlib_module_names}


@dataclass(frozen=True)
class CodeSnapshot:
    working_directory: Path
    archive: bytes = field(repr=False)  # a zip file, which is identical for identical files
    excluded_files: tuple[str, ...] = ()  # Python files that git ignores or that contain a secret

    def read_files(self) -> dict[str, bytes]:
        """Return the content of each file, by its path relative to the working directory."""
        with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def list_modules(self) -> set[str]:
        """Return the names of the top-level modules and packages in the snapshot."""
        return {_get_top_level_name(name) for name in self.read_files()}

    def list_external_imports(self) -> set[str]:
        """Return the names of the top-level third-party modules that the snapshot imports."""
        sources = [content for name, content in self.read_files().items() if name.endswith(".py")]
        return set().union(*map(_find_imports, sources)) - self.list_modules() - _NON_USER_MODULES

    def compute_digest(self, targets: Iterable[str]) -> str:
        """Hash only the modules that `targets` are in and those that they import."""
        files, used_files = self.read_files(), dict[str, bytes]()
        pending, visited = {target.partition(".")[0] for target in targets}, set[str]()
        while pending := pending - visited:
            visited.add(module := pending.pop())
            for name, content in files.items():
                if _get_top_level_name(name) == module:
                    used_files[name] = content
                    pending |= _find_imports(content) if name.endswith(".py") else set()
        return hashlib.sha256(_build_archive(used_files)).hexdigest()

    def find_modified_files(self) -> list[str]:
        """Return the files that have since been changed in, or removed from, the directory."""
        return [
            name
            for name, content in self.read_files().items()
            if not _has_content(self.working_directory / name, content)
        ]


def create_snapshot(targets: Iterable[str], working_directory: Path) -> CodeSnapshot:
    """Copy the modules and packages in `working_directory` that `targets` are in or import."""
    files: dict[str, bytes] = {}
    excluded_files: list[str] = []
    pending, visited = {target.partition(".")[0] for target in targets}, set(_NON_USER_MODULES)
    gitignore = _GitIgnoreRules(working_directory)
    total_bytes = 0
    while pending := pending - visited:
        visited.add(module := pending.pop())
        for path in _find_module_files(module, working_directory):
            name, content = path.relative_to(working_directory).as_posix(), path.read_bytes()
            if path.suffix == ".py":
                pending |= _find_imports(content)
            if gitignore.is_ignored(path) or _is_secret_file(path, content):
                excluded_files += [name] if path.suffix == ".py" else []
                continue
            files[name] = content
            if (total_bytes := total_bytes + len(content)) > MAX_SNAPSHOT_BYTES:
                largest = sorted(files, key=lambda name: -len(files[name]))
                raise ConfigError(
                    f"Your code in {working_directory} is larger than "
                    f"{MAX_SNAPSHOT_BYTES // 10**6} MB. Add the files that the model does not need "
                    f"to .gitignore. The largest are {format_list(largest, 3)}."
                )
    return CodeSnapshot(working_directory, _build_archive(files), tuple(sorted(excluded_files)))


class _GitIgnoreRules:
    """Applies, without git, each .gitignore from the repository root down to a file."""

    def __init__(self, working_directory: Path) -> None:
        ancestors = (working_directory, *working_directory.parents)
        roots = (directory for directory in ancestors if (directory / ".git").exists())
        self._root = next(roots, working_directory)
        self._working_directory = working_directory
        self._get_rules = cache(self._read_rules)

    def is_ignored(self, path: Path) -> bool:
        """Return True if `path`, or a parent of it inside the working directory, is ignored."""
        return any(
            self._matches_rule(entry)
            for entry in (path, *path.parents)
            if self._working_directory in entry.parents
        )

    def _matches_rule(self, path: Path) -> bool:
        for directory in path.parents:  # the nearest .gitignore takes precedence
            name = path.relative_to(directory).as_posix() + ("/" if path.is_dir() else "")
            if (is_ignored := self._get_rules(directory).check_file(name).include) is not None:
                return is_ignored
            if directory == self._root:
                break
        return False

    def _read_rules(self, directory: Path) -> GitIgnoreSpec:
        path = directory / ".gitignore"
        lines = path.read_text("utf-8-sig", errors="replace").splitlines() if path.is_file() else []
        if directory in self._working_directory.parents:
            # Drop a rule such as scratch/ that would ignore the whole working directory.
            name = f"{self._working_directory.relative_to(directory)}/"
            lines = [
                line for line in lines if not GitIgnoreSpec.from_lines([line]).match_file(name)
            ]
        return GitIgnoreSpec.from_lines(lines)


def _find_module_files(module: str, directory: Path) -> Iterator[Path]:
    """Yield the files of the top-level `module`, if Python would import it from `directory`."""
    module_spec = PathFinder.find_spec(module, [str(directory), *sys.path])
    if module_spec is None:
        return
    if module_spec.submodule_search_locations is None:
        if module_spec.origin == str(directory / f"{module}.py"):
            yield directory / f"{module}.py"
        return
    if module_spec.origin not in (None, str(directory / module / "__init__.py")):
        return
    for parent, subdirectories, names in os.walk(directory / module):
        subdirectories[:] = sorted(name for name in subdirectories if name.isidentifier())
        # Config files count only next to code; elsewhere they are labels or other data.
        if any(name.endswith(".py") for name in names):
            yield from filter(_is_code_or_config, (Path(parent, name) for name in sorted(names)))


def _is_code_or_config(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    is_config = path.suffix in _CONFIG_SUFFIXES and path.stat().st_size <= _MAX_CONFIG_BYTES
    return path.suffix == ".py" or is_config


def _is_secret_file(path: Path, content: bytes) -> bool:
    text = content.decode(errors="replace")
    return bool(_SECRET_FILE_STEM.search(path.stem)) or contains_secret(text, path.suffix == ".py")


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _get_top_level_name(relative_path: str) -> str:
    return relative_path.partition("/")[0].removesuffix(".py")


def _find_imports(source: bytes) -> set[str]:
    """Return the top-level names of the absolute imports in `source`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # reported later, if the module is actually imported
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
    ]
    return {name.partition(".")[0] for name in names}


def _build_archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
