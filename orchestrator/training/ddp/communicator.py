"""Collective operations, other than the gradient reduction, between the ranks of one job."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from orchestrator.data.batches import UNSHARDED, Shard
from orchestrator.protocol import (
    EventBatch,
    EventChannel,
    FileSkippedEvent,
    ProgressEvent,
    StopReason,
    ValidationEvent,
)


class Communicator:
    """The collectives for a world size of 1. All ranks must make the same calls in order."""

    shard = UNSHARDED
    loss_weight = 1.0  # this rank's fraction of the current batch's loss

    def broadcast_object[Value](self, value: Value) -> Value:
        """Broadcast `value` from rank 0 and return it."""
        return value

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        return [value]

    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        """Return the elementwise sum of every rank's `values`."""
        return values

    def wrap_channel(self, channel: EventChannel) -> EventChannel:
        """Return a channel that sends each event once, and gives every rank the stop requests."""
        return channel


class DistributedCommunicator(Communicator):
    """The collectives over torch's default process group, which must be initialized."""

    def __init__(self, local_rank: int, node_rank: int) -> None:
        self.shard = Shard(dist.get_rank(), dist.get_world_size())
        self.local_rank, self.node_rank = local_rank, node_rank
        # Use a gloo group for control messages; NCCL would synchronize with the GPU on each one.
        is_gloo = dist.get_backend() == "gloo"
        self._control_group: Any = None if is_gloo else dist.new_group(backend="gloo")

    @override
    def broadcast_object[Value](self, value: Value) -> Value:
        values = [value]
        dist.broadcast_object_list(values, 0, self._control_group)
        return values[0]

    @override
    def all_gather_object[Value](self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.shard.world_size
        dist.all_gather_object(values, value, self._control_group)
        return values

    @override
    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        # Sum in rank order. In a ring all-reduce, the order depends on an element's index.
        local = torch.from_numpy(values)
        gathered = [torch.empty_like(local) for _ in range(self.shard.world_size)]
        dist.all_gather(gathered, local, self._control_group)
        return sum((tensor.numpy() for tensor in gathered), np.zeros_like(values))

    @override
    def wrap_channel(self, channel: EventChannel) -> EventChannel:
        def send_events(events: EventBatch) -> Mapping[int, StopReason]:
            event = next(iter(events.values()), None)
            # Each rank reads different files, so each reports the ones that it skips.
            should_send = self.shard.rank == 0 or isinstance(event, FileSkippedEvent)
            stop_reasons = channel(events) if should_send else {}
            expects_reply = isinstance(event, ValidationEvent | ProgressEvent)
            return self.broadcast_object(stop_reasons) if expects_reply else {}

        return send_events

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Copy rank 0's buffers into `module`, so all ranks validate the network that is saved."""
        for buffer in module.buffers():
            contiguous = buffer.contiguous()
            dist.broadcast(contiguous, 0)
            if self.shard.rank:
                buffer.copy_(contiguous)
