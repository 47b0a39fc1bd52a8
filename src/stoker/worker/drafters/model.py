"""A smaller model drafts, and keeps its KV in the target's pages.

It takes a sequence's tokens only once it is asked for a draft, so it costs nothing while it rests.
It samples with the target's settings and noise, so the two agree more often than chance would have.
"""

from dataclasses import replace

import numpy as np
import torch

from stoker.core.plan import Plan, Wish
from stoker.layers.decoder import Decoder
from stoker.worker.drafters.base import Drafter
from stoker.worker.drafters.chains import Chains, deepest_first, newest_rows
from stoker.worker.early import EarlySteps
from stoker.worker.runner import Runner
from stoker.worker.verification import Draft, Samples


class ModelDrafter(Drafter):
    catches_up = True

    def __init__(self, model: Decoder, max_depth: int) -> None:
        super().__init__()
        self._model = model
        self.max_depth = self.max_size = max_depth
        self.weight_bytes = self.bytes_per_depth = model.size_bytes
        self.layers_per_depth = len(model.blocks)
        self.attention_layers = [block.attention for block in model.blocks]
        self._num_taken: dict[int, int] = {}  # By slot: the positions that have its KV.

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        tables = replace(target.tables, last_sampled=torch.zeros_like(target.tables.last_sampled))
        self._runner = Runner(
            self._model, target.ops, target.capacity, tables=tables, logits=target.logits
        )
        self._page_size = target.capacity.page_size
        self._pages = np.zeros(tables.pages.shape, np.int32)
        self._is_filled = np.zeros(target.capacity.num_pages, np.bool_)  # With its KV too.
        if target.ops.is_capturable:
            self._runner.warm_up(capture_graphs)

    def take_changes(self, plan: Plan) -> None:
        super().take_changes(plan)
        for slot, _ in plan.admitted:
            self._num_taken.pop(slot, None)
        if len(plan.page_updates):
            slots, indexes, pages = plan.page_updates.T
            self._pages[slots, indexes] = pages
            starts = np.zeros(len(self._pages), np.int32)
            starts[plan.slots] = plan.starts
            self._is_filled[pages[indexes >= starts[slots] // self._page_size]] = False

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        ordered = deepest_first(wishes)
        self.chains = Chains(EarlySteps(self._runner), ordered, self._catch_up(ordered))
        return [self.chains.drafts[wish.slot] for wish in wishes]

    def settle(self, samples: Samples) -> None:
        """It has taken all of its own draft but the last token."""
        for root, draft in samples.drafts.items():
            slot = int(samples.slots[root])
            if self.chains and slot in self.chains.drafts:
                self._num_taken[slot] += min(len(samples.paths[root]), len(draft.token_ids) - 1)

    def _catch_up(self, wishes: list[Wish]) -> Plan:
        """Runs long gaps by themselves, and returns a step that takes what is left."""
        plan, room = newest_rows(wishes), self._runner.capacity.max_num_tokens
        token_ids: list[int] = []
        for row, (slot, tokens, _, _) in enumerate(wishes):
            start = self._first_missing(slot, len(tokens) - 1)
            while (len(tokens) - start) * len(wishes) > room:
                chunk = np.array(tokens[start : min(start + room, len(tokens) - 1)], np.int32)
                slots, starts, lengths = np.array([[slot], [start], [len(chunk)]], np.int32)
                step = self._runner.stage(Plan(slots, starts, lengths, lengths < 0, chunk))
                self._runner.forward(step)
                start += len(chunk)
            plan.starts[row], plan.lengths[row] = start, len(tokens) - start
            token_ids += tokens[start:]
            self._num_taken[slot] = len(tokens)
            self._is_filled[self._pages[slot, : len(tokens) // self._page_size]] = True
        return replace(plan, token_ids=np.array(token_ids, np.int32))

    def _first_missing(self, slot: int, newest: int) -> int:
        if slot in self._num_taken:
            return min(self._num_taken[slot], newest)
        is_filled = self._is_filled[self._pages[slot, : newest // self._page_size]]
        return int(np.append(is_filled, False).argmin()) * self._page_size
