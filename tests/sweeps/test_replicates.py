"""Replicates of a sweep's best trials with new seeds."""

import statistics
import uuid

import pytest
from testbed.mlflow_snapshot import diff_snapshots, snapshot_experiment

import orchestrator
from orchestrator.protocol import ValidationEvent
from orchestrator.sweeps.controller import SweepController
from orchestrator.sweeps.trials import TrialRegistry
from orchestrator.tracking.mlflow.store import TrackingStore
from support.fitting import run_fit
from support.stores import find_child_runs, open_mlflow_client

FIXED = ["train.epochs=2", "data.train_limit=200", "compute.device=cpu", "optim=sgd"]
SWEEP = [*FIXED, "optim.lr=0.001,0.2,0.0001", "seed=4", "sweep.top=2", "sweep.pack=off"]


def run_sweep(*overrides):
    """Run `SWEEP` in a new experiment, and return its result and the experiment's name."""
    experiment = uuid.uuid4().hex
    overrides = [*SWEEP, *overrides, f"tracking.experiment={experiment}"]
    return orchestrator.sweep(overrides, quiet=True), experiment


def take_snapshot(experiment):
    return snapshot_experiment(TrackingStore.from_uri(None).uri, experiment)


@pytest.fixture(scope="module")
def reference():
    """Return the result and the MLflow records of an uninterrupted sweep with three seeds."""
    sweep, experiment = run_sweep("sweep.seeds=3")
    return sweep, take_snapshot(experiment)


def test_replicates_match_single_runs_with_unused_seeds(reference):
    sweep, client = reference[0], open_mlflow_client()
    check = sweep.seed_check
    fits = [run_fit(*FIXED, "optim.lr=0.2", f"seed={seed}") for seed in (5, 6, 7)]
    expected_mean = statistics.mean(fit.result.best.metrics["val_acc"] for fit in fits)
    assert [contender.number for contender in check.contenders] == [2, 1]
    assert check.contenders[0].score.mean == pytest.approx(expected_mean)
    assert check.verdict == "clear"
    assert orchestrator.runs(sweep.run_id).to_json() == sweep.to_json()
    children = find_child_runs(client, sweep.run_id)
    (parent_id,) = (run.info.run_id for run in children if "reruns" in run.info.run_name)
    assert len(find_child_runs(client, parent_id)) == 6
    assert parent_id not in [run.run_id for run in orchestrator.runs()]
    plots = client.list_artifacts(sweep.run_id, "pictures")
    assert "pictures/seeds.png" in [plot.path for plot in plots]


def test_replicates_can_be_added_later_and_resumed(reference, monkeypatch):
    reference_sweep, reference_snapshot = reference
    sweep, experiment = run_sweep("tracking.pictures=false")
    assert not open_mlflow_client().list_artifacts(sweep.run_id, "pictures")
    original_close_trial, closed_indices = TrialRegistry.close_trial, []

    def close_trial_and_interrupt(registry, index, *arguments):
        trial = original_close_trial(registry, index, *arguments)
        closed_indices.append(index)
        if len(closed_indices) == 2:
            raise KeyboardInterrupt
        return trial

    monkeypatch.setattr(TrialRegistry, "close_trial", close_trial_and_interrupt)
    with pytest.raises(orchestrator.Interrupted):
        orchestrator.resume(sweep, ["sweep.seeds=3"], quiet=True)
    assert orchestrator.resume(sweep, quiet=True).seed_check == reference_sweep.seed_check
    assert closed_indices == list(range(6))
    assert not diff_snapshots(take_snapshot(experiment), reference_snapshot)


def test_adding_seeds_trains_only_new_replicates_after_search_timeout(monkeypatch):
    original_handler, validated_indices = SweepController._handle_trial_event, []

    def handle_event_and_time_out(controller, index, event, pack):
        original_handler(controller, index, event, pack)
        if isinstance(event, ValidationEvent):
            validated_indices.append(index)
            if len(validated_indices) == 3:  # the first epoch of trial 2, which is the best
                controller._deadline = 0

    monkeypatch.setattr(SweepController, "_handle_trial_event", handle_event_and_time_out)
    sweep, _ = run_sweep("tracking.pictures=false")
    assert (sweep.best.number, sweep.best.status) == (2, "interrupted")
    for seed_count, new_replicate_count in ((3, 6), (4, 2)):
        validation_count = len(validated_indices)
        resumed = orchestrator.resume(sweep, [f"sweep.seeds={seed_count}"], quiet=True)
        assert len(validated_indices) - validation_count == 2 * new_replicate_count
        assert (len(resumed.trials), resumed.metrics) == (2, sweep.metrics)
        assert [c.results for c in resumed.seed_check.contenders] == [seed_count, seed_count]
    orchestrator.resume(sweep, ["sweep.seeds=null"], quiet=True)
    continued = orchestrator.runs(sweep.run_id)
    assert (len(continued.trials), continued.seed_check) == (3, None)
