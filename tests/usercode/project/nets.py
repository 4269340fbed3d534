"""A user's networks, both valid and invalid."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, in_features, num_classes, width=32, target=None, api_key=None):
        super().__init__()
        self.hidden = nn.Linear(in_features, width)
        self.out = nn.Linear(width, num_classes)

    def forward(self, images):
        from parts.activation import activate

        print("output that must not corrupt --json")
        return self.out(activate(self.hidden(images.view(len(images), -1))))


def build_batch_norm_network(input_shape, in_channels, num_classes):
    """Build a network with batch norm and a lazy layer."""
    return nn.Sequential(
        nn.Conv2d(in_channels, 16, input_shape[1:]),
        nn.BatchNorm2d(16),
        nn.Flatten(),
        nn.LazyLinear(num_classes),
    )


def build_linear(output_size, input_size=64, softmax=False):
    layers = [nn.Flatten(), nn.Linear(input_size, output_size)]
    return nn.Sequential(*layers, nn.Softmax(1)) if softmax else nn.Sequential(*layers)


class Broken(nn.Module):
    def __init__(self):
        raise ValueError("constructor failed")


class RunsOutOfMemory(Net):
    def forward(self, images):
        if self.training:
            torch.empty(2**55)
        return super().forward(images)
