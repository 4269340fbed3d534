"""The tags needed to reproduce a run: its command, git commit and package versions."""

import getpass
import platform
import subprocess
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("orchestrator", "torch", "pytorch-lightning", "hydra-core", "ray", "mlflow", "optuna")


def build_provenance_tags(command: str) -> dict[str, str]:
    tags = {
        "command": command,
        "mlflow.source.name": "orchestrator",
        "mlflow.source.type": "LOCAL",
        "platform": platform.platform(),
    }
    versions = get_package_versions()
    return tags | {f"version.{name}": version for name, version in versions.items() if version}


def build_origin_tags() -> dict[str, str]:
    """Return the user and git tags, which for a job only the submitting machine can supply."""
    tags = {}
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    if commit := _run_git("rev-parse", "HEAD"):
        tags["mlflow.source.git.commit"] = commit
        tags["git.dirty"] = str(bool(_run_git("status", "--porcelain", "-uno"))).lower()
    return tags


def get_package_versions() -> dict[str, str | None]:
    """Return the versions of Python and the main packages, with None for a missing package."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _run_git(*arguments: str) -> str:
    """Return git's output, or "" if git is missing or the working directory has no repository."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()
    return ""
