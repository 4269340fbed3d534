"""The journal records of a sweep's decisions, and their replay."""

from unittest.mock import create_autospec

from orchestrator.config.resolution import compose_sweep
from orchestrator.protocol import ValidationEvent
from orchestrator.sweeps.state import SweepState
from orchestrator.sweeps.trials import TrialRegistry
from orchestrator.tracking.records import RungReportedRecord, TrialsSampledRecord

SEARCH = ["optim.lr=tag(log,interval(1e-6,1))", "train.epochs=27", "sweep.trials=8"]


def build_state(records, stage=0):
    """Return a state that appends to `records`."""
    trials = create_autospec(TrialRegistry, instance=True)
    return SweepState(compose_sweep(SEARCH), stage, trials, records.append)


def build_validations(rung, accuracies):
    return {
        index: ValidationEvent(rung, rung, 1, False, {"val_acc": accuracy, "val_loss": 1.0}, {})
        for index, accuracy in enumerate(accuracies)
    }


def test_repeated_rung_gets_same_decision_and_is_recorded_once():
    state = build_state(records := [])
    state.record_packs([list(state.sample_trials(3))])
    validations = build_validations(3, [0.1, 0.9, 0.5])
    assert state.select_trials_to_prune(validations) == [0, 2]
    assert state.select_trials_to_prune(validations) == [0, 2]
    assert [type(record) for record in records] == [TrialsSampledRecord, RungReportedRecord]


def test_replay_restores_packs_pruning_and_next_samples():
    original = build_state(records := [])
    original.record_packs([list(original.sample_trials(3))])
    validations = build_validations(3, [0.1, 0.9, 0.5])
    original.select_trials_to_prune(validations)

    replayed = build_state(new_records := [])
    assert replayed.replay_journal(records) == [[0, 1, 2]]
    assert replayed.select_trials_to_prune(validations) == [0, 2]
    assert not new_records
    assert replayed.sample_trials(100) == original.sample_trials(100) == range(3, 8)
    assert replayed.trial_params == original.trial_params
    assert build_state([], stage=1).replay_journal(records) == []
