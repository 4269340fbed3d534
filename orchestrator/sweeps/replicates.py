"""Replicates: the best trials of a sweep, trained again with new seeds (`sweep.seeds`).

They form a small grid sweep that is nested in the first one, so the same code packs, checkpoints
and resumes them. MLflow and the journal call them "reruns".
"""

import json
from dataclasses import asdict, dataclass, replace

from orchestrator.config.resolution import SweepConfig
from orchestrator.driver.results import SweepResult, TrialResult
from orchestrator.driver.run_logger import RunLogger
from orchestrator.driver.session import RunLifecycle
from orchestrator.protocol import ValidationEvent
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import ChoiceDimension, Params, SearchPlan, SearchSpace
from orchestrator.sweeps.seed_check import compute_seed_check
from orchestrator.sweeps.stages import StageFactory
from orchestrator.tracking import names
from orchestrator.tracking.records import ReplicatesRecord
from orchestrator.tracking.tracker import Tracker

ReplicateValues = dict[int, dict[int, float]]  # the monitored metric, by trial number and seed


@dataclass(frozen=True)
class _ReplicatesConfig(SweepConfig):
    """A grid over the keys "trial" and "seed"."""

    params_by_trial_number: dict[int, Params]

    def build_trial_spec(self, params: Params) -> RunSpec:
        original_params = self.params_by_trial_number[params["trial"]]
        return super().build_trial_spec(original_params | {"seed": params["seed"]})


class ReplicateRunner:
    """Trains the replicates of `sweep`, and logs their seed check."""

    def __init__(
        self,
        config: SweepConfig,
        sweep: RunLogger[SweepResult],
        stage_factory: StageFactory,
        lifecycle: RunLifecycle,
        tracker: Tracker,
    ) -> None:
        self._config, self._sweep = config, sweep
        self._stage_factory, self._lifecycle, self._tracker = stage_factory, lifecycle, tracker

    def run_replicates(self, best_validation: ValidationEvent) -> ReplicateValues | None:
        """Train the replicates, and return their results, or None if a signal stops them.

        `best_validation` belongs to the sweep's best trial.
        """
        sweep = self._sweep.result
        params_by_trial_number, seeds = self._select_top_trials(), self._choose_seeds()
        numbers = list(params_by_trial_number)
        stage_index = self._record_stage(numbers, seeds)
        result = SweepResult(name=f"{sweep.name} reruns", objective=sweep.objective)
        run = self._sweep.create_child(f"reruns {stage_index}", result)
        run.open("reruns", {})
        config = self._build_config(params_by_trial_number, seeds)
        self._lifecycle.execute(run, self._stage_factory.create_stage(stage_index, config, run))
        if result.status != "finished":
            return None
        metric, sign = sweep.objective.get_metric_and_sign(sweep.metrics)
        values: ReplicateValues = {number: {} for number in numbers}
        for trial in result.trials:
            if trial.status == "finished":
                values[trial.params["trial"]][trial.params["seed"]] = trial.metrics[metric]
        score = best_validation.score
        step = 1 / score[1] if score and metric == "val_acc" else 0  # one validation sample
        sweep.seed_check = compute_seed_check(values, metric, sign, len(seeds), step)
        self._sweep.log_tags({names.SEED_CHECK_TAG: json.dumps(asdict(sweep.seed_check))})
        return values

    def _select_top_trials(self) -> dict[int, Params]:
        """Return the params of the `sweep.top` best trials that differ in more than their seed."""
        top_count = self._config.base_spec.sweep.top
        distinct_trials: dict[str, TrialResult] = {}
        for trial in self._sweep.result.leaderboard:
            if trial.is_rankable and len(distinct_trials) < top_count:
                distinct_trials.setdefault(repr(trial.params | {"seed": None}), trial)
        return {trial.number: trial.params for trial in distinct_trials.values()}

    def _choose_seeds(self) -> list[int]:
        """Return seeds that the search did not use, since its seeds have a selection bias."""
        spec = self._config.base_spec
        assert spec.sweep.seeds is not None
        max_seed = max(trial.params.get("seed", spec.seed) for trial in self._sweep.result.trials)
        return [(max_seed + offset) % 2**32 for offset in range(1, spec.sweep.seeds + 1)]

    def _record_stage(self, trial_numbers: list[int], seeds: list[int]) -> int:
        """Choose the stage index of these replicates, and append it to the journal.

        More seeds for the same trials extend an earlier stage. Other trials get a new one.
        """
        records = self._tracker.history.get_state_records(ReplicatesRecord)
        spaces = {record.stage: record.space for record in records}
        extended_stages = (
            index
            for index, space in spaces.items()
            if space == {"trial": trial_numbers, "seed": seeds[: len(space["seed"])]}
        )
        index = next(extended_stages, len(spaces) + 1)
        space = {"trial": trial_numbers, "seed": seeds}
        self._tracker.append_state_record(ReplicatesRecord(index, space))
        return index

    def _build_config(
        self, params_by_trial_number: dict[int, Params], seeds: list[int]
    ) -> SweepConfig:
        """Return a grid sweep over the trials and `seeds`, without pruning or stop conditions."""
        space: SearchSpace = {
            "trial": ChoiceDimension(tuple(params_by_trial_number)),
            "seed": ChoiceDimension(tuple(seeds)),
        }
        trial_count = len(params_by_trial_number) * len(seeds)
        search = SearchPlan(space, trial_count, "grid", uses_pruning=False)
        spec = self._config.base_spec
        settings = spec.sweep.model_copy(update={"max_minutes": None, "stop_at": None})
        spec = spec.model_copy(update={"sweep": settings})
        fields = vars(replace(self._config, base_spec=spec, search=search))
        return _ReplicatesConfig(**fields, params_by_trial_number=params_by_trial_number)
