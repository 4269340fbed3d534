"""Everything that depends on Hydra's undocumented names: its override grammar and singletons.

Importing this module raises ImportError if one of the names is gone. No private name of OmegaConf
is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import OmegaConf

from orchestrator.patching import patch_attribute

__all__ = [
    "Glob",
    "IntervalSweep",
    "Override",
    "OverridesParser",
    "Quote",
    "QuotedString",
    "initialize_isolated_hydra",
]


@contextmanager
def initialize_isolated_hydra(config_module: str) -> Iterator[None]:
    """Initialize Hydra for the block, and then restore its global state.

    The caller may be a Hydra application, with its own search path, job name and version base.
    """
    with (
        patch_attribute(GlobalHydra.instance(), "hydra", None),
        patch_attribute(JobRuntime(), "conf", OmegaConf.create()),
        patch_attribute(VersionBase.instance(), "version_base", None),
    ):
        callers_instance = GlobalHydra.instance()
        try:
            with initialize_config_module(config_module, version_base="1.3"):
                yield
        finally:
            GlobalHydra.set_instance(callers_instance)  # the block installs a copy on exit
