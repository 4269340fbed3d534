"""Trial pruning by asynchronous successive halving (ASHA).

Optuna's pruner is not used. It reads every trial on each call, and it evaluates the members of a
pack one at a time, so that the first to report would almost always survive.
"""

import bisect
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping

from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import SearchPlan

# The default sweep.grace is a ninth of a run, which leaves room for two rungs, up to this limit.
_MAX_DEFAULT_GRACE = 10


class SuccessiveHalvingPruner:
    """Keeps the best 1/`sweep.reduction` of the trials that have reached each rung.

    A rung is a validation number at which trials are compared. Higher values are better.
    """

    def __init__(self, search: SearchPlan, spec: RunSpec) -> None:
        self._is_enabled = search.uses_pruning
        self._reduction = spec.sweep.reduction
        default_grace = min(_MAX_DEFAULT_GRACE, math.ceil(spec.train.validation_count / 9))
        self._first_rung = spec.sweep.grace or default_grace
        self._sorted_values: dict[int, array[float]] = defaultdict(lambda: array("d"))  # by rung
        self._last_rungs: dict[int, int] = {}  # by trial index
        self._pruned_indices: set[int] = set()

    def get_rungs(self, validation_count: int) -> frozenset[int]:
        """Return the rungs of a trial with `validation_count` validations; none without pruning."""
        rungs, rung = set(), self._first_rung
        while self._is_enabled and rung < validation_count:
            rungs.add(rung)
            rung *= self._reduction
        return frozenset(rungs)

    def has_reported(self, trial_index: int, rung: int) -> bool:
        """Return whether the trial has already reported `rung`, before a retry or a resume."""
        return rung <= self._last_rungs.get(trial_index, 0)

    def report_rung(self, rung: int, values: Mapping[int, float]) -> None:
        """Record the `values`, by trial index, of trials that reach `rung` together, and prune.

        All of `values` count towards the threshold, so their order within a pack has no effect.
        """
        sorted_values = self._sorted_values[rung]
        for value in values.values():
            bisect.insort(sorted_values, value)
        threshold = sorted_values[-max(1, len(sorted_values) // self._reduction)]
        self._last_rungs |= dict.fromkeys(values, rung)
        self._pruned_indices |= {index for index, value in values.items() if value < threshold}

    def should_prune(self, trial_index: int, rung: int) -> bool:
        """Return whether the trial stops at `rung`. A repeated trial stops at the same rung."""
        return trial_index in self._pruned_indices and rung >= self._last_rungs[trial_index]
