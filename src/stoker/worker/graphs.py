"""CUDA graphs: the sizes that steps are padded to, and capture and replay."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import cache

import torch

# Up to each count, sizes go up by this much. Padding then wastes little more than a GEMM's own
# tiles do.
_STRIDES = ((32, 8), (64, 16), (256, 32), (1024, 64), (4096, 128), (8192, 256))

# Models in one process take turns on the capture stream, and none frees memory during a capture.
_capture_lock = threading.RLock()


def padded_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, 8]
    while sizes[-1] < largest:
        last = sizes[-1]
        sizes.append(last + next((by for end, by in _STRIDES if last < end), last // 1024 * 256))
    return [size for size in sizes if size < largest] + [largest]


def pad(count: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, count)]


def release_cached_memory() -> None:
    with _capture_lock:
        torch.cuda.empty_cache()


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for good, since cuBLAS never frees the workspace that it takes for a stream."""
    return torch.cuda.Stream(device_index)


class Graphs:
    """Graphs that share one memory pool, so none may keep a result in memory that it allocates."""

    def __init__(self) -> None:
        self._stream = _capture_stream(torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run `work` where graphs are captured, so that libraries set up what they need there."""
        torch.cuda.current_stream().synchronize()
        with _capture_lock, torch.cuda.stream(self._stream):
            work()
            self._stream.synchronize()
        release_cached_memory()

    def capture(self, key: Hashable, work: Callable[[], object]) -> None:
        # `torch.cuda.graph` would also collect garbage and empty the cache, for each of a hundred
        # graphs. The relaxed mode leaves the process's other threads free to use the GPU.
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs[key] = graph

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()

    def time_ms(self, key: Hashable, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.replay(key)  # Keeps the GPU busy while the timed ones are queued.
        start.record()
        for _ in range(replays):
            self.replay(key)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / replays
