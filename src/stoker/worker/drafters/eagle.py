"""EAGLE: one layer that pairs each of the target's hidden states with the token that follows it.

Its KV is in the target's pages. After a prefix hit, the last shared position was paired with
another request's token, which can only make a draft worse.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.core.speculative import SpeculativeConfig
from stoker.models.eagle import EagleModel
from stoker.ops.operands import Batch
from stoker.worker.drafters.trees import Growth, TreeDrafter
from stoker.worker.runner import Runner
from stoker.worker.verification import Samples


class Eagle(TreeDrafter):
    def __init__(self, config: SpeculativeConfig, model: EagleModel) -> None:
        super().__init__(config, config.max_draft_len or 4, model.embedding.tokens.shape[1])
        self._model = model
        self.attention_layers = [model.blocks[0].attention]
        self.linears = [model.projection]
        self.weight_bytes, self.bytes_per_depth = model.own_bytes, model.read_bytes

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        super().attach(target, capture_graphs)
        model, (_, width), tokens = self._model, self._roots.shape, target.capacity.max_num_tokens
        self._features = self.zeros(tokens, len(model.sources) * model.source_width)
        parts = self._features.split(model.source_width, 1)
        for source, part in zip(model.sources, parts, strict=True):
            target.model.taps.setdefault(source, []).append(part)
        model.states = self.zeros(tokens, width)
        tables = replace(self._tables, history=torch.zeros_like(self._tables.history))
        self._runner = Runner(
            model, target.ops, target.capacity, tables=tables, logits=target.logits
        )
        if target.ops.is_capturable:
            self._runner.warm_up(capture_graphs)

    def follow(self, plan: Plan, batch: Batch, samples: Samples, sampled: Tensor) -> None:
        count = len(plan.token_ids)
        step = self._runner.stage(replace(plan, token_ids=self._following_tokens(plan)))
        if len(sampled):
            step.batch.token_ids[self.upload(plan.sampled())] = sampled
        self._model.states[:count] = self._model.first_states(self._features[:count], self.ops)
        self._runner.forward(step)
        if len(sampled):
            self.remember(samples, self._finish(len(sampled)))

    def expand(self, growths: list[Growth], depth: int, logits: Tensor) -> None:
        roots = self.root_states(growths)
        self._model.logits_for(
            self._run_level(growths, roots) if depth else roots, self.ops, logits
        )

    def _following_tokens(self, plan: Plan) -> np.ndarray:
        """Where a position is sampled, the device fills its token in."""
        following = np.maximum(np.roll(plan.token_ids, -1), 0)
        ends = np.cumsum(plan.lengths) - 1
        for row in np.flatnonzero(~plan.samples):
            request = self.requests[int(plan.slots[row])]
            place = int(plan.starts[row] + plan.lengths[row]) - len(request.prompt_ids)
            following[ends[row]] = (request.output_ids if place >= 0 else request.prompt_ids)[place]
        return following

    def _run_level(self, growths: list[Growth], roots: Tensor) -> Tensor:
        """The frontier's states. A tree runs whole each time, so that its mask lies in one row."""
        rows, trees, nodes, inputs = [], {}, [], []
        wanted: list[int] = []
        for row, growth in enumerate(growths):
            expanded, root = growth.expanded, roots[len(wanted)]
            is_chain = len(expanded) == len(expanded[-1].ranks)
            again = expanded[-1:] if is_chain else expanded
            start = len(growth.wish.tokens) - 1 + len(expanded) - len(again)
            rows.append((growth.wish.slot, start, len(again)))
            trees[row] = [again.index(x.parent) if x.parent in again else -1 for x in again]
            inputs += [x.parent.state if x.parent and x.parent.parent else root for x in again]
            nodes += again
            wanted += range(len(nodes) - len(growth.frontier), len(nodes))
        slots, starts, lengths = np.array(rows, np.int32).T.copy()
        token_ids = np.array([node.token for node in nodes], np.int32)
        plan = Plan(slots, starts, lengths, lengths > 0, token_ids, trees=trees)
        self._model.states[: len(nodes)] = torch.stack(inputs)  # type: ignore[arg-type]
        self._runner.forward(self._runner.stage(plan))
        states = self._finish(len(nodes))[self.upload(wanted)]
        for index, state in zip(wanted, states, strict=True):
            nodes[index].state = state
        return states

    def _finish(self, count: int) -> Tensor:
        return self._model.next_states(*self._runner.kept(slice(0, count)), self.ops)
