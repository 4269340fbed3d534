"""Measurement of the cost of a forward pass."""

import torch
from torch import nn

COUNTED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@torch.no_grad()
def measure_forward_pass(network: nn.Module, batch: torch.Tensor) -> tuple[object, int, int]:
    """Evaluate `batch`. Return the output, and the MACs and activation count per sample."""
    sizes: list[tuple[int, int]] = []
    hooks = [
        layer.register_forward_hook(
            lambda layer, _, output: sizes.append((output.numel(), layer.weight[0].numel()))
        )
        for layer in network.modules()
        if isinstance(layer, COUNTED_LAYERS)
    ]
    training_modes = [(module, module.training) for module in network.modules()]
    try:
        output = network.eval()(batch)
    finally:
        for module, training in training_modes:
            module.training = training
        for hook in hooks:
            hook.remove()
    macs_per_sample = sum(count * fan_in for count, fan_in in sizes) // len(batch)
    return output, macs_per_sample, sum(count for count, _ in sizes) // len(batch)
