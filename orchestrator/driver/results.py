"""The results that `train`, `sweep`, `resume` and `runs` return."""

import math
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.spec.objective import Objective
from orchestrator.spec.run import RunStatus
from orchestrator.spec.space import Params

SeedCheckVerdict = Literal["clear", "within_noise", "overtaken", "unknown"]


@dataclass(kw_only=True)
class RunResult:
    """The status, best metrics and model of a run."""

    run_id: str | None = None  # the MLflow run id; None until the run has been exported
    key: str = ""  # a local id, which every command accepts in place of `run_id`
    name: str
    status: RunStatus | Literal["running"] = "running"
    reason: str = ""  # why the run ended early
    epochs: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of the saved weights
    model: Path | None = None  # the bundle directory
    objective: Objective  # the criterion that selected the saved weights
    link: str | None = None  # the run's URL in the MLflow UI
    started: datetime = field(default_factory=lambda: datetime.now().astimezone())

    def to_json(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "key": self.key,
            "name": self.name,
            "status": self.status,
            "reason": self.reason,
            "epochs": self.epochs,
            # JSON has no NaN or infinity.
            "metrics": {k: v if math.isfinite(v) else None for k, v in self.metrics.items()},
            "model": self.model and str(self.model),
        }


@dataclass(kw_only=True)
class TrialResult(RunResult):
    """The result of one trial of a sweep."""

    number: int  # counted from 1; a trial's index is `number - 1`
    params: Params  # the values of the swept settings

    @property
    def is_rankable(self) -> bool:
        """Whether the trial has the monitored metric, and neither failed nor diverged."""
        has_metric = self.objective.find_monitored_metric(self.metrics) is not None
        return has_metric and self.status not in ("failed", "diverged")

    def get_sort_key(self) -> tuple[float, ...]:
        """Return a key that is higher for better trials. Ties go to the earlier trial."""
        rank_key = self.objective.compute_rank_key(self.metrics) if self.is_rankable else ()
        return self.is_rankable, *rank_key, -self.number

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"number": self.number, "params": self.params}


# The field names of the next three classes are stored in an MLflow tag, and are documented.


@dataclass(frozen=True)
class ConfidenceInterval:
    """A sample mean and its confidence interval, from Student's t distribution."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class ContenderResult:
    """The statistics of one top trial's replicates."""

    number: int  # the trial's number
    results: int  # the number of replicates that finished
    score: ConfidenceInterval | None  # of the monitored metric
    # The best trial's lead over this one, paired by seed. It is negative if this one is better.
    behind: ConfidenceInterval | None


@dataclass(frozen=True)
class SeedCheck:
    """The comparison of a sweep's top trials over new seeds."""

    metric: str
    seeds: int
    contenders: tuple[ContenderResult, ...]  # the best trial is first
    verdict: SeedCheckVerdict
    summary: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        contenders = []
        for contender in fields["contenders"]:
            intervals = {
                name: contender[name] and ConfidenceInterval(**contender[name])
                for name in ("score", "behind")
            }
            contenders.append(ContenderResult(**contender | intervals))
        return replace(cls(**fields), contenders=tuple(contenders))


@dataclass(kw_only=True)
class SweepResult(RunResult):
    """The result of a sweep. Its `metrics`, `epochs` and `model` are those of its best trial."""

    trials: list[TrialResult] = field(default_factory=list)  # ordered by number
    seed_check: SeedCheck | None = None  # only with sweep.seeds
    train_command: str = ""  # the command that retrains the best trial
    trials_link: str | None = None  # the URL that compares the trials, once the sweep has finished

    @property
    def leaderboard(self) -> list[TrialResult]:
        """The trials, from best to worst."""
        return sorted(self.trials, key=TrialResult.get_sort_key, reverse=True)

    @property
    def best(self) -> TrialResult | None:
        """The best trial, or None if no trial is rankable."""
        return next((trial for trial in self.leaderboard if trial.is_rankable), None)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "best": (best := self.best) and best.to_json(),
            "trials": [trial.to_json() for trial in self.trials],
            "seed_check": self.seed_check and asdict(self.seed_check),
            "train_command": self.train_command,
        }


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C or SIGTERM after everything is saved, so that a calling script stops."""

    def __init__(self, result: RunResult) -> None:
        super().__init__()
        self.result = result
