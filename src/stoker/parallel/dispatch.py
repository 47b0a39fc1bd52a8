"""Takes each token to the ranks that hold its experts, and their results back, by all-to-all.

A token is routed once, on its own rank, and its choices travel with it.
"""

import torch
from torch import Tensor

from stoker.core.layout import Place
from stoker.ops.operands import Linear, Router
from stoker.ops.reference import ReferenceOps
from stoker.parallel.mesh import Mesh
from stoker.parallel.splitting import expert_part


class Dispatcher:
    def __init__(self, mesh: Mesh, ops: ReferenceOps, num_experts: int) -> None:
        self._group, self._ops, layout = mesh.stage, ops, mesh.place.layout
        parts = [expert_part(num_experts, Place(layout, rank)) for rank in range(layout.tp_size)]
        self._held = parts[mesh.place.tp_rank]
        bounds = torch.tensor([(part.start, part.stop) for part in parts], device=ops.device)
        self._firsts, self._ends = bounds.T[:, :, None, None]
        # Whether only rows that hold a token travel. The host must then wait to count them, so a
        # graph sends every row instead, blank where it is not wanted.
        self.is_compact = False

    def __call__(
        self, x: Tensor, is_real: Tensor, router: Router, mlp_in: Linear, mlp_out: Linear
    ) -> Tensor:
        """As `ops.experts`. Padding, where `is_real` is false, goes nowhere."""
        group, layers = self._group, (router._replace(held=self._held), mlp_in, mlp_out)
        packets, goes = self._pack(x, router)
        goes &= is_real
        if not self.is_compact:
            arrived = group.all_to_all(packets * goes[:, :, None]).flatten(0, 1)
            return group.all_to_all(self._serve(arrived, *layers).view(-1, *x.shape)).sum(0)

        counts = goes.sum(1)
        sent, received = torch.stack([counts, group.all_to_all(counts)]).tolist()
        tokens = goes.nonzero()[:, 1]
        arrived = group.all_to_all(packets[tokens], sent, received)
        results = group.all_to_all(self._serve(arrived, *layers), received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        # Rank by rank, so that a GPU adds in a fixed order.
        for rows, terms in zip(tokens.split(sent), results.split(sent), strict=True):
            total.index_add_(0, rows, terms.float())
        return total.to(x.dtype)

    def _pack(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Each token with its choices, in bytes, and whether it goes to a rank: [ranks, tokens]."""
        if len(x):
            shares, chosen = self._ops.choose_experts(x, router)
        else:
            shares = chosen = x.new_empty(0, router.top_k)
        # Experts count from one, so that a row of zeros chooses none.
        fields = x, shares.float(), chosen.int() + 1
        packets = torch.cat([_as_type(field, torch.uint8) for field in fields], 1)
        return packets, ((chosen >= self._firsts) & (chosen < self._ends)).any(2)

    def _serve(self, packets: Tensor, router: Router, mlp_in: Linear, mlp_out: Linear) -> Tensor:
        """The sum over this rank's experts, for each packet."""
        width = 4 * router.top_k
        x, shares, chosen = packets.split([packets.shape[1] - 2 * width, width, width], 1)
        x = _as_type(x, self._ops.dtype)
        if not len(x):
            return x
        choices = _as_type(shares, torch.float32), _as_type(chosen, torch.int32) - 1
        y = self._ops.apply_experts(x, *choices, router, mlp_in, mlp_out)
        return y.sum(0) if y.ndim == 3 else y


def _as_type(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. It copies, since a view of few rows may have any strides and alignment."""
    return rows.clone(memory_format=torch.contiguous_format).view(dtype)
