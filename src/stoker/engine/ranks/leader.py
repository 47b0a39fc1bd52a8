"""The worker that the loop sees when a model has several ranks."""

import gc
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

import numpy as np

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.layout import Layout, Place
from stoker.core.plan import LAST_SAMPLED, Plan, StepOutput
from stoker.engine.ranks import joining
from stoker.engine.ranks.crew import Crew
from stoker.engine.ranks.messages import Start, encode_work, plan_fields
from stoker.parallel.fitting import check_layout
from stoker.parallel.share import RankShare
from stoker.worker.blueprint import read_blueprint
from stoker.worker.rounds import Moves
from stoker.worker.startup import load_worker
from stoker.worker.worker import Worker

# By device: how many times longer than a rank's silence a step may take.
_STEP_PATIENCE = {"cuda": 6, "cpu": 60}


def lead(config: EngineConfig, layout: Layout, crew: Crew) -> "Leader":
    """Returns once every rank has loaded."""
    check_layout(layout, read_blueprint(config))
    device = joining.device_at(joining.Seat(0, 0, len(crew.launch.ranks)), config)
    store, address = joining.open_store(crew.host, crew.folder)
    crew.muster(Start(config, crew.work_address, address))
    with blaming_lost_ranks(crew.explain):
        share = RankShare(joining.join(Place(layout, 0), device, store, address, crew.check))
        crew.cleanups.append(share.close)
        worker = load_worker(config, share=share)
        for _ in range(layout.world_size - 1):
            crew.receive()
    crew.has_started = True
    patience = config.rank_timeout_seconds * _STEP_PATIENCE[device.type]
    return Leader(worker, crew, patience, share.close)


@contextmanager
def blaming_lost_ranks(explain: Callable[[], None]) -> Iterator[None]:
    """A collective's own error says only that a connection has closed."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, StokerError):
            explain()
        raise


class Leader:
    def __init__(
        self, worker: Worker, crew: Crew, patience_seconds: float, disconnect: Callable[[], None]
    ) -> None:
        self.info, self.adapters, self.trace = worker.info, worker.adapters, worker.trace
        self.worker, self.crew, self.is_loading_pages = worker, crew, worker.is_loading_pages
        self._patience_seconds, self._disconnect = patience_seconds, disconnect
        if not self.info.layout.attention_dp:
            worker.stepper.announce = self._announce
        self._is_pipeline = self.info.layout.pp_size > 1
        # A CPU runs a step as it is launched, and would keep the first stage waiting for the next.
        self._defers = self._is_pipeline and self.info.device == "cpu"
        self._deferred: deque[Plan] = deque()
        self._sampling_slots: deque[np.ndarray] = deque()
        self._newest = np.zeros(self.info.capacity.max_batch_size, np.int32)  # By slot.

    def launch(self, plan: Plan) -> None:
        if self._is_pipeline:
            plan = self._with_newest_tokens(plan)
        if not plan.wishes:  # Otherwise the stepper announces it, once it has its drafts.
            self._announce(plan)
        if self._defers and not plan.wishes:
            return self._deferred.append(plan)
        with self.waiting():
            self.worker.launch(plan)

    def collect(self) -> StepOutput:
        with self.waiting():
            if self._deferred:
                self.worker.launch(self._deferred.popleft())
            output = self.worker.collect()
        if self._is_pipeline:
            self._newest[self._sampling_slots.popleft()] = output.token_ids
            for slot, verdict in output.verdicts.items():
                self._newest[slot] = (verdict.token_ids or [self._newest[slot]])[-1]
        return output

    def close(self) -> None:
        self.crew.close()
        self.worker.close()
        gc.collect()  # Graphs must go before the connections that they use.
        self._disconnect()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that may wait for another rank."""
        self.crew.check()
        self.crew.step_deadline = monotonic() + self._patience_seconds
        try:
            with blaming_lost_ranks(self.crew.explain):
                yield
        finally:
            self.crew.step_deadline = math.inf
        self.crew.check()  # Collectives that were cut short have left nonsense.

    def _announce(self, work: Plan | Moves) -> None:
        self.crew.send(encode_work(plan_fields(work) if isinstance(work, Plan) else work))

    def _with_newest_tokens(self, plan: Plan) -> Plan:
        """A pipeline's steps in flight share no decode row, so the host knows every token."""
        self._sampling_slots.append(plan.slots[plan.samples])
        newest = np.repeat(self._newest[plan.slots], plan.lengths)
        token_ids = np.where(plan.token_ids == LAST_SAMPLED, newest, plan.token_ids)
        return replace(plan, token_ids=token_ids)
