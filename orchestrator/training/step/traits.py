"""Observes how a user's or a library's network behaves in a training step, on a temporary copy."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from orchestrator.data.manifest import Manifest
from orchestrator.models.build import build_network
from orchestrator.models.measure import measure_forward_pass
from orchestrator.spec.model import NamedSpec
from orchestrator.spec.run import RunSpec
from orchestrator.spec.target import TargetSpec
from orchestrator.training.checkpointing.module_state import AttributeTracker
from orchestrator.training.checkpointing.state import get_rng_state, seed_cpu_generators
from orchestrator.training.process_state import preserve_rng_state
from orchestrator.training.step.dropout import DropoutNoise, find_dropout_layers
from orchestrator.training.torch_compat import TO_COPY_OPERATOR, TorchDispatchMode

_BATCH_SIZE = 2


@dataclass(frozen=True)
class NetworkTraits:
    """The behaviour of a network that restricts the fast paths."""

    capture_incompatibility: str | None = None  # why a CUDA graph cannot replay it
    uses_global_rng: bool = False  # other than in nn.Dropout layers
    # Activation checkpointing does this. It restores torch's generator, but not the dropout keys.
    recomputes_dropout: bool = False
    accepts_channels_last: bool = True
    modifies_inputs: bool = False


def build_seeded_network(spec: RunSpec, manifest: Manifest) -> nn.Module:
    """Build the network with the initial weights of `spec.seed`, in a pack or a single run."""
    seed_cpu_generators(spec.seed)
    shape = manifest.preprocessing.shape
    network = build_network(spec.model, shape, len(manifest.classes))
    if any(map(nn.parameter.is_lazy, network.parameters())):
        measure_forward_pass(network, torch.zeros(_BATCH_SIZE, *shape))  # initializes them
    return network


def inspect_network(spec: RunSpec, manifest: Manifest, device: torch.device) -> NetworkTraits:
    """Return the traits of `spec.model`. On a CPU `device`, skip those that only a GPU needs."""
    is_cuda = device.type == "cuda"
    if not (isinstance(spec.model, TargetSpec) or (is_cuda and isinstance(spec.model, NamedSpec))):
        return NetworkTraits()
    with preserve_rng_state():
        network = build_seeded_network(spec, manifest).to(device)
        return observe_step(network, manifest.preprocessing.shape, device, is_cuda)


def observe_step(
    network: nn.Module, shape: tuple[int, ...], device: torch.device, checks_capture: bool
) -> NetworkTraits:
    """Run training passes on `network` and return its traits. This modifies `network`."""
    features = torch.randn(_BATCH_SIZE, *shape, device=device)
    original_features = features.clone()
    keys: torch.Tensor | None = torch.zeros(_BATCH_SIZE, dtype=torch.int64, device=device)
    noise, dropout_calls = DropoutNoise(network), list[bool]()
    for layer in find_dropout_layers(network):
        layer.register_forward_pre_hook(lambda *_: dropout_calls.append(noise.keys is None))

    def run_step() -> None:
        with noise.use_keys(keys):
            logits = network(features)
        logits.sum().backward()

    with warnings.catch_warnings(action="ignore"):
        with suppress(CheckpointError):  # the recomputed dropout saves other tensors
            run_step()  # the first pass may fill caches
        if recomputes_dropout := any(dropout_calls):
            keys = None
        attributes, buffers = AttributeTracker(network), [*network.buffers()]
        rng_before = get_rng_state()
        detector = _HostAccessDetector()  # type: ignore[no-untyped-call]
        with detector if checks_capture else nullcontext():
            run_step()
        used_generators = {
            name
            for name, state in get_rng_state().items()
            if _is_different(state, rng_before[name])
        }
        incompatibility = None
        if checks_capture and detector.operation:
            incompatibility = f"{detector.operation} moves data between the host and the device"
        elif used_generators - {"cuda" if device.type == "cuda" else "torch"}:
            incompatibility = "it draws random numbers on the host"
        elif changed := [
            ".".join(filter(None, name)) for name in attributes.get_changed_attributes()
        ]:
            incompatibility = f"its forward pass changes the Python attribute {changed[0]}"
        elif any(old is not new for old, new in zip(buffers, network.buffers(), strict=False)):
            incompatibility = "its forward pass replaces a buffer instead of updating it in place"
        accepts_channels_last = True
        if checks_capture:
            try:
                network.to(memory_format=torch.channels_last)
                run_step()
            except RuntimeError:  # Tensor.view does not support that layout
                accepts_channels_last = False
    return NetworkTraits(
        incompatibility,
        bool(used_generators),
        recomputes_dropout,
        accepts_channels_last,
        not features.equal(original_features),
    )


class _HostAccessDetector(TorchDispatchMode):
    """Records the first operation that synchronizes with the host or copies from it.

    A capture that fails on such an operation leaks GPU memory, so it is detected beforehand.
    """

    operation: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [value for value in (*args, result) if isinstance(value, torch.Tensor)]
        # Indexing synchronizes for host indices, and for a mask unless it assigns a scalar.
        is_assignment = func is torch.ops.aten.index_put_.default and args[2].numel() > 1
        if func is torch.ops.aten.index.Tensor or is_assignment:
            indices = [index for index in args[1] if index is not None]
            synchronizes = any(
                index.dtype == torch.bool or index.device != args[0].device for index in indices
            )
        else:
            synchronizes = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        is_copy = func in (TO_COPY_OPERATOR, torch.ops.aten.copy_.default)
        is_constant = func is torch.ops.aten.lift_fresh.default and result.is_cuda
        is_transfer = is_copy and len({tensor.device for tensor in tensors}) > 1
        if synchronizes or is_constant or is_transfer:
            self.operation = self.operation or str(func.overloadpacket)
        return result


def _is_different(first: Any, second: Any) -> bool:
    return not first.equal(second) if isinstance(first, torch.Tensor) else first != second
