"""Selection of the launcher for a run or a sweep. Importing this module loads no torch or Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Protocol

from orchestrator.errors import ConfigError
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.ray_session import get_ray_address, is_ray_initialized, open_ray_session
from orchestrator.launchers.resources import ResourceAllocation
from orchestrator.progress import ProgressReporter
from orchestrator.spec.run import ComputeSpec, RunSpec
from orchestrator.training import import_training_stack


class PlacementDecision(Protocol):
    """A sweep's estimate of where it finishes soonest on this machine."""

    @property
    def uses_ray(self) -> bool: ...

    @property
    def uses_gpu(self) -> bool: ...


# The arguments are this process's allocation and the number of GPUs on this machine.
type PlacementPolicy = Callable[[ResourceAllocation, int], PlacementDecision]


@contextmanager
def open_launcher(
    spec: RunSpec,
    reporter: ProgressReporter,
    *,
    max_concurrency: int = 1,
    choose_placement: PlacementPolicy | None = None,
) -> Iterator[Launcher]:
    """Open a `RayLauncher` for up to `max_concurrency` packs at a time, or a `LocalLauncher`.

    `compute.address` or `compute.workers` > 1 always selects Ray. Otherwise a single run trains in
    this process. A sweep, which passes `choose_placement`, also uses Ray if RAY_ADDRESS is set, if
    the caller has initialized Ray, or if `choose_placement` selects it and Ray is installed.
    """
    is_sweep = choose_placement is not None
    compute = spec.compute
    address = get_cluster_address(compute, is_sweep=is_sweep)
    uses_ray = address is not None or compute.needs_ray
    if choose_placement and not uses_ray:
        compute, uses_ray = _apply_placement(compute, choose_placement, reporter)
    with ExitStack() as stack:
        launcher: Launcher
        if uses_ray:
            _check_ray_installed()
            check_targets_importable(spec)
            with reporter.track_task("Starting Ray"):
                is_private = stack.enter_context(open_ray_session(address))
                from orchestrator.launchers.ray_launcher import create_ray_launcher

                launcher = create_ray_launcher(compute, max_concurrency, is_private, reporter)
        else:
            with reporter.track_task("Loading Lightning"):
                launcher = _create_local_launcher(compute, measure_gpu_memory=is_sweep)
            from orchestrator.training.process_state import preserve_rng_state

            # `fit` reseeds the global generators, and the driver's test still needs that state.
            stack.enter_context(preserve_rng_state())
        yield launcher


def get_cluster_address(compute: ComputeSpec, *, is_sweep: bool = False) -> str | None:
    """Return the Ray address that `open_launcher` connects to, or None if it uses none.

    A single run with one worker does not need Ray, so it ignores RAY_ADDRESS.
    """
    return get_ray_address(compute) if is_sweep or compute.needs_ray else None


def check_targets_importable(spec: RunSpec) -> None:
    """Raise ConfigError if a `_target_` in `spec` cannot be imported by another process."""
    for target in spec.list_user_targets():
        if target.startswith("__main__."):
            raise ConfigError(
                f"Workers cannot import __main__, which defines _target_={target}. "
                "Move the definition to a separate module."
            )


def _apply_placement(
    compute: ComputeSpec, choose_placement: PlacementPolicy, reporter: ProgressReporter
) -> tuple[ComputeSpec, bool]:
    """Return `compute` with the device that `choose_placement` selects, and whether to use Ray."""
    with reporter.track_task("Loading PyTorch"):
        from orchestrator.launchers.local import get_local_resources

    allocation, gpu_count = get_local_resources(compute)
    placement = choose_placement(allocation, gpu_count)
    if gpu_count and not placement.uses_gpu:
        compute = compute.model_copy(update={"device": "cpu"})
    return compute, (placement.uses_ray or is_ray_initialized()) and find_spec("ray") is not None


def _create_local_launcher(compute: ComputeSpec, measure_gpu_memory: bool) -> Launcher:
    from orchestrator.launchers.local import LocalLauncher, get_local_resources

    allocation, _ = get_local_resources(compute, measure_gpu_memory)
    import_training_stack()
    return LocalLauncher(allocation)


def _check_ray_installed() -> None:
    if not find_spec("ray"):
        raise ConfigError(
            "compute.workers, compute.address and RAY_ADDRESS require Ray, which is not installed. "
            "Install Ray, or unset them."
        )
