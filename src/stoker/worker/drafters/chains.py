"""Chains that a model draws level by level, with each token feeding the next on the device.

The host waits for none of them. It stages the target's step with blanks, which the device fills in,
and reads the tokens once that step is queued.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import LAST_SAMPLED, Plan, Wish
from stoker.ops.staging import Download, upload
from stoker.worker.early import EarlySteps
from stoker.worker.verification import Draft


def deepest_first(wishes: list[Wish]) -> list[Wish]:
    """Then a sequence keeps its row from one level to the next."""
    return sorted(wishes, key=lambda wish: -wish.depth)


def newest_rows(wishes: list[Wish], lag: int = 0) -> Plan:
    """A row for each sequence's newest token, `lag` places before its own."""
    rows = [(wish.slot, len(wish.tokens) - 1 - lag, 1, wish.tokens[-1]) for wish in wishes]
    slots, starts, lengths, token_ids = np.array(rows, np.int32).T.copy()
    return Plan(slots, starts, lengths, lengths > 0, token_ids)


def later_levels(first: Plan, wishes: list[Wish]) -> Iterator[Plan]:
    ends = first.starts + first.lengths
    for depth in range(1, wishes[0].depth):
        ones = np.ones(sum(wish.depth > depth for wish in wishes), np.int32)
        starts = ends[: len(ones)] + (depth - 1)
        yield Plan(first.slots[: len(ones)], starts, ones, ones > 0, ones * LAST_SAMPLED)


class Chains:
    def __init__(self, steps: EarlySteps, wishes: list[Wish], first: Plan) -> None:
        """`wishes` are deepest first, and each has a row in `first` up to its newest token."""
        self._owners: list[tuple[int, int]] = []  # Each token's slot, and its place in its draft.
        runner, levels = steps.runner, []
        for depth, plan in enumerate(chain([first], later_levels(first, wishes))):
            step, count = steps.take(plan) or runner.stage(plan), len(plan.slots)
            runner.forward(step)
            runner.sample(step, count)
            levels.append(runner.sampled[:count].clone())
            self._owners += [(wish.slot, depth) for wish in wishes[:count]]
        self.drafts = {wish.slot: Draft.chain([0] * wish.depth) for wish in wishes}
        self._tokens = torch.cat(levels)
        self._download = Download(self._tokens)

    def place(self, plan: Plan, token_ids: Tensor) -> None:
        """Into the device's copy of the tokens of `plan`, which has the drafts."""
        token_ids.index_copy_(0, upload(self._places(plan), token_ids.device), self._tokens)

    def read(self, plan: Plan) -> None:
        """Into the drafts and `plan`. Waits for the device."""
        plan.token_ids[self._places(plan)] = tokens = self._download.wait()
        for (slot, depth), token in zip(self._owners, tokens.tolist(), strict=True):
            self.drafts[slot].token_ids[depth] = token

    def _places(self, plan: Plan) -> np.ndarray:
        roots = np.cumsum(plan.lengths) - plan.lengths
        firsts = {wish.slot: roots[row] + 1 for row, wish in plan.wishes.items()}
        return np.array([firsts[slot] + depth for slot, depth in self._owners], np.int64)
