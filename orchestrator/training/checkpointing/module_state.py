"""The state that training changes in a module but that its `state_dict` omits.

That is: plain attributes, non-persistent buffers, TorchMetrics states, gradients under manual
optimization, train/eval modes and `requires_grad` flags.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import nn

from orchestrator.training.checkpointing.state import CheckpointState
from orchestrator.training.lightning_compat import get_metric_state, set_metric_state
from orchestrator.training.torch_compat import get_tensor_version

AttributeKey = tuple[str, str]  # a submodule's path, and an attribute name

# These classes are matched by name, because importing them takes seconds.
_METRIC_CLASS = "torchmetrics.metric.Metric"
_CLASSIFIER_CLASS = "orchestrator.training.classifier.Classifier"
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class AttributeTracker:
    """Detects the plain attributes, such as counters and lists, that change in a module tree.

    Unchanged attributes are not saved, because they may be settings or a whole dataset.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._initial_fingerprints = {
            key: fingerprint for key, _, fingerprint in self._iter_plain_attributes()
        }

    def get_changed_attributes(self) -> dict[AttributeKey, Any]:
        initial = self._initial_fingerprints
        return {
            key: value
            for key, value, fingerprint in self._iter_plain_attributes()
            if key not in initial or fingerprint != initial[key]
        }

    def _iter_plain_attributes(self) -> Iterator[tuple[AttributeKey, Any, object]]:
        for path, submodule in self._module.named_modules():
            if _inherits_from(submodule, _METRIC_CLASS, _CLASSIFIER_CLASS):
                continue  # their state is saved separately
            for name in vars(submodule).keys() - _BASE_MODULE_ATTRIBUTES:
                value = vars(submodule)[name]
                # An inference tensor has no version counter, and raises RuntimeError.
                with suppress(TypeError, RuntimeError):
                    yield (path, name), value, _compute_fingerprint(value)


def get_module_state(module: nn.Module, tracker: AttributeTracker) -> CheckpointState:
    persistent_names = module.state_dict().keys()
    # Manual optimization may accumulate gradients over several batches.
    has_gradients = not getattr(module, "automatic_optimization", True)
    tensors = {
        "buffers": {
            name: buffer for name, buffer in module.named_buffers() if name not in persistent_names
        },
        "gradients": {name: p.grad for name, p in module.named_parameters() if has_gradients},
        "metrics": {
            path: get_metric_state(submodule)
            for path, submodule in module.named_modules()
            if _inherits_from(submodule, _METRIC_CLASS)
        },
    }
    return {
        **_copy_to_device(tensors, "cpu"),
        "attributes": {
            key: (_copy_to_device(value, "cpu"), _is_on_cpu(value))
            for key, value in tracker.get_changed_attributes().items()
        },
        "modes": {path: submodule.training for path, submodule in module.named_modules()},
        "trained": {name: p.requires_grad for name, p in module.named_parameters()},
    }


def set_module_state(
    module: nn.Module, state: CheckpointState | None, device: torch.device
) -> None:
    """Load `state` into `module`. Attributes that were on an accelerator are put on `device`."""
    if not state:
        return
    submodules = dict(module.named_modules())
    for (path, name), (value, was_on_cpu) in state["attributes"].items():
        if path in submodules:
            vars(submodules[path])[name] = _copy_to_device(value, "cpu" if was_on_cpu else device)
    module_device = next(module.parameters(), torch.empty(0, device=device)).device
    tensors = _copy_to_device(state | {"attributes": None}, module_device)
    for path, submodule in submodules.items():
        submodule.training = state["modes"].get(path, submodule.training)
        if path in tensors["metrics"] and _inherits_from(submodule, _METRIC_CLASS):
            set_metric_state(submodule, tensors["metrics"][path])
    for name, buffer in tensors["buffers"].items():
        path, _, buffer_name = name.rpartition(".")
        setattr(module.get_submodule(path), buffer_name, buffer)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(state["trained"].get(name, parameter.requires_grad))
        parameter.grad = tensors["gradients"].get(name)


def _inherits_from(instance: object, *class_names: str) -> bool:
    return any(f"{cls.__module__}.{cls.__name__}" in class_names for cls in type(instance).__mro__)


def _compute_fingerprint(value: object) -> object:
    """Return an object that changes when `value` does. Raise TypeError if `value` is not plain.

    A string is not plain, because it may be a secret.
    """
    if value is None or isinstance(value, Number | np.bool_):
        return value
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        return id(value), get_tensor_version(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hash(value.tobytes())
    if isinstance(value, list | tuple | deque):
        return [_compute_fingerprint(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {key: _compute_fingerprint(item) for key, item in value.items()}
    raise TypeError(f"{type(value).__name__} is not a plain value.")


def _copy_to_device(tree: Any, device: torch.device | str) -> Any:
    return apply_to_collection(tree, torch.Tensor, lambda t: t.detach().to(device, copy=True))


def _is_on_cpu(tree: Any) -> bool:
    device_types: set[str] = set()
    apply_to_collection(tree, torch.Tensor, lambda tensor: device_types.add(tensor.device.type))
    return device_types <= {"cpu"}
