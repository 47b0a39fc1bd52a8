"""Hosts the loop in a child process, which sends each front end one message a step."""

import gc
import logging
import os
import shutil
import sys
import threading
from time import perf_counter, sleep
from typing import TYPE_CHECKING, cast

import msgspec
import zmq

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.logs import show_logs
from stoker.core.plan import Plan
from stoker.core.request import Deltas
from stoker.engine import wire
from stoker.engine.children import Child, exit_with_parent, start_child
from stoker.engine.errands import Errands

if TYPE_CHECKING:
    from stoker.engine.loop import Engine
    from stoker.engine.ranks.crew import Crew
    from stoker.engine.ranks.lanes import Lanes

logger = logging.getLogger("stoker.engine.process")  # __name__ is "__main__" in the child.

_STATS_INTERVAL_SECONDS = 0.05
_BEAT_MS = 500
_STARTING_GC_THRESHOLD = 100_000  # A start makes a million objects, and hardly any garbage.
_LAST_WORDS_SECONDS = 0.5


def start_engine_process(
    config: EngineConfig, wiring: wire.Wiring, batching: wire.Batching | None = None
) -> Child:
    """Returns at once. Every front end later receives `Ready` or `Failed`."""
    settings = msgspec.json.encode((config, wiring, batching or wire.Batching())).decode()
    return start_child("stoker.engine.process", settings)


class _Host:
    def __init__(self, wiring: wire.Wiring, batching: wire.Batching) -> None:
        self.has_started = False
        self.crews: list[Crew] = []
        self._wiring, self._batching = wiring, batching
        context = zmq.Context()
        self._inbox = wire.open_inbox(context, wiring.engine_address)
        self._outboxes = [
            wire.open_outbox(context, wiring.frontend_address(index))
            for index in range(wiring.num_frontends)
        ]
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.ToEngine).decode
        self._stats_due = 0.0
        self._last_outboxes: list[zmq.Socket] = []  # Closing one would drop its message.

    def broadcast(self, message: wire.FromEngine) -> None:
        for outbox in self._outboxes:
            outbox.send(self._encode(message))

    def tidy(self) -> None:
        for crew in self.crews:
            crew.dismiss()
        # A parent that was killed has left it behind.
        shutil.rmtree(self._wiring.folder, ignore_errors=True)

    def end_for_lost_rank(self, cause: str) -> None:
        """On another thread, since the loop's may be idle, or waiting for that rank."""
        for index in range(self._wiring.num_frontends):
            outbox = wire.open_outbox(zmq.Context.instance(), self._wiring.frontend_address(index))
            outbox.send(msgspec.msgpack.encode(wire.Failed(cause)))
            self._last_outboxes.append(outbox)
        if self.has_started:
            logger.error("%s", cause)
            sleep(_LAST_WORDS_SECONDS)
            os._exit(1)

    def run(self, engine: "Engine") -> None:
        self._errands = errands = Errands(engine, self._wiring)
        self.broadcast(wire.Ready(engine.info))
        self.has_started = True
        while True:
            if not engine.has_work:
                self._wait_for_work(engine)
            for message in wire.waiting_messages(self._inbox):
                self._obey(engine, message)
            start_time = perf_counter()
            deltas, plan = (engine.step(), engine.plan) if engine.has_work else (Deltas(), None)
            with engine.trace("deliver"):
                self._report(engine, deltas, plan, start_time)
            if errands.profile_end:
                errands.end_profile_if_due()

    def _wait_for_work(self, engine: "Engine") -> None:
        while not self._inbox.poll(_BEAT_MS):
            self.broadcast(wire.Beat())
            self._errands.end_profile_if_due()
        self._obey(engine, self._inbox.recv())
        deadline = perf_counter() + self._batching.delay_seconds
        while 0 < engine.stats().num_waiting < self._batching.num_requests:
            left_ms = round((deadline - perf_counter()) * 1e3)
            if left_ms <= 0 or not self._inbox.poll(left_ms):
                break
            self._obey(engine, self._inbox.recv())

    def _obey(self, engine: "Engine", data: bytes) -> None:
        message = self._decode(data)
        if isinstance(message, wire.Submit):
            engine.submit(message.unpack())
        elif isinstance(message, wire.Cancel):
            engine.cancel(message.request_ids)
        else:
            self._errands.take(message)

    def _report(self, engine: "Engine", deltas: Deltas, plan: Plan | None, began: float) -> None:
        # Sent with every finish, so that a client's next scrape already counts its request.
        status, now = None, perf_counter()
        if deltas.finishes or not engine.has_work or now >= self._stats_due:
            status = engine.stats(), _shape_of(engine, plan)
            self._stats_due = now + _STATS_INTERVAL_SECONDS
        admitted = plan.admitted if plan else ()
        started = [request.fork.family if request.fork else request.id for _, request in admitted]
        shares = wire.split_deltas(deltas, len(self._outboxes))
        for outbox, share in zip(self._outboxes, shares, strict=True):
            if status or started or share.token_ids or share.scores:
                outbox.send(self._encode(wire.Update(share, started, began, now, status)))


def _shape_of(engine: "Engine", plan: Plan | None) -> wire.StepShape:
    if not engine.has_work:
        return wire.StepShape()
    if engine.info.layout.num_lanes > 1:
        return cast("Lanes", engine).shape()
    return wire.StepShape.of(plan)


def _main() -> None:
    kinds = tuple[EngineConfig, wire.Wiring, wire.Batching]
    config, wiring, batching = msgspec.json.decode(sys.argv[1], type=kinds)
    host = _Host(wiring, batching)
    # Not a daemon: after a failure, the process lives on until the parent has heard of it.
    exit_with_parent(host.tidy)
    show_logs()
    usual_thresholds = gc.get_threshold()
    try:
        from stoker.checkpoint.manifest import hash_ahead
        from stoker.engine.startup import start_engine

        hash_ahead(str(config.model))  # While PyTorch is imported.
        gc.set_threshold(_STARTING_GC_THRESHOLD)
        engine = start_engine(config, host.end_for_lost_rank, host.crews.append)
        gc.freeze()  # A full collection over PyTorch's objects would stall several steps.
        gc.set_threshold(*usual_thresholds)
        host.run(engine)
    except StokerError as error:
        host.broadcast(wire.Failed(str(error)))
    except BaseException as error:
        logger.exception("The engine has failed.")
        host.broadcast(wire.Failed(f"The engine failed: {str(error) or type(error).__name__}"))
    if host.has_started:  # The supervisor starts another in its place.
        sleep(_LAST_WORDS_SECONDS)
        os._exit(1)
    threading.Event().wait()


if __name__ == "__main__":
    _main()
