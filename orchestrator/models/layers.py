"""The activations, dense layers and weight initialization that the built-in networks share."""

from collections.abc import Sequence

from torch import nn

from orchestrator.spec.model import Activation, WeightInit

ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


def build_dense_layers(
    in_features: int,
    hidden: Sequence[int],
    out_features: int,
    dropout: float,
    activation: Activation,
) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers += [nn.Linear(in_features, width), ACTIVATIONS[activation]()]
        if dropout:
            layers.append(nn.Dropout(dropout))
        in_features = width
    return [*layers, nn.Linear(in_features, out_features)]


def initialize_weights(network: nn.Module, scheme: WeightInit) -> None:
    if scheme == "default":
        return
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            if scheme == "xavier":
                nn.init.xavier_uniform_(layer.weight)
            else:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
