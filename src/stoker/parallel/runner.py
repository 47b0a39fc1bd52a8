"""A rank's runner. Stages pass hidden states on between their graphs."""

from typing import Any

import torch
from torch import Tensor

from stoker.core.status import Capacity
from stoker.ops.reference import ReferenceOps
from stoker.parallel.decoder import RankDecoder
from stoker.worker.runner import Runner, StagedStep


class RankRunner(Runner):
    model: RankDecoder

    def __init__(
        self, model: RankDecoder, ops: ReferenceOps, capacity: Capacity, **options: Any
    ) -> None:
        super().__init__(model, ops, capacity, **options)
        self._mesh = mesh = model.mesh
        shape = capacity.max_num_tokens, model.embedding.tokens.shape[1]
        if mesh.before is not None:
            model.inbox = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
        if mesh.after is not None:
            model.outbox = torch.zeros(shape, dtype=ops.dtype, device=ops.device)

    def forward(self, step: StagedStep) -> None:
        mesh, count = self._mesh, step.size.num_tokens
        if mesh.before is not None:
            mesh.before.broadcast(self.model.inbox[:count])
        self.run_trunk(step)
        if mesh.after is not None:
            mesh.after.post(self.model.outbox[:count])

    def run_trunk(self, step: StagedStep) -> None:
        super().forward(step)

    def warm_up(self, capture_graphs: bool) -> None:
        super().warm_up(capture_graphs and self._mesh.stage.is_capturable)


class FollowingRunner(RankRunner):
    """It helps to compute logits, and leaves them to the leader."""

    def sample(self, step: StagedStep, count: int) -> None:
        if self._mesh.after is None:
            super().sample(step, count)

    def tail(self, model: Any, step: StagedStep, num_rows: int) -> None:
        if self._mesh.after is None:
            super().tail(model, step, num_rows)

    def draw(self, step: StagedStep, rows: slice) -> Tensor:
        return self.sampled[rows]

    def each_size(self, model: Any, visit: Any) -> None:
        has_tail = self._mesh.after is None

        def visit_own(key: Any, work: Any) -> None:
            is_empty = work.func == self.draw or (not has_tail and work.func != self.trunk)
            if not is_empty:  # No graph may be.
                visit(key, work)

        super().each_size(model, visit_own)
