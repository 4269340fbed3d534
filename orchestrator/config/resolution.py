"""Resolves a command's overrides into the validated config of a run, a sweep or a cluster.

All errors are found before any work starts, and raised together as one ConfigError.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.config.composer import ConfigComposer
from orchestrator.config.overrides import ParsedOverrides, parse_overrides
from orchestrator.config.settings import find_masked_keys
from orchestrator.config.unresolved import UnresolvedConfig
from orchestrator.config.validation import InvalidSettingsError, describe_validation_errors
from orchestrator.errors import ConfigError
from orchestrator.redaction import redact_tree
from orchestrator.spec.base import FrozenModel
from orchestrator.spec.cluster import ClusterSpec
from orchestrator.spec.run import MAX_TRIALS, RunSpec, SweepSpec
from orchestrator.spec.space import (
    ChoiceDimension,
    IntervalDimension,
    Params,
    SearchPlan,
    SearchSpace,
    compute_grid_size,
)
from orchestrator.spec.target import TargetSpec

DEFAULT_TRIAL_COUNT = 20
_MAX_SAMPLED_VARIANTS = 32
_UNSWEEPABLE_KEY_PREFIXES = (
    *("sweep.", "tracking.", "train.monitor", "train.mode", "checkpoint."),
    *("compute.address", "compute.gpu_share", "compute.workers"),
    *("compute.retries", "compute.wait_minutes"),
)
_CLUSTER_GROUP, _DEFAULT_CLUSTER_PRESET = "cluster", "aws"


@dataclass(frozen=True)
class SweepConfig:
    """A validated sweep, from which the spec of any trial can be built."""

    base_spec: RunSpec  # every swept key has its first value
    variants: tuple[RunSpec, ...]  # `base_spec`, then specs that each differ from it in one key
    search: SearchPlan
    requested_space: SearchSpace  # empty if `search` defaults to sweeping the learning rate
    fixed_overrides: Params
    composer: ConfigComposer

    @property
    def sampled_variants(self) -> tuple[RunSpec, ...]:
        """An evenly spaced subset of `variants`, of bounded size."""
        return self.variants[:: math.ceil(len(self.variants) / _MAX_SAMPLED_VARIANTS)]

    def build_trial_spec(self, params: Params) -> RunSpec:
        return self.composer.compose_spec(self.fixed_overrides | params)


class _ClusterSettings(FrozenModel):
    """A wrapper that gives the keys in validation errors their `cluster.` prefix."""

    cluster: ClusterSpec


def compose_run(overrides: list[str], config_dir: Path | None = None) -> RunSpec:
    return resolve_run_spec(UnresolvedConfig.for_run(overrides, config_dir))


def compose_sweep(overrides: list[str], config_dir: Path | None = None) -> SweepConfig:
    return resolve_sweep_config(UnresolvedConfig.for_sweep(overrides, config_dir))


def compose_cluster(overrides: list[str], config_dir: Path | None = None) -> ClusterSpec:
    """Return the spec for the `cluster=PRESET` and `cluster.*` entries in `overrides`."""
    composer = ConfigComposer(config_dir)
    parsed = parse_overrides(overrides, composer.catalog)
    errors = parsed.errors
    errors += [f"{key} has several values. Give one, or write [a,b]." for key in parsed.swept]
    values = {_CLUSTER_GROUP: _DEFAULT_CLUSTER_PRESET}
    for key, value in parsed.fixed.items():
        if key.partition(".")[0] == _CLUSTER_GROUP:
            values[key] = value
        else:
            errors.append(
                f"{key} is not a setting of a cluster. Those start with cluster., as in "
                "cluster.name=lab."
            )
    settings, known_keys, group_errors = composer.compose_group(_CLUSTER_GROUP, values)
    errors += group_errors
    try:
        spec = _ClusterSettings.model_validate({_CLUSTER_GROUP: settings}).cluster
    except ValidationError as error:
        raise ConfigError(*errors, *describe_validation_errors(error, known_keys)) from None
    if errors:
        raise ConfigError(*errors)
    return spec


def resolve_specs(run_kind: str, config: UnresolvedConfig) -> tuple[RunSpec, ...]:
    """Return the one spec if `run_kind` is "run", or the variants of a sweep."""
    if run_kind == "run":
        return (resolve_run_spec(config),)
    return resolve_sweep_config(config).variants


def resolve_run_spec(config: UnresolvedConfig) -> RunSpec:
    errors = [
        f"{key} has several values, which makes a sweep: use `orchestrator sweep`. "
        "For one value that is a list, write [a,b]."
        for key in config.overrides.swept
    ]
    return _compose_variants(config.composer, config.overrides, errors)[0]


def resolve_sweep_config(config: UnresolvedConfig) -> SweepConfig:
    """Validate a sweep. If `config` sweeps no key, sweep the learning rate."""
    composer, overrides = config.composer, config.overrides
    errors = [
        f"{key} cannot be swept: it has one value for the whole sweep."
        for key in overrides.swept
        if key.startswith(_UNSWEEPABLE_KEY_PREFIXES)
    ]
    errors += [
        f"{key} holds a secret, which cannot be swept. Have your code read it from the environment."
        for key, dimension in overrides.swept.items()
        if isinstance(dimension, ChoiceDimension)
        and any(find_masked_keys(redact_tree({key: value})) for value in dimension.values)
    ]
    variants = _compose_variants(composer, overrides, errors)
    base_spec, lr = variants[0], variants[0].optim.lr
    space = overrides.swept or {"optim.lr": IntervalDimension(lr / 30, lr * 10, log=True)}
    search = _plan_search(space, base_spec.sweep)
    return SweepConfig(base_spec, variants, search, overrides.swept, overrides.fixed, composer)


def _compose_variants(
    composer: ConfigComposer, overrides: ParsedOverrides, earlier_errors: list[str]
) -> tuple[RunSpec, ...]:
    """Validate each swept value in turn, with the other swept keys at their first values."""
    samples = {
        key: _get_representative_values(dimension) for key, dimension in overrides.swept.items()
    }
    base = overrides.fixed | {key: values[0] for key, values in samples.items()}
    others = [base | {key: value} for key, values in samples.items() for value in values[1:]]
    errors, specs = overrides.errors + earlier_errors, []
    for values in [base, *others]:
        try:
            specs.append(spec := composer.compose_spec(values))
            if not isinstance(spec.model, TargetSpec):
                spec.train.validate_classifier_monitor()
        except InvalidSettingsError as error:
            errors += _add_integer_hints(error, overrides.swept)
        except ConfigError as error:
            errors += error.messages
    if errors:
        raise ConfigError(*errors)
    return tuple(specs)


def _get_representative_values(dimension: ChoiceDimension | IntervalDimension) -> tuple[Any, ...]:
    if isinstance(dimension, IntervalDimension):
        return dimension.low, dimension.high
    if dimension.ordered:
        return *dimension.values[:2], dimension.values[-1]
    return dimension.values


def _add_integer_hints(error: InvalidSettingsError, space: SearchSpace) -> list[str]:
    """Return the messages of `error`, suggesting int(...) for an integer key with an interval."""
    hints = {
        message: f"{key} must be an integer: write int(interval({bounds.low:g},{bounds.high:g}))."
        for message, invalid_key in error.integer_keys.items()
        for key, bounds in space.items()
        # The invalid key may be an element of the swept key, as in model.hidden.0.
        if isinstance(bounds, IntervalDimension) and f"{invalid_key}.".startswith(f"{key}.")
    }
    return [hints.get(message, message) for message in error.messages]


def _plan_search(space: SearchSpace, settings: SweepSpec) -> SearchPlan:
    grid_size = compute_grid_size(space)
    sampler = settings.sampler
    if sampler == "auto":
        covers_grid = grid_size is not None and (settings.trials or grid_size) >= grid_size
        sampler = "grid" if covers_grid else "tpe"
    if sampler != "grid":
        trial_count = settings.trials or DEFAULT_TRIAL_COUNT
    elif grid_size is None:
        raise ConfigError(
            "sweep.sampler=grid cannot enumerate an interval. "
            "List the values, use range(...), or choose tpe or random."
        )
    elif (trial_count := min(grid_size, settings.trials or grid_size)) > MAX_TRIALS:
        raise ConfigError(
            f"The grid has {grid_size:,} combinations; the limit is {MAX_TRIALS:,}. "
            "Set sweep.trials to try some of them."
        )
    uses_pruning = settings.pruner == "asha" or (settings.pruner == "auto" and sampler != "grid")
    return SearchPlan(space, trial_count, sampler, uses_pruning)
