"""Configures `DistributedDataParallel` so that a resumed run sums gradients in the same order.

By default DDP rebuilds its gradient buckets after its first step, which changes the rounding.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.spec.model import MlpSpec, StagedCnnSpec
from orchestrator.spec.run import RunSpec

# `find_unused_parameters` prevents the rebuild, and makes a small step about 10% slower.
DEFAULT_DDP_OPTIONS: dict[str, Any] = {
    "find_unused_parameters": True,
    "gradient_as_bucket_view": True,
}


def wrap_for_ddp(
    network: nn.Module, spec: RunSpec, samples: torch.Tensor
) -> DistributedDataParallel:
    """Wrap `network`. `samples` is a dummy batch, used to trigger the bucket rebuild early."""
    if not isinstance(spec.model, MlpSpec | StagedCnnSpec):  # it may have unused parameters
        return DistributedDataParallel(network, **DEFAULT_DDP_OPTIONS)
    options: dict[str, Any] = DEFAULT_DDP_OPTIONS | {"find_unused_parameters": False}
    wrapped = DistributedDataParallel(network, **options)
    wrapped.eval()(samples).sum().backward()  # changes no weight and no buffer
    wrapped.train().zero_grad()
    return wrapped
