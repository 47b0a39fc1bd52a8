"""Layers that were quantized with act-order, and are cut by columns.

Act-order scatters each group's inputs over all ranks. A rank keeps whole groups, and an all-to-all
brings it their inputs.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.ops.operands import Linear
from stoker.parallel.groups import Group


class Regrouping:
    """From the run of a layer's inputs that this rank computes, to those that its columns meet."""

    def __init__(self, group: Group, wanted: Tensor) -> None:
        """All ranks make theirs together. Each has as many inputs as it wants."""
        self._group, self.wanted, device = group, wanted.cpu(), wanted.device
        widths = group.all_gather(torch.tensor([len(wanted)], device=device)).flatten().tolist()
        gathered = group.all_gather(F.pad(wanted, (0, max(widths) - len(wanted)))).cpu()
        wishes = [row[:width].sort().values for row, width in zip(gathered, widths, strict=True)]
        if not torch.cat(wishes).sort().values.equal(torch.arange(sum(widths)).to(gathered)):
            raise ModelError("The ranks' act-orders do not fit together. Rebuild the engine.")
        edges = torch.tensor([0, *widths]).cumsum(0)
        runs = [each.tensor_split(torch.searchsorted(each, edges[1:-1])) for each in wishes]
        outgoing = [by_owner[group.rank] - int(edges[group.rank]) for by_owner in runs]
        self._sent, self._received = list(map(len, outgoing)), list(map(len, runs[group.rank]))
        self._leaving = torch.cat(outgoing).to(device)
        self._places = wanted.argsort().argsort()  # Inputs arrive in ascending order.

    def __call__(self, x: Any) -> Tensor:
        leaving = x.T.index_select(0, self._leaving).contiguous()
        arrived = self._group.all_to_all(leaving, self._sent, self._received)
        return arrived.T.index_select(1, self._places).contiguous()


def take_regroupings(group: Group, linears: Iterable[Linear]) -> dict[Linear, Regrouping]:
    """For those of some layers that have an act-order, which they then lose to it."""
    regroupings = {}
    for linear in linears:
        if linear.packed is None or (order := linear.packed.input_order) is None:
            continue
        if linear.num_experts:
            raise ModelError("Experts with act-order cannot be divided. Use --moe-tp-size 1.")
        linear.packed = replace(linear.packed, input_order=None)
        if type(group) is not Group:  # Alone, a rank is only timed.
            regroupings[linear] = Regrouping(group, order)
    return regroupings
