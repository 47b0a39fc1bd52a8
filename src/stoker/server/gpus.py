"""The machine's GPUs as NVML sees them. A CUDA context here would take memory from the engines."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    handle: Any

    def memory(self) -> tuple[int, int] | None:
        """Total and used bytes."""
        info = self.ask(pynvml.nvmlDeviceGetMemoryInfo)
        return info and (info.total, info.used)

    def ask(self, question: Callable[[Any], Any]) -> Any:
        """None where this card or driver cannot tell."""
        with contextlib.suppress(pynvml.NVMLError):
            return question(self.handle)
        return None


@functools.cache
def visible_gpus() -> list[Gpu]:
    """In CUDA's numbering, given that the cards are alike or CUDA_DEVICE_ORDER is PCI_BUS_ID."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [Gpu(pynvml.nvmlDeviceGetUUID(handle), handle) for handle in handles]
    except pynvml.NVMLError:
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for name in map(str.strip, listed.split(",")):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if name == str(index) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        ]
        if len(named) != 1:  # CUDA stops at the first entry that is not a GPU.
            break
        visible += named
    return visible
