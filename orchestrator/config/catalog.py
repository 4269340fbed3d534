"""The available config groups and their options: the built-in ones and those in --config-dir."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from orchestrator.errors import ConfigError

BUILT_IN_MODULE = "orchestrator.conf"
PRIMARY_CONFIG = "config"


@dataclass(frozen=True)
class ConfigOption:
    """One YAML file of a config group."""

    path: Path
    is_built_in: bool

    @property
    def summary(self) -> str:
        """The first line of the file's leading comment, other than a @package directive."""
        for line in self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            if not line.startswith("#"):
                break
            if "@package" not in line:
                return line.lstrip("# ")
        return ""


ConfigCatalog = dict[str, dict[str, ConfigOption]]  # by group and option name


@cache
def load_default_settings() -> dict[str, Any]:
    """Return the contents of the built-in config.yaml. The result is shared; do not modify it."""
    content = (files(BUILT_IN_MODULE) / f"{PRIMARY_CONFIG}.yaml").read_bytes()
    settings: dict[str, Any] = yaml.load(content, yaml.CSafeLoader)
    del settings["sweep"]["space"]  # not a field of SweepSpec
    return settings


def find_options(config_dir: Path | None) -> ConfigCatalog:
    """Return the catalog. Raise ConfigError for files that Hydra would silently ignore."""
    catalog = _scan_directory(Path(str(files(BUILT_IN_MODULE))), is_built_in=True)
    if config_dir is None:
        return catalog
    if not config_dir.is_dir():
        raise ConfigError(f"--config-dir: {config_dir} is not a directory.")
    messages = [
        f"{path}: Hydra reads only files that end in .yaml. Rename it."
        for path in config_dir.glob("[!.]*/*.yml")
    ]
    if (primary_path := config_dir / f"{PRIMARY_CONFIG}.yaml").exists():
        messages.append(
            f"{primary_path} has the name of the built-in config and would be ignored. "
            "Move it to experiment/NAME.yaml, and select it with experiment=NAME."
        )
    for group, options in _scan_directory(config_dir, is_built_in=False).items():
        for name, option in options.items():
            if catalog.setdefault(group, {}).setdefault(name, option) is not option:
                messages.append(
                    f"{option.path} has the name of the built-in {group}={name} "
                    "and would be ignored. Rename it."
                )
    if messages:
        raise ConfigError(*messages)
    return catalog


def _scan_directory(root: Path, is_built_in: bool) -> ConfigCatalog:
    catalog: ConfigCatalog = {}
    for path in sorted([*root.glob("[!.]*/[!.]*.yaml"), *root.glob("[!.]*/[!.]*/[!.]*.yaml")]):
        group = path.parent.relative_to(root).as_posix()
        catalog.setdefault(group, {})[path.stem] = ConfigOption(path, is_built_in)
    return catalog
