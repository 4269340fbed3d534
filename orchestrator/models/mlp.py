"""A multilayer perceptron."""

from collections.abc import Sequence

from torch import nn

from orchestrator.models.layers import build_dense_layers, initialize_weights
from orchestrator.spec.model import Activation, WeightInit


class MLP(nn.Sequential):
    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int],
        dropout: float,
        activation: Activation,
        init: WeightInit,
    ) -> None:
        super().__init__(*build_dense_layers(in_features, hidden, num_classes, dropout, activation))
        initialize_weights(self, init)
