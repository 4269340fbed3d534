"""The `doctor` command: a check of each dependency of a run."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from orchestrator.commands.invocation import Invocation
from orchestrator.config.resolution import compose_run
from orchestrator.errors import OrchestratorError, describe_root_cause
from orchestrator.formatting import pluralize
from orchestrator.launchers.ray_session import get_node_resources, get_ray_address, open_ray_session
from orchestrator.redaction import redact
from orchestrator.storage.local import ensure_home_subdirectory
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.mlflow.store import TrackingStore
from orchestrator.tracking.provenance import get_package_versions

_MIN_FREE_DISK_BYTES = 10**9


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one check. The field names are the keys of `doctor --json`."""

    name: str
    ok: bool
    detail: str


def run_doctor(invocation: Invocation, gpu: bool = False) -> Iterator[DoctorCheck]:
    """Yield each check's result as it completes. With `gpu`, check the GPU fast paths instead."""
    spec = compose_run(invocation.overrides, invocation.config_dir)
    if gpu:
        yield from _run_gpu_checks()
        return
    checks: dict[str, Callable[[], str]] = {
        "packages": _check_packages,
        "home": _check_home_directory,
        "device": _check_device,
        "tracking": lambda: _check_tracking_store(TrackingStore.from_uri(spec.tracking.uri)),
        "ray": lambda: _check_ray(get_ray_address(spec.compute)),
        "aws": _check_aws_config,
    }
    yield from _run_checks(checks)


def _run_gpu_checks() -> Iterator[DoctorCheck]:
    from orchestrator.commands import gpu_doctor
    from orchestrator.inference.device import list_available_devices

    if "cuda" not in list_available_devices():
        message = "No CUDA GPU is available to torch. Run `orchestrator doctor`."
        yield DoctorCheck("gpu", False, message)
        return
    with gpu_doctor.generate_data() as data:
        compare = gpu_doctor.FastPathComparer(data, "cuda").compare
        comparisons = {name: partial(compare, path) for name, path in gpu_doctor.FAST_PATHS.items()}
        yield from _run_checks(
            {"gpu": _check_device, **comparisons, "jpeg": gpu_doctor.check_jpeg_decoder}
        )


def _run_checks(checks: dict[str, Callable[[], str]]) -> Iterator[DoctorCheck]:
    """Run `checks`, each of which returns its detail text on success and raises on failure."""
    for name, check in checks.items():
        try:
            yield DoctorCheck(name, True, check())
        except OrchestratorError as error:
            yield DoctorCheck(name, False, str(error))
        except Exception as error:  # A broken installation can raise anything.
            message = redact(f"{type(error).__name__}: {describe_root_cause(error)}")
            yield DoctorCheck(name, False, message)


def _check_packages() -> str:
    versions = get_package_versions()
    if missing := [name for name, version in versions.items() if version is None]:
        raise OrchestratorError(f"Missing packages: {', '.join(missing)}. Reinstall orchestrator.")
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _check_home_directory() -> str:
    home = ensure_home_subdirectory()
    tempfile.TemporaryFile(dir=home).close()
    free_bytes = shutil.disk_usage(home).free
    cache_bytes = sum(path.stat().st_size for path in (home / "cache").rglob("*") if path.is_file())
    detail = f"{home}: {free_bytes / 1e9:.0f} GB free, {cache_bytes / 1e9:.1f} GB in the data cache"
    if free_bytes < _MIN_FREE_DISK_BYTES:
        raise OrchestratorError(
            f"{detail}. Delete {home / 'cache'}, or set ORCHESTRATOR_HOME to a larger disk."
        )
    return detail


def _check_device() -> str:
    import torch

    from orchestrator.inference.device import choose_device, count_usable_threads
    from orchestrator.training.hardware import cpu_has_bf16

    device = choose_device("auto")
    # A GPU that this torch build does not support fails only when a kernel runs.
    ones = torch.ones(8, 8, device=device)
    (ones @ ones).sum().item()
    if device.type == "cuda":
        return f"cuda: {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    if device.type == "cpu" and shutil.which("nvidia-smi"):
        return "cpu, but an NVIDIA driver is installed: check that torch matches its CUDA version"
    bf16 = ", with bf16" if device.type == "cpu" and cpu_has_bf16() else ""
    return f"{device.type}: {count_usable_threads()} threads{bf16}"


def _check_tracking_store(store: TrackingStore) -> str:
    with store.open_client() as client:
        client.search_experiments(max_results=1)
    if pending_count := len(Journal.list_pending()):
        pending = pluralize(pending_count, "command")
        return f"{store}; the results of {pending} are pending: see `orchestrator sync`"
    return str(store)


def _check_ray(address: str | None) -> str:
    with open_ray_session(address) as is_private:
        nodes = get_node_resources()
    cpus, gpus = (sum(node.get(resource, 0) for node in nodes) for resource in ("CPU", "GPU"))
    cluster = f"{len(nodes)} nodes at {redact(address or 'this session')}"
    return f"{'starts locally' if is_private else cluster}, with {cpus:g} cores and {gpus:g} GPUs"


def _check_aws_config() -> str:
    """Read only the local configuration, because resolving credentials may use the network."""
    import boto3

    session = boto3.Session()
    if "AWS_ACCESS_KEY_ID" in os.environ:
        source = "keys in the environment"
    elif session.profile_name in session.available_profiles:
        source = f"profile {session.profile_name}"
    else:
        return "not configured; required only for clusters and S3"
    return f"{source}, region {session.region_name or 'not set'}"
