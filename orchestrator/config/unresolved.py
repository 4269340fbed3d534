"""Overrides together with the configs that they apply to, in the form that a journal stores."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.config.composer import ConfigComposer
from orchestrator.config.overrides import ParsedOverrides, parse_overrides
from orchestrator.redaction import redact_tree
from orchestrator.spec.space import ChoiceDimension, IntervalDimension, Params, SearchSpace

# An interpolation that refers to another setting, such as ${optim.lr}.
_SETTING_REFERENCE = re.compile(r"\$\{(oc\.(select|dict|create|deprecated)|[^:${}]*\})")
# An innermost resolver call that does not, such as ${oc.env:USER} or ${now:%H}.
_RESOLVER_CALL = re.compile(r"(?<!\\)\$\{(?!oc\.(select|dict|create|depr))[\w.]+:[^${}]*\}")


@dataclass(frozen=True)
class UnresolvedConfig:
    """A command's configuration before validation. Once saved, it needs no config file."""

    composer: ConfigComposer
    overrides: ParsedOverrides

    @classmethod
    def for_run(cls, overrides: list[str], config_dir: Path | None) -> Self:
        composer = ConfigComposer(config_dir)
        return cls(composer, parse_overrides(overrides, composer.catalog))

    @classmethod
    def for_sweep(cls, overrides: list[str], config_dir: Path | None) -> Self:
        """Apply `overrides` on top of the search space in the selected config files."""
        composer = ConfigComposer(config_dir)
        space = composer.read_search_space(parse_overrides(overrides, composer.catalog).fixed)
        return cls(composer, parse_overrides(space + overrides, composer.catalog))

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        saved = yaml.load(text, yaml.CSafeLoader)
        swept: SearchSpace = {key: _load_dimension(saved["swept"][key]) for key in saved["swept"]}
        composer = ConfigComposer.from_dict(saved["configs"])
        return cls(composer, ParsedOverrides(saved["fixed"], swept))

    def to_yaml(self) -> str:
        """Serialize with secrets masked. JSON would convert numeric keys to strings."""
        fixed, swept = self.overrides.fixed, self.overrides.swept
        swept_groups = {
            key: dimension.values
            for key, dimension in swept.items()
            if key in self.composer.catalog and isinstance(dimension, ChoiceDimension)
        }
        value_sets = (
            fixed | dict(zip(swept_groups, options, strict=True))
            for options in product(*swept_groups.values())
        )
        saved = {
            "fixed": fixed,
            "swept": {key: asdict(dimension) for key, dimension in swept.items()},
            "configs": self.composer.to_dict(value_sets),
        }
        return _dump_yaml(redact_tree(saved))

    def resolve_interpolations(self) -> Self:
        """Return a copy in which references to the environment and the clock have their values."""
        saved = yaml.load(self.to_yaml(), yaml.CSafeLoader)
        return self.from_yaml(_dump_yaml(_evaluate_resolvers(saved)))

    def with_overrides(self, values: Params) -> Self:
        overrides = ParsedOverrides(self.overrides.fixed | values, self.overrides.swept)
        return replace(self, overrides=overrides)


def _load_dimension(fields: dict[str, Any]) -> ChoiceDimension | IntervalDimension:
    if "values" in fields:
        return ChoiceDimension(tuple(fields["values"]), fields["ordered"])
    return IntervalDimension(**fields)


def _dump_yaml(saved: dict[str, Any]) -> str:
    return yaml.dump(saved, Dumper=yaml.CSafeDumper, sort_keys=False)


def _evaluate_resolvers(node: Any) -> Any:
    """Replace the resolver calls in `node`, and keep its references to other settings."""
    if isinstance(node, dict):
        return {key: _evaluate_resolvers(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_evaluate_resolvers(value) for value in node]
    if isinstance(node, str) and (call := _RESOLVER_CALL.search(node)):
        # A call that fails here belongs to an overridden key, or composition would have failed.
        with suppress(OmegaConfBaseException):
            if not _SETTING_REFERENCE.search(node):
                return OmegaConf.create({"value": node}).value
            result = OmegaConf.create({"value": call[0]}).value
            return _evaluate_resolvers(node.replace(call[0], str(result)))
    return node
