"""A CPU substitute for CUDA graphs: make_fx also records operations and freezes Python values."""

from dataclasses import replace

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from orchestrator.training import session
from orchestrator.training.step import module


class TraceRecorder:
    def __init__(self):
        self.replay_count = 0

    def run_eagerly(self, function):
        function()

    def record(self, function):
        traced = make_fx(lambda: function())()

        def replay():
            self.replay_count += 1
            with torch.no_grad():
                traced()

        return replay


def override_plan(monkeypatch, **changes):
    """Make `fit` apply `changes` to the execution plan that it chooses."""
    choose_plan = session.choose_plan
    monkeypatch.setattr(
        session, "choose_plan", lambda *arguments: replace(choose_plan(*arguments), **changes)
    )


def enable_replay(monkeypatch, recorder=None):
    """Make `fit` capture its step with `recorder`, in blocks of two batches."""
    recorder = recorder or TraceRecorder()
    override_plan(monkeypatch, cuda_graphs=True)
    monkeypatch.setattr(module, "CudaGraphRecorder", lambda device: recorder)
    monkeypatch.setattr(module, "_MAX_BLOCK_LENGTH", 2)
    return recorder
