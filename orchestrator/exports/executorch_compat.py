"""Every use of a private name of ExecuTorch or of torchao, its quantization library.

Each function restores the previous state on exit, and raises AttributeError if its name is gone.
The exporter reports that as an ExportError.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from executorch.extension.pybindings import portable_lib
from torchao.quantization.pt2e import quantize_pt2e

from orchestrator.patching import patch_attribute

_STDERR_FILENO = 2


def skip_qat_batch_norm_folding() -> AbstractContextManager[None]:
    """Disable the pass of `convert_pt2e` that only quantization-aware training needs.

    Any unfused batch norm triggers the pass, which then spends 10 s tracing its patterns.
    """
    return patch_attribute(quantize_pt2e, "_fold_conv_bn_qat", lambda graph: graph)


@contextmanager
def resize_thread_pool(thread_count: int) -> Iterator[None]:
    """Give ExecuTorch's process-wide thread pool `thread_count` threads. It has no public API."""
    with _suppress_native_stderr():
        previous_count = portable_lib._threadpool_get_thread_count()
        portable_lib._unsafe_reset_threadpool(thread_count)
    try:
        yield
    finally:
        with _suppress_native_stderr():
            portable_lib._unsafe_reset_threadpool(previous_count)


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard C++ logs on stderr. This also hides the progress display, so keep the block short."""
    saved_descriptor = os.dup(_STDERR_FILENO)
    try:
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), _STDERR_FILENO)
        yield
    finally:
        os.dup2(saved_descriptor, _STDERR_FILENO)
        os.close(saved_descriptor)
