"""The worker processes that train a pack together: one Ray actor, or a Ray Train group.

A group takes seconds to start, so it is reused for one pack after another. Ray Train starts and
numbers the ranks, assigns their GPUs, and stops all of them when one dies. The driver calls the
ranks directly, because `ray.train.report` is a barrier and requires storage shared by all nodes.
Workers therefore need no tracking store, checkpoint storage or credentials.
"""

import asyncio
import os
import queue
import socket
import tempfile
import threading
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.launchers.ray_compat import fit_in_placement_group
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.launchers.worker import TrainingWorker

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

    from orchestrator.training.ddp.communicator import DistributedCommunicator

_RAY_TRAIN_ENV = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # RayLauncher watches for drains, for all workers.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # Another rank may be preparing its data.
_rank_worker: TrainingWorker  # Set in the process of each Ray Train rank.


class WorkerGroup:
    """The driver's handle to the `TrainingWorker` of each rank."""

    def __init__(self, allocation: ResourceAllocation, environment: dict[str, str]) -> None:
        self.world_size = allocation.world_size
        self.node_ids: set[str] = set()
        self._allocation = allocation
        self._environment = environment
        self._root_actor: Any = None  # The only worker, or the coordinator of the ranks.
        self._rank_actors: list[Any] = []
        self._placement_group: PlacementGroup | None = None

    async def start(self) -> None:
        """Request the group's resources, and wait until every worker is ready to train."""
        allocation = self._allocation
        if self.world_size == 1:
            create_worker = _bind_actor_options(
                TrainingWorker, num_cpus=allocation.cpus, num_gpus=allocation.gpus
            )
            self._root_actor = create_worker(self._environment)
        else:
            await self._start_train_group()
        self.node_ids = set(await self.call_all("warm_up"))

    def call(self, rank: int, method_name: str, *arguments: object) -> asyncio.Future[Any]:
        """Call a `TrainingWorker` method on `rank`."""
        if self.world_size == 1:
            return _to_future(getattr(self._root_actor, method_name).remote(*arguments))
        remote_call = self._rank_actors[rank].__ray_call__
        return _to_future(remote_call.remote(_call_rank_worker, method_name, *arguments))

    async def call_all(self, method_name: str, *arguments: object) -> list[Any]:
        """Call a method on every rank. Raise the first error at once, as other ranks may hang."""
        return await asyncio.gather(
            *(self.call(rank, method_name, *arguments) for rank in range(self.world_size))
        )

    def shutdown(self) -> None:
        """Kill the workers, and release the resources that they hold or are waiting for."""
        with suppress(RayError):
            if self._root_actor is not None:
                ray.kill(self._root_actor)  # The ranks exit with their coordinator.
            if self._placement_group is not None:
                ray.util.remove_placement_group(self._placement_group)

    async def _start_train_group(self) -> None:
        on_driver_node = NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        create_coordinator = _bind_actor_options(
            TrainGroupCoordinator, num_cpus=0, max_concurrency=2, scheduling_strategy=on_driver_node
        )
        self._root_actor = create_coordinator(self._allocation, self._environment)
        # A placement group created by Ray Train's controller outlives the controller and leaks its
        # CPUs, so the driver creates it.
        bundles = [_get_rank_resources(self._allocation)] * self.world_size
        self._placement_group = ray.util.placement_group(bundles)
        await _to_future(self._placement_group.ready())
        self._rank_actors = await _to_future(
            self._root_actor.start_ranks.remote(self._placement_group)
        )


class TrainGroupCoordinator:
    """An actor that runs Ray Train's blocking `fit`, and owns the actors that `fit` creates."""

    def __init__(self, allocation: ResourceAllocation, environment: dict[str, str]) -> None:
        self._allocation = allocation
        self._environment = environment
        self._registrations: queue.SimpleQueue[tuple[int, Any] | BaseException] = (
            queue.SimpleQueue()
        )

    def start_ranks(self, placement_group: PlacementGroup) -> list[Any]:
        """Start the ranks in `placement_group`, and return their actor handles in rank order."""
        arguments = ray.get_runtime_context().current_actor, placement_group
        threading.Thread(target=self._run_trainer, args=arguments, daemon=True).start()
        actors: dict[int, Any] = {}
        while len(actors) < self._allocation.world_size:
            if isinstance(registration := self._registrations.get(), BaseException):
                raise registration
            rank, actors[rank] = registration
        return [actors[rank] for rank in sorted(actors)]

    def register_rank(self, rank: int, actor: Any) -> None:
        self._registrations.put((rank, actor))

    def _run_trainer(self, coordinator: Any, placement_group: PlacementGroup) -> None:
        allocation, environment = self._allocation, self._environment
        try:
            os.environ.update(_RAY_TRAIN_ENV)
            fit_in_placement_group(
                lambda: _run_rank(coordinator, allocation, environment),
                placement_group,
                **_build_trainer_options(allocation),
            )
        except BaseException as error:
            self._registrations.put(error)


