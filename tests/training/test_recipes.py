"""Tests the quick recipes on real data. scripts/recipes runs all recipes with several seeds."""

from statistics import mean

from orchestrator.inference.model import Model
from support.fitting import run_fit


def test_mnist_mlp_small_stops_at_target_accuracy(shared_data):
    outcome = run_fit("experiment=mnist_mlp_small", f"data.path={shared_data}/mnist").result
    assert (outcome.status, outcome.reason) == ("finished", "val_acc reached 0.97")


def test_mnist_mlp_small_diverges_at_high_learning_rate(shared_data):
    run = run_fit("experiment=mnist_mlp_small", f"data.path={shared_data}/mnist", "optim.lr=0.6")
    assert run.result.status == "diverged"
    assert len(run.validations) <= 1


def test_mnist_mlp_1k_reaches_expected_test_accuracy(shared_data, tmp_path):
    run = run_fit("experiment=mnist_mlp_1k", f"data.path={shared_data}/mnist")
    evaluation = Model(run.save(tmp_path / "bundle")).score(*run.job.data.load_arrays("test"))
    assert (run.job.data.manifest.get_sample_count("train"), len(run.validations)) == (1000, 10)
    assert evaluation.total == 100
    assert evaluation.correct >= 86


def test_titanic_reaches_expected_mean_accuracy(shared_data):
    overrides = ("experiment=titanic", f"data.path={shared_data}/titanic.csv")
    runs = [run_fit(*overrides, f"seed={seed}", f"data.split_seed={seed}") for seed in range(3)]
    assert mean(run.result.best.metrics["val_acc"] for run in runs) >= 0.8
