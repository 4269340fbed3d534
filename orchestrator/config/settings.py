"""Conversions of nested settings: to plain data, to dotted keys and to YAML."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import yaml

from orchestrator.redaction import MASK, redact_tree
from orchestrator.spec.run import RunSpec


def dump_settings(spec: RunSpec) -> dict[str, Any]:
    """Return `spec` as nested JSON-compatible data, with secrets masked."""
    settings: dict[str, Any] = redact_tree(spec.model_dump(mode="json"))
    return settings


def flatten_settings(
    settings: dict[str, Any], prefix: str = "", leaf_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the values by dotted key. A mapping whose name is in `leaf_keys` stays one value."""
    flattened = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value and key not in leaf_keys:
            flattened.update(flatten_settings(value, f"{prefix}{key}.", leaf_keys))
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened


def find_masked_keys(settings: dict[str, Any]) -> list[str]:
    """Return the dotted keys of the values in which a secret has been masked."""
    return [key for key, value in flatten_settings(settings).items() if MASK in str(value)]


def format_yaml(settings: dict[str, Any]) -> str:
    return "".join(_format_section(json.dumps({key: value})) for key, value in settings.items())


@lru_cache  # writing YAML is slow, and a sweep's trials have most sections in common
def _format_section(section_json: str) -> str:
    return yaml.safe_dump(json.loads(section_json), sort_keys=False, allow_unicode=True)
