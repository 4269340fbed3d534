"""A convolutional network: convolutions and max pooling, then fully connected layers."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import nn

from orchestrator.errors import ConfigError
from orchestrator.models.layers import ACTIVATIONS, build_dense_layers, initialize_weights
from orchestrator.spec.model import Activation, WeightInit

_MONOTONIC_ACTIVATIONS = ("relu", "tanh", "sigmoid")


class CNN(nn.Sequential):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: Sequence[int],
        kernel: int,
        padding: Literal["same", "valid"],
        pool_every: int,
        batch_norm: bool,
        hidden: Sequence[int],
        dropout: float,
        activation: Activation,
        init: WeightInit,
    ) -> None:
        if len(input_shape) != 3:
            raise ConfigError(
                f"model=cnn needs images, but the input shape is {input_shape}. Use model=mlp."
            )
        in_channels, height, width = input_shape
        layers: list[nn.Module] = []
        for number, out_channels in enumerate(channels, 1):
            layers.append(
                nn.Conv2d(in_channels, out_channels, kernel, padding=padding, bias=not batch_norm)
            )
            if batch_norm:
                layers.append(nn.BatchNorm2d(out_channels))
            block_tail: list[nn.Module] = [ACTIVATIONS[activation]()]
            in_channels = out_channels
            if padding == "valid":
                height, width = height - kernel + 1, width - kernel + 1
            if number % pool_every == 0:
                # A monotonic activation commutes with pooling, and costs a quarter after it.
                block_tail.insert(0 if activation in _MONOTONIC_ACTIVATIONS else 1, nn.MaxPool2d(2))
                height, width = height // 2, width // 2
            layers += block_tail
            if min(height, width) < 1:
                raise ConfigError(
                    f"The feature map of a {input_shape[2]}x{input_shape[1]} image is empty after "
                    f"convolution {number}. Shorten model.channels or raise model.pool_every."
                )
        feature_count = in_channels * height * width
        super().__init__(
            *layers, *build_dense_layers(feature_count, hidden, num_classes, dropout, activation)
        )
        initialize_weights(self, init)
        # Convolutions use their weights' memory format; channels_last is faster on CPUs and GPUs.
        self.to(memory_format=torch.channels_last)
