"""A shallow, wide convolutional network on whitened patches, which learns in a few epochs."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from orchestrator.errors import ConfigError
from orchestrator.models.layers import ACTIVATIONS
from orchestrator.spec.model import Activation

_WHITENING_EPSILON = 5e-4  # Bounds the gain of components that contain only noise.
_BATCH_NORM_MOMENTUM = 0.4  # The statistics must track weights that change 10% per step.
_LOGIT_SCALE = 1 / 6


class WhitenedCNN(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: Sequence[int],
        activation: Activation,
    ) -> None:
        super().__init__()
        min_side = 2 ** len(channels) + 1
        if len(input_shape) != 3 or min(input_shape[1:]) < min_side:
            raise ConfigError(
                f"model=whitened needs images of at least {min_side} pixels a side, but the input "
                f"shape is {input_shape}. Shorten model.channels, or use model=mlp."
            )
        filters = _build_patch_filters(input_shape[0])
        stem = nn.Conv2d(input_shape[0], len(filters), 2, bias=False).requires_grad_(False)
        stem.weight.copy_(filters)
        layers = [stem, nn.BatchNorm2d(len(filters), _WHITENING_EPSILON, affine=False)]
        layers.append(ACTIVATIONS[activation]())
        for inputs, outputs in pairwise([len(filters), *channels]):
            layers += [_build_convolution(inputs, outputs), nn.MaxPool2d(2), _build_norm(outputs)]
            layers += [ACTIVATIONS[activation](), _build_convolution(outputs, outputs)]
            layers += [_build_norm(outputs), ACTIVATIONS[activation]()]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(channels[-1], num_classes, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(images).amax((2, 3)))
        return logits * _LOGIT_SCALE


def _build_patch_filters(channel_count: int) -> torch.Tensor:
    """Return the DCT basis of 2x2 patches, over space and channels, with both signs.

    It nearly decorrelates the patches of natural images, so the batch norm that follows whitens
    them without a pass over the data. Both signs let the activation keep all the information.
    """
    spatial = _build_dct_basis(2)
    filters = torch.einsum("ac,by,dx->abdcyx", _build_dct_basis(channel_count), spatial, spatial)
    return torch.cat([filters, -filters]).flatten(0, 2)


def _build_dct_basis(size: int) -> torch.Tensor:
    indices = torch.arange(size)
    return nn.functional.normalize(torch.cos(indices[:, None] * (indices + 0.5) * torch.pi / size))


def _build_convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """Return a convolution whose first filters pass their input through unchanged."""
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:inputs])
    return convolution


def _build_norm(channel_count: int) -> nn.BatchNorm2d:
    """Return a batch norm that learns only a bias; the next convolution can learn the scale."""
    norm = nn.BatchNorm2d(channel_count, momentum=_BATCH_NORM_MOMENTUM)
    norm.weight.requires_grad_(False)
    return norm
