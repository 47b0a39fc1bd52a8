"""Data-parallel attention: each rank runs its own sequences, and only experts are divided.

At each layer of experts, every rank's tokens go to all ranks, which apply the experts that they
hold, and an all-to-all takes the results home. Sizes do not depend on the routing, so a graph can
hold both. All ranks must take each step together, even one that has no sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.plan import Ints, Plan
from stoker.layers.decoder import Decoder
from stoker.ops.operands import Activations, Batch, Linear, Router
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.parallel.decoder import RankDecoder, RankOps
from stoker.parallel.runner import RankRunner
from stoker.worker.runner import StagedStep, empty_plan


@dataclass(eq=False, kw_only=True)
class LaneDecoder(RankDecoder):
    """Its last block ends in the trunk, so that sampling involves no other rank."""

    num_rows: int = 0  # The most tokens that any rank has in this step, if steps are not padded.

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        ops = cast(ReferenceOps, LaneOps(batch.ops, self))
        taps = {source: x for source, x in self.taps.items() if source is not self.norm}
        mixed, residual = Decoder.attend(replace(self, taps=taps), replace(batch, ops=ops))
        x, residual = ops.add_norm(*self.blocks[-1].finish(mixed, residual, ops), self.norm)
        self._tap(self.norm, x)
        return mixed, residual

    def predict(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps, logits: Tensor
    ) -> None:
        self.apply_head(ops.add_norm(None, residual, self.norm)[0], ops, logits)


class LaneOps(RankOps):
    _model: LaneDecoder

    def experts(self, x: Tensor, router: Router, mlp_in: Linear, mlp_out: Linear) -> Tensor:
        count, rows = len(x), max(len(x), self._model.num_rows)
        padded = x if rows == count else F.pad(x, (0, 0, 0, rows - count))
        y = self._ops.experts(self._group.all_gather(padded).flatten(0, 1), router, mlp_in, mlp_out)
        terms = (y.sum(0) if y.ndim == 3 else y).unflatten(0, (self._group.size, rows))
        return self._group.all_to_all(terms)[:, :count].sum(0)


class LaneRunner(RankRunner):
    model: LaneDecoder

    def stage(
        self, plan: Plan, size: StepSize | None = None, scored: Sequence[Ints] = ()
    ) -> StagedStep:
        return super().stage(plan, self._agree(len(plan.token_ids), len(plan.slots)), scored)

    @torch.inference_mode()
    def stand_by(self) -> None:
        """In place of a step: serves the other ranks' tokens, if they have any."""
        model, size = self.model, self._agree(0, 0)
        if size is not None:
            return self.forward(super().stage(empty_plan(), size))
        ops = LaneOps(self.ops, model)
        nothing = model.embedding.tokens.new_zeros(0, model.embedding.tokens.shape[1])
        for block in model.blocks if model.num_rows else ():
            if block.router is not None:
                ops.experts(nothing, block.router, block.mlp_in, block.mlp_out)

    def _agree(self, num_tokens: int, num_rows: int) -> StepSize | None:
        """With graphs, the size that all ranks pad this step to."""
        own = torch.tensor([num_tokens, num_rows, num_tokens - num_rows])
        num_tokens, num_rows, spare = self._mesh.everyone.all_gather(own).amax(0).tolist()
        if self._graphs is None or not num_tokens:
            self.model.num_rows = num_tokens
            return None
        # A plan of this size, with a longer row if any rank has one.
        tokens = torch.zeros(max(num_tokens, num_rows + bool(spare)), dtype=torch.int32).numpy()
        return self._size_of(replace(empty_plan(), slots=tokens[:num_rows], token_ids=tokens))
