"""Tests that training restores the process-wide settings of the calling program."""

import json
import os
import platform
import random
import subprocess
import sys
from functools import partial

import pytest
import torch

from orchestrator.training.process_state import preserve_rng_state, use_tf32_matmul
from support.fitting import run_fit

# Runs in a new process, whose heap has no free block that could serve the allocations.
ALLOCATOR_SCRIPT = """
import ctypes, json, psutil
from orchestrator.training.process_state import retain_freed_memory

libc, process = ctypes.CDLL(None), psutil.Process()
libc.malloc.restype = ctypes.c_void_p

def is_retained(size):
    before = process.memory_info().rss
    pointer = ctypes.c_void_p(libc.malloc(size))
    ctypes.memset(pointer, 1, size)
    libc.free(pointer)
    return process.memory_info().rss - before > size / 2

size, initial_rss = 200 * 2**20, process.memory_info().rss
with retain_freed_memory():
    with retain_freed_memory():
        pass
    within = is_retained(size)
is_released = process.memory_info().rss - initial_rss < size / 2
print(json.dumps([within, is_released, is_retained(size), is_retained(16 * 2**20)]))
"""
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@pytest.fixture
def set_precision(request):
    """Set a backend's `fp32_precision`, which monkeypatch would try to delete afterwards."""

    def set_precision(backend, precision):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision

    return set_precision


def run_allocator_script(**variables):
    command = [sys.executable, "-c", ALLOCATOR_SCRIPT]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def get_torch_settings():
    backends = torch.backends
    return {
        "threads": torch.get_num_threads(),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "precision": [
            backend.fp32_precision
            for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)
        ],
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }


@needs_glibc
def test_freed_memory_is_retained_only_within_outermost_block():
    is_large_retained, is_released, is_large_retained_later, is_small_retained_later = (
        run_allocator_script()
    )
    assert is_large_retained
    assert is_released
    assert not is_large_retained_later
    assert is_small_retained_later  # as with glibc's dynamic threshold


@needs_glibc
def test_allocator_configured_in_environment_is_unchanged():
    assert run_allocator_script(MALLOC_MMAP_THRESHOLD_="131072") == [False, True, False, False]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fit_restores_torch_settings(monkeypatch, set_precision, device):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    set_precision(torch.backends.cudnn.conv, "ieee")
    expected = get_torch_settings()
    threads = f"compute.threads={expected['threads'] + 1}"
    run = run_fit("train.epochs=1", "data.train_limit=64", threads, f"compute.device={device}")
    assert run.result.status == "finished", run.result.traceback
    assert get_torch_settings() == expected


@pytest.mark.parametrize("precision", ["none", "tf32"])
def test_tf32_block_restores_backend_precision(set_precision, precision):
    set_precision(torch.backends.cuda.matmul, precision)
    expected = get_torch_settings()
    with use_tf32_matmul():
        assert torch.get_float32_matmul_precision() == "high"
    assert get_torch_settings() == expected


def test_preserve_rng_state_restores_generators_and_seed_variables(monkeypatch):
    from pytorch_lightning import seed_everything

    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    with preserve_rng_state():
        seed_everything(12345, workers=False, verbose=False)
    assert random.getstate() == python_state
    assert torch.get_rng_state().equal(torch_state)
    assert (os.environ.get("PL_GLOBAL_SEED"), os.environ["PL_SEED_WORKERS"]) == (None, "1")
