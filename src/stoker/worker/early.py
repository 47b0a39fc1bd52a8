"""Stages steps before their tokens and their exact positions are known.

A step of drafts depends on the one before it, so the device idles while the host makes it ready.
Most of that work depends only on its shape, and is done here while the device is still busy.
"""

from collections import deque

import numpy as np

from stoker.core.plan import Plan
from stoker.worker.runner import Runner, StagedStep


class _EarlyStep:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        with runner.staging.holding() as packets:
            self._step = step = runner.stage(plan)
        self._plan, (self._packet,), batch = plan, packets, step.batch
        host, count = self._packet.host_view, len(plan.token_ids)
        slots, num_samples = host(batch.slots)[:count], len(plan.sampled())
        self._token_ids = host(batch.token_ids)[:count]
        # Cells that hold positions, each with its slot. That of padding is -1.
        self._cells = [
            (host(batch.positions)[:count], slots),
            (host(step.sample_positions)[:num_samples], host(step.sample_slots)[:num_samples]),
        ]
        if batch.tree is not None:
            self._cells.append((host(batch.tree.positions)[:count], slots))
        for lists in (batch.attention_work, *batch.other_work.values()):
            self._cells += [cells for work in lists if work for cells in work.positions(host)]
        self._shifts = np.zeros(runner.capacity.max_batch_size + 1, np.int32)

    def fits(self, plan: Plan) -> bool:
        ours, theirs = (
            (each.slots.tolist(), each.lengths.tolist(), each.trees) for each in (self._plan, plan)
        )
        return ours == theirs

    def send(self, plan: Plan) -> StagedStep:
        """`plan` fits, and none of its rows starts earlier."""
        self._token_ids[:] = plan.token_ids
        self._shifts[plan.slots] = plan.starts - self._plan.starts
        for positions, slots in self._cells:
            positions += self._shifts[slots]
        self._packet.send()
        return self._step


class EarlySteps:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._steps: deque[_EarlyStep] = deque()

    def expect(self, plans: list[Plan]) -> None:
        """The next steps will probably be like these, in which every row samples."""
        if self.runner.can_stage_early:
            self._steps = deque(_EarlyStep(self.runner, plan) for plan in plans)

    def take(self, plan: Plan) -> StagedStep | None:
        if self._steps and self._steps[0].fits(plan):
            return self._steps.popleft().send(plan)
        self.forget()
        return None

    def forget(self) -> None:
        self._steps.clear()
