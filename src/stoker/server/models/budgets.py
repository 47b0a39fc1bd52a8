"""Divides each device's memory among the engines on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import psutil

from stoker.core.config import EngineConfig
from stoker.server import gpus
from stoker.server.models.engines import EngineProcess
from stoker.server.models.specs import ModelSpec

# What a process takes on a GPU besides its engine's tensors.
_CONTEXT_BYTES = 768 * 2**20


def gpu_of(config: EngineConfig) -> int | None:
    """None stands for the CPU, and for a GPU that NVML does not show. Of several, the first."""
    index = (config.gpu_device_ids or [int(config.device.partition(":")[2] or 0)])[0]
    return index if config.device != "cpu" and index < len(gpus.visible_gpus()) else None


def total_and_free_bytes(gpu: int | None) -> tuple[int, int]:
    if gpu is not None and (memory := gpus.visible_gpus()[gpu].memory()):
        return memory[0], memory[0] - memory[1]
    host = psutil.virtual_memory()  # Cards that report nothing share the host's memory.
    return host.total, host.available


class Budgets:
    """A model that states no budget gets a share when it loads with others, and keeps it."""

    def __init__(self) -> None:
        self._shares: dict[tuple[str, int | None], int] = {}

    def share_out(self, specs: Sequence[ModelSpec]) -> None:
        """Each gets room for its weights, and an equal part of what is left."""
        by_gpu = defaultdict(list)
        for spec in specs:
            for config in spec.replicas:
                if (gpu := gpu_of(config)) is not None:
                    by_gpu[gpu].append((spec, config.max_memory_bytes))
        for gpu, tenants in by_gpu.items():
            sharers = [spec for spec, budget in tenants if budget is None]
            if len(tenants) > 1 and sharers:
                taken = sum(
                    (budget or spec.weight_bytes) + _CONTEXT_BYTES for spec, budget in tenants
                )
                spare = max(total_and_free_bytes(gpu)[1] - taken, 0) // len(sharers)
                self._shares |= {(s.name, gpu): max(s.weight_bytes + spare, 1) for s in sharers}

    def forget(self, name: str) -> None:
        self._shares = {key: share for key, share in self._shares.items() if key[0] != name}

    def apply(self, name: str, config: EngineConfig) -> EngineConfig:
        budget = config.max_memory_bytes or self._shares.get((name, gpu_of(config)))
        return replace(config, max_memory_bytes=budget)

    def fits(
        self,
        coming: Sequence[tuple[ModelSpec, EngineConfig]],
        leaving: Sequence[EngineProcess],
        running: Sequence[EngineProcess],
    ) -> bool:
        """Whether new engines can load beside those they replace, and be no smaller for it."""
        needs: dict[int | None, int] = defaultdict(int)
        for spec, config in coming:
            gpu = gpu_of(config)
            infos = [each.info for each in leaving if each.info and gpu_of(each.config) == gpu]
            like_before = max(spec.weight_bytes, *(info.weight_bytes for info in infos), 0)
            like_before += max((i.workspace_bytes + i.kv_cache_bytes for i in infos), default=0)
            needs[gpu] += self.apply(spec.name, config).max_memory_bytes or like_before
            needs[gpu] += 0 if gpu is None else _CONTEXT_BYTES
        for gpu, need in needs.items():
            total, free = total_and_free_bytes(gpu)
            budgets = (e.config.max_memory_bytes or 0 for e in running if gpu_of(e.config) == gpu)
            if need > min(free, total - sum(budgets)):
                return False
        return True
