"""Packaging of this installation for other machines: its files and its dependency versions."""

import io
import zipfile
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from importlib.resources import files
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_PACKAGE_SUFFIXES = (".py", ".yaml", ".sh", ".typed", ".html", ".css", ".js", ".svg")
_REQUIREMENTS_FILE = "requirements.txt"
_CONSTRAINTS_FILE = "constraints.txt"


def read_package_files() -> dict[str, bytes]:
    """Return the package's current files by relative path, including local edits."""
    contents = {}
    # In a source checkout, `conf` is beside the package directory and not inside it.
    for module in ("orchestrator", "orchestrator.conf"):
        root = Path(str(files(module)))
        for file in sorted(root.rglob("*")):
            if file.suffix in _PACKAGE_SUFFIXES:
                path = f"{module.replace('.', '/')}/{file.relative_to(root).as_posix()}"
                contents[path] = file.read_bytes()
    version = metadata.version("orchestrator")
    package_metadata = f"Metadata-Version: 2.1\nName: orchestrator\nVersion: {version}\n"
    return contents | {f"orchestrator-{version}.dist-info/METADATA": package_metadata.encode()}


def build_wheel() -> tuple[str, bytes]:
    """Return the file name and content of a wheel of this package that declares no dependencies."""
    stem = f"orchestrator-{metadata.version('orchestrator')}"
    wheel_metadata = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    contents = read_package_files() | {f"{stem}.dist-info/WHEEL": wheel_metadata.encode()}
    record_path = f"{stem}.dist-info/RECORD"
    record = "".join(f"{path},,\n" for path in [*contents, record_path])
    return f"{stem}-py3-none-any.whl", _build_zip(contents | {record_path: record})


def build_bootstrap_archive(extra_files: dict[str, str]) -> bytes:
    """Zip the package, its requirements and `extra_files`, for a node to install at boot.

    The installed versions are written as constraints and not as requirements, because a Linux node
    may need a different set of packages than this machine.
    """
    pins = (pin_installed_version(name) for name in sorted(get_transitive_dependencies()))
    text_files = extra_files | {
        _REQUIREMENTS_FILE: "".join(f"{line}\n" for line in get_package_requirements()),
        _CONSTRAINTS_FILE: "".join(f"{pin}\n" for pin in pins if "==" in pin),
    }
    return _build_zip(read_package_files() | text_files)


def find_requirements_missing_from(bootstrap_archive: bytes) -> list[str]:
    """Return pins for this package's requirements that `bootstrap_archive` does not install.

    The list is empty unless a different version of this package built the archive.
    """
    with zipfile.ZipFile(io.BytesIO(bootstrap_archive)) as archive:
        text = (archive.read(_REQUIREMENTS_FILE) + archive.read(_CONSTRAINTS_FILE)).decode()
    installed = {canonicalize_name(Requirement(line).name) for line in text.splitlines()}
    return [
        pin_installed_version(requirement.name, requirement.extras)
        for requirement in get_package_requirements()
        if canonicalize_name(requirement.name) not in installed
    ]


def get_package_requirements() -> list[Requirement]:
    """Return this package's direct requirements, without those of its extras."""
    return _get_requirements("orchestrator", set())


@cache
def get_transitive_dependencies() -> frozenset[str]:
    """Return the canonical names of all distributions that installing this package installs."""
    visited: set[tuple[str, frozenset[str]]] = set()
    stack = get_package_requirements()
    while stack:
        requirement = stack.pop()
        entry = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if entry not in visited:
            visited.add(entry)
            stack += _get_requirements(requirement.name, requirement.extras)
    return frozenset(name for name, _ in visited)


def get_installed_version(name: str) -> str | None:
    """Return the version of `name` without a local label such as +cpu, which PyPI does not host."""
    try:
        return Version(metadata.version(name)).public
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None


def pin_installed_version(name: str, extras: set[str] | None = None) -> str:
    """Return a requirement for `name` and `extras`, pinned if `name` is installed."""
    version = get_installed_version(name)
    requirement = f"{name}[{','.join(sorted(extras))}]" if extras else name
    return f"{requirement}=={version}" if version else requirement


def _build_zip(contents: Mapping[str, str | bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in contents.items():
            archive.writestr(path, content)
    return buffer.getvalue()


def _get_requirements(name: str, extras: set[str]) -> list[Requirement]:
    try:
        requirements = map(Requirement, metadata.requires(name) or ())
    except metadata.PackageNotFoundError:
        return []
    return [
        requirement
        for requirement in requirements
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in extras | {""})
    ]
