"""Stages steps before their tokens and their exact positions are known.

A step of drafts depends on the one before it, so the device idles while the host makes it ready.
Most of that work depends only on its shape, and is done here while the device is still busy.
"""

from collections import deque

import numpy as np

from stoker.core.plan import Plan
from stoker.worker.runner import Runner, StagedStep


def _shape_of(plan: Plan) -> object:
    return plan.slots.tolist(), plan.lengths.tolist(), plan.trees


class _EarlyStep:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        with runner.staging.holding() as packets:
            self._step = step = runner.stage(plan)
        (self._packet,), batch = packets, step.batch
        host, count = self._packet.host_view, len(plan.token_ids)
        slots, num_samples = host(batch.slots)[:count], len(plan.sampled())
        self._token_ids = host(batch.token_ids)[:count]
        cells = [  # Those that hold positions, each with its slot. That of padding is -1.
            (host(batch.positions)[:count], slots),
            (host(step.sample_positions)[:num_samples], host(step.sample_slots)[:num_samples]),
        ]
        if batch.tree is not None:
            cells.append((host(batch.tree.positions)[:count], slots))
        for lists in (batch.attention_work, *batch.other_work.values()):
            cells += [each for work in lists if work for each in work.positions(host)]
        self._ints = self._packet.ints
        owners = np.concatenate([slots for _, slots in cells])
        self._places = np.concatenate([self._packet.places_of(x) for x, _ in cells])[owners >= 0]
        rows = np.zeros(runner.capacity.max_batch_size, np.intp)
        rows[plan.slots] = np.arange(len(plan.slots))
        self._rows = rows[owners[owners >= 0]]
        self._offsets = self._ints[self._places] - plan.starts[self._rows]
        self._shape = _shape_of(plan)

    def fits(self, plan: Plan) -> bool:
        return _shape_of(plan) == self._shape

    def send(self, plan: Plan) -> StagedStep:
        """`plan` fits, and none of its rows starts earlier."""
        self._token_ids[:] = plan.token_ids
        self._ints[self._places] = self._offsets + plan.starts[self._rows]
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
