"""Copies the states of recurrent layers, on the device and to and from host memory.

All copies are on the steps' own stream, so they need no other ordering.
"""

import numpy as np
import torch

from stoker.core.status import Capacity
from stoker.ops.operands import Attention, DeltaRule
from stoker.ops.staging import upload
from stoker.worker.host_pages import pin


class States:
    def __init__(self, layers: list[Attention], capacity: Capacity) -> None:
        pairs = [(each.states, each.recent) for each in layers if isinstance(each, DeltaRule)]
        self._tables = [x.flatten(1) for pair in pairs for x in pair if x is not None]
        self._first_on_host = capacity.num_states
        widths = [table[0].nbytes for table in self._tables]
        self._host = torch.empty(capacity.num_host_snapshots, sum(widths), dtype=torch.uint8)
        self._host_tables = self._host.split(widths, 1) if widths else ()
        if self._host.numel() and self._tables[0].is_cuda:
            pin(self, self._host, torch.cuda.current_stream())

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """All sources are read before any target is written."""
        if not self._tables:  # A pipeline's stage may have no such layer.
            return
        first, device = self._first_on_host, self._tables[0].device
        loads = [(source - first, target) for source, target in pairs if source >= first]
        saves = [(source, target - first) for source, target in pairs if target >= first]
        within = np.array([pair for pair in pairs if max(pair) < first], np.int64).reshape(-1, 2)
        sources, targets = upload(within.T.copy(), device)
        for table, host in zip(self._tables, self._host_tables, strict=True):
            loaded = [host[source].to(device, non_blocking=True, copy=True) for source, _ in loads]
            for source, target in saves:
                host[target].copy_(table[source].view(torch.uint8), non_blocking=True)
            table.index_copy_(0, targets, table.index_select(0, sources))
            for (_, target), row in zip(loads, loaded, strict=True):
                table[target].view(torch.uint8).copy_(row)
