"""The worker that a loop sees when other ranks hold parts of the same sequences.

It tells them of each step before it runs its own share. In a pipeline it is in the last stage, and
may put that share off until the step is collected, so that the first stage has the next one sooner.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stoker.core.plan import LAST_SAMPLED, Plan, StepOutput
from stoker.engine.ranks.messages import encode_work, plan_fields
from stoker.worker.worker import Worker


class Driver:
    def __init__(self, worker: Worker, send: Callable[[bytes], None] | None) -> None:
        """`send` reaches the other ranks, if there are any."""
        self.info, self.adapters, self.trace = worker.info, worker.adapters, worker.trace
        self.worker, self._send, self.is_loading_pages = worker, send, worker.is_loading_pages
        if send is not None:
            worker.stepper.announce_moves = lambda moves: send(encode_work(moves))
        self._is_pipeline = self.info.layout.pp_size > 1
        self._backlog: deque[Plan] = deque()  # Announced, but not yet launched here.
        self._num_launched = 0  # And not yet collected.
        self._sampling_slots: deque[np.ndarray] = deque()
        self._newest = np.zeros(self.info.capacity.max_batch_size, np.int32)  # By slot.

    def launch(self, plan: Plan) -> None:
        self._announce(plan)
        self._work_off(self._num_due(is_collecting=False))

    def collect(self) -> StepOutput:
        self._work_off(self._num_due(is_collecting=True))
        return self._take_output()

    def close(self) -> None:
        self.worker.close()

    def _announce(self, plan: Plan) -> None:
        if self._is_pipeline:
            plan = self._with_newest_tokens(plan)
        if self._send is not None:
            whole = self.worker.draft_ahead(plan, self._backlog) if plan.wishes else plan
            self._send(encode_work(plan_fields(whole)))
        self._backlog.append(plan)

    def _num_due(self, is_collecting: bool) -> int:
        """How many of the backlog's steps to launch now."""
        if not self._should_put_off():
            return len(self._backlog)
        if not is_collecting or self._num_launched:
            return 0
        # As far as the one to collect. A lane may have empty steps before it.
        return next(count for count, plan in enumerate(self._backlog, 1) if len(plan.slots))

    def _should_put_off(self) -> bool:
        if not self._is_pipeline:
            return False
        # Another server's pages may land on any idle page, even one that a copy has yet to use.
        if self.info.server_role == "generation" and any(
            plan.host_copies or plan.page_copies for plan in self._backlog
        ):
            return False
        # A CPU runs a step as it is launched, and a GPU would draft only after it.
        return self.info.device == "cpu" or any(plan.wishes for plan in self._backlog)

    def _work_off(self, count: int) -> None:
        for _ in range(count):
            self._run(self._backlog.popleft())

    def _run(self, plan: Plan) -> None:
        self.worker.launch(plan)
        self._num_launched += 1

    def _take_output(self) -> StepOutput:
        output = self.worker.collect()
        self._num_launched -= 1
        if self._is_pipeline:
            self._newest[self._sampling_slots.popleft()] = output.token_ids
            for slot, verdict in output.verdicts.items():
                self._newest[slot] = (verdict.token_ids or [self._newest[slot]])[-1]
        return output

    def _with_newest_tokens(self, plan: Plan) -> Plan:
        """A pipeline's steps in flight share no decode row, so the host knows every token."""
        self._sampling_slots.append(plan.slots[plan.samples])
        newest = np.repeat(self._newest[plan.slots], plan.lengths)
        token_ids = np.where(plan.token_ids == LAST_SAMPLED, newest, plan.token_ids)
        return replace(plan, token_ids=token_ids)
