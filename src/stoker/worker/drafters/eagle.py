"""EAGLE: one layer that pairs each of the target's hidden states with the token that follows it.

Its KV is in the target's pages. After a prefix hit, the last shared position was paired with
another request's token, which can only make a draft worse.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan, Wish
from stoker.core.speculative import SpeculativeConfig
from stoker.models.eagle import EagleModel
from stoker.ops.operands import SlotTables
from stoker.worker.drafters.base import DEFAULT_DEPTH
from stoker.worker.drafters.chains import Chains, deepest_first, later_levels, newest_rows
from stoker.worker.drafters.trees import Growth, TreeDrafter
from stoker.worker.early import EarlySteps
from stoker.worker.runner import Runner, StagedStep
from stoker.worker.verification import Draft, Samples


class _EagleRunner(Runner):
    target_tables: SlotTables  # Penalties count the target's tokens, which lie one place later.

    def draw(self, step: StagedStep, rows: slice) -> Tensor:
        slots, positions = step.sample_slots[rows], step.sample_positions[rows] + 1
        self.ops.sample(self.logits[rows], slots, positions, self.target_tables, self.sampled[rows])
        return self.sampled[rows]


class Eagle(TreeDrafter):
    layers_per_depth = 1

    def __init__(self, config: SpeculativeConfig, model: EagleModel) -> None:
        depth = config.max_draft_len or DEFAULT_DEPTH
        super().__init__(config, depth, model.embedding.tokens.shape[1])
        self._model = model
        self.attention_layers = [model.blocks[0].attention]
        self.linears = [model.projection]
        self.weight_bytes, self.bytes_per_depth = model.own_bytes, model.read_bytes

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        super().attach(target, capture_graphs)
        model, tokens = self._model, target.capacity.max_num_tokens
        self._features = self.zeros(tokens, len(model.sources) * model.source_width)
        parts = self._features.split(model.source_width, 1)
        for source, part in zip(model.sources, parts, strict=True):
            target.model.taps.setdefault(source, []).append(part)
        model.states = self.zeros(max(tokens, target.capacity.max_samples), self._state_width)
        tables = replace(self._tables, history=torch.zeros_like(self._tables.history))
        self._runner = _EagleRunner(
            model, target.ops, target.capacity, tables=tables, logits=target.logits
        )
        self._runner.target_tables = self._tables
        self._steps = EarlySteps(self._runner)
        if target.ops.is_capturable:
            self._runner.warm_up(capture_graphs)

    def follow(self, plan: Plan, step: StagedStep, samples: Samples, sampled: Tensor) -> None:
        """Only as far as its KV. A draft begins by taking the newest position again."""
        self._steps.forget()
        count, states = len(plan.token_ids), self._model.states
        own = self._runner.stage(replace(plan, token_ids=self._following_tokens(plan)))
        states[:count] = self._model.first_states(self._features[:count], self.ops)
        if len(sampled):
            own.batch.token_ids[step.kept_indexes[: len(sampled)]] = sampled
            self.remember(samples, step, states)
        self._runner.forward(own)

    def expect(self, plan: Plan) -> None:
        if wishes := deepest_first(list(plan.wishes.values())):
            first = newest_rows(wishes, lag=1)
            self._steps.expect([first, *later_levels(first, wishes)])

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        if self._width > 1 and any(wish.size > wish.depth or self._paths for wish in wishes):
            return super().propose(wishes)
        ordered = deepest_first(wishes)
        self.chains = Chains(self._steps, ordered, self._first_level(ordered))
        return [self.chains.drafts[wish.slot] for wish in wishes]

    def expand(self, growths: list[Growth], depth: int, logits: Tensor) -> None:
        if depth:
            states = self._run_level(growths)
        else:
            self._runner.forward(self._runner.stage(self._first_level([g.wish for g in growths])))
            states = self._finish(len(growths))
        nodes = [node for growth in growths for node in growth.frontier]
        for node, state in zip(nodes, states, strict=True):
            node.state = state
        self._model.logits_for(states, self.ops, logits)

    def _first_level(self, wishes: list[Wish]) -> Plan:
        self.root_states([wish.slot for wish in wishes], self._model.states[: len(wishes)])
        return newest_rows(wishes, lag=1)

    def _following_tokens(self, plan: Plan) -> np.ndarray:
        """Where a position is sampled, the device fills its token in."""
        following = np.maximum(np.roll(plan.token_ids, -1), 0)
        ends = np.cumsum(plan.lengths) - 1
        for row in np.flatnonzero(~plan.samples):
            request = self.requests[int(plan.slots[row])]
            place = int(plan.starts[row] + plan.lengths[row]) - len(request.prompt_ids)
            following[ends[row]] = (request.output_ids if place >= 0 else request.prompt_ids)[place]
        return following

    def _run_level(self, growths: list[Growth]) -> Tensor:
        """The frontier's states. A tree runs whole each time, so that its mask lies in one row."""
        rows, trees, nodes, inputs = [], {}, [], []
        wanted: list[int] = []
        for row, growth in enumerate(growths):
            expanded = growth.expanded
            is_chain = len(expanded) == len(expanded[-1].ranks)
            again = expanded[-1:] if is_chain else expanded
            start = len(growth.wish.tokens) - 1 + len(expanded) - len(again)
            rows.append((growth.wish.slot, start, len(again)))
            trees[row] = [again.index(x.parent) if x.parent in again else -1 for x in again]
            inputs += [x.parent.state for x in again if x.parent]
            nodes += again
            wanted += range(len(nodes) - len(growth.frontier), len(nodes))
        slots, starts, lengths = np.array(rows, np.int32).T.copy()
        token_ids = np.array([node.token for node in nodes], np.int32)
        plan = Plan(slots, starts, lengths, lengths > 0, token_ids, trees=trees)
        self._model.states[: len(nodes)] = torch.stack(inputs)  # type: ignore[arg-type]
        self._runner.forward(self._runner.stage(plan))
        return self._finish(len(nodes))[self.upload(wanted)]

    def _finish(self, count: int) -> Tensor:
        return self._model.next_states(*self._runner.kept(slice(0, count)), self.ops)
