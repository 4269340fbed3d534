"""The base class of the pydantic models that are stored or sent between processes."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        serialize_by_alias=True,
        defer_build=True,
    )


# These are strict, so that `true` is not converted to 1, nor "3" to 3.
StrictBool = Annotated[bool, Field(strict=True)]
PositiveInt = Annotated[int, Field(strict=True, ge=1, le=10**9)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
PositiveFloat = Annotated[float, Field(strict=True, gt=0)]
NonNegativeFloat = Annotated[float, Field(strict=True, ge=0)]
FractionBelowOne = Annotated[float, Field(strict=True, ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
