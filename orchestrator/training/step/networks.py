"""The interface between the step and its networks, and the implementation for a single network."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.inference.bundle import copy_weights
from orchestrator.spec.run import OptimSpec
from orchestrator.training.step.dropout import DropoutNoise
from orchestrator.training.trial_state import WeightSnapshot


@dataclass
class ParameterBlock:
    """A leaf tensor that the optimizer updates. In a stack, its first dimension is the member."""

    tensor: torch.Tensor
    shapes: dict[int, torch.Size]  # of the parameters that it holds, by index in their network
    is_decayed: bool
    is_orthogonalized: bool  # by Muon

    def split(self, member_values: torch.Tensor) -> dict[int, torch.Tensor]:
        """Return views, by parameter index, of one member's values in this block's layout."""
        if len(self.shapes) == 1:
            return dict.fromkeys(self.shapes, member_values)
        parts = member_values.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            index: part.view((*part.shape[:-1], *shape))
            for (index, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class NetworkGroup(Protocol):
    """One network, or a stack of networks that have the same architecture."""

    module: nn.Module  # its mode selects training or evaluation
    blocks: list[ParameterBlock]
    member_shape: tuple[int, ...]  # the leading dimensions of each tensor: () or (member_count,)

    @property
    def has_dropout(self) -> bool: ...

    def __call__(
        self, features: torch.Tensor, keys: torch.Tensor | None = None, is_shared: bool = True
    ) -> torch.Tensor:
        """Return the logits. Unless `is_shared`, `features` and `keys` have a row per member."""

    def defer_gradient_sync(self, is_deferred: bool) -> AbstractContextManager[object]: ...

    def get_buffers(self) -> list[torch.Tensor]: ...

    def get_network(self, row: int) -> nn.Module:
        """Return the member at `row` as a regular module with its current weights."""

    def snapshot_weights(self, row: int) -> WeightSnapshot: ...

    def select_members(self, rows: list[int]) -> None: ...


class SingleNetwork:
    """A `NetworkGroup` with one member."""

    member_shape: tuple[int, ...] = ()

    def __init__(
        self,
        network: nn.Module,
        spec: OptimSpec,
        uses_keys: bool = True,
        copies_inputs: bool = False,
    ) -> None:
        """Wrap `network`. Unless `uses_keys`, its dropout uses torch's global generator.

        Set `copies_inputs` if `network` modifies its input, which other members may share.
        """
        self._copies_inputs = copies_inputs
        self.module = network
        self.blocks = build_parameter_blocks(network, spec)
        self.noise = DropoutNoise(network if uses_keys else nn.Identity())
        self.dispatcher = _CompileDispatcher(network)
        # The dispatcher, the DDP wrapper around it, or the network itself, which is fastest.
        self.forward: Callable[[torch.Tensor], torch.Tensor] = network

    @property
    def has_dropout(self) -> bool:
        return bool(self.noise.layers)

    @property
    def is_compiled(self) -> bool:
        return bool(self.dispatcher.compiled)

    def __call__(
        self, features: torch.Tensor, keys: torch.Tensor | None = None, is_shared: bool = True
    ) -> torch.Tensor:
        forward = self.forward if torch.is_grad_enabled() else self.module
        if self._copies_inputs:
            features = features.clone()
        if keys is None:
            return forward(features)
        with self.noise.use_keys(keys):
            return forward(features)

    def compile(self, batch_size: int | None) -> None:
        """Compile training on batches of `batch_size`. None removes the compiled version."""
        self.dispatcher.compiled.clear()
        self.forward = self.module
        if batch_size is not None:
            # With fallback_random, random layers draw the numbers that they draw eagerly.
            options: dict[str, str | int | bool | Callable[..., object]] = {"fallback_random": True}
            self.dispatcher.compiled[batch_size] = torch.compile(
                self.module, dynamic=False, options=options
            )
            self.forward = self.dispatcher

    def defer_gradient_sync(self, is_deferred: bool) -> AbstractContextManager[object]:
        if is_deferred and isinstance(self.forward, DistributedDataParallel):
            return self.forward.no_sync()
        return nullcontext()

    def get_buffers(self) -> list[torch.Tensor]:
        return list(self.module.buffers())

    def get_network(self, row: int) -> nn.Module:
        return self.module

    def snapshot_weights(self, row: int) -> WeightSnapshot:
        weights = copy_weights(self.module)
        return lambda: weights

    def select_members(self, rows: list[int]) -> None:
        """Do nothing, because the only member remains."""


class _CompileDispatcher(nn.Module):
    """Runs the compiled network for its batch size. Other sizes run eagerly, not recompiled."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.compiled: dict[int, Callable[..., torch.Tensor]] = {}

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.compiled.get(len(features), self.network)(features)
        return logits


def collect_gradients(networks: NetworkGroup, row: int) -> list[torch.Tensor]:
    """Return the flattened gradients of the member at `row`, in parameter order."""
    gradients: dict[int, torch.Tensor] = {}
    for block in networks.blocks:
        if block.tensor.grad is not None:
            gradients |= block.split(block.tensor.grad[row if networks.member_shape else ...])
    return [gradients[index].flatten() for index in sorted(gradients)]


def get_trained_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad
    }


def build_parameter_blocks(network: nn.Module, spec: OptimSpec) -> list[ParameterBlock]:
    parameters = list(get_trained_parameters(network).values())
    hidden_ids = _find_hidden_matrices(network, parameters) if spec.name == "muon" else set()
    return [
        ParameterBlock(
            parameter,
            {index: parameter.shape},
            spec.decay_biases or parameter.ndim > 1,
            id(parameter) in hidden_ids,
        )
        for index, parameter in enumerate(parameters)
    ]


def _find_hidden_matrices(network: nn.Module, parameters: Sequence[nn.Parameter]) -> set[int]:
    """Return the ids of the matrices and filters, except embeddings and the output layer."""
    matrices = [id(parameter) for parameter in parameters if parameter.ndim > 1]
    embeddings = {
        id(layer.weight) for layer in network.modules() if isinstance(layer, nn.Embedding)
    }
    return set(matrices[:-1]) - embeddings
