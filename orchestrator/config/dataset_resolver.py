"""Rewrites `data._target_=mine.Dataset` as data settings with `data.dataset`.

Only the user's code shows whether the target returns a Dataset or a LightningDataModule, so
this step runs after composition, which imports no user code.
"""

import copy
from collections.abc import Collection
from typing import Any

from orchestrator.config.catalog import load_default_settings
from orchestrator.config.settings import flatten_settings
from orchestrator.config.validation import validate_settings
from orchestrator.errors import ConfigError
from orchestrator.spec.run import RunSpec
from orchestrator.spec.target import TARGET_KEY, DataModuleSpec, TargetSpec
from orchestrator.usercode.importing import activate_snapshot
from orchestrator.usercode.instantiation import get_parameters, instantiate, resolve_target
from orchestrator.usercode.snapshot import CodeSnapshot


class DatasetResolver:
    """Inspects each pair of data and model targets once, however many trials use it."""

    def __init__(self) -> None:
        # The Dataset target's parameter names, or None for a LightningDataModule.
        self._argument_names: dict[tuple[str, str], set[str] | None] = {}

    def resolve_spec(self, spec: RunSpec, code: CodeSnapshot | None) -> RunSpec:
        """Return `spec` itself unless its `data._target_` returns a Dataset."""
        if not isinstance(spec.data, DataModuleSpec) or spec.data.target is None:
            return spec
        target = spec.data.target
        targets = target, spec.model.target
        if targets not in self._argument_names:
            with activate_snapshot(code):
                is_datamodule = _returns_datamodule(spec, target)
                names = None if is_datamodule else set(get_parameters(target, "data"))
            self._argument_names[targets] = names
        if (argument_names := self._argument_names[targets]) is None:
            return spec
        settings = spec.model_dump()
        settings["data"] = _separate_arguments(settings["data"], argument_names)
        known_keys = list(flatten_settings({"data": load_default_settings()["built_in_data"]}))
        return validate_settings(settings, [], known_keys)


def _returns_datamodule(spec: RunSpec, target: str) -> bool:
    factory = resolve_target(target, "data")
    if isinstance(factory, type):
        return hasattr(factory, "train_dataloader")
    model_factory = (
        resolve_target(spec.model.target, "model") if isinstance(spec.model, TargetSpec) else object
    )
    if isinstance(model_factory, type) and not hasattr(model_factory, "training_step"):
        return False
    # A function that is paired with a possible LightningModule must be called to find out.
    try:
        return hasattr(instantiate(spec.data.model_dump(), "data"), "train_dataloader")
    except ConfigError:  # from a data setting among the arguments; any other error recurs later
        return False


def _separate_arguments(
    data_settings: dict[str, Any], argument_names: Collection[str]
) -> dict[str, Any]:
    """Move each key that is in `argument_names`, or is not a data setting, into `dataset`."""
    settings: dict[str, Any] = copy.deepcopy(load_default_settings()["built_in_data"])
    arguments = {TARGET_KEY: data_settings[TARGET_KEY]}
    for key, value in data_settings.items():
        is_setting = key in settings and key != "dataset"
        if key in argument_names or not is_setting:
            arguments[key] = value
        # Training needs `batch_size` even if the target takes it too.
        if is_setting and (key not in argument_names or key == "batch_size"):
            is_section = isinstance(value, dict) and isinstance(settings[key], dict)
            settings[key] = settings[key] | value if is_section else value
    return settings | {"dataset": arguments}
