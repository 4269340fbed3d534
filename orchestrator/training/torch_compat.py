"""The private names of torch 2.11 to 2.16 that training uses.

Each name is resolved on import. The fast paths treat an exception as a reason to fall back, so a
name that was resolved on first use could disappear without an error.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.errors import OrchestratorError


def _require_attribute(owner: object, path: str) -> Any:
    """Return the attribute of `owner` at the dotted `path`, or raise OrchestratorError."""
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError:
        raise OrchestratorError(
            f"torch {torch.__version__} has no {path}, which orchestrator needs. "
            "Install torch 2.11 to 2.16."
        ) from None
    return owner


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _require_attribute(torch, "utils._python_dispatch.TorchDispatchMode")

# The operator behind Tensor.to, as a TorchDispatchMode receives it.
TO_COPY_OPERATOR = _require_attribute(torch, "ops.aten._to_copy.default")
# The attributes in which an nn.Module keeps its parameters, buffers and submodules.
MODULE_REGISTRY_NAMES = "_parameters", "_buffers", "_modules"
EXTRA_STATE_SUFFIX: str = _require_attribute(nn, "modules.module._EXTRA_STATE_KEY_SUFFIX")
_CAPTURE_CHECK_NAMES = "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"

# Multiplies each tensor of a list in place by a scalar tensor, with one kernel on CUDA.
multiply_each: Callable[[list[torch.Tensor], torch.Tensor], object] = _require_attribute(
    torch, "_foreach_mul_"
)
remove_autograd_hooks: Callable[[DistributedDataParallel], None] = _require_attribute(
    DistributedDataParallel, "_remove_autograd_hooks"
)
_require_attribute(torch.Tensor, "_version")
for _name in MODULE_REGISTRY_NAMES:
    _require_attribute(nn.Module(), _name)
if torch.backends.cuda.is_built():
    _require_attribute(torch, "_C._cuda_endAllocateToPool")


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return the counter that each in-place operation on `tensor` increments."""
    return tensor._version


def get_capture_check_names(optimizer: object) -> list[str]:
    """Return the names of the methods by which `optimizer` tests for a graph capture.

    The list may be empty, because a user's optimizer need not derive from torch's.
    """
    return [name for name in _CAPTURE_CHECK_NAMES if hasattr(optimizer, name)]


def end_allocation_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop routing the allocations on `device` to the CUDA graph memory `pool`."""
    with suppress(RuntimeError):  # it has already stopped
        torch._C._cuda_endAllocateToPool(device.index, pool)
