"""Learning rate schedules, class weights, collapse detection, metrics and parameter groups."""

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from orchestrator.config.resolution import compose_run
from orchestrator.inference.results import Evaluation
from orchestrator.inference.scoring import EvaluationAccumulator
from orchestrator.models.build import build_network
from orchestrator.training.loss import ClassificationLoss
from orchestrator.training.optimizers import build_optimizer, compute_lr_factor
from orchestrator.training.trial_state import CollapseDetector
from support.fitting import build_job


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ("optim.warmup=0.1", {0: 1 / 9, 8: 1, 89: 1}),
        ("optim.schedule=cosine", {0: 1, 45: 0.5, 90: 0}),
        ("optim.schedule=linear", {0: 1, 30: 2 / 3, 90: 0}),
        ("optim.schedule=one_cycle", {0: 0.04, 27: 1, 90: 0}),
        ("optim.schedule=step", {29: 1, 30: 0.1, 59: 0.1, 60: 0.01, 90: 0.01}),
    ],
)
def test_schedule_gives_expected_lr_factors(settings, factors):
    spec = compose_run([settings]).optim
    assert {step: compute_lr_factor(spec, 90, step) for step in factors} == pytest.approx(factors)


def test_cats_dogs_network_matches_published_shapes_and_binary_cross_entropy():
    network = build_network(compose_run(["experiment=cats_dogs"]).model, (3, 64, 64), 2)
    shapes = [tuple(p.shape) for p in network.parameters() if p.ndim > 1]
    assert shapes == [(32, 3, 3, 3), (32, 32, 3, 3), (128, 6272), (1, 128)]
    logits, labels = network(torch.randn(4, 3, 64, 64)), torch.tensor([0, 1, 1, 0])
    binary = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 1], labels.float())
    torch.testing.assert_close(torch.nn.functional.cross_entropy(logits, labels), binary)


def test_balanced_class_weights_equalize_class_totals():
    job = build_job("train.class_weights=balanced")
    counts = torch.tensor(job.data.manifest.class_counts["train"])
    totals = ClassificationLoss(job.spec.train, job.data.manifest).weight * counts
    assert totals.tolist() == pytest.approx([counts.sum().item() / 10] * 10)


def test_collapse_requires_sustained_chance_level_after_loss_spike():
    at_chance = Evaluation(("a", "b"), np.array([[95, 0], [5, 0]]), loss=0.3, top5_accuracy=1)
    above_chance = Evaluation(("a", "b"), np.array([[95, 0], [2, 3]]), loss=0.1, top5_accuracy=1)

    def detect_collapse(*intervals, is_last=False):
        detector = CollapseDetector()
        return [detector.update(*args) or detector.has_collapsed(is_last) for args in intervals]

    assert detect_collapse((at_chance, 5000, None), is_last=True) == [False]
    intervals = [(at_chance, 150, 10), (above_chance, 150, None), *[(at_chance, 150, None)] * 2]
    assert detect_collapse(*intervals) == [False, False, False, True]


def test_top5_accuracy_matches_scikit_learn():
    logits, labels = torch.randn(200, 12), torch.arange(200) % 12
    accumulator = EvaluationAccumulator(tuple("abcdefghijkl"))
    for batch in zip(logits.split(64), labels.split(64), strict=True):
        accumulator.add_batch(*batch)
    assert accumulator.compute_evaluation().top5_accuracy == top_k_accuracy_score(
        labels, logits, k=5
    )


def test_decay_biases_false_excludes_biases_from_weight_decay():
    spec = compose_run(["optim=adamw", "optim.decay_biases=false"]).optim
    layer = torch.nn.Linear(2, 2)
    groups = build_optimizer(spec, layer, fused=False).param_groups
    assert [(g["params"], g["weight_decay"]) for g in groups] == [
        ([layer.weight], 0.01),
        ([layer.bias], 0),
    ]
