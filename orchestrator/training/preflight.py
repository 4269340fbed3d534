"""Builds a run's network, data module and callbacks, and checks them against data and settings."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orchestrator.data.manifest import Manifest
from orchestrator.errors import ConfigError
from orchestrator.models.build import build_network, get_lightning_package
from orchestrator.models.measure import measure_forward_pass
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import NamedSpec
from orchestrator.spec.run import RunSpec
from orchestrator.spec.target import TargetSpec
from orchestrator.training.loss import build_class_weights
from orchestrator.usercode.instantiation import instantiate, resolve_target, wrap_user_errors

MAX_PARAMETERS = 2 * 10**9
_PROBE_BATCH_SIZE = 3


@dataclass(frozen=True)
class TrainingComponents:
    """The objects that a run trains with, and the cost of the network's forward pass."""

    network: nn.Module
    datamodule: Any
    callbacks: list[Any]
    # Multiply-accumulates. None for a LightningModule, whose batches may have any structure.
    macs_per_sample: int | None = None
    activation_count: int = 0  # the number of layer outputs for one sample
    batch_size: int = 0

    @property
    def lightning_package(self) -> str | None:
        """The Lightning package that `network` derives from, or None for a plain network."""
        return get_lightning_package(type(self.network))

    @property
    def macs_per_batch(self) -> int:
        return (self.macs_per_sample or 0) * self.batch_size


def build_components(spec: RunSpec, manifest: Manifest | None) -> TrainingComponents:
    """Build the components of `spec`, or raise ConfigError if they do not suit the data.

    `manifest` is None if the user's code supplies the data loaders.
    """
    shape = manifest.preprocessing.shape if manifest else None
    class_count = len(manifest.classes) if manifest else 0
    if isinstance(spec.data, DataSpec) and spec.data.augment.is_enabled and len(shape or ()) != 3:
        raise ConfigError(
            f"data.augment needs images, but the samples have shape {shape}. Remove data.augment."
        )
    _check_pretrained_input(spec, manifest)
    # Check this first, because building the network would fail on its missing size arguments.
    target = resolve_target(spec.model.target, "model")
    if isinstance(target, type) and not get_lightning_package(target):
        _require_manifest(manifest, spec)
    if not isinstance(spec.model, TargetSpec | NamedSpec):
        with torch.device("meta"):  # allocates no memory
            _check_parameter_count(build_network(spec.model, shape, class_count))
    network = build_network(spec.model, shape, class_count)
    settings = spec.model_dump(include={"data", "callbacks"})
    callbacks = _build_callbacks(settings["callbacks"])
    if get_lightning_package(type(network)):
        datamodule = _build_datamodule(settings["data"], network) if manifest is None else None
        if manifest is not None and overrides_hook(network, "train_dataloader"):
            raise ConfigError(f"{spec.model.target} defines train_dataloader. Add data=own.")
        return TrainingComponents(network, datamodule, callbacks)
    manifest = _require_manifest(manifest, spec)
    spec.train.validate_classifier_monitor()
    build_class_weights(spec.train, manifest)  # raises for an unknown class name
    name = spec.model.name if isinstance(spec.model, NamedSpec) else spec.model.target
    macs_per_sample, activation_count = _probe_forward_pass(network, name, manifest)
    assert isinstance(spec.data, DataSpec)
    batch_size = min(spec.data.batch_size, manifest.get_sample_count("train"))
    return TrainingComponents(
        network, None, callbacks, macs_per_sample, activation_count, batch_size
    )


def overrides_hook(owner: object, hook_name: str) -> bool:
    """Return True if `owner` has a method `hook_name` other than Lightning's default."""
    method = getattr(owner, hook_name, None)
    qualified_name = getattr(method, "__qualname__", "")
    return method is not None and not qualified_name.startswith(("DataHooks.", "LightningModule."))


def count_parameters(network: nn.Module) -> int:
    return sum(p.numel() for p in network.parameters() if not nn.parameter.is_lazy(p))


