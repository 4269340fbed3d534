"""Construction of a network from its spec, and queries about its layers."""

import math
from typing import Any

import torch
from torch import nn

from orchestrator.errors import ConfigError
from orchestrator.spec.model import ModelSpec
from orchestrator.usercode.instantiation import has_parameter, instantiate


def build_network(spec: ModelSpec, shape: tuple[int, ...] | None, num_classes: int) -> nn.Module:
    """Build a LightningModule, or a module that maps an input batch to one logit per class.

    The target receives each size derived from `shape` and `num_classes` that its signature names.
    `shape` is None if the data comes from user-defined DataLoaders.
    """
    settings = spec.model_dump()
    is_target_argument = has_parameter(spec.target, "model", "output")
    selects_output = settings.get("output") in ("softmax", "sigmoid") and not is_target_argument
    output = settings.pop("output") if selects_output else None
    if output == "sigmoid" and num_classes != 2:
        raise ConfigError(
            f"model.output=sigmoid needs two classes, but the data has {num_classes}. "
            "Use model.output=softmax."
        )
    sizes = shape and _get_size_arguments(shape, 1 if output == "sigmoid" else num_classes)
    network = instantiate(settings, "model", sizes or None)
    if not isinstance(network, nn.Module):
        raise ConfigError(
            f"{spec.target} returned a {type(network).__name__}. "
            "model._target_ must return a torch.nn.Module or a LightningModule."
        )
    return _BinaryLogitAdapter(network) if output == "sigmoid" else network


def get_lightning_package(module_class: type) -> str | None:
    """Return the package whose LightningModule `module_class` extends, or None.

    `pytorch_lightning` and `lightning.pytorch` define separate, incompatible classes.
    """
    for base in reversed(module_class.__mro__):
        if base.__name__ == "LightningModule":
            return base.__module__.partition(".core")[0]
    return None


def has_batch_norm(network: nn.Module) -> bool:
    return any("BatchNorm" in type(layer).__name__ for layer in network.modules())


def has_convolution(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) for layer in network.modules())


def _get_size_arguments(shape: tuple[int, ...], num_classes: int) -> dict[str, Any]:
    return {
        "input_shape": shape,
        "in_channels": shape[0],
        "in_features": math.prod(shape),
        "num_classes": num_classes,
    }


class _BinaryLogitAdapter(nn.Module):
    """Prepends a zero logit to a network's single logit z.

    softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)], so cross-entropy equals binary cross-entropy.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(self.network(inputs).reshape(len(inputs), -1), (1, 0))