def _to_future(reference: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(reference.future())


def _bind_actor_options(actor_class: type, **options: Any) -> Any:
    """Return a function that creates an actor of `actor_class` with Ray's `options`."""
    remote_class: Any = ray.remote(**options)(actor_class)
    return remote_class.remote


def _get_rank_resources(allocation: ResourceAllocation) -> dict[str, float]:
    return {"CPU": allocation.cpus} | ({"GPU": 1} if allocation.gpus else {})


def _build_trainer_options(allocation: ResourceAllocation) -> dict[str, Any]:
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

    # TorchTrainer's backend would import torch in the controller and listen on every interface.
    class SharedGpuBackend(Backend):
        share_cuda_visible_devices = True

    class SharedGpuConfig(BackendConfig):
        backend_cls = SharedGpuBackend

    no_retries = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    return {
        "backend_config": SharedGpuConfig(),
        "scaling_config": ScalingConfig(
            num_workers=allocation.world_size,
            use_gpu=allocation.gpus > 0,
            resources_per_worker=_get_rank_resources(allocation),
        ),
        "run_config": RunConfig(
            storage_path=_create_scratch_directory(), failure_config=no_retries
        ),
    }


def _run_rank(
    coordinator: Any, allocation: ResourceAllocation, environment: dict[str, str]
) -> None:
    """Create this rank's worker, register with `coordinator`, and block until killed."""
    import ray.train

    global _rank_worker
    _rank_worker = TrainingWorker(environment)
    _rank_worker.warm_up()
    _rank_worker.join_process_group(partial(_init_process_group, uses_gpu=allocation.gpus > 0))
    rank = ray.train.get_context().get_world_rank()
    ray.get(coordinator.register_rank.remote(rank, ray.get_runtime_context().current_actor))
    threading.Event().wait()


def _call_rank_worker(actor: object, method_name: str, *arguments: object) -> Any:
    """Dispatch the driver's call inside Ray Train's `actor`, concurrently with `_run_rank`."""
    return getattr(_rank_worker, method_name)(*arguments)


def _init_process_group(uses_gpu: bool) -> "DistributedCommunicator":
    import ray.train
    import torch
    import torch.distributed as dist

    from orchestrator.training.ddp.communicator import DistributedCommunicator

    context, host = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    # gloo would resolve the host name, which often maps to loopback or to nothing.
    if interface := _find_network_interface(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if uses_gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    if context.get_local_world_size() == world_size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = _create_file_store(rank, world_size)
    else:
        store = _create_tcp_store(host, rank, world_size)
    backend = "nccl" if uses_gpu else "gloo"
    dist.init_process_group(
        backend, timeout=_COLLECTIVE_TIMEOUT, store=store, rank=rank, world_size=world_size
    )
    return DistributedCommunicator(context.get_local_rank(), context.get_node_rank())


def _create_file_store(rank: int, world_size: int) -> "Store":
    """Create a single-node rendezvous store, which needs no open port or name resolution."""
    from ray.train.collective import broadcast_from_rank_zero
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    directory = broadcast_from_rank_zero(_create_scratch_directory() if rank == 0 else None)
    return FileStore(f"{directory}/store", world_size)


def _create_tcp_store(host: str, rank: int, world_size: int) -> "Store":
    """Create a multi-node rendezvous store that listens only on rank 0's `host` address."""
    from ray.train.collective import broadcast_from_rank_zero
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family) if rank == 0 else None
    address = broadcast_from_rank_zero(listener and listener.getsockname())
    assert address is not None
    listen_fd = listener.detach() if listener else None
    return TCPStore(address[0], address[1], world_size, rank == 0, master_listen_fd=listen_fd)


def _create_scratch_directory() -> str:
    """Create a directory inside Ray's session directory, so that both are deleted together."""
    context = ray.get_runtime_context()
    session_directory = Path(context.get_temp_dir(), context.get_session_name())
    return tempfile.mkdtemp(prefix="group-", dir=session_directory)


def _find_network_interface(host: str) -> str | None:
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return str(name)
    return None
