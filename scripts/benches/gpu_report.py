"""The JSON report of scripts/gpu-check."""

import json
import platform
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from loky import cpu_count
from measurement import CommandError

_PACKAGES = "torch torchvision triton pytorch-lightning timm numpy optuna mlflow-skinny ray"
_MAX_ERROR_CHARACTERS, _PRINTED_ERROR_CHARACTERS = 20_000, 1_500


class GpuCheckReport:
    """The results and failures of a check, which are saved to `file` after each step."""

    def __init__(self, file: Path, options: dict[str, Any]) -> None:
        self.file = file
        self.content: dict[str, Any] = {
            "hardware": _describe_hardware(),
            "versions": _list_versions(),
            "options": options,
            "data": {},
            "parts": {},
            "figures": [],
            "failures": [],
        }
        self.save()

    def save(self) -> None:
        """Replace the file atomically, so that a kill leaves the previous version."""
        temporary = self.file.with_name(f"{self.file.name}.tmp")
        temporary.write_text(json.dumps(self.content, indent=1, default=str) + "\n")
        temporary.replace(self.file)

    @contextmanager
    def record_failure(self, step: str) -> Iterator[None]:
        """Record an error of the block instead of raising it, and save the report either way."""
        try:
            yield
        except (CommandError, Exception) as error:
            output = str(error) if isinstance(error, CommandError) else traceback.format_exc()
            failure = {"step": step, "output": output[-_MAX_ERROR_CHARACTERS:]}
            self.content["failures"].append(failure)
            print(f"FAILED {step}\n{output[-_PRINTED_ERROR_CHARACTERS:]}", flush=True)
        finally:
            self.save()


def _describe_hardware() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "gpus": [
            {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "bytes": gpu.total_memory}
            for gpu in gpus
        ],
        "cpu_count": cpu_count(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }


def _list_versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES.split():
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
