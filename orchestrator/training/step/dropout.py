"""Dropout whose mask is a function of each sample's key, and therefore of the seed and the step.

A sample's noise is a window, starting at its key, into one fixed table of uniform numbers. A
generator's state would differ between a pack, a DDP rank and a single run, and hashing would take a
dozen operations. The table gives the same mask in all of them, on any device.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import nn

KEY_COUNT = 2**18  # small enough for the table to fit in a core's cache


class DropoutNoise:
    """The masks of the `nn.Dropout` layers of `network`, which apply only within `use_keys`."""

    def __init__(self, network: nn.Module) -> None:
        self.layers = find_dropout_layers(network)
        self.keys: torch.Tensor | None = None
        self._rates: Sequence[torch.Tensor] = ()
        self._offset = 0
        self._table = torch.empty(0)
        for index, layer in enumerate(self.layers):
            # Convert it in place, because several attributes may refer to one layer.
            layer.__class__ = _KeyedDropout
            vars(layer).update(noise=self, index=index)

    @contextmanager
    def use_keys(
        self, keys: torch.Tensor | None, rates: Sequence[torch.Tensor] = ()
    ) -> Iterator[None]:
        """Set `keys` for one forward pass. `rates` may give each layer a rate and a scale."""
        self.keys, self._rates, self._offset = keys, rates, 0
        try:
            yield
        finally:
            self.keys, self._rates = None, ()

    def apply_mask(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        """Apply the dropout layer at `index` to `inputs`."""
        keys = cast(torch.Tensor, self.keys)
        width = math.ceil(inputs.numel() / len(keys))
        # Each call reads the next window, so a layer that is called twice gets two masks. The
        # stride is odd, so that it is never a multiple of the table's length.
        start, self._offset = self._offset, (self._offset + (width | 1)) % KEY_COUNT
        layer = self.layers[index]
        if not (self._rates or layer.p):
            return inputs
        rate, scale = self._rates[index] if self._rates else compute_rate_and_scale(layer.p)
        if len(self._table) < 2 * KEY_COUNT + width:
            self._table = _build_table(keys.device, 2 + math.ceil(width / KEY_COUNT))
        noise = self._table[start:].unfold(0, width, 1)[keys]
        if noise.numel() != inputs.numel():  # the batch is not a dimension of `inputs`
            noise = noise.flatten()[: inputs.numel()]
        # ceil gives 0 or 1 as floats; a comparison's booleans are slow to multiply by.
        mask = (noise - rate).ceil_().mul_(scale).view(inputs.shape).to(inputs.dtype)
        return inputs.mul_(mask) if layer.inplace else inputs * mask


class _KeyedDropout(nn.Dropout):
    noise: DropoutNoise
    index: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and self.noise.keys is not None:
            return self.noise.apply_mask(self.index, input)
        return super().forward(input)


def compute_rate_and_scale(rate: float) -> tuple[float, float]:
    """Return `rate` and its scale, computed on the host so that stacks round it identically."""
    return rate, 1 / (1 - rate) if rate < 1 else 0


def find_dropout_layers(network: nn.Module) -> list[nn.Dropout]:
    return [layer for layer in network.modules() if type(layer) in (nn.Dropout, _KeyedDropout)]  # type: ignore[misc]


@cache
def _build_table(device: torch.device, repeat_count: int) -> torch.Tensor:
    """Return evenly spaced numbers in (0, 1) in random order, which meet any rate exactly."""
    values = (np.random.default_rng(0).permutation(KEY_COUNT) + 0.5) / KEY_COUNT
    return torch.from_numpy(np.tile(values.astype(np.float32), repeat_count)).to(device)
