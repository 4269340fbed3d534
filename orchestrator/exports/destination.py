"""Validation of an export's format and output path, before the model is loaded."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from orchestrator.errors import ConfigError, StorageError
from orchestrator.exports.result import ExportFormat
from orchestrator.formatting import suggest_name
from orchestrator.storage.local import LocalObjectStore, translate_os_errors

_SUFFIXES: dict[ExportFormat, str] = {"onnx": ".onnx", "executorch": ".pte"}


@dataclass(frozen=True)
class ExportDestination:
    format: ExportFormat
    path: Path

    @classmethod
    def from_options(cls, format: str | None, out: str | Path | None, int8: bool) -> Self:
        """Validate `format` and `out`. If one is None, infer it from the other."""
        resolved_format = _resolve_format(format, Path(out or "").suffix.lower())
        if resolved_format == "executorch" and find_spec("executorch") is None:
            raise ConfigError(
                "ExecuTorch is not installed. In your clone of orchestrator, run: "
                "pip install '.[executorch]'"
            )
        if "://" in str(out):
            raise ConfigError(
                f"--out {out} is not a local path. Export to a local file, then upload it."
            )
        default_name = f"model{'.int8' if int8 else ''}{_SUFFIXES[resolved_format]}"
        path = Path(out or default_name).expanduser().absolute()
        _check_writable(path)
        # An existing file with another extension may not be an export, so never overwrite it.
        if path.suffix.lower() not in _SUFFIXES.values() and (format is None or path.exists()):
            raise ConfigError(
                f"--out {out} does not have the extension of an export. Use .onnx or .pte."
            )
        return cls(resolved_format, path)

    def write_atomically(self, content: bytes) -> None:
        LocalObjectStore(self.path.parent).write(self.path.name, content)


def _resolve_format(requested: str | None, suffix: str) -> ExportFormat:
    implied = next((name for name in _SUFFIXES if _SUFFIXES[name] == suffix), None)
    if requested is None:
        return implied or "onnx"
    resolved = next((name for name in _SUFFIXES if name == requested), None)
    if resolved is None:
        raise ConfigError(f"Unknown --format {requested}. {suggest_name(requested, _SUFFIXES)}")
    if implied not in (None, resolved):
        raise ConfigError(
            f"The extension {suffix} of --out is for {implied}, but --format is {resolved}. "
            f"Use the extension {_SUFFIXES[resolved]}, or change --format."
        )
    return resolved


def _check_writable(path: Path) -> None:
    with translate_os_errors("write", path):
        if path.exists() and not path.is_file():
            raise StorageError(f"--out {path} is a directory or a device. Pass a file path.")
        ancestor = next(parent for parent in path.parents if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise StorageError(f"Cannot write {path}: {ancestor} is not a writable directory.")
