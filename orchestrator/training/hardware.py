"""Hardware capabilities, and the step sizes from which each one is faster."""

import os

import torch

from orchestrator.errors import ConfigError
from orchestrator.inference.device import choose_device
from orchestrator.spec.run import ComputeSpec

# In multiply-accumulates (MACs) of one forward pass over a batch. Below these sizes, casting or
# waking threads costs more time than it saves. docs/benchmarks.md has the measurements.
_MIN_MACS_FOR_CPU_BF16 = 20_000_000
_MIN_MACS_PER_THREAD = 5_000_000
MIN_MACS_FOR_GPU_AUTOCAST = 200_000_000  # smaller steps are launch-bound, and casts add launches
_TENSOR_CORE_CAPABILITY, _BF16_CAPABILITY = 7, 8


def check_hardware(compute: ComputeSpec) -> torch.device:
    """Return the device for `compute`. Raise ConfigError if it does not support a setting."""
    device = choose_device(compute.device)
    if compute.workers > 1:  # DDP does not support MPS
        is_cuda = device.type == "cuda"
        device = torch.device(torch.cuda.current_device() if is_cuda else "cpu")
    if compute.precision == "16" and device.type == "cpu":
        raise ConfigError("compute.precision=16 needs a GPU. On a CPU, use bf16, 32 or auto.")
    if compute.precision == "tf32" and device.type != "cuda":
        raise ConfigError("compute.precision=tf32 needs a CUDA GPU. Use bf16, 32 or auto.")
    if compute.cuda_graphs is True and device.type != "cuda":
        raise ConfigError("compute.cuda_graphs=true needs a CUDA GPU. Use auto or false.")
    return device


def choose_precision(device: torch.device, macs_per_batch: int) -> str:
    """Return the fastest precision for a step of `macs_per_batch` on `device`."""
    if device.type != "cuda":
        return "bf16" if device.type == "cpu" and is_cpu_bf16_faster(macs_per_batch) else "32"
    if macs_per_batch < MIN_MACS_FOR_GPU_AUTOCAST:
        return "tf32" if has_native_bf16(device) else "32"
    if has_native_bf16(device):
        return "bf16"
    return "16" if get_compute_capability(device) >= _TENSOR_CORE_CAPABILITY else "32"


def get_compute_capability(device: torch.device) -> int:
    """Return the major CUDA compute capability of `device`."""
    return torch.cuda.get_device_capability(device)[0]


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 and TF32. torch's own test also accepts emulation."""
    return get_compute_capability(device) >= _BF16_CAPABILITY


def is_cpu_bf16_faster(macs_per_batch: int) -> bool:
    return cpu_has_bf16() and macs_per_batch >= _MIN_MACS_FOR_CPU_BF16


def estimate_useful_threads(macs_per_batch: int) -> int:
    """Return the number of threads beyond which a step of `macs_per_batch` gets no faster."""
    return max(1, macs_per_batch // _MIN_MACS_PER_THREAD)


def get_physical_memory() -> int:
    """Return the size of the machine's RAM in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
