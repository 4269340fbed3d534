"""A sweep's search space. The dimensions' field names are stored in journals."""

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ChoiceDimension:
    """A list of values. Those from `range(...)` are `ordered`, which TPE exploits."""

    values: tuple[Any, ...]
    ordered: bool = False


@dataclass(frozen=True)
class IntervalDimension:
    """The numbers from `low` to `high`, or only the integers if both bounds are ints."""

    low: float
    high: float
    log: bool


SearchSpace = dict[str, ChoiceDimension | IntervalDimension]
Params = dict[str, Any]  # setting values by key


@dataclass(frozen=True)
class SearchPlan:
    """A search space with its sampler, trial count and pruning, after resolving `auto`."""

    space: SearchSpace
    trial_count: int
    sampler: Literal["tpe", "random", "grid"]
    uses_pruning: bool

    @property
    def pruner(self) -> str:
        return "asha" if self.uses_pruning else "none"


def compute_grid_size(space: SearchSpace) -> int | None:
    """Return the number of combinations in `space`, or None if it contains an interval."""
    choices = [dimension for dimension in space.values() if isinstance(dimension, ChoiceDimension)]
    if len(choices) < len(space):
        return None
    return math.prod(len(choice.values) for choice in choices)
