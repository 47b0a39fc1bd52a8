"""The process that a router's front ends take for their engine: `python -m ... SETTINGS ID`."""

import asyncio
import logging
import sys
from pathlib import Path
from time import monotonic, perf_counter

import msgspec
import uvloop
import zmq
from msgspec.structs import replace

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, StokerError
from stoker.core.layout import Layout
from stoker.core.logs import show_logs
from stoker.core.request import Deltas
from stoker.core.status import EngineInfo
from stoker.engine import wire
from stoker.engine.children import exit_with_parent
from stoker.protocols.job import Json
from stoker.server.router.prefills import PrefillingFleet
from stoker.server.router.workers import Worker, base_url
from stoker.server.settings import Pool, RouterOptions, ServerSettings

logger = logging.getLogger("stoker.server.router.hub")  # __name__ is "__main__" in the child.

_TICK_SECONDS = 0.1
_GATHERING_SECONDS = 5.0  # For the first workers to connect, whose contexts decide the router's.


class _Hub:
    def __init__(self, options: RouterOptions, wiring: wire.Wiring) -> None:
        self._options, self._fleet = options, PrefillingFleet(options, self._deliver)
        self._tasks: dict[Worker, asyncio.Task[None]] = {}
        self._loop, context = asyncio.get_running_loop(), zmq.Context()
        self._inbox = wire.open_inbox(context, wiring.engine_address)
        addresses = map(wiring.frontend_address, range(wiring.num_frontends))
        self._outboxes = [wire.open_outbox(context, address) for address in addresses]
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.ToEngine).decode

    async def run(self) -> None:
        for url, pool in self._options.workers.items():
            self._add(url, pool)
        workers, deadline = self._fleet.workers.values(), monotonic() + _GATHERING_SECONDS
        while not any(each.status for each in workers) or (
            monotonic() < deadline and not all(each.status or each.trouble for each in workers)
        ):
            await asyncio.sleep(_TICK_SECONDS / 10)
        contexts = (each.status.info.capacity.max_seq_len for each in workers if each.status)
        self._fleet.context = self._options.max_seq_len or max(contexts)
        self._loop.add_reader(self._inbox.fileno(), self._receive)
        self._loop.call_soon(self._receive)
        info = None
        while True:
            self._tidy()
            self._broadcast(self._beat())
            if (latest := self._info() or info) != info:
                self._broadcast(wire.Ready(info := latest))  # type: ignore[arg-type]
            self._deliver(Deltas(), [], 0.0)
            await asyncio.sleep(_TICK_SECONDS)

    def _tidy(self) -> None:
        self._fleet.expire()
        for worker, task in list(self._tasks.items()):
            if task.done():
                task.result()  # A fault of Stoker's own. The supervisor starts another hub.
            if worker.is_leaving and not worker.request_ids:
                del self._fleet.workers[worker.url], self._tasks[worker]
                task.cancel()
                logger.info("The worker %s has drained, and is forgotten.", worker.url)

    def _beat(self) -> wire.Beat:
        workers = self._fleet.workers.values()
        is_served = not all(each.problem or each.role == "context" for each in workers)
        names = {name for each in workers if each.status for name in each.status.adapters}
        return wire.Beat(None if is_served else "No worker is ready.", sorted(names))

    def _info(self) -> EngineInfo | None:
        """The workers' limits together. The memory is theirs to report."""
        infos = [each.status.info for each in self._fleet.workers.values() if each.status]
        if not infos:
            return None
        capacity = replace(
            infos[0].capacity,
            num_pages=sum(info.num_pages for info in infos),
            max_batch_size=sum(info.num_slots for info in infos),
            max_seq_len=self._fleet.context,
        )
        sizes = dict.fromkeys(("weight_bytes", "workspace_bytes", "kv_cache_bytes"), 0)
        return replace(infos[0], capacity=capacity, layout=Layout(), server_role=None, **sizes)

    def _broadcast(self, message: wire.FromEngine) -> None:
        for outbox in self._outboxes:
            outbox.send(self._encode(message))

    def _deliver(self, deltas: Deltas, started_ids: list[int], seconds_ago: float) -> None:
        now, has_status = perf_counter(), deltas.finishes or not deltas.token_ids
        status = (self._fleet.stats(), wire.StepShape()) if has_status else None
        shares = wire.split_deltas(deltas, len(self._outboxes))
        for outbox, share in zip(self._outboxes, shares, strict=True):
            if status or started_ids or share.token_ids:
                update = wire.Update(share, started_ids, now - seconds_ago, now, status)
                outbox.send(self._encode(update))

    def _receive(self) -> None:
        messages = list(wire.waiting_messages(self._inbox))
        if len(messages) == wire.MAX_MESSAGES_PER_TURN:
            self._loop.call_soon(self._receive)  # ZeroMQ signals again only once it is drained.
        for message in map(self._decode, messages):
            if isinstance(message, wire.Submit):
                self._fleet.submit(message.unpack())
            elif isinstance(message, wire.Cancel):
                self._fleet.cancel(message.request_ids)
            else:
                try:
                    answer = wire.Answer(message.id, data=self._manage(message.errand))
                except StokerError as error:
                    answer = wire.Answer(message.id, str(error))
                self._outboxes[message.id % len(self._outboxes)].send(self._encode(answer))

    def _manage(self, errand: object) -> bytes:
        if not isinstance(errand, wire.Workers):
            raise ConfigError("That is a call for a worker, and this is a router.")
        if errand.action == "add":
            self._add(base_url(errand.url), errand.pool)  # type: ignore[arg-type]
        elif errand.action == "drain":
            if (worker := self._fleet.workers.get(base_url(errand.url))) is None:
                raise ConfigError(f"There is no worker at {quoted(errand.url)}.")
            worker.is_leaving = True
        return msgspec.json.encode({"workers": list(map(_describe, self._tasks))})

    def _add(self, url: str, pool: Pool) -> None:
        if (worker := self._fleet.workers.get(url)) is None:
            worker = self._fleet.workers[url] = Worker(url, pool)
            connecting = worker.stay_connected(self._options, self._fleet)
            self._tasks[worker] = asyncio.create_task(connecting)
        worker.pool, worker.is_leaving = pool, False
        self._fleet.on_change(worker)


def _describe(worker: Worker) -> Json:
    return {
        "url": worker.url,
        "pool": worker.pool,
        "role": worker.role,
        "ready": worker.problem is None,
        "problem": worker.problem,
        "open_sequences": len(worker.request_ids),
        "total_requests": worker.total_requests,
        "cached_pages": len(worker.pages),
        "adapters": sorted(worker.status.adapters) if worker.status else [],
    }


async def _serve(settings: ServerSettings, engine_id: int) -> None:
    assert settings.options.router is not None
    wiring = wire.Wiring(settings.folder, settings.num_frontends, engine_id)
    await _Hub(settings.options.router, wiring).run()


if __name__ == "__main__":
    exit_with_parent(is_daemon=True)
    show_logs()
    uvloop.run(_serve(ServerSettings.load(Path(sys.argv[1])), int(sys.argv[2])))
