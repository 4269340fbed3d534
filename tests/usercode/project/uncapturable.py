"""Networks whose forward pass has an effect that a CUDA graph replay would not repeat."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Base(nn.Module):
    def __init__(self, in_features=64, num_classes=10):
        super().__init__()
        self.hidden = nn.Linear(in_features, 4)
        self.drop = nn.Dropout(0)
        self.head = nn.Linear(4, num_classes)

    def transform(self, values):
        return values

    def forward(self, inputs):
        return self.head(self.transform(self.hidden(inputs.flatten(1))))


class Counting(Base):
    def __init__(self, in_features=64, num_classes=10):
        super().__init__(in_features, num_classes)
        self.call_count = 0

    def transform(self, values):
        self.call_count += self.training
        return values * min(1, self.call_count / 20)


class ReadsScalar(Base):
    def transform(self, values):
        return values / values.abs().max().item()


class MasksByValue(Base):
    def transform(self, values):
        return values - values[values > 0].sum()


class AssignsByMask(Base):
    def transform(self, values):
        values = values.clone()
        values[:, torch.arange(4) < 2] = values.new_ones(2)
        return values


class ModifiesInputs(Base):
    def forward(self, inputs):
        return super().forward(inputs.mul_(3))


class UsesHostRng(Base):
    def transform(self, values):
        return values * random.choice([1, 2])


class ReplacesBuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def transform(self, values):
        self.mean = (self.mean + values.detach().mean(0)) / 2
        return values - self.mean


class RecomputesDropout(Base):
    def transform(self, values):
        return checkpoint(lambda inner: self.drop(inner).sin(), values, use_reentrant=False)


class ViewsFeatureMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)

    def forward(self, images):
        return self.convolution(images).view(len(images), -1)
