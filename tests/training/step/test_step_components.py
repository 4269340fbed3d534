"""Tests dropout, Muon, the step timeline and the choice of threads."""

import os
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.config.resolution import compose_run
from orchestrator.data.batches import choose_evaluation_batch_size
from orchestrator.inference import device as device_module
from orchestrator.models.whitened import WhitenedCNN
from orchestrator.polling import wait_until
from orchestrator.training.optimizers import Muon
from orchestrator.training.step.dropout import KEY_COUNT
from orchestrator.training.step.networks import SingleNetwork
from orchestrator.training.step.stack import NetworkStack
from orchestrator.training.step.step import StepTimeline

SPEC = compose_run([])
TIMEOUT_SECONDS = 60
KEYS = torch.randint(KEY_COUNT, (200,), generator=torch.Generator().manual_seed(0))


def test_stack_applies_dropout_rate_of_each_member_and_preserves_mean():
    rates = [0, 0.2, 0.7, 1]
    networks = [nn.Sequential(nn.Dropout(rate), nn.PReLU()) for rate in rates]
    stack = NetworkStack(networks, SPEC.optim, torch.device("cpu"))
    outputs = stack(torch.ones(200, 100), KEYS).flatten(1)
    assert (outputs == 0).float().mean(1).tolist() == pytest.approx(rates, abs=0.01)
    assert outputs.mean(1).tolist() == pytest.approx([1, 1, 1, 0], abs=0.03)


@pytest.mark.parametrize(
    "shape", [(200, 300), (7, 200, 50), (30_001,), (200, 3000), (2, KEY_COUNT)]
)
def test_dropout_layer_called_twice_draws_independent_masks(shape):
    dropout = nn.Dropout(0.5)
    network = SingleNetwork(nn.Sequential(dropout, dropout), SPEC.optim)
    outputs = network(torch.ones(shape), KEYS[:2] if shape[0] == 2 else KEYS)
    assert outputs.shape == shape
    assert (outputs > 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_inplace_dropout_modifies_input():
    inputs = torch.ones(200, 100)
    SingleNetwork(nn.Dropout(0.5, inplace=True), SPEC.optim)(inputs, KEYS)
    assert set(inputs.unique().tolist()) == {0, 2}


def test_muon_matches_torch_on_matrices_and_adamw_elsewhere():
    spec = compose_run(["optim=muon", "optim.lr=0.02", "optim.weight_decay=0.1"]).optim
    networks = []
    for _ in range(2):
        torch.manual_seed(0)
        networks.append(nn.Sequential(nn.Linear(12, 30), nn.Linear(30, 8), nn.Linear(8, 3)))
    reference, initial_weights = networks[1], [p.detach().clone() for p in networks[0].parameters()]
    hidden = [reference[0].weight, reference[1].weight]
    others = [reference[2].weight, *(layer.bias for layer in reference)]
    optimizers = [
        Muon(networks[0], spec),
        torch.optim.Muon(hidden, 0.02, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.02, weight_decay=0.1),
    ]
    pairs = list(zip(*(network.parameters() for network in networks), strict=True))
    for _ in range(5):
        for actual, expected in pairs:
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for (actual, expected), initial in zip(pairs, initial_weights, strict=True):
        # torch orthogonalizes in bf16.
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def test_whitening_filters_are_an_orthonormal_basis_with_both_signs():
    stem = WhitenedCNN((3, 32, 32), 10, [8, 8], "gelu").features[0].weight
    positive, negative = stem.flatten(1).chunk(2)
    torch.testing.assert_close(positive @ positive.T, torch.eye(12))
    assert negative.equal(-positive)
    assert not stem.requires_grad


@given(st.integers(1, 30), st.integers(1, 7), st.integers(1, 5), st.none() | st.integers(1, 40))
def test_timeline_updates_after_each_accumulation_and_before_each_validation(
    batches_per_epoch, accumulate, epochs, steps
):
    train = SPEC.train.model_copy(
        update={"accumulate": accumulate, "epochs": epochs, "steps": steps}
    )
    timeline, pending_count, step_count = StepTimeline(train, batches_per_epoch), 0, 0
    for batch_index in range(timeline.batch_count):
        pending_count += 1
        expected = pending_count == accumulate or (
            not steps and (batch_index + 1) % batches_per_epoch == 0
        )
        assert timeline.is_update(batch_index) == expected
        pending_count, step_count = pending_count * (not expected), step_count + expected
    assert (pending_count, timeline.step_count) == (0, steps or step_count)


def test_evaluation_batches_grow_on_gpu_and_shrink_with_activations():
    def choose_size(device, activation_count):
        return choose_evaluation_batch_size((3, 32, 32), torch.device(device), activation_count)

    assert choose_size("cpu", 1000) == choose_size("cuda", 0) == 85
    assert choose_size("cuda", 1000) > choose_size("cuda", 10**6) > choose_size("cuda", 10**9) == 16


@pytest.mark.parametrize(
    ("other_cores", "thread_count", "core_count", "expected"),
    [(0.1, 2, 2, False), (0.9, 2, 2, True), (10, 4, 16, False), (13, 4, 16, True)],
)
def test_contention_needs_fewer_free_cores_than_threads(
    other_cores, thread_count, core_count, expected
):
    assert device_module.is_contended(other_cores, thread_count, core_count) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs libgomp and sched_setaffinity")
def test_idle_openmp_team_exists_only_under_contention(monkeypatch):
    process, is_busy = psutil.Process(), [False]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(device_module, "_SAMPLE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(device_module, "is_contended", lambda *arguments: is_busy[0])
    existing = {thread.id for thread in process.threads()}

    def count_new_threads():
        return len({thread.id for thread in process.threads()} - existing)

    with device_module.yield_cores_under_contention():
        assert wait_until(lambda: count_new_threads() == 1, TIMEOUT_SECONDS)
        is_busy[0] = True
        team_size = max(2, len(os.sched_getaffinity(0)))
        assert wait_until(lambda: count_new_threads() == 1 + team_size, TIMEOUT_SECONDS)
    assert wait_until(lambda: count_new_threads() == 0, TIMEOUT_SECONDS)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_thread_count_respects_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert device_module.count_usable_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)
