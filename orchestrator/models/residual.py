"""A short, wide residual network for small images, which learns in few epochs."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from orchestrator.errors import ConfigError
from orchestrator.models.layers import ACTIVATIONS
from orchestrator.spec.model import Activation

# Max-pooled features are large. Scaling keeps the initial logits small, which makes a high
# learning rate stable.
_LOGIT_SCALE = 1 / 8


class Residual(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: Sequence[int],
        activation: Activation,
    ) -> None:
        super().__init__()
        min_side = 2 ** (len(channels) - 1)
        if len(input_shape) != 3 or min(input_shape[1:]) < min_side:
            raise ConfigError(
                f"model=residual needs images of at least {min_side} pixels a side, but the input "
                f"shape is {input_shape}. Shorten model.channels, or use model=mlp."
            )
        self.features = nn.Sequential(
            _build_conv_block(input_shape[0], channels[0], activation),
            *(
                _ResidualStage(in_channels, out_channels, activation)
                for in_channels, out_channels in pairwise(channels)
            ),
        )
        self.head = nn.Linear(channels[-1], num_classes, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(images).amax((2, 3)))
        return logits * _LOGIT_SCALE


class _ResidualStage(nn.Module):
    """A downsampling block, followed by a residual block. Attribute names are state dict keys."""

    def __init__(self, in_channels: int, out_channels: int, activation: Activation) -> None:
        super().__init__()
        self.shrink = _build_conv_block(in_channels, out_channels, activation, pool=True)
        self.refine = nn.Sequential(
            *(_build_conv_block(out_channels, out_channels, activation) for _ in range(2))
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        downsampled = self.shrink(images)
        output: torch.Tensor = downsampled + self.refine(downsampled)
        return output


def _build_conv_block(
    in_channels: int, out_channels: int, activation: Activation, pool: bool = False
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),  # Pooling first saves 3/4 of the work.
        nn.BatchNorm2d(out_channels),
        ACTIVATIONS[activation](),
    )
