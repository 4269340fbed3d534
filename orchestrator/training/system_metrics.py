"""Samples the CPU, memory and GPU usage of a worker, under the names that MLflow's UI plots."""

import time
from contextlib import suppress

import psutil
import torch

from orchestrator.protocol import SystemMetricsEvent

_SAMPLE_INTERVAL_SECONDS = 10
_MEGABYTE = 10**6


class SystemMetricsSampler:
    def __init__(self) -> None:
        self._last_sample_time, self._has_sampled = time.monotonic(), False
        psutil.cpu_percent()  # each call measures the time since the previous call

    def sample_if_due(self, device: torch.device, has_validated: bool) -> SystemMetricsEvent | None:
        """Return a sample once per interval, and at the first validation so a short run has one."""
        is_due = time.monotonic() - self._last_sample_time > _SAMPLE_INTERVAL_SECONDS
        if not (is_due or (has_validated and not self._has_sampled)):
            return None
        self._last_sample_time, self._has_sampled = time.monotonic(), True
        memory = psutil.virtual_memory()
        metrics = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": (memory.total - memory.available) / _MEGABYTE,
            "process_memory_usage_megabytes": psutil.Process().memory_info().rss / _MEGABYTE,
        }
        if device.type == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
            metrics["gpu_0_memory_usage_megabytes"] = (total_bytes - free_bytes) / _MEGABYTE
            with suppress(Exception):  # NVML reports no utilization for some devices, such as MIG
                metrics["gpu_0_utilization_percentage"] = torch.cuda.utilization(device)
        return SystemMetricsEvent({name: round(value, 1) for name, value in metrics.items()})
