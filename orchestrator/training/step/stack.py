"""Runs networks of one architecture as a single function of their stacked weights.

The function is `vmap` over the unchanged module. Each parameter block has a row for each member, so
an optimizer step is a few operations, and removing a member drops its row.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.func import functional_call

from orchestrator.inference.bundle import copy_weights
from orchestrator.spec.run import OptimSpec
from orchestrator.training.step.dropout import (
    DropoutNoise,
    compute_rate_and_scale,
    find_dropout_layers,
)
from orchestrator.training.step.networks import (
    ParameterBlock,
    build_parameter_blocks,
    get_trained_parameters,
)
from orchestrator.training.trial_state import WeightSnapshot

# Smaller parameters share a flat tensor, which saves the optimizer operations. Larger ones are
# bound by memory traffic, and concatenating their gradients would add to it.
_MIN_SIZE_FOR_SEPARATE_BLOCK = 2**14


class NetworkStack:
    """A `NetworkGroup` whose members run under `vmap`."""

    def __init__(
        self, networks: Sequence[nn.Module], spec: OptimSpec, device: torch.device
    ) -> None:
        self._networks = list(networks)
        self.member_shape: tuple[int, ...] = (len(networks),)
        rates = [[layer.p for layer in find_dropout_layers(network)] for network in networks]
        # A network with a rate of 0 may omit its dropout layers, and the template needs them.
        template_row = max(range(len(networks)), key=lambda row: len(rates[row]))
        self.module = copy.deepcopy(networks[template_row]).to(device)
        self._noise = DropoutNoise(self.module)
        padded = [member_rates or [0.0] * len(self._noise.layers) for member_rates in rates]
        pairs = [[*map(compute_rate_and_scale, member_rates)] for member_rates in padded]
        self._rates = torch.tensor(pairs, dtype=torch.float32, device=device)
        # If all rates are equal, the template's layers hold them, and members can share a mask.
        if all(member_rates == padded[0] for member_rates in padded):
            self._rates = self._rates[:, :0]
        self._names = list(get_trained_parameters(self.module))
        self.blocks = _stack_parameters(networks, build_parameter_blocks(self.module, spec), device)
        fixed = zip(*(_get_fixed_tensors(network).values() for network in networks), strict=True)
        self._fixed = {
            name: torch.stack(tensors).detach().to(device)
            for name, tensors in zip(_get_fixed_tensors(self.module), fixed, strict=True)
        }

    @property
    def has_dropout(self) -> bool:
        return bool(self._noise.layers)

    def __call__(
        self, features: torch.Tensor, keys: torch.Tensor | None = None, is_shared: bool = True
    ) -> torch.Tensor:
        state = self._fixed | {
            self._names[index]: view
            for block in self.blocks
            for index, view in block.split(block.tensor).items()
        }
        batch_dim = None if is_shared else 0
        in_dims = 0, 0, batch_dim, None if keys is None else batch_dim
        # Members that draw from the global generator have one seed, and so the same numbers.
        forward = torch.vmap(self._call_member, in_dims, randomness="same")
        logits: torch.Tensor = forward(state, self._rates, features, keys)
        return logits

    def defer_gradient_sync(self, is_deferred: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def get_buffers(self) -> list[torch.Tensor]:
        return [self._fixed[name] for name, _ in self.module.named_buffers()]

    def get_network(self, row: int) -> nn.Module:
        return self._fill_network(self._networks[row], self._get_member_tensors(row))

    def snapshot_weights(self, row: int) -> WeightSnapshot:
        """Copy the tensors at `row` now, and defer building the state dict until it is needed."""
        network = self._networks[row]
        tensors = [tensor.clone() for tensor in self._get_member_tensors(row)]
        return lambda: copy_weights(self._fill_network(network, tensors))

    def select_members(self, rows: list[int]) -> None:
        for block in self.blocks:
            block.tensor = select_rows(block.tensor.detach(), rows).requires_grad_()
        self._fixed = {name: tensor[rows] for name, tensor in self._fixed.items()}
        self._rates = self._rates[rows]
        self._networks = [self._networks[row] for row in rows]
        self.member_shape = (len(rows),)

    def _get_member_tensors(self, row: int) -> list[torch.Tensor]:
        stacked = [*(block.tensor.data for block in self.blocks), *self._fixed.values()]
        return [tensor[row] for tensor in stacked]

    @torch.no_grad()
    def _fill_network(self, network: nn.Module, tensors: list[torch.Tensor]) -> nn.Module:
        parameters = list(get_trained_parameters(network).values())
        for block, values in zip(self.blocks, tensors, strict=False):
            for index, view in block.split(values).items():
                parameters[index].copy_(view)
        fixed = _get_fixed_tensors(network).values()
        for destination, values in zip(fixed, tensors[len(self.blocks) :], strict=True):
            destination.copy_(values)
        return network

    def _call_member(
        self,
        state: dict[str, torch.Tensor],
        rates: torch.Tensor,
        features: torch.Tensor,
        keys: torch.Tensor | None,
    ) -> torch.Tensor:
        with self._noise.use_keys(keys, rates.unbind()):
            logits: torch.Tensor = functional_call(self.module, state, (features,))
        return logits


def select_rows(stacked: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Return a copy of `rows` of `stacked`, in the same memory layout."""
    return torch.empty_like(stacked[: len(rows)]).copy_(stacked[rows])


def _stack_parameters(
    networks: Sequence[nn.Module], template: list[ParameterBlock], device: torch.device
) -> list[ParameterBlock]:
    """Return the stacked parameters of `networks`. `template` has the blocks of one network."""
    members = [
        [p.detach() for p in get_trained_parameters(network).values()] for network in networks
    ]
    groups: dict[object, list[ParameterBlock]] = defaultdict(list)
    for block in template:
        is_large = block.tensor.numel() >= _MIN_SIZE_FOR_SEPARATE_BLOCK
        groups[id(block) if block.is_orthogonalized or is_large else block.is_decayed].append(block)
    blocks = []
    for first, *others in groups.values():
        shapes = {
            index: shape for block in (first, *others) for index, shape in block.shapes.items()
        }
        rows = [[member[index] for index in shapes] for member in members]
        if others:
            tensor = torch.stack([torch.cat([p.flatten() for p in row]) for row in rows]).to(device)
        else:
            tensor = torch.stack([parameter for (parameter,) in rows]).to(device).contiguous()
            if first.tensor.ndim == 2:  # the layout in which a batched product gives its gradient
                tensor = tensor.mT.contiguous().mT
        flags = first.is_decayed, first.is_orthogonalized
        blocks.append(ParameterBlock(tensor.detach().requires_grad_(), shapes, *flags))
    return blocks


def _get_fixed_tensors(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return the frozen parameters and the buffers of `network`, by name."""
    frozen = {name: p for name, p in network.named_parameters() if not p.requires_grad}
    return {**frozen, **dict(network.named_buffers())}
