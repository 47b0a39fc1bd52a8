"""Data-parallel attention: each rank runs its own sequences, and only experts are divided.

At each layer of experts, tokens go to the ranks that hold theirs and come back. So all ranks of a
stage must take each step together, even one that has no sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from stoker.core.plan import Ints, Plan
from stoker.layers.decoder import Decoder
from stoker.ops.operands import Activations, Batch, Linear, Router
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.parallel.decoder import RankDecoder, RankOps
from stoker.parallel.dispatch import Dispatcher
from stoker.parallel.runner import FollowingRunner, RankRunner
from stoker.worker.runner import StagedStep, empty_plan

# A rank's tokens. Above this, a graph's blank rows should cost more time than the graph saves.
_LARGEST_GRAPH = 1024


@dataclass(eq=False, kw_only=True)
class LaneDecoder(RankDecoder):
    """Its last block ends in the trunk, so that sampling involves no other rank."""

    dispatcher: Dispatcher

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        ops = cast(ReferenceOps, LaneOps(batch.ops, self, batch.slots >= 0))
        taps = {source: x for source, x in self.taps.items() if source is not self.norm}
        mixed, residual = Decoder.attend(replace(self, taps=taps), replace(batch, ops=ops))
        x, residual = ops.add_norm(*self.blocks[-1].finish(mixed, residual, ops), self.norm)
        self._tap(self.norm, x)
        if self.mesh.after is not None:
            self.send_on(residual)
        return mixed, residual

    def predict(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps, logits: Tensor
    ) -> None:
        if self.mesh.after is None:
            self.apply_head(ops.add_norm(None, residual, self.norm)[0], ops, logits)


class LaneOps(RankOps):
    def __init__(self, ops: ReferenceOps, model: LaneDecoder, is_real: Tensor) -> None:
        super().__init__(ops, model)
        self._dispatch, self._is_real = model.dispatcher, is_real

    def experts(self, x: Tensor, router: Router, mlp_in: Linear, mlp_out: Linear) -> Tensor:
        return self._dispatch(x, self._is_real, router, mlp_in, mlp_out)


class LaneRunner(RankRunner):
    model: LaneDecoder

    def stage(
        self, plan: Plan, size: StepSize | None = None, scored: Sequence[Ints] = ()
    ) -> StagedStep:
        common = self._agree(len(plan.token_ids), len(plan.slots))
        return super().stage(plan, None if self.model.dispatcher.is_compact else common, scored)

    @torch.inference_mode()
    def stand_by(self) -> None:
        """In place of a step: serves the other ranks' tokens, if they have any."""
        model, common = self.model, self._agree(0, 0)
        if common is None:
            return
        if not model.dispatcher.is_compact:
            return self.forward(super().stage(empty_plan(), common))
        nothing = model.embedding.tokens.new_zeros(0, model.embedding.tokens.shape[1])
        is_real = nothing.new_zeros(0, dtype=torch.bool)
        for block in model.blocks:
            if block.router is not None:
                model.dispatcher(nothing, is_real, block.router, block.mlp_in, block.mlp_out)

    def run_trunk(self, step: StagedStep) -> None:
        if self.model.dispatcher.is_compact:
            self.trunk(self.model, step)
        else:
            super().run_trunk(step)

    def each_size(self, model: Any, visit: Any) -> None:
        is_rehearsal = model is not self.model

        def visit_small(key: Any, work: Any) -> None:
            if is_rehearsal or work.func != self.trunk or key[0].num_tokens <= _LARGEST_GRAPH:
                visit(key, work)

        super().each_size(model, visit_small)

    def _agree(self, num_tokens: int, num_rows: int) -> StepSize | None:
        """Settles how tokens travel. Returns a size that holds any rank's step, if one has any."""
        own = torch.tensor([num_tokens, num_rows, num_tokens > num_rows])
        num_tokens, num_rows, has_prompts = self._mesh.peers.all_gather(own).amax(0).tolist()
        if not num_tokens:
            return None
        size = self._padded_size(num_tokens, num_rows, bool(has_prompts))
        self.model.dispatcher.is_compact = self._graphs is None or size.num_tokens > _LARGEST_GRAPH
        return size


class EarlyLaneRunner(LaneRunner, FollowingRunner):
    """In any stage but the last."""
