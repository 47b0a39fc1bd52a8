"""KV pages in host memory. On a GPU, copies have a stream of their own, beside the steps."""

import logging
import math
import weakref
from collections import deque
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.core.errors import ConfigError
from stoker.core.plan import HostCopy, Plan
from stoker.ops.staging import upload
from stoker.worker.memory import describe_bytes, free_bytes

logger = logging.getLogger(__name__)

STAGING_BYTES = 2**27  # On the device, where a page's layers are put side by side.


def divide_host_memory(
    size_bytes: int, page_bytes: int, state_bytes: int, num_ranks: int
) -> tuple[int, int]:
    """Into pages and snapshots. Those of a model with states get half."""
    if size_bytes * num_ranks > 0.9 * (free := free_bytes(torch.device("cpu"))):
        size_bytes = min(size_bytes, free // 2 // num_ranks)
        logger.warning(
            "The host has only %s free, so the KV cache takes %s there for each rank.",
            *map(describe_bytes, (free, size_bytes)),
        )
    if size_bytes < 2 * state_bytes:
        raise ConfigError(
            f"kv_cache_host_memory_bytes is less than two recurrent states, of {state_bytes:,}."
        )
    num_snapshots = state_bytes and size_bytes // 2 // state_bytes
    size_bytes -= num_snapshots * state_bytes
    if size_bytes < page_bytes:
        raise ConfigError(f"kv_cache_host_memory_bytes is less than one page, of {page_bytes:,}.")
    return size_bytes // page_bytes, num_snapshots


class HostPages:
    def __init__(self, caches: list[Tensor], history: Tensor, num_pages: int) -> None:
        """Each cache is [parts, pages, ...]."""
        runs = [x.view(torch.uint8).flatten(2) for x in (*caches, history[None])]
        # Kernels move wide elements much faster than bytes.
        itemsize = math.gcd(8, *(x.shape[2] for x in runs))
        dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[itemsize]
        self._caches, self._device = [x.view(dtype) for x in runs], history.device
        self._widths = [x.shape[0] * x.shape[2] for x in self._caches]
        self._host = torch.empty(num_pages, sum(self._widths), dtype=dtype)
        num_staged = min(max(STAGING_BYTES // 2 // self._host[0].nbytes, 1), num_pages)
        self._staged = torch.empty_like(self._host[:num_staged], device=self._device)
        self._stream = None
        if history.is_cuda:
            self._stream = torch.cuda.Stream(self._device)
            pin(self, self._host, self._stream)
        # Each batch's end, its pages, and whether it loads any.
        self._under_way: deque[tuple[Any, set[int], bool]] = deque()

    def is_loading(self) -> bool:
        return any(loads and not end.query() for end, _, loads in self._under_way)

    def before_step(self, plan: Plan) -> None:
        if plan.host_copies:
            self._start(plan.host_copies)
        self.await_pages(plan)

    def await_pages(self, plan: Plan) -> None:
        """Later work on the device waits for any copy of a page that `plan` gives out."""
        while self._under_way and self._under_way[0][0].query():
            self._under_way.popleft()
        if self._under_way and len(plan.page_updates):
            used = plan.page_updates[:, 2].tolist()  # Every page that a slot has not had before.
            for end, pages, _ in self._under_way:
                if not pages.isdisjoint(used):
                    torch.cuda.current_stream().wait_event(end)

    def finish_before_later_work(self) -> None:
        """Another server's pages come in once the steps' stream is done, and may land anywhere."""
        if self._under_way:
            torch.cuda.current_stream().wait_event(self._under_way[-1][0])

    def _start(self, copies: list[HostCopy]) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            for is_load, group in groupby(copies, key=lambda copy: copy.is_load):
                alike = list(group)
                for first in range(0, len(alike), len(self._staged)):
                    batch = alike[first : first + len(self._staged)]
                    (self._load if is_load else self._save)(batch)
                    if self._stream is not None:
                        pages = {copy.page for copy in batch}
                        self._under_way.append((self._stream.record_event(), pages, is_load))

    def _save(self, batch: list[HostCopy]) -> None:
        pages, parts = self._stage(batch)
        for cache, part in zip(self._caches, parts, strict=True):
            part.copy_(cache.index_select(1, pages))
        for row, copy in enumerate(batch):
            self._host[copy.place].copy_(self._staged[row], non_blocking=True)

    def _load(self, batch: list[HostCopy]) -> None:
        batch = list({copy.page: copy for copy in batch}.values())  # A page's last load stands.
        pages, parts = self._stage(batch)
        for row, copy in enumerate(batch):
            self._staged[row].copy_(self._host[copy.place], non_blocking=True)
        for cache, part in zip(self._caches, parts, strict=True):
            cache.index_copy_(1, pages, part)

    def _stage(self, batch: list[HostCopy]) -> tuple[Tensor, list[Tensor]]:
        """The pages, and for each cache the staged [parts, pages, ...]."""
        pages = upload(np.array([copy.page for copy in batch], np.int64), self._device)
        parts = zip(self._caches, self._staged[: len(batch)].split(self._widths, 1), strict=True)
        return pages, [x.unflatten(1, (len(cache), -1)).transpose(0, 1) for cache, x in parts]


def pin(owner: object, memory: Tensor, stream: torch.cuda.Stream) -> None:
    """PyTorch's own pinned memory would round the size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise ConfigError(
            f"The driver cannot pin {describe_bytes(memory.nbytes)} of host memory. Lower "
            "kv_cache_host_memory_bytes."
        )

    def unpin() -> None:
        stream.synchronize()
        runtime.cudaHostUnregister(memory.data_ptr())

    weakref.finalize(owner, unpin).atexit = False
