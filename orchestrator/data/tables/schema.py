"""The stored encoding of a table's columns. Aliases are the keys in bundles and cache entries."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from orchestrator.formatting import pluralize
from orchestrator.spec.base import FrozenModel

DecimalMark = Literal[".", ","]


class _AliasedModel(FrozenModel):
    model_config = ConfigDict(validate_by_name=True)


class DroppedColumn(FrozenModel):
    """A column that is not used as a feature."""

    name: str
    reason: str


class ColumnScale(_AliasedModel):
    """The mean and standard deviation of a column's training values."""

    mean: float
    std: Annotated[float, Field(alias="deviation")]


class NumberColumn(_AliasedModel):
    """A standardized value, followed by a missing-value flag if training values were missing."""

    kind: Literal["number"] = "number"
    name: str
    missing_fraction: Annotated[float, Field(alias="missing_share")]
    scale: ColumnScale
    unit: str = ""
    decimal_mark: DecimalMark | None = None
    is_percent: bool = False  # written as 12%, which is parsed as 0.12

    @property
    def width(self) -> int:
        return 1 + (self.missing_fraction > 0)

    @property
    def summary(self) -> str:
        return f"number in {self.unit}" if self.unit else "number"


class DateColumn(_AliasedModel):
    """A standardized time, its sine and cosine per year, week and day, and a missing-value flag."""

    kind: Literal["date"] = "date"
    name: str
    missing_fraction: Annotated[float, Field(alias="missing_share")]
    scale: ColumnScale
    has_time: bool
    day_first: bool | None = None

    @property
    def width(self) -> int:
        return 5 + 2 * self.has_time + (self.missing_fraction > 0)

    @property
    def summary(self) -> str:
        return "date and time" if self.has_time else "date"


class CategoryColumn(_AliasedModel):
    """A one-hot vector, or the value's 1-based index in binary. An unseen value is all zeros."""

    kind: Literal["category"] = "category"
    name: str
    missing_fraction: Annotated[float, Field(alias="missing_share")]
    values: tuple[str, ...]  # "" represents a missing value
    rare_count: int = 0  # the number of training values that are too rare to be in `values`
    binary: bool = False

    @property
    def width(self) -> int:
        return len(self.values).bit_length() if self.binary else len(self.values)

    @property
    def summary(self) -> str:
        count = len(self.values) - ("" in self.values)
        rare = f" and {self.rare_count:,} rarer ones as one" if self.rare_count else ""
        return f"category, {pluralize(count, 'value')}{rare}"


ColumnEncoding = Annotated[NumberColumn | DateColumn | CategoryColumn, Field(discriminator="kind")]


class TableEncoding(_AliasedModel):
    """The encoding fitted on the training rows. It has either `columns` or `pixel_columns`."""

    target: str
    # All columns of the training file in order, which name those of a file without a header.
    training_columns: Annotated[tuple[str, ...], Field(alias="layout")]
    delimiter: Annotated[str, Field(alias="separator")] = ""
    columns: tuple[ColumnEncoding, ...] = ()
    pixel_columns: Annotated[tuple[str, ...], Field(alias="pixels")] = ()
    dropped_columns: Annotated[tuple[DroppedColumn, ...], Field(alias="left_out")] = ()

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The names of the columns that a table needs at prediction."""
        return self.pixel_columns or tuple(column.name for column in self.columns)

    @property
    def width(self) -> int:
        return len(self.pixel_columns) or sum(column.width for column in self.columns)

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        side = round(len(self.pixel_columns) ** 0.5)
        return (1, side, side) if side else None

    def describe_columns(self) -> list[tuple[str, str]]:
        """Return the name and type of each column, or a single entry for all pixel columns."""
        if shape := self.image_shape:
            names = f"{self.pixel_columns[0]} to {self.pixel_columns[-1]}"
            return [(names, f"pixels, {shape[1]}x{shape[2]}")]
        return [(c.name, c.summary + _format_missing(c.missing_fraction)) for c in self.columns]


def _format_missing(fraction: float) -> str:
    if not fraction:
        return ""
    return ", under 1% missing" if fraction < 0.01 else f", {fraction:.0%} missing"
