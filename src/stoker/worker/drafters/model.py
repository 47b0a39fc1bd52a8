"""A smaller model drafts. It takes each token that the target does, and shares its pages.

It samples with the target's settings and noise, so the two agree more often than chance would have.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import LAST_SAMPLED, Plan, Wish
from stoker.layers.decoder import Decoder
from stoker.ops.operands import Batch
from stoker.ops.staging import Download
from stoker.worker.drafters.base import Drafter
from stoker.worker.runner import Runner
from stoker.worker.verification import Draft, Samples


class ModelDrafter(Drafter):
    def __init__(self, model: Decoder, max_depth: int) -> None:
        super().__init__()
        self._model = model
        self.max_depth = self.max_size = max_depth
        self.weight_bytes = self.bytes_per_depth = model.size_bytes
        self.attention_layers = [block.attention for block in model.blocks]

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        tables = replace(target.tables, last_sampled=torch.zeros_like(target.tables.last_sampled))
        self._runner = Runner(
            self._model, target.ops, target.capacity, tables=tables, logits=target.logits
        )
        if target.ops.is_capturable:
            self._runner.warm_up(capture_graphs)

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        runner, levels = self._runner, []
        for depth in range(max(wish.depth for wish in wishes)):
            going = [wish for wish in wishes if wish.depth > depth]
            rows = [(w.slot, len(w.tokens) - 1 + depth, 1, w.tokens[-1]) for w in going]
            slots, starts, lengths, newest = np.array(rows, np.int32).T.copy()
            token_ids = np.full_like(newest, LAST_SAMPLED) if depth else newest
            step = runner.stage(Plan(slots, starts, lengths, lengths > 0, token_ids))
            runner.forward(step)
            runner.sample(step, len(going))
            levels.append(Download(runner.sampled[: len(going)]))
        drawn = [iter(level.wait().tolist()) for level in levels]
        return [Draft.chain([next(level) for level in drawn[: wish.depth]]) for wish in wishes]

    def follow(self, plan: Plan, batch: Batch, samples: Samples, sampled: Tensor) -> None:
        step = self._runner.stage(replace(plan, samples=plan.lengths < 0, trees={}))
        count = len(plan.token_ids)
        step.batch.token_ids[:count] = batch.token_ids[:count]
        self._runner.forward(step)
