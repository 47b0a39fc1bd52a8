"""Hosts the loop in a child process, which sends each front end one message a step."""

import gc
import logging
import os
import shutil
import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
import zmq

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.logs import show_logs
from stoker.core.request import Deltas
from stoker.engine import wire
from stoker.engine.children import Child, start_child, wait_for_parent

if TYPE_CHECKING:
    from stoker.engine.loop import Engine

logger = logging.getLogger("stoker.engine.process")  # __name__ is "__main__" in the child.

_STATS_INTERVAL_SECONDS = 0.05


def start_engine_process(config: EngineConfig, wiring: wire.Wiring) -> Child:
    """Returns at once. Every front end later receives `Ready` or `Failed`."""
    return start_child("stoker.engine.process", msgspec.json.encode((config, wiring)).decode())


class _Host:
    def __init__(self, wiring: wire.Wiring) -> None:
        context = zmq.Context()
        self._inbox = wire.open_inbox(context, wiring.engine_address)
        self._outboxes = [
            wire.open_outbox(context, wiring.frontend_address(index))
            for index in range(wiring.num_frontends)
        ]
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.ToEngine).decode
        self._stats_due = 0.0

    def broadcast(self, message: wire.FromEngine) -> None:
        for outbox in self._outboxes:
            outbox.send(self._encode(message))

    def run(self, engine: "Engine") -> None:
        self.broadcast(wire.Ready(engine.info))
        while True:
            if not engine.has_work:
                self._obey(engine, self._inbox.recv())
            for message in wire.waiting_messages(self._inbox):
                self._obey(engine, message)
            deltas = engine.step() if engine.has_work else Deltas()
            with engine.trace("deliver"):
                self._report(engine, deltas)

    def _obey(self, engine: "Engine", data: bytes) -> None:
        message = self._decode(data)
        if isinstance(message, wire.Submit):
            engine.submit(message.requests)
        else:
            engine.cancel(message.request_ids)

    def _report(self, engine: "Engine", deltas: Deltas) -> None:
        # Sent with every finish, so that a client's next scrape already counts its request.
        stats = None
        if deltas.finishes or not engine.has_work or monotonic() >= self._stats_due:
            stats = engine.stats()
            self._stats_due = monotonic() + _STATS_INTERVAL_SECONDS
        for outbox, share in zip(self._outboxes, _split(deltas, len(self._outboxes)), strict=True):
            if stats is not None or share.token_ids or share.scores:
                outbox.send(self._encode(wire.Update(share, stats)))


def _split(deltas: Deltas, num_frontends: int) -> list[Deltas]:
    if num_frontends == 1:
        return [deltas]
    shares = [Deltas() for _ in range(num_frontends)]
    for request_id, token_id in zip(deltas.request_ids, deltas.token_ids, strict=True):
        share = shares[request_id % num_frontends]
        share.request_ids.append(request_id)
        share.token_ids.append(token_id)
    for finish in deltas.finishes:
        shares[finish.request_id % num_frontends].finishes.append(finish)
    for scores in deltas.scores:
        shares[scores.request_id % num_frontends].scores.append(scores)
    return shares


def _exit_with_parent(folder: str) -> None:
    wait_for_parent()
    shutil.rmtree(folder, ignore_errors=True)  # A parent that was killed has left it behind.
    os._exit(0)  # The main thread may be deep in a download or a step.


def _main() -> None:
    config, wiring = msgspec.json.decode(sys.argv[1], type=tuple[EngineConfig, wire.Wiring])
    host = _Host(wiring)
    # Not a daemon: after a failure, the process lives on until the parent has heard of it.
    threading.Thread(target=_exit_with_parent, args=(wiring.folder,)).start()
    show_logs()
    try:
        from stoker.engine.startup import start_engine

        engine = start_engine(config)
        gc.freeze()  # A full collection over PyTorch's objects would stall several steps.
        host.run(engine)
    except StokerError as error:
        host.broadcast(wire.Failed(str(error)))
    except BaseException as error:
        logger.exception("The engine has failed.")
        host.broadcast(wire.Failed(f"The engine failed: {str(error) or type(error).__name__}"))
    threading.Event().wait()


if __name__ == "__main__":
    _main()
