"""Loss scaling, gradient clipping and the weight update, with all state on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from orchestrator.spec.run import OptimSpec
from orchestrator.training.step.networks import NetworkGroup, ParameterBlock
from orchestrator.training.step.stack import select_rows
from orchestrator.training.step.update_rules import (
    STEP_COUNT,
    OptimizerSlots,
    UpdateRule,
    broadcast_to_block,
)
from orchestrator.training.torch_compat import multiply_each

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_INITIAL_LOSS_SCALE, _GROWTH_INTERVAL_STEPS = 2.0**16, 2000  # as in torch.amp.GradScaler
_FUSED_OPTIMIZERS = ("sgd", "nesterov", "adam", "adamw")


class DeviceOptimizer:
    """A capturable optimizer. A single network uses torch's fused kernels where they exist."""

    def __init__(
        self,
        networks: NetworkGroup,
        specs: Sequence[OptimSpec],
        clip_norm: float | None,
        scales_loss: bool,
        device: torch.device,
    ) -> None:
        self._networks, self._spec, self._clip_norm = networks, specs[0], clip_norm
        self._rule = UpdateRule(specs, networks.member_shape, device)
        self._slots = [self._rule.create_slots(block) for block in networks.blocks]
        has_kernel = self._spec.name in _FUSED_OPTIMIZERS and device.type in ("cpu", "cuda")
        self._is_fused = has_kernel and not networks.member_shape
        # The fused CPU kernels read the learning rate as a double.
        self.lr_dtype = torch.float64 if self._is_fused and device.type == "cpu" else torch.float32
        self._scaler: OptimizerSlots = {}
        if scales_loss:
            scale = torch.full(networks.member_shape, _INITIAL_LOSS_SCALE, device=device)
            self._scaler = {"scale": scale, "valid_steps": torch.zeros_like(scale)}

    def scale_losses(self, losses: torch.Tensor) -> torch.Tensor:
        return losses * self._scaler["scale"] if self._scaler else losses

    @torch.no_grad()
    def step(self, lr: torch.Tensor) -> None:
        """Update the blocks that have gradients. A member whose gradient overflowed is skipped."""
        pairs = zip(self._networks.blocks, self._slots, strict=True)
        active = [(block, slots) for block, slots in pairs if block.tensor.grad is not None]
        is_valid = None
        if active and (self._scaler or self._clip_norm is not None):
            is_valid = self._rescale_gradients([_get_gradient(block) for block, _ in active])
        if not self._is_fused:
            for block, slots in active:
                if is_valid is not None:
                    _get_gradient(block).nan_to_num_(0, 0, 0)
                self._rule.apply(block, slots, lr, is_valid)
            return
        overflowed = None if is_valid is None else 1 - is_valid
        for is_decayed in (True, False):
            if group := [pair for pair in active if pair[0].is_decayed == is_decayed]:
                self._step_fused(group, lr, self._spec.weight_decay * is_decayed, overflowed)

    def get_state_tensors(self) -> list[torch.Tensor]:
        return [tensor for slots in (*self._slots, self._scaler) for tensor in slots.values()]

    def state_dict(self, row: int) -> dict[str, Any]:
        """Return views of the state of the member at `row`, in a form independent of stacking."""
        member = row if self._networks.member_shape else ...
        parameters: dict[int, OptimizerSlots] = {}
        for block, slots in zip(self._networks.blocks, self._slots, strict=True):
            for name, tensor in slots.items():
                values = tensor[member]
                is_scalar = name == STEP_COUNT
                views = dict.fromkeys(block.shapes, values) if is_scalar else block.split(values)
                for index, view in views.items():
                    parameters.setdefault(index, {})[name] = view
        scaler = {name: tensor[member] for name, tensor in self._scaler.items()}
        return {"parameters": parameters, "scaler": scaler}

    def load_state_dict(self, row: int, state: dict[str, Any]) -> None:
        views = self.state_dict(row)
        pairs = [
            (slots, state["parameters"].get(index, {}))
            for index, slots in views["parameters"].items()
        ]
        for destination, saved in (*pairs, (views["scaler"], state["scaler"])):
            for name in destination.keys() & saved.keys():
                destination[name].copy_(saved[name])

    def select_members(self, rows: list[int]) -> None:
        if self._networks.member_shape:
            self._rule.select_members(rows)
            for slots in (*self._slots, self._scaler):
                slots.update({name: select_rows(tensor, rows) for name, tensor in slots.items()})

    def _rescale_gradients(self, gradients: list[torch.Tensor]) -> torch.Tensor | None:
        """Unscale and clip `gradients`. With loss scaling, return 1 for each finite member."""
        is_stack = bool(self._networks.member_shape)
        if is_stack:
            norms = [
                torch.linalg.vector_norm(gradient[..., None], dim=[*range(1, gradient.ndim + 1)])
                for gradient in gradients
            ]
            norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
        else:
            norm = torch.nn.utils.get_total_norm(gradients)
        factor, is_valid = None, None
        if self._scaler:
            is_valid = norm.isfinite().float()
            factor = is_valid / self._scaler["scale"]
            norm = norm * factor
            self._update_scale(is_valid)
        if self._clip_norm is not None:
            clipping = (self._clip_norm / (norm + _CLIP_EPSILON)).clamp(max=1)
            factor = clipping if factor is None else clipping * factor
        assert factor is not None
        if is_stack:
            for gradient in gradients:
                gradient.mul_(broadcast_to_block(factor, gradient))
        else:
            multiply_each(gradients, factor)
        return is_valid

    def _update_scale(self, is_valid: torch.Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        valid_steps = self._scaler["valid_steps"].add_(1).mul_(is_valid)
        should_grow = valid_steps >= _GROWTH_INTERVAL_STEPS
        self._scaler["scale"].mul_((1 + is_valid) / 2 + should_grow)
        valid_steps.masked_fill_(should_grow, 0)

    def _step_fused(
        self,
        group: list[tuple[ParameterBlock, OptimizerSlots]],
        lr: Any,
        weight_decay: float,
        overflowed: torch.Tensor | None,
    ) -> None:
        def collect_slot(name: str) -> list[Any]:
            return [slots.get(name) for _, slots in group]

        spec = self._spec
        tensors = [block.tensor for block, _ in group], [_get_gradient(block) for block, _ in group]
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "maximize": False}
        options |= {"fused": True, "found_inf": overflowed}
        if spec.name in ("sgd", "nesterov"):
            options |= {"momentum": spec.momentum, "nesterov": spec.name == "nesterov"}
            sgd(*tensors, collect_slot("velocity"), dampening=0, **options)
        else:
            options |= {"beta1": spec.momentum, "beta2": spec.second_moment_decay}
            options |= {"eps": spec.epsilon, "decoupled_weight_decay": spec.name == "adamw"}
            moments = collect_slot("mean"), collect_slot("square")
            adam(*tensors, *moments, [], collect_slot(STEP_COUNT), amsgrad=False, **options)


def _get_gradient(block: ParameterBlock) -> torch.Tensor:
    gradient = block.tensor.grad
    assert gradient is not None
    return gradient
