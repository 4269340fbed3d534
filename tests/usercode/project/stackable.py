"""Networks that can and cannot be stacked under vmap."""

import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self, in_features, num_classes, dropout=0.0):
        super().__init__()
        self.hidden = nn.Linear(in_features, 8)
        self.norm = nn.LayerNorm(8)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(8, num_classes)
        self.norm.bias.requires_grad_(False)
        self.activation = lambda values: values.tanh()

    def extract_features(self, inputs):
        return self.activation(self.norm(self.hidden(inputs.flatten(1))))

    def forward(self, inputs):
        return self.head(self.drop(self.extract_features(inputs)))


class FunctionalDropout(Plain):
    def __init__(self, in_features, num_classes, dropout=0.0):
        super().__init__(in_features, num_classes)
        self.rate = dropout
        nn.init.zeros_(self.head.weight)

    def forward(self, inputs):
        return self.head(
            nn.functional.dropout(self.extract_features(inputs), self.rate, self.training)
        )


class UnregisteredTensor(Plain):
    """Has a random tensor that is neither a parameter nor a buffer."""

    def __init__(self, in_features, num_classes, dropout=0.0):
        super().__init__(in_features, num_classes, dropout)
        self.projection = torch.randn(8, 8)

    def extract_features(self, inputs):
        return super().extract_features(inputs) @ self.projection


class Branching(Plain):
    def extract_features(self, inputs):
        features = super().extract_features(inputs)
        return features if features.mean() > 0 else -features


class UnusedWeight(Plain):
    def forward(self, inputs):
        return self.head(self.hidden(inputs.flatten(1)))


class SeedDependentActivation(Plain):
    """Uses a different activation for seed 2."""

    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.activation = torch.sin if torch.initial_seed() == 2 else torch.tanh


class Pairwise(Plain):
    def extract_features(self, inputs):
        row = inputs.flatten(1) * self.hidden.weight[0]
        return super().extract_features((row[:, None] * row[:, :, None]).sin().tanh().mean(1))


class Recurrent(Plain):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.rows = nn.GRU(8, 8, batch_first=True)

    def extract_features(self, inputs):
        return self.rows(inputs[:, 0])[1][0]
