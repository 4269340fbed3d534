"""The decisions of a sweep, and their replay from the journal.

Each decision is appended to the journal before it takes effect: the sampled parameters and their
packs, the values at each rung, and each completed trial. A resume replays those records in order,
so the sampler, the pruner and MLflow cannot disagree after a crash.
"""

from collections.abc import Callable, Mapping, Sequence

from orchestrator.config.resolution import SweepConfig
from orchestrator.protocol import JobResult, ValidationEvent
from orchestrator.spec.space import Params
from orchestrator.sweeps.pruning import SuccessiveHalvingPruner
from orchestrator.sweeps.sampling import TrialSampler
from orchestrator.sweeps.trials import TrialRegistry
from orchestrator.tracking.records import (
    RetryRecord,
    RungReportedRecord,
    StateRecord,
    TrialCompletedRecord,
    TrialsSampledRecord,
)
from orchestrator.tracking.tracker import Tracker


def load_sweep_records(tracker: Tracker, use_new_code: bool) -> list[StateRecord]:
    """Return the state records to replay, without those of the failed trials to retry.

    Failed trials are retried with `use_new_code`, or if the whole sweep failed. That decision is
    appended to the journal, so call this only once per command.
    """
    records = list(tracker.history.state_records)
    history = tracker.history.runs.get(tracker.key)
    has_failed = history and history.close_record and history.close_record.status == "failed"
    if records and (use_new_code or has_failed):
        records.append(RetryRecord())
        tracker.append_state_record(records[-1])
    retry_indices = [i for i, record in enumerate(records) if isinstance(record, RetryRecord)]
    last_retry_index = max(retry_indices, default=0)
    return [
        record
        for index, record in enumerate(records)
        if index >= last_retry_index
        or not (isinstance(record, TrialCompletedRecord) and record.trial.status == "failed")
    ]


class SweepState:
    """The sampler, the pruner and the trials of one stage of a sweep.

    Stage 0 is the search. Each set of replicates is a later stage, with its own records and
    checkpoints. `append_record` writes a decision to the journal.
    """

    def __init__(
        self,
        config: SweepConfig,
        stage: int,
        trials: TrialRegistry,
        append_record: Callable[[StateRecord], None],
    ) -> None:
        self.stage, self.trials = stage, trials
        self._append_record = append_record
        self._max_trial_count = config.search.trial_count
        self._objective = config.base_spec.train.objective
        self._target = config.base_spec.sweep.stop_at
        self._sampler = TrialSampler(config.search, config.base_spec)
        self._pruner = SuccessiveHalvingPruner(config.search, config.base_spec)
        self._recorded_trial_count = 0
        self.trial_params: list[Params] = []  # the values of the swept settings, by trial index
        self.indices_at_target: set[int] = set()  # the trials that have reached sweep.stop_at

    @property
    def unsampled_count(self) -> int:
        return max(0, self._max_trial_count - len(self.trial_params))

    @property
    def is_complete(self) -> bool:
        """Whether a resume would have no trial to train."""
        return bool(self.indices_at_target) or len(self.trials.completed) >= self._max_trial_count

    def get_sampled_params(self, index: int) -> Params:
        """Return the parameters of trial `index` as sampled, with each choice as its index."""
        return self._sampler.sampled_params[index]

    def get_rungs(self, validation_count: int) -> frozenset[int]:
        return self._pruner.get_rungs(validation_count)

    def replay_journal(self, records: Sequence[StateRecord]) -> list[list[int]]:
        """Apply the `records` of this stage, and return the trial indices of each saved pack."""
        packs = []
        for record in records:
            if isinstance(record, TrialsSampledRecord) and record.stage == self.stage:
                for sampled in record.sampled_params:
                    index, params = self._sampler.ask(sampled)
                    self.trial_params.append(params)
                    self.trials.restore_trial(index, params)
                packs += record.packs
            elif isinstance(record, RungReportedRecord) and self.stage == 0:
                self._report_rung(record)
            elif isinstance(record, TrialCompletedRecord) and record.stage == self.stage:
                index = record.trial.trial_index
                trial = self.trials.restore_result(record.trial, is_completed=True)
                self._sampler.tell(index, record.trial.status, trial.metrics)
                if trial.metrics:
                    self.update_trial_metrics(index, trial.metrics)
        self._recorded_trial_count = len(self.trial_params)
        return packs

    def sample_trials(self, count: int) -> range:
        """Sample up to `count` trials, and return their indices. `record_packs` must follow."""
        start = len(self.trial_params)
        self.trial_params += [
            self._sampler.ask()[1] for _ in range(min(count, self.unsampled_count))
        ]
        return range(start, len(self.trial_params))

    def record_packs(self, packs: list[list[int]]) -> None:
        """Write the trials sampled since the last call to the journal, with their `packs`."""
        sampled_params = self._sampler.sampled_params[self._recorded_trial_count :]
        self._recorded_trial_count = len(self.trial_params)
        self._append_record(TrialsSampledRecord(sampled_params, packs, self.stage))

    def update_trial_metrics(self, index: int, metrics: dict[str, float]) -> None:
        """Keep the best `metrics` of trial `index` for the live leaderboard, and check stop_at."""
        trial, get_rank_key = self.trials.runs[index].result, self._objective.compute_rank_key
        if not trial.metrics or get_rank_key(metrics) > get_rank_key(trial.metrics):
            trial.metrics = metrics
        if self._target is not None and self._objective.is_reached(self._target, metrics):
            self.indices_at_target.add(index)

    def select_trials_to_prune(self, validations: Mapping[int, ValidationEvent]) -> list[int]:
        """Return the trials to prune, given the `validations` of a pack at one rung, by index.

        A trial that repeats a rung after a retry or a resume gets the same decision again.
        """
        new_values = {
            index: self._objective.compute_rank_key(validation.metrics)[0]
            for index, validation in validations.items()
            if not self._pruner.has_reported(index, validation.number)
        }
        if new_values:
            record = RungReportedRecord(next(iter(validations.values())).number, new_values)
            self._append_record(record)
            self._report_rung(record)
        return [
            index
            for index, validation in validations.items()
            if self._pruner.should_prune(index, validation.number)
        ]

    def end_trial(self, index: int, result: JobResult, is_final: bool, is_completed: bool) -> None:
        """Close trial `index` as `TrialRegistry.close_trial` does, and tell the sampler."""
        trial = self.trials.close_trial(index, result, is_final, is_completed)
        self._sampler.tell(index, result.status, trial.metrics)

    def _report_rung(self, record: RungReportedRecord) -> None:
        self._sampler.report_rung(record.rung, record.values)
        self._pruner.report_rung(record.rung, record.values)
