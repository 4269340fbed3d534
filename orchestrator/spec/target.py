"""Settings that refer to code: a `_target_`, and the arguments to call it with."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from orchestrator.spec.base import FrozenModel, NonEmptyStr

TARGET_KEY = "_target_"


def _validate_dotted_name(name: str) -> str:
    if "." not in name or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("must be a module and a name in it, such as mine.Net for mine.py")
    return name


DottedName = Annotated[NonEmptyStr, AfterValidator(_validate_dotted_name)]


class TargetSpec(FrozenModel):
    """A target. The other keys are its arguments, which are checked when it is imported."""

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")
    target: DottedName = Field(alias=TARGET_KEY)


class DataModuleSpec(FrozenModel):
    """A LightningDataModule or, if `target` is None, the LightningModule's own data loaders.

    If the target returns a Dataset, `DatasetResolver` replaces this with a DataSpec.
    """

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")
    target: DottedName | None = Field(alias=TARGET_KEY)


def find_target_settings(settings: Any) -> Iterator[dict[str, Any]]:
    """Yield each mapping in `settings`, at any depth, that has a `_target_`."""
    if isinstance(settings, dict):
        if settings.get(TARGET_KEY) is not None:
            yield settings
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for item in settings:
            yield from find_target_settings(item)
