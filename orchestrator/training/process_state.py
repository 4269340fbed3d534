"""Process-wide settings that training changes and then restores for the calling program."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from orchestrator.training.checkpointing.state import get_rng_state, set_rng_state

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_TRAINING_MALLOC_OPTIONS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 512 * 2**20}
# By default glibc raises both thresholds as large blocks are freed, up to these values. Any call
# of mallopt ends that adjustment, and nothing restarts it. Restoring the initial 128 KiB would
# therefore make every later array a system call.
_RESTORED_MALLOC_OPTIONS = {
    _M_MMAP_MAX: 65_536,
    _M_MMAP_THRESHOLD: 32 * 2**20,
    _M_TRIM_THRESHOLD: 64 * 2**20,
}
_MALLOC_VARIABLES = "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
_MALLOC_TUNABLES = "malloc.mmap_max", "malloc.mmap_threshold", "malloc.trim_threshold"
_SEED_VARIABLES = "PL_GLOBAL_SEED", "PL_SEED_WORKERS"  # set by Lightning's seed_everything

_malloc_lock = threading.Lock()
_malloc_user_count = 0


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory within the block, and release it after the outermost block.

    glibc returns large allocations to the kernel, so each step would page-fault its tensors in
    again. An allocator that is configured in the environment is left unchanged.
    """
    global _malloc_user_count
    if platform.libc_ver()[0] != "glibc" or _is_malloc_configured():
        yield
        return
    libc = ctypes.CDLL(None)
    with _malloc_lock:
        _malloc_user_count += 1
        for option, value in _TRAINING_MALLOC_OPTIONS.items():
            libc.mallopt(option, value)
    try:
        yield
    finally:
        with _malloc_lock:
            _malloc_user_count -= 1
            if not _malloc_user_count:
                for option, value in _RESTORED_MALLOC_OPTIONS.items():
                    libc.mallopt(option, value)
                libc.malloc_trim(0)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set torch's number of intra-op threads within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def configure_cudnn(is_deterministic: bool) -> Iterator[None]:
    """Use deterministic cuDNN kernels within the block, or else those that its timing selects.

    `torch.backends.cudnn.flags` would also reset the caller's TF32 settings, and it raises if
    they were set through `fp32_precision`.
    """
    flags = {"benchmark": not is_deterministic, "deterministic": is_deterministic}
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        yield


@contextmanager
def use_tf32_matmul() -> Iterator[None]:
    """Run fp32 matrix products in TF32 within the block.

    torch has a global setting and newer per-backend settings. The first overwrites the others, and
    reading it raises if they conflict, so all of them are set and restored.
    """
    backends: Any = torch.backends
    with ExitStack() as stack:
        for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        previous_precision = "highest"
        with suppress(RuntimeError):
            previous_precision = torch.get_float32_matmul_precision()
        stack.callback(torch.set_float32_matmul_precision, previous_precision)
        torch.set_float32_matmul_precision("high")
        yield


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, and Lightning's seed variables."""
    state, variables = get_rng_state(), {name: os.environ.get(name) for name in _SEED_VARIABLES}
    try:
        yield
    finally:
        set_rng_state(state)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _is_malloc_configured() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    has_variable = any(name in os.environ for name in _MALLOC_VARIABLES)
    return has_variable or any(name in tunables for name in _MALLOC_TUNABLES)
