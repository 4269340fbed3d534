"""The pip requirements that a submitted job installs for the user's code."""

import json
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from orchestrator.errors import ConfigError
from orchestrator.progress import ProgressReporter
from orchestrator.redaction import redact
from orchestrator.remote.packaging import (
    get_installed_version,
    get_package_requirements,
    get_transitive_dependencies,
    pin_installed_version,
)

_DEFAULT_FILE = Path("requirements.txt")
_INCLUDE_OPTION = re.compile(r"(?:-r|--requirement)[ =]*(.+)")
_INDEX_OPTION = re.compile(r"(-i|--(extra-)?index-url|-f|--find-links)[ =]*https?://|--pre$")
_HASH_OPTION = re.compile(r"\s--hash[ =]\S+")
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{\w+\}")  # pip expands these on the node
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")


def find_requirements(
    modules: set[str], requirements_file: Path | None, reporter: ProgressReporter
) -> list[str]:
    """Return the requirement lines for user code that imports `modules`.

    If `requirements_file` is given, use only that file. Otherwise use ./requirements.txt and the
    installed distributions that provide `modules`. Omit orchestrator's own dependencies.
    """
    if requirements_file is not None:
        return list(dict.fromkeys(_parse_file(requirements_file, reporter)))
    if not modules:
        return []
    declared = list(_parse_file(_DEFAULT_FILE, reporter)) if _DEFAULT_FILE.is_file() else []
    declared_names = {canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in declared}
    distributions = metadata.packages_distributions()
    imported_names = {
        canonicalize_name(name) for module in modules for name in distributions.get(module, ())
    }
    undeclared = imported_names - declared_names - get_transitive_dependencies() - {"orchestrator"}
    return list(dict.fromkeys([*declared, *_pin_index_packages(sorted(undeclared), reporter)]))


def get_base_requirements() -> list[str]:
    """Return pins for orchestrator's own requirements, for nodes that have only Ray."""
    return [
        pin_installed_version(requirement.name, requirement.extras)
        for requirement in get_package_requirements()
        if requirement.name != "ray"
    ]


def _parse_file(
    file: Path, reporter: ProgressReporter, included_files: tuple[Path, ...] = ()
) -> Iterator[str]:
    for line in _read_logical_lines(file):
        literal_text = _ENVIRONMENT_VARIABLE.sub("", line).replace(":@", "").replace("//@", "//")
        if redact(literal_text) != literal_text:
            raise ConfigError(
                f"{file} contains a secret, which the Ray dashboard would expose: {redact(line)}. "
                "Replace the secret with ${NAME}, and set that variable on the nodes."
            )
        if include := _INCLUDE_OPTION.fullmatch(line):
            if (included_file := (file.parent / include[1]).resolve()) not in included_files:
                yield from _parse_file(included_file, reporter, (*included_files, included_file))
        elif _INDEX_OPTION.match(line):
            yield line
        elif requirement := _resolve_requirement(line, file, reporter):
            yield requirement


def _read_logical_lines(file: Path) -> list[str]:
    """Read `file`, joining continuation lines and removing comments and hashes."""
    try:
        content = file.read_bytes()
        # PowerShell writes the output of `pip freeze` as UTF-16.
        text = content.decode("utf-16" if content[:2] in _UTF16_BYTE_ORDER_MARKS else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. Check --requirements.") from None
    lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    stripped_lines = (
        _HASH_OPTION.sub("", re.sub(r"(^|\s)#.*", "", line)).strip() for line in lines
    )
    return [line for line in stripped_lines if line]


def _resolve_requirement(line: str, file: Path, reporter: ProgressReporter) -> str | None:
    """Pin `line` to the installed version if its specifier allows that. Return None to skip it."""
    if re.match(r"(git\+)?https://", line):
        return line
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        requirement = None
    if requirement is None or (requirement.url or "").startswith("file:"):
        reporter.log_info(f"Skipping a line of {file} that a cluster cannot install: {line}")
        return None
    name, version = canonicalize_name(requirement.name), get_installed_version(requirement.name)
    is_satisfied = bool(version and requirement.specifier.contains(version, prereleases=True))
    if name in get_transitive_dependencies() | {"orchestrator"} and not requirement.extras:
        if version and not is_satisfied:
            reporter.log_info(
                f"{file} requires {line}, but the job uses the locally installed version {version}."
            )
        return None
    if is_satisfied and not requirement.url:
        marker = f"; {requirement.marker}" if requirement.marker else ""
        return pin_installed_version(name, requirement.extras) + marker
    return line


def _pin_index_packages(names: Iterable[str], reporter: ProgressReporter) -> Iterator[str]:
    """Pin the distributions in `names` that were installed from a package index.

    Skip the others, because the index may host an unrelated package under the same name.
    """
    for name in names:
        direct_url = metadata.distribution(name).read_text("direct_url.json")
        if direct_url is None:
            yield pin_installed_version(name)
        else:
            reporter.log_info(
                redact(f"Skipping {name}, which was installed from {json.loads(direct_url)['url']}")
                + f". If the job needs it, add its URL to {_DEFAULT_FILE}."
            )
