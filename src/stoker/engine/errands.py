"""What front ends ask of an engine's process besides tokens. The loop goes on meanwhile."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import msgspec
import zmq

from stoker.core.errors import StokerError
from stoker.engine import wire

if TYPE_CHECKING:
    from stoker.engine.loop import Engine

logger = logging.getLogger(__name__)


class Errands:
    def __init__(self, engine: "Engine", wiring: wire.Wiring) -> None:
        self.profile_end: float | None = None  # While a profile is being taken.
        self._engine, self._wiring = engine, wiring
        # Only this one thread uses these sockets, which are not the loop's.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stoker-errand")
        self._outboxes: dict[int, zmq.Socket] = {}

    def take(self, ask: wire.Ask) -> None:
        if isinstance(ask.errand, wire.CheckAdapter):
            assert self._engine.adapters is not None
            self._answer(ask.id, partial(self._engine.adapters.check, ask.errand.adapter))
        elif isinstance(ask.errand, wire.ListPages):
            events = self._engine.page_events(ask.errand.cursor)
            self._answer(ask.id, partial(msgspec.msgpack.encode, events))
        elif isinstance(ask.errand, wire.Workers):
            self._answer(ask.id, partial(_raise, StokerError("Only a router has workers.")))
        elif self.profile_end is not None:
            self._answer(ask.id, partial(_raise, StokerError("A profile is being taken already.")))
        else:
            try:
                self._profiler = _start_profiler(self._engine.info.device)
            except Exception as error:  # Such as a driver that does not allow it.
                return self._answer(ask.id, partial(_raise, error))
            self._profile = ask.id, ask.errand.path
            self.profile_end = perf_counter() + ask.errand.seconds

    def end_profile_if_due(self) -> None:
        """On the loop's thread, where the profiler began."""
        if self.profile_end is not None and perf_counter() >= self.profile_end:
            self.profile_end, (ask_id, path) = None, self._profile
            try:
                self._profiler.stop()
                self._profiler.export_chrome_trace(path)
                self._answer(ask_id, lambda: None)
            except Exception as error:
                self._answer(ask_id, partial(_raise, error))
            del self._profiler

    def _answer(self, ask_id: int, work: Callable[[], object]) -> None:
        self._thread.submit(self._work_and_answer, ask_id, work)

    def _work_and_answer(self, ask_id: int, work: Callable[[], object]) -> None:
        answer = wire.Answer(ask_id)
        try:
            if isinstance(result := work(), bytes):
                answer.data = result
        except Exception as error:
            if not isinstance(error, StokerError):
                logger.exception("An errand has failed.")
            answer.error = str(error) or type(error).__name__
        index = ask_id % self._wiring.num_frontends
        if index not in self._outboxes:
            address = self._wiring.frontend_address(index)
            self._outboxes[index] = wire.open_outbox(zmq.Context.instance(), address)
        self._outboxes[index].send(msgspec.msgpack.encode(answer))


def _start_profiler(device: str) -> Any:
    from torch.profiler import ProfilerActivity, profile

    on_gpu = [] if device == "cpu" else [ProfilerActivity.CUDA]
    profiler = profile(activities=[ProfilerActivity.CPU, *on_gpu])
    profiler.start()
    return profiler


def _raise(error: Exception) -> None:
    raise error
