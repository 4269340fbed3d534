"""The launcher that trains packs sequentially in the driver process."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from orchestrator.inference.device import count_usable_threads
from orchestrator.launchers.base import JobController
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.protocol import EventBatch, StopReason
from orchestrator.spec.run import ComputeSpec
from orchestrator.training.hardware import check_hardware, get_physical_memory


def get_local_resources(
    compute: ComputeSpec, measure_gpu_memory: bool = False
) -> tuple[ResourceAllocation, int]:
    """Return this process's allocation under `compute`, and the number of usable GPUs.

    `measure_gpu_memory` initializes CUDA, so set it only once this process is known to train.
    """
    device = check_hardware(compute)
    gpus = int(device.type != "cpu")
    threads = compute.threads or count_usable_threads()
    allocation = ResourceAllocation(1, threads, gpus, get_physical_memory())
    if device.type != "cuda":
        return allocation, gpus
    if measure_gpu_memory:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        allocation = replace(allocation, device_memory_bytes=properties.total_memory)
    return allocation, torch.cuda.device_count()


class LocalLauncher:
    """Calls `fit` on the calling thread for one pack after another."""

    def __init__(self, allocation: ResourceAllocation) -> None:
        self.allocation = allocation

    def run(self, controller: JobController) -> None:
        from orchestrator.training.fit import fit

        # `fit` turns any exception into a failed result. An exception from the controller is not
        # the pack's fault, so the pack is reported as lost and the exception is raised again.
        controller_errors: list[Exception] = []

        def handle_events(events: EventBatch) -> Mapping[int, StopReason]:
            try:
                return controller.handle_events(events)
            except Exception as error:
                controller_errors.append(error)
                raise

        while pack := controller.get_next_pack():
            results = fit(pack, handle_events)
            controller.handle_events(
                {
                    number: replace(result, is_worker_lost=bool(controller_errors))
                    for number, result in results.items()
                }
            )
            if controller_errors:
                raise controller_errors[0]
