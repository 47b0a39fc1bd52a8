"""A drafter's part in each step: from the verdict on one round of drafts to the next round.

The scheduler may plan a step before it has heard the one in flight. Its rows then start as if no
draft had been accepted, and its wishes lack the newest tokens. Both are made good here.
"""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from stoker.core.plan import LAST_SAMPLED, Plan
from stoker.worker.drafters.base import Drafter
from stoker.worker.drafters.chains import Chains
from stoker.worker.early import EarlySteps
from stoker.worker.runner import Runner, StagedStep
from stoker.worker.verification import Draft, Samples, with_drafts

Moves = list[tuple[int, int, int]]  # A slot, a place in its pages, and where that token belongs.


class Rounds:
    def __init__(self, runner: Runner, drafter: Drafter, move: Callable[[Moves], None]) -> None:
        self._runner, self.drafter, self._move = runner, drafter, move
        self._early = EarlySteps(runner)
        self._unsettled: tuple[Plan, Samples] | None = None  # The latest step, until it is heard.
        self._newest: dict[int, int] = {}  # By slot, where drafts have outrun `last_sampled`.
        # For each step with wishes that other ranks know of, and that has yet to be launched here.
        self._ahead: deque[tuple[dict[int, Draft], Chains | None]] = deque()

    def draft_ahead(self, plan: Plan, may_draft: bool) -> Plan:
        """`plan` with the drafts that `add_drafts` will give it, once earlier steps are launched.

        Every step of the wishes' own sequences has been settled. Waits for the device.
        """
        drafter, latest = self.drafter, self.drafter.chains
        drafter.chains = None
        drafts = drafter.draft(plan) if may_draft else {row: Draft.chain([]) for row in plan.wishes}
        self._read_drafts(whole := with_drafts(plan, drafts))
        self._ahead.append((drafts, drafter.chains))
        drafter.chains = latest  # The latest launched step has yet to be settled against them.
        return whole

    def add_drafts(self, plan: Plan) -> tuple[Plan, dict[int, Draft], StagedStep | None]:
        """The true plan, its drafts by row, and its step if that has been staged already."""
        if self._unsettled and (plan.wishes or self._unsettled[1].drafts):
            if not self._ahead and (plan.token_ids == LAST_SAMPLED).all():
                self._expect(plan)
            plan = self._caught_up(plan, self._unsettled[1])
        if plan.wishes and self._ahead:
            drafts, self.drafter.chains = self._ahead.popleft()
        else:
            drafts = self.drafter.draft(plan)
        self._put_newest_tokens(plan)
        plan = with_drafts(plan, drafts)
        return plan, drafts, self._early.take(plan)

    def forward(self, plan: Plan, step: StagedStep) -> None:
        if chains := self.drafter.chains:
            chains.place(plan, step.batch.token_ids)
        self._runner.forward(step)
        self._read_drafts(plan)

    def _read_drafts(self, plan: Plan) -> None:
        if self.drafter.chains:
            self.drafter.chains.read(plan)

    def follow(self, plan: Plan, step: StagedStep, samples: Samples) -> None:
        self._unsettled = plan, samples
        self.drafter.follow(plan, step, samples, self._runner.sampled[: len(samples.slots)])

    def settle(self, samples: Samples) -> None:
        """Waits for a step, unless a later one has had to already."""
        if self._unsettled is None or self._unsettled[1] is not samples:
            return
        (plan, _), self._unsettled = self._unsettled, None
        moves = []  # Of each accepted path's KV, to where a plain step would have put it.
        for row, (root, path) in zip(samples.drafted_rows, samples.paths.items(), strict=True):
            slot, start = int(plan.slots[row]), int(plan.starts[row])
            self._newest[slot] = samples.tokens_from(root)[-1]
            moves += [
                (slot, start + node, start + i) for i, node in enumerate(path, 1) if node != i
            ]
        if moves:
            self._move(moves)
        if samples.drafts:
            self.drafter.settle(samples)

    def _expect(self, plan: Plan) -> None:
        wishes = plan.wishes.items()
        if all(wish.size == wish.depth for _, wish in wishes):
            blanks = {row: Draft.chain([0] * wish.depth) for row, wish in wishes}
            self._early.expect([with_drafts(plan, blanks)])
            self.drafter.expect(plan)

    def _caught_up(self, plan: Plan, earlier: Samples) -> Plan:
        rows = dict(zip(plan.slots.tolist(), range(len(plan.slots)), strict=True))
        roots = zip(earlier.slots[earlier.roots].tolist(), earlier.roots.tolist(), strict=True)
        plan = replace(plan, starts=plan.starts.copy(), wishes=dict(plan.wishes))
        self.settle(earlier)
        for slot, root in roots:
            if (row := rows.get(slot)) is not None:
                gained = earlier.tokens_from(root)
                plan.starts[row] += len(gained) - 1
                if wish := plan.wishes.get(row):
                    plan.wishes[row] = wish._replace(tokens=wish.tokens + array("i", gained))
        return plan

    def _put_newest_tokens(self, plan: Plan) -> None:
        for slot, _ in plan.admitted:
            self._newest.pop(slot, None)
        if self._newest:
            first = 0
            for slot, length in zip(plan.slots.tolist(), plan.lengths.tolist(), strict=True):
                if slot in self._newest:
                    plan.token_ids[first] = self._newest.pop(slot)
                first += length
