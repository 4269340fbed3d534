"""Learning-rate schedules, and torch optimizers for the runs in which Lightning runs each step."""

import math
from typing import Any

import torch
from torch import nn, optim

from orchestrator.spec.run import OptimSpec
from orchestrator.training.step.networks import build_parameter_blocks, get_trained_parameters
from orchestrator.training.step.update_rules import UpdateRule

_ONE_CYCLE_WARMUP_FRACTION = 0.3
_ONE_CYCLE_INITIAL_FACTOR = 1 / 25


def compute_lr_factor(spec: OptimSpec, total_steps: int, step: int) -> float:
    """Return the multiplier of the learning rate at `step`, which counts from 0."""
    is_one_cycle = spec.schedule == "one_cycle"
    warmup_fraction = spec.warmup or (_ONE_CYCLE_WARMUP_FRACTION if is_one_cycle else 0)
    warmup_step_count = round(total_steps * warmup_fraction)
    if step < warmup_step_count:
        if is_one_cycle:
            decay = _compute_cosine_decay(step / warmup_step_count)
            return 1 - (1 - _ONE_CYCLE_INITIAL_FACTOR) * decay
        return (step + 1) / warmup_step_count
    progress = (step - warmup_step_count) / max(1, total_steps - warmup_step_count)
    match spec.schedule:
        case "constant":
            return 1.0
        case "cosine" | "one_cycle":
            return _compute_cosine_decay(progress)
        case "linear":
            return 1 - progress
        case "step":
            return spec.step_factor ** min(spec.step_count, int(progress * (spec.step_count + 1)))


def _compute_cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def build_optimizer(spec: OptimSpec, network: nn.Module, fused: bool) -> optim.Optimizer:
    """Return the torch optimizer for `spec`. If `fused`, use fused kernels where they exist."""
    lr, momentum, decay = spec.lr, spec.momentum, spec.weight_decay
    beta2, eps = spec.second_moment_decay, spec.epsilon
    trained_parameters = list(get_trained_parameters(network).values())
    parameters: list[dict[str, Any]] = [{"params": trained_parameters}]
    if not spec.decay_biases:
        parameters = [
            {"params": [parameter for parameter in trained_parameters if parameter.ndim > 1]},
            {"params": [p for p in trained_parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
    fused_option = fused or None  # False would also disable torch's default foreach kernels
    match spec.name:
        case "sgd" | "nesterov":
            nesterov = spec.name == "nesterov"
            return optim.SGD(
                parameters, lr, momentum, weight_decay=decay, nesterov=nesterov, fused=fused_option
            )
        case "adam" | "adamw":
            adam_type = optim.AdamW if spec.name == "adamw" else optim.Adam
            return adam_type(
                parameters, lr, (momentum, beta2), eps, weight_decay=decay, fused=fused_option
            )
        case "rmsprop":
            return optim.RMSprop(parameters, lr, beta2, eps, weight_decay=decay, momentum=momentum)
        case "adadelta":
            return optim.Adadelta(parameters, lr, momentum, eps, weight_decay=decay)
        case "muon":
            return Muon(network, spec)


class Muon(optim.Optimizer):
    """The built-in step's Muon rule as a torch optimizer."""

    def __init__(self, network: nn.Module, spec: OptimSpec) -> None:
        self._blocks = build_parameter_blocks(network, spec)
        self._rule = UpdateRule([spec], (), self._blocks[0].tensor.device)
        super().__init__([block.tensor for block in self._blocks], {"lr": spec.lr})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        lr = self._blocks[0].tensor.new_full((), self.param_groups[0]["lr"])
        with torch.no_grad():
            for block in self._blocks:
                if block.tensor.grad is not None:
                    slots = self.state[block.tensor]
                    slots |= slots or self._rule.create_slots(block)
                    self._rule.apply(block, slots, lr)
        return loss
