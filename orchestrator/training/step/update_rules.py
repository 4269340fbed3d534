"""The update rules of the optimizers as tensor operations, with separate settings for each member.

torch's optimizers take one setting for a whole tensor, and its Muon takes only 2-D parameters. The
tests compare these rules with torch's. No operation mixes members, so a NaN stays in its row.
"""

import math
from collections.abc import Sequence

import torch

from orchestrator.spec.run import OptimSpec
from orchestrator.training.hardware import has_native_bf16
from orchestrator.training.step.networks import ParameterBlock

OptimizerSlots = dict[str, torch.Tensor]  # one block's optimizer state
STEP_COUNT = "steps"  # the slot that has one value per member

# Keller Jordan's coefficients, which move every singular value to about 1 in five iterations.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_UPDATE_RMS = 0.2  # Muon's update is scaled to this, so one lr serves all parameters


class UpdateRule:
    """The update rule of one optimizer. `specs` has the settings of each member."""

    def __init__(
        self, specs: Sequence[OptimSpec], member_shape: tuple[int, ...], device: torch.device
    ) -> None:
        self._name, self._member_shape = specs[0].name, member_shape
        self._has_momentum = any(spec.momentum for spec in specs)
        self._has_decay = any(spec.weight_decay for spec in specs)
        # Complements, which stay accurate in fp32 where a beta is close to 1.
        settings = [
            (1 - spec.momentum, 1 - spec.second_moment_decay, spec.epsilon, spec.weight_decay)
            for spec in specs
        ]
        self._settings = torch.tensor(settings, device=device).T.reshape(-1, *member_shape)

    def create_slots(self, block: ParameterBlock) -> OptimizerSlots:
        """Return the initial optimizer state of `block`. Checkpoints store the slot names."""
        velocity = ["velocity"] * self._has_momentum
        names = {
            "sgd": velocity,
            "nesterov": velocity,
            "rmsprop": ["square", *velocity],
            "adadelta": ["square", "moved"],
        }.get(self._name, ["mean"] if block.is_orthogonalized else ["mean", "square", STEP_COUNT])
        tensor = block.tensor.detach()
        return {
            name: torch.zeros(self._member_shape, device=tensor.device)
            if name == STEP_COUNT
            else torch.zeros_like(tensor)
            for name in names
        }

    def apply(
        self,
        block: ParameterBlock,
        slots: OptimizerSlots,
        lr: torch.Tensor,
        is_valid: torch.Tensor | None = None,
    ) -> None:
        """Update `block` from its gradient, which is overwritten.

        A member whose `is_valid` is 0 must have a zero gradient, and is left unchanged.
        """
        weights, gradient = block.tensor, block.tensor.grad
        assert gradient is not None
        lr = broadcast_to_block(lr if is_valid is None else lr * is_valid, weights)
        *rates, epsilon, decay = self._settings.view(len(self._settings), *lr.shape)
        mask = None if is_valid is None else is_valid.view(lr.shape)
        if self._has_decay and block.is_decayed:
            if self._name in ("adamw", "muon"):
                weights.mul_(1 - lr * decay)
            else:
                gradient.addcmul_(weights, decay if mask is None else decay * mask)
        if STEP_COUNT in slots:
            steps = slots[STEP_COUNT].add_(1 if is_valid is None else is_valid).clamp(min=1)
            # 1 - beta**steps, in a form that stays accurate in fp32.
            steps = steps.view(lr.shape)
            corrections = [-torch.expm1(steps * torch.log1p(-rate)) for rate in rates]
            lr = lr * corrections[1].sqrt() / corrections[0]
            epsilon = epsilon * corrections[1].sqrt()
        first_rate, second_rate = rates if mask is None else (rate * mask for rate in rates)
        if block.is_orthogonalized:
            nesterov = gradient.lerp_(slots["mean"].lerp_(gradient, first_rate), 1 - first_rate)
            direction = orthogonalize(nesterov, len(self._member_shape))
        else:
            direction = self._compute_direction(gradient, slots, first_rate, second_rate, epsilon)
        weights.addcmul_(direction, lr, value=-1)

    def select_members(self, rows: list[int]) -> None:
        if self._member_shape:
            self._settings, self._member_shape = self._settings[:, rows], (len(rows),)

    def _compute_direction(
        self,
        gradient: torch.Tensor,
        slots: OptimizerSlots,
        first_rate: torch.Tensor,
        second_rate: torch.Tensor,
        epsilon: torch.Tensor,
    ) -> torch.Tensor:
        """Update `slots` and return the step direction. Each rate is 1 minus a moment's decay."""

        def add_momentum(values: torch.Tensor) -> torch.Tensor:
            if not self._has_momentum:
                return values
            return torch.addcmul(values, slots["velocity"], 1 - first_rate, out=slots["velocity"])

        match self._name:
            case "sgd":
                return add_momentum(gradient)
            case "nesterov":
                return gradient.addcmul_(add_momentum(gradient), 1 - first_rate)
            case "rmsprop":
                square = slots["square"].lerp_(gradient.square(), second_rate)
                return add_momentum(gradient.div_(square.sqrt().add_(epsilon)))
            case "adadelta":
                square = slots["square"].lerp_(gradient.square(), first_rate)
                ratio = (slots["moved"] + epsilon).div_(square + epsilon).sqrt_()
                change = gradient.mul_(ratio)
                slots["moved"].lerp_(change.square(), first_rate)
                return change
            case _:
                mean = slots["mean"].lerp_(gradient, first_rate)
                square = slots["square"].lerp_(gradient.square_(), second_rate)
                return torch.div(mean, torch.sqrt(square, out=gradient).add_(epsilon), out=gradient)


def broadcast_to_block(member_values: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """Return a view of `member_values` that broadcasts over the rows of `block`."""
    if not member_values.ndim:
        return member_values
    return member_values.view(-1, *[1] * (block.ndim - 1))


def orthogonalize(update: torch.Tensor, member_dims: int) -> torch.Tensor:
    """Return Muon's direction: `update` with equal singular values. A filter counts as a row."""
    row_count, dtype = update.shape[member_dims], update.dtype
    matrices = update.reshape(math.prod(update.shape[:member_dims]), row_count, -1)
    is_tall = row_count > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if update.is_cuda and has_native_bf16(update.device):
        wide = wide.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, polynomial, wide, beta=linear)
    scaled = wide.to(dtype) * (_ADAM_UPDATE_RMS * math.sqrt(wide.shape[2]))
    return (scaled.mT if is_tall else scaled).reshape(update.shape)
