"""Networks from timm and torchvision, adapted to the data's channels and classes."""

import logging
from typing import Any, Self

import timm
import torch
import torchvision
from torch import nn

from orchestrator.errors import ConfigError, describe_root_cause
from orchestrator.formatting import suggest_name

_TORCHVISION_MODELS = ("squeezenet1_0", "squeezenet1_1")  # timm lacks these.
_MIN_IMAGE_SIDE = 32  # All these networks downsample by 2 five times.

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log every retry.


class Named(nn.Module):
    """The network `name`. If `pretrained`, it takes pixels in [0, 1] and normalizes them itself."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        name: str,
        pretrained: bool,
        freeze: bool,
        dropout: float | None,
    ) -> None:
        super().__init__()
        check_model_name(name, pretrained)
        if len(input_shape) != 3 or input_shape[0] not in (1, 3):
            raise ConfigError(
                f"{name} needs grayscale or RGB images, but the input shape is {input_shape}. "
                "Use model=mlp."
            )
        create = (
            _create_torchvision_network if name in _TORCHVISION_MODELS else _create_timm_network
        )
        try:
            self.network, head, input_config = create(name, num_classes, pretrained, dropout)
        except Exception as error:  # From the hub client, urllib, or a corrupt download.
            if not pretrained:
                raise
            raise ConfigError(
                f"Cannot get the weights of {name}: {describe_root_cause(error)}. Check the "
                "connection, or train from scratch with model.pretrained=false."
            ) from None
        # These buffers have three channels, so they also broadcast a grayscale image to RGB.
        for statistic, identity in (("mean", 0.0), ("std", 1.0)):
            values = input_config[statistic] if pretrained else [identity] * 3
            self.register_buffer(statistic, torch.tensor(values).view(3, 1, 1))
        self._input_size = _get_input_size(input_shape[1:], input_config)
        # A plain list is not registered as a submodule, so its weights are not saved twice.
        self._trainable_modules = head if freeze else [self.network]
        if freeze:
            self.network.requires_grad_(False)
            nn.ModuleList(head).requires_grad_(True)
        self.network.to(memory_format=torch.channels_last)
        self.train()  # Lightning preserves each submodule's training mode.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[2:] != self._input_size:
            images = nn.functional.interpolate(
                images, self._input_size, mode="bilinear", antialias=True
            )
        logits: torch.Tensor = self.network((images - self.mean) / self.std)
        return logits

    def train(self, mode: bool = True) -> Self:
        """Set `mode` on trainable modules only, so a frozen backbone keeps its BatchNorm stats."""
        super().train(False)
        self.training = mode
        nn.ModuleList(self._trainable_modules).train(mode)
        return self


def check_model_name(name: str, pretrained: bool) -> None:
    """Raise ConfigError if `name` is unknown, or lacks the weights that `pretrained` requires."""
    if name in _TORCHVISION_MODELS:
        return
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = suggest_name(architecture, [*timm.list_models(), *_TORCHVISION_MODELS], max_items=3)
        raise ConfigError(f"{name} is neither a model config nor a timm model. {hint}")
    weights = timm.list_pretrained(f"{architecture}.*")
    if (tag and name not in weights) or (pretrained and not weights):
        hint = suggest_name(name, weights) if weights else "Use model.pretrained=false."
        raise ConfigError(f"timm has no weights for {name}. {hint}")


# The network, the layers of its classifier head, and the input config of its weights.
_NetworkParts = tuple[nn.Module, list[nn.Module], dict[str, Any]]


def _create_timm_network(
    name: str, num_classes: int, pretrained: bool, dropout: float | None
) -> _NetworkParts:
    network: Any = timm.create_model(name, pretrained, num_classes=num_classes, drop_rate=dropout)
    head = network.get_classifier()
    return network, list(head) if isinstance(head, tuple) else [head], network.pretrained_cfg


def _create_torchvision_network(
    name: str, num_classes: int, pretrained: bool, dropout: float | None
) -> _NetworkParts:
    options = {} if dropout is None else {"dropout": dropout}
    network = torchvision.models.get_model(name, num_classes=num_classes, **options)
    weights = torchvision.models.get_model_weights(name).DEFAULT
    if pretrained:
        state_dict = weights.get_state_dict(check_hash=True, weights_only=True)
        backbone = {key: value for key, value in state_dict.items() if key.startswith("features")}
        network.load_state_dict(network.state_dict() | backbone)
    return network, [network.classifier], vars(weights.transforms())


def _get_input_size(size: tuple[int, ...], input_config: dict[str, Any]) -> tuple[int, ...]:
    if input_config.get("fixed_input_size"):
        return tuple(input_config["input_size"][1:])
    min_side = max(_MIN_IMAGE_SIDE, *(input_config.get("min_input_size") or [0]))
    return tuple(max(side, min_side) for side in size)
