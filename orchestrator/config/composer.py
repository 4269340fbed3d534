"""Composes config groups with Hydra, applies override values, and validates the result."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import yaml
from hydra import compose
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.config.catalog import (
    BUILT_IN_MODULE,
    PRIMARY_CONFIG,
    ConfigOption,
    find_options,
    load_default_settings,
)
from orchestrator.config.hydra_compat import initialize_isolated_hydra
from orchestrator.config.overrides import format_dimension, format_override, format_value
from orchestrator.config.settings import flatten_settings
from orchestrator.config.validation import describe_unknown_key, validate_settings
from orchestrator.errors import ConfigError
from orchestrator.formatting import suggest_name
from orchestrator.redaction import redact
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import ChoiceDimension, Params
from orchestrator.spec.target import TARGET_KEY

_TARGET_GROUPS = ("model", "data")  # the groups that can name user code
_DEFAULTS_LIST_GROUPS = ("data", "model", "optim", "callbacks", "experiment")
# Checking a name with timm would take seconds. A plain word is treated as a misspelled option.
_TIMM_NAME = re.compile(r"[a-z]+[\d_][\w.-]*")
# For a saved config: the values that reproduce the behaviour from before a setting was added,
# where those differ from the default.
_VALUES_BEFORE_SETTING_EXISTED = {"built_in_data": {"jpeg_decoder": "cpu"}}
_SECTIONS = ("built_in_data", "optim", "train", "compute", "checkpoint", "sweep", "tracking")
_MAX_CACHED_SETTINGS = 256


@dataclass(frozen=True)
class _ComposedConfig:
    config: DictConfig
    space_overrides: list[str]  # the search space in the config files


class ConfigComposer:
    """Builds specs from override values. Hydra runs once per choice of groups, not per trial.

    In each method, `values` maps group names and dotted keys to their override values.
    """

    def __init__(self, config_dir: Path | None = None) -> None:
        self.config_dir = config_dir.expanduser().absolute() if config_dir else None
        self.catalog = find_options(self.config_dir)
        self._configs: dict[tuple[tuple[str, Any], ...], _ComposedConfig] = {}  # by group choices
        self._settings_cache: dict[str, tuple[Params, list[str]]] = {}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Restore the result of `to_dict`. The original config files are not read."""
        composer = cls()
        for group, names in saved["options"].items():
            options = dict.fromkeys(names, ConfigOption(Path(), is_built_in=False))
            composer.catalog[group] = options | composer.catalog.get(group, {})
        for groups, config in saved["composed"]:
            for section in config.keys() & set(_SECTIONS):  # add settings that are newer
                earlier_values = _VALUES_BEFORE_SETTING_EXISTED.get(section, {})
                defaults = load_default_settings()[section] | earlier_values
                config[section] = defaults | config[section]
            composer._configs[tuple(groups.items())] = _ComposedConfig(OmegaConf.create(config), [])
        return composer

    def to_dict(self, value_sets: Iterable[Params]) -> dict[str, Any]:
        """Return the composed configs that `value_sets` select, with interpolations unresolved."""
        choices = {tuple(self._select_groups(values)[0].items()): None for values in value_sets}
        return {
            "options": {group: list(options) for group, options in self.catalog.items()},
            "composed": [
                (groups, _to_container(self._compose_groups(groups).config, resolve=False))
                for groups in map(dict, choices)
            ],
        }

    def compose_spec(self, values: Params) -> RunSpec:
        """Return the spec for `values`, or raise one ConfigError with every error found."""
        # OmegaConf takes milliseconds, and most trials differ from an earlier one only in numbers.
        numbers = {
            key: value
            for key, value in values.items()
            if _is_number(value) and key not in self.catalog
        }
        cache_key = repr(values | dict.fromkeys(numbers, ...))
        if cache_key in self._settings_cache:
            cached_settings, known_keys = self._settings_cache[cache_key]
            settings = cast(Params, _replace_numbers(cached_settings, numbers))
            return validate_settings(settings, [], known_keys)
        groups, errors = self._select_groups(values)
        values = _expand_timm_name(values, groups)
        config = copy.deepcopy(self._compose_groups(groups).config)
        _reset_replaced_built_ins(config, values)
        _merge_data_defaults(config)
        unresolved = _to_container(config, resolve=False)
        known_keys = [*flatten_settings(unresolved), *self.catalog]
        for key, value in values.items():
            if key not in self.catalog:
                errors += _set_value(config, key, value, known_keys)
        settings = _resolve_config(config, errors)
        settings["name"] = settings["name"] or groups.get("experiment")
        has_interpolations = "${" in cache_key + repr(unresolved)
        # A later override of a whole mapping may have replaced one of the numbers.
        is_cacheable = not has_interpolations and _replace_numbers(settings, numbers) == settings
        if is_cacheable and not errors and len(self._settings_cache) < _MAX_CACHED_SETTINGS:
            self._settings_cache[cache_key] = copy.deepcopy(settings), known_keys
        return validate_settings(settings, errors, known_keys)

    def compose_group(self, group: str, values: Params) -> tuple[Params, list[str], list[str]]:
        """Compose a group outside RunSpec. Return its settings, its keys and error messages."""
        groups, errors = self._select_groups(values)
        if errors:
            raise ConfigError(*errors)
        config = OmegaConf.masked_copy(self._compose_groups(groups).config, group)
        known_keys = [*flatten_settings(_to_container(config, resolve=False))]
        for key, value in values.items():
            if key != group:
                errors += _set_value(config, key, value, known_keys)
        return _resolve_config(config, errors)[group], known_keys, errors

    def read_search_space(self, values: Params) -> list[str]:
        """Return the search space in the selected config files, as overrides."""
        return self._compose_groups(self._select_groups(values)[0]).space_overrides

    def _select_groups(self, values: Params) -> tuple[Params, list[str]]:
        """Return the option that `values` select for each group, and error messages."""
        groups, errors = {}, []
        for group, choice in values.items():
            if group not in self.catalog or (group == "experiment" and choice is None):
                continue
            if str(choice) in self.catalog[group]:
                groups[group] = str(choice)
            elif group == "model" and _TIMM_NAME.fullmatch(str(choice)):
                groups[group] = "timm"
            else:
                hint = suggest_name(str(choice), self.catalog[group])
                errors.append(f"{format_override(group, choice)} does not exist. {hint}")
        return groups, errors

    def _compose_groups(self, groups: Params) -> _ComposedConfig:
        cache_key = tuple(groups.items())
        if cache_key not in self._configs:
            config = self._run_hydra(groups)
            # If an experiment names user code, the default built-in option's keys do not apply.
            if replaced := [name for name in self._find_replaced(config) if name not in groups]:
                config = self._run_hydra(groups | dict.fromkeys(replaced, "own"))
            space_overrides = _pop_search_space(config)
            for group in _TARGET_GROUPS:
                if "experiment" in groups and group in groups:
                    self._drop_experiment_keys(config, groups, group)
            self._configs[cache_key] = _ComposedConfig(config, space_overrides)
        return self._configs[cache_key]

    def _find_replaced(self, config: DictConfig) -> list[str]:
        """Return the groups whose option is built in but whose `_target_` is user code."""
        return [
            group
            for group in _TARGET_GROUPS
            if (option := self.catalog[group].get(config.hydra.runtime.choices[group]))
            and option.is_built_in
            and (target := config[group].get(TARGET_KEY))
            and not str(target).startswith("orchestrator.")
        ]

    def _drop_experiment_keys(self, config: DictConfig, groups: Params, group: str) -> None:
        """Drop the keys that the experiment sets for a target that `group` has replaced.

        This lets `experiment=cats_dogs model=mlp` run, although the experiment sets a CNN's keys.
        """
        selected = self._compose_groups({group: groups[group]}).config[group]
        replaced = self._compose_groups({"experiment": groups["experiment"]}).config[group]
        if replaced.get(TARGET_KEY) != selected.get(TARGET_KEY):
            shared_values = {key: config[group][key] for key in selected if key != TARGET_KEY}
            config[group] = OmegaConf.merge(selected, shared_values)

    def _run_hydra(self, groups: Params) -> DictConfig:
        overrides = [
            ("" if group in _DEFAULTS_LIST_GROUPS else "+") + format_override(group, choice)
            for group, choice in groups.items()
        ]
        if self.config_dir:
            overrides.append(format_override("hydra.searchpath", [f"file://{self.config_dir}"]))
        try:
            with initialize_isolated_hydra(BUILT_IN_MODULE):
                config = compose(PRIMARY_CONFIG, overrides, return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            choices = " ".join(format_override(*choice) for choice in groups.items())
            # Hydra appends its search path to the message, which only adds noise.
            cause = str(error).split("\n\nConfig search path")[0].strip() or error.__cause__
            raise ConfigError(f"Cannot compose {choices}: {cause}") from None
        OmegaConf.set_struct(config, False)
        return config


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _replace_numbers(settings: Params, numbers: Params) -> Params | None:
    """Return a copy of `settings` with `numbers`, or None if a key is not a path to a number."""
    result = copy.deepcopy(settings)
    for key, number in numbers.items():
        *section_names, name = key.split(".")
        section: Any = result
        for section_name in section_names:
            section = section.get(section_name) if isinstance(section, dict) else None
        if not (isinstance(section, dict) and _is_number(section.get(name))):
            return None
        section[name] = number
    return result


def _expand_timm_name(values: Params, groups: Params) -> Params:
    """Add model.name=NAME for the shorthand model=NAME."""
    if groups.get("model") == "timm" and values["model"] != "timm":
        return {"model.name": values["model"]} | values
    return values


def _reset_replaced_built_ins(config: DictConfig, values: Params) -> None:
    """Clear a built-in's settings if `values` replace its target, which would not accept them."""
    for group in _TARGET_GROUPS:
        new_target = values.get(f"{group}.{TARGET_KEY}")
        target = config[group].get(TARGET_KEY, "orchestrator.") or ""
        if new_target not in (None, target) and target.startswith("orchestrator."):
            config[group] = {TARGET_KEY: new_target}


def _merge_data_defaults(config: DictConfig) -> None:
    defaults = config.pop("built_in_data")
    if TARGET_KEY not in config.data.keys():  # noqa: SIM118 - `in` is false for a missing value
        config.data = OmegaConf.merge(defaults, config.data)


def _pop_search_space(config: DictConfig) -> list[str]:
    """Remove `hydra` and `sweep.space` from `config`, and return their sweeps as overrides."""
    sections = [config.pop("hydra").sweeper.get("params"), config.sweep.pop("space", None)]
    space: Params = {}
    for section in filter(None, sections):
        if not isinstance(section, DictConfig):
            raise ConfigError("sweep.space must map keys to sweeps, as in `optim.lr: 0.1,0.01`.")
        space |= flatten_settings(_to_container(section, resolve=False))
    return [f"{key}={_format_sweep(sweep)}" for key, sweep in space.items()]


def _format_sweep(sweep: Any) -> str:
    if isinstance(sweep, list):
        return format_dimension(ChoiceDimension(tuple(sweep)))
    return sweep if isinstance(sweep, str) else format_value(sweep)


def _set_value(config: DictConfig, key: str, value: Any, known_keys: list[str]) -> list[str]:
    """Set `key` in `config`, and return any error message in a list."""
    if key.startswith("sweep.space"):
        return [f"{key}: on the command line, sweep a key directly, as in optim.lr=0.1,0.01."]
    try:
        OmegaConf.update(config, key, value, merge=isinstance(value, dict), force_add=True)
    except OmegaConfBaseException as error:
        return [_describe_omegaconf_error(error)]
    except (TypeError, ValueError):
        return [describe_unknown_key(key, known_keys)]
    return []


def _resolve_config(config: DictConfig, earlier_errors: list[str]) -> dict[str, Any]:
    try:
        return _to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(*earlier_errors, _describe_omegaconf_error(error)) from None


def _describe_omegaconf_error(error: OmegaConfBaseException) -> str:
    return redact(f"{error.full_key}: {str(error).splitlines()[0]}")


def _to_container(config: DictConfig, resolve: bool) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], container)
