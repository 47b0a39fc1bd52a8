"""The card that kernels are built for, and the one way that they are launched."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton

_loading = threading.Lock()


@dataclass
class Gpu:
    name: str
    capability: tuple[int, int]
    num_sms: int
    shared_bytes: int  # The most that one program can have.
    _compiling: list[Any] | None = None

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        card: Any = torch.cuda.get_device_properties(device)
        shared_bytes = card.shared_memory_per_block_optin
        return cls(card.name, (card.major, card.minor), card.multi_processor_count, shared_bytes)

    @property
    def hopper(self) -> bool:
        return self.capability[0] == 9

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if "HOPPER" in kernel.arg_names:
            options.update(HOPPER=self.hopper, launch_pdl=self.hopper)
        if self._compiling is None:
            kernel[grid](*args, **options)
        else:
            self._compiling.append(kernel.warmup(*args, grid=grid, **options))

    def compile(self, work: Callable[[], object]) -> list[Any]:
        """The kernels that `work` would launch, compiled on all cores; None where that failed."""
        pending: list[Any] = []
        self._compiling = pending
        try:
            with (
                ThreadPoolExecutor(os.cpu_count()) as pool,
                triton.AsyncCompileMode(pool, ignore_errors=True),  # The first launch raises them.
            ):
                work()
        finally:
            self._compiling = None
        distinct = {id(kernel): kernel for kernel in pending}.values()
        return [kernel.result(True) if hasattr(kernel, "result") else kernel for kernel in distinct]

    def load(self, kernels: list[Any]) -> None:
        """Build the kernels' launchers on all cores. Otherwise each first launch would, in turn.

        All launchers share one module, whose function each import replaces. So those that threads
        make only fill the cache, and the ones that are kept are imported one at a time.
        """
        make_launcher = triton.runtime.driver.active.launcher_cls
        fitting = [k for k in kernels if k is not None and k.metadata.shared <= self.shared_bytes]
        with _loading:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(lambda k: make_launcher(k.src, k.metadata), fitting))
            for kernel in fitting:
                _ = kernel.run