def _require_manifest(manifest: Manifest | None, spec: RunSpec) -> Manifest:
    if manifest is None:
        raise ConfigError(
            f"Your own loaders need your own LightningModule, and {spec.model.target} is not one. "
            "Set model._target_ to a LightningModule, or give the data as a torch Dataset or files."
        )
    return manifest


def _check_pretrained_input(spec: RunSpec, manifest: Manifest | None) -> None:
    dataset = spec.data.dataset if isinstance(spec.data, DataSpec) else None
    is_pretrained = isinstance(spec.model, NamedSpec) and spec.model.pretrained
    if is_pretrained and dataset and manifest and manifest.preprocessing.pixel_max is None:
        raise ConfigError(
            f"model.pretrained=true normalizes its input, and {dataset.target} does not return "
            "plain images. Return uint8 or floats from 0 to 1, channels first, without Normalize."
        )


def _check_parameter_count(network: nn.Module) -> None:
    if (count := count_parameters(network)) > MAX_PARAMETERS:
        raise ConfigError(
            f"The network has {count:,} parameters; the limit is {MAX_PARAMETERS:,}. "
            "Lower model.hidden or data.image_size."
        )


def _build_callbacks(settings: dict[str, Any]) -> list[Any]:
    callbacks = {
        name: instantiate(target, f"callbacks.{name}")
        for name, target in settings.items()
        if target
    }
    for name, callback in callbacks.items():
        if not hasattr(callback, "on_train_batch_end"):
            raise ConfigError(
                f"callbacks.{name} built a {type(callback).__name__}, which is not a Lightning "
                f"Callback. Check callbacks.{name}._target_."
            )
    return list(callbacks.values())


def _build_datamodule(settings: dict[str, Any], module: nn.Module) -> Any:
    """Return the user's LightningDataModule, or None if `module` defines the loaders."""
    if settings["_target_"] is None:
        if len(settings) > 1 or not overrides_hook(module, "train_dataloader"):
            raise ConfigError(
                "With data=own, either set data._target_ to a LightningDataModule, or define "
                "train_dataloader in the LightningModule and set no other key under data."
            )
        return None
    datamodule = instantiate(settings, "data")
    if not overrides_hook(datamodule, "train_dataloader"):
        raise ConfigError(
            f"data._target_={settings['_target_']} has no train_dataloader. "
            "Set data._target_ to a LightningDataModule."
        )
    return datamodule


def _probe_forward_pass(network: nn.Module, name: str, manifest: Manifest) -> tuple[int, int]:
    """Run `network` on a small batch, and return its MAC and activation counts per sample."""
    shape = manifest.preprocessing.shape
    batch = torch.randn(_PROBE_BATCH_SIZE, *shape, generator=torch.Generator().manual_seed(0))
    with wrap_user_errors(f"Given a batch of shape {tuple(batch.shape)}, {name}"):
        logits, mac_count, activation_count = measure_forward_pass(network, batch)
    _check_logits(logits, name, len(manifest.classes))
    # Layer types that are not measured still use each parameter at least once.
    return max(mac_count, count_parameters(network)), activation_count


def _check_logits(logits: object, name: str, class_count: int) -> None:
    expected_shape = _PROBE_BATCH_SIZE, class_count
    shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else None
    if not isinstance(logits, torch.Tensor) or shape != expected_shape:
        is_binary = class_count == 2 and shape in ((_PROBE_BATCH_SIZE,), (_PROBE_BATCH_SIZE, 1))
        actual = f"a {type(logits).__name__}" if shape is None else f"a tensor of shape {shape}"
        fix = "Add model.output=sigmoid." if is_binary else "Size its last layer by num_classes."
        raise ConfigError(
            f"For {_PROBE_BATCH_SIZE} samples {name} returned {actual}; expected one logit per "
            f"class, with shape {expected_shape}. {fix}"
        )
    if (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all():
        raise ConfigError(
            f"{name} returns probabilities, but the loss expects logits. Remove its softmax."
        )
