"""The `register` command: adds a bundle and its environment files to the MLflow model registry."""

import json
import platform
import shutil
import tempfile
from pathlib import Path

from orchestrator.commands.invocation import Invocation
from orchestrator.commands.load import check_override_keys, locate_bundle
from orchestrator.config.resolution import compose_run
from orchestrator.errors import BundleError
from orchestrator.progress import ProgressReporter
from orchestrator.remote.packaging import (
    build_wheel,
    get_package_requirements,
    pin_installed_version,
)
from orchestrator.tracking.mlflow.registry import Registered, parse_model_name, register_model
from orchestrator.tracking.mlflow.store import TrackingStore

_ENVIRONMENT_FILES = {"virtualenv": "python_env.yaml", "conda": "conda.yaml"}


def register_bundle(
    model: str | Path, name: str, invocation: Invocation, reporter: ProgressReporter
) -> Registered:
    """Register `model` as the next version of `name` (NAME or NAME@ALIAS), running no user code.

    The version is a copy of the bundle, because resuming a run replaces the run's bundle.
    """
    name, alias = parse_model_name(name)
    check_override_keys(invocation, ("tracking.uri", "tracking.experiment"))
    tracking = compose_run(invocation.overrides).tracking
    bundle_directory, run = locate_bundle(model, invocation, reporter)
    with reporter.track_task("Registering"), tempfile.TemporaryDirectory() as staging_directory:
        _stage_bundle(bundle_directory, Path(staging_directory), reporter)
        store = TrackingStore.from_uri(tracking.uri)
        return register_model(store, tracking.experiment, Path(staging_directory), name, alias, run)


def _stage_bundle(
    bundle_directory: Path, staging_directory: Path, reporter: ProgressReporter
) -> None:
    from orchestrator.inference import bundle

    metadata = bundle.read_bundle_metadata(bundle_directory)
    if not (bundle_directory / bundle.WEIGHTS_FILE).is_file():
        raise BundleError(
            f"The bundle in {bundle_directory} has no {bundle.WEIGHTS_FILE}. "
            "Copy it again from its source."
        )
    for file_name in (bundle.METADATA_FILE, bundle.WEIGHTS_FILE, bundle.CODE_FILE):
        if (bundle_directory / file_name).exists():
            shutil.copy(bundle_directory / file_name, staging_directory)
    if not metadata.preprocessing:
        reporter.log_info(
            "The model was trained on your own loaders, so mlflow.pyfunc cannot load it."
        )
        return
    mlmodel = bundle.build_mlmodel(metadata.preprocessing, metadata.classes, _ENVIRONMENT_FILES)
    for file_name, content in ({bundle.MLMODEL_FILE: mlmodel} | _build_environment_files()).items():
        (staging_directory / file_name).write_bytes(content)


def _build_environment_files() -> dict[str, bytes]:
    """Return the files from which MLflow builds the model's environment, by file name."""
    # Include this package as a wheel, because this project does not own its name on PyPI.
    wheel_name, wheel = build_wheel()
    requirements = [
        *(pin_installed_version(requirement.name) for requirement in get_package_requirements()),
        f"./{wheel_name}",
    ]
    python_version = platform.python_version()
    virtualenv = {
        "python": python_version,
        "build_dependencies": ["pip"],
        "dependencies": requirements,
    }
    conda = {
        "channels": ["conda-forge"],
        "dependencies": [f"python={python_version}", "pip", {"pip": requirements}],
    }
    texts = {
        _ENVIRONMENT_FILES["virtualenv"]: json.dumps(virtualenv, indent=2),
        _ENVIRONMENT_FILES["conda"]: json.dumps(conda, indent=2),
        "requirements.txt": "\n".join(requirements),
    }
    return {name: f"{text}\n".encode() for name, text in texts.items()} | {wheel_name: wheel}
