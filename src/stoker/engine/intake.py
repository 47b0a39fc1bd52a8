"""What stands between a request and the scheduler.

A request may first wait for its grammar, its adapter or a slow mask, and a beam search becomes
requests of its own. Others pass straight through.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from stoker.core.lora import Adapter
from stoker.core.plan import Plan
from stoker.core.request import Deltas, Finish, Request
from stoker.core.status import EngineInfo, EngineStats
from stoker.guides.compiler import Compiler
from stoker.scheduler.beams import BeamSearches
from stoker.scheduler.scheduler import Scheduler

POLL_SECONDS = 0.002


class AdapterSource(Protocol):
    def fetch(self, adapter: Adapter) -> Any | None: ...

    def check(self, adapter: Adapter) -> None: ...

    def end_turn(self) -> None: ...


class Intake:
    def __init__(
        self, scheduler: Scheduler, info: EngineInfo, adapters: AdapterSource | None
    ) -> None:
        self._scheduler, self._adapters = scheduler, adapters
        self._beams = BeamSearches(scheduler, info.capacity.max_seq_len)
        self._compiler = Compiler(info.vocab_size)
        self._unstarted: list[Finish] = []

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self._compiler.has_work

    @property
    def request_ids(self) -> list[int]:
        return self._compiler.request_ids + self._beams.request_ids

    def submit(self, requests: Iterable[Request]) -> None:
        self._beams.submit(self._compiler.hold(requests))

    def cancel(self, request_ids: list[int]) -> None:
        self._compiler.cancel(request_ids)
        self._beams.cancel(request_ids)

    def plan(self) -> Plan | None:
        """The next step, for the requests that have all that they need."""
        if self._compiler.has_work:
            patience = 0 if self._scheduler.has_work else POLL_SECONDS
            compiled, self._unstarted = self._compiler.release(patience)
            self._beams.submit(compiled)
        plan = self._scheduler.plan(self._compiler.slow_lane.resting_ids)
        if self._adapters:
            self._adapters.end_turn()
        return plan

    def take_deltas(self) -> Deltas:
        """Called after each `plan`."""
        deltas = self._beams.take_deltas()
        deltas.finishes += self._unstarted
        self._unstarted = []
        return deltas

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.num_waiting += len(self._compiler.request_ids)
        return stats

    def close(self) -> None:
        self._compiler.close()
