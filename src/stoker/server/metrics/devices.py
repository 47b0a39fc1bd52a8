"""Triton's series for GPUs and the host."""

from time import monotonic

import psutil
import pynvml

from stoker.server import gpus
from stoker.server.metrics.page import Page
from stoker.server.settings import MetricsOptions


class DeviceMetrics:
    def __init__(self, options: MetricsOptions) -> None:
        self._options = options
        self._text = b""
        self._due = 0.0
        self._cpu_times = psutil.cpu_times()

    def render(self) -> bytes:
        """NVML can take tens of milliseconds, so call this on a thread."""
        if monotonic() >= self._due:
            page = Page()
            for gpu in gpus.visible_gpus() if self._options.has_gpu else ():
                _add_gpu(page, gpu)
            if self._options.has_cpu:
                self._add_host(page)
            for name in ("total", "used"):
                page.gauge(f"nv_pinned_memory_pool_{name}_bytes", "Zero: there is no pool.", {}, 0)
            self._text = page.render()
            self._due = monotonic() + self._options.device_interval_seconds
        return self._text

    def _add_host(self, page: Page) -> None:
        # psutil's own percentage keeps its last reading by thread, and scrapes change threads.
        before, self._cpu_times = self._cpu_times, psutil.cpu_times()
        elapsed = sum(self._cpu_times) - sum(before)
        busy = 1 - (self._cpu_times.idle - before.idle) / elapsed if elapsed > 0 else 0
        page.gauge("nv_cpu_utilization", "Of all cores, from 0 to 1.", {}, min(max(busy, 0), 1))
        memory = psutil.virtual_memory()
        page.gauge("nv_cpu_memory_total_bytes", "The host's memory.", {}, memory.total)
        used = memory.total - memory.available
        page.gauge("nv_cpu_memory_used_bytes", "The host's memory in use.", {}, used)


def _add_gpu(page: Page, gpu: gpus.Gpu) -> None:
    labels = {"gpu_uuid": gpu.uuid}
    if rates := gpu.ask(pynvml.nvmlDeviceGetUtilizationRates):
        page.gauge("nv_gpu_utilization", "From 0 to 1.", labels, rates.gpu / 100)
    if memory := gpu.memory():
        page.gauge("nv_gpu_memory_total_bytes", "The GPU's memory.", labels, memory[0])
        page.gauge("nv_gpu_memory_used_bytes", "The GPU's memory in use.", labels, memory[1])
    for add, name, description, question in (
        (page.gauge, "nv_gpu_power_usage", "In watts.", pynvml.nvmlDeviceGetPowerUsage),
        (page.gauge, "nv_gpu_power_limit", "In watts.", pynvml.nvmlDeviceGetEnforcedPowerLimit),
        (
            page.counter,
            "nv_energy_consumption",
            "Joules since the driver was loaded.",
            pynvml.nvmlDeviceGetTotalEnergyConsumption,
        ),
    ):
        if (thousandths := gpu.ask(question)) is not None:
            add(name, description, labels, thousandths / 1000)
