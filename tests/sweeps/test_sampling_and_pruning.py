"""The trial sampler and the successive-halving pruner."""

import math
from itertools import product
from statistics import median

from orchestrator.config.resolution import compose_sweep
from orchestrator.sweeps.pruning import SuccessiveHalvingPruner
from orchestrator.sweeps.sampling import TrialSampler

LR_SPACE = "optim.lr=tag(log,interval(1e-6,1))"


def build_sampler(*overrides):
    config = compose_sweep(list(overrides))
    return TrialSampler(config.search, config.base_spec)


def build_pruner(*overrides):
    config = compose_sweep([LR_SPACE, "train.epochs=27", *overrides])
    return SuccessiveHalvingPruner(config.search, config.base_spec)


def compute_lr_error(params):
    """Return the distance of the learning rate from the optimum of 0.01, in decades."""
    return abs(math.log10(params["optim.lr"]) + 2)


def report_and_get_pruned(pruner, rung, values):
    """Report `values` by trial index as one pack, and return the indices of the pruned trials."""
    assert not any(pruner.has_reported(index, rung) for index in values)
    pruner.report_rung(rung, values)
    assert all(pruner.has_reported(index, rung) for index in values)
    return {index for index in values if pruner.should_prune(index, rung)}


def test_grid_yields_each_combination_once():
    sampler = build_sampler("seed=range(0,3)", "model.hidden=[4],[4,4]")
    combinations = [tuple(sampler.ask()[1].values()) for _ in range(6)]
    assert combinations == list(product(range(3), [[4], [4, 4]]))


def test_subset_of_large_grid_has_no_duplicates():
    space = ("seed=range(0,9999)", "data.split_seed=range(0,9999)")
    sampler = build_sampler(*space, "sweep.sampler=grid", "sweep.trials=30")
    assert len({tuple(sampler.ask()[1].values()) for _ in range(30)}) == 30


def test_random_sampler_is_seeded_and_log_uniform():
    def sample_rates(seed):
        sampler = build_sampler(LR_SPACE, "sweep.sampler=random", f"seed={seed}")
        return [sampler.ask()[1]["optim.lr"] for _ in range(100)]

    assert sample_rates(0) == sample_rates(0) != sample_rates(1)
    assert 1e-4 < median(sample_rates(0)) < 1e-2


def test_tpe_converges_and_avoids_diverging_region():
    sampler, errors = build_sampler(LR_SPACE, "train.monitor=val_loss"), []
    for _ in range(50):
        index, params = sampler.ask()
        errors.append(compute_lr_error(params))
        status = "diverged" if params["optim.lr"] > 0.1 else "finished"
        sampler.tell(index, status, {"val_acc": 0.5, "val_loss": errors[-1]})
    assert median(errors[30:]) < 0.75 < median(errors[:10])


def test_tpe_truncates_history_and_keeps_best_trials():
    sampler, errors = build_sampler(LR_SPACE, "train.monitor=val_loss"), []
    for _ in range(20):
        for index, params in [sampler.ask() for _ in range(30)]:
            assert index == len(errors)
            errors.append(compute_lr_error(params))
            sampler.tell(index, "finished", {"val_acc": 0.5, "val_loss": errors[-1]})
    assert median(errors[-60:]) < 0.5
    assert len(sampler._study.trials) < 400


def test_pruner_prunes_trials_below_rung_threshold():
    pruner = build_pruner()
    assert pruner.get_rungs(27) == {3, 9}
    values = enumerate((0.8, 0.5, 0.9, 0.85))
    pruned = [bool(report_and_get_pruned(pruner, 3, {index: value})) for index, value in values]
    assert pruned == [False, True, False, True]
    assert not build_pruner("sweep.pruner=none").get_rungs(27)


def test_pruner_compares_pack_members_regardless_of_order():
    ascending_values = dict(enumerate([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]))
    assert report_and_get_pruned(build_pruner(), 3, ascending_values) == {0, 1, 2, 3}
