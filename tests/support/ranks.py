"""Running `fit` on a process group without Ray."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from orchestrator.training.ddp.communicator import DistributedCommunicator
from orchestrator.training.step import module
from support.fitting import run_fit


@contextmanager
def open_process_group(world_size, store_directory, backend="gloo"):
    """Yield a function like `run_fit`, which returns a list with the record of each rank."""
    context = multiprocessing.get_context("spawn")
    executors = [
        ProcessPoolExecutor(1, context, _init_rank, (rank, world_size, store_directory, backend))
        for rank in range(world_size)
    ]

    def run_fit_on_all_ranks(*overrides, **options):
        arguments = Path.cwd(), [*overrides, f"compute.workers={world_size}"], options
        futures = [executor.submit(_run_fit_on_rank, *arguments) for executor in executors]
        return [future.result(timeout=120) for future in futures]

    try:
        yield run_fit_on_all_ranks
    finally:
        for executor in executors:
            for process in executor._processes.values():
                process.kill()
            executor.shutdown()


def _init_rank(rank, world_size, store_directory, backend):
    global _communicator
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store_url = f"file://{store_directory}/store"
    dist.init_process_group(backend, store_url, rank=rank, world_size=world_size)
    _communicator = DistributedCommunicator(rank, 0)
    module.MAX_CHUNK_LENGTH = 3


def _run_fit_on_rank(working_directory, overrides, options):
    os.chdir(working_directory)
    return run_fit(*overrides, communicator=_communicator, **options)
