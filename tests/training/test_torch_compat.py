"""Tests that a private name that is missing from torch raises on import."""

import runpy

import pytest
import torch

from orchestrator.errors import OrchestratorError
from orchestrator.training import torch_compat


def test_import_raises_if_private_name_is_missing(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_mul_")
    with pytest.raises(OrchestratorError, match="has no _foreach_mul_"):
        runpy.run_path(torch_compat.__file__)


def test_torch_optimizer_has_capture_check():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert torch_compat.get_capture_check_names(optimizer)
    assert torch_compat.get_capture_check_names(object()) == []
