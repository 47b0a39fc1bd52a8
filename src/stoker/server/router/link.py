"""A worker's end of a router's connection. Its requests are counted like any others."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import msgspec
from aiohttp import WSMsgType, web

from stoker.api.adapters import resolve_adapter
from stoker.api.client import EngineClient
from stoker.api.generation import Generation
from stoker.core.checks import quoted
from stoker.core.errors import EngineError, OutputError, StokerError
from stoker.core.lora import Adapter
from stoker.core.request import Deltas, Finish, Request
from stoker.core.scores import Scores
from stoker.engine import wire
from stoker.scheduler.journal import PageEvents
from stoker.server.access.caller import Caller
from stoker.server.activity import Activity
from stoker.server.models.control import SHUTTING_DOWN
from stoker.server.models.directory import Directory
from stoker.server.models.loaded import Route
from stoker.server.models.tickets import Ticket
from stoker.server.router.messages import FromWorker, Progress, Status, ToWorker

logger = logging.getLogger(__name__)

_BUSY_SECONDS, _IDLE_SECONDS = 0.05, 0.25  # Between looks at the status and the pages.

_decode = msgspec.msgpack.Decoder(ToWorker).decode


@dataclass(slots=True)
class _Relayed:
    generation: Generation
    ticket: Ticket
    num_sent: int = 0


class WorkerLink:
    def __init__(
        self,
        socket: web.WebSocketResponse,
        directory: Directory,
        activity: Activity,
        caller: Caller,
        identity: str,
    ) -> None:
        self._socket, self._directory, self._activity = socket, directory, activity
        self._caller, self._identity = caller, identity
        self._open: dict[int, _Relayed] = {}  # By the router's ids, as are the next three.
        self._unstarted: set[int] = set()
        self._changed: set[int] = set()
        self._lost: dict[int, str | None] = {}
        self._status: Status | None = None  # As the router knows it.
        self._has_news = asyncio.Event()
        self._adapters: dict[str, tuple[object, Adapter]] = {}

    async def run(self) -> None:
        """Returns once the router has left, or this server has drained."""
        tasks = [asyncio.create_task(x) for x in (self._listen(), self._relay(), self._report())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(ConnectionError):
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            self._cancel(list(self._open))

    def _route(self) -> Route:
        return self._directory.find("tensorrt_llm")

    def _problem(self) -> str | None:
        return SHUTTING_DOWN if self._activity.is_closed else self._directory.why_not_ready()

    async def _listen(self) -> None:
        async for frame in self._socket:
            try:
                message = _decode(frame.data if frame.type is WSMsgType.BINARY else b"")
            except msgspec.DecodeError as error:
                logger.warning("Closing a router's link, whose message is malformed: %s", error)
                return
            if isinstance(message, wire.Cancel):
                self._cancel(message.request_ids)
            elif self._problem():
                self._hand_back(message.requests, None)
            else:
                try:
                    await self._start(message.unpack())
                except StokerError as error:
                    self._hand_back(message.requests, str(error))

    def _hand_back(self, requests: list[Request], cause: str | None) -> None:
        self._lost |= {request.id: cause for request in requests}
        self._has_news.set()

    async def _start(self, requests: list[Request]) -> None:
        if not requests:
            return
        wanted = requests[0].adapter
        adapter = wanted and self._adapter(wanted.folder)  # A router knows only its name.
        for request in requests:
            request.adapter = adapter
        arrival = perf_counter()
        ticket = await self._directory.admit(self._route, self._caller, arrival, is_routed=True)
        try:
            lora_request = self._directory.adapters[wanted.folder] if wanted else None
            streams = ticket.client.adopt(requests, lora_request, arrival)
        except StokerError:
            with ticket:  # Counts the failure.
                raise
        ticket.follow(streams)
        for request, stream in zip(requests, streams, strict=True):
            self._open[request.id] = _Relayed(stream.generation, ticket)
            self._unstarted.add(request.id)
            stream.generation.listeners = (partial(self._note_change, request.id),)

    def _adapter(self, name: str) -> Adapter:
        if (wanted := self._directory.adapters.get(name)) is None:
            raise EngineError(f"The adapter {quoted(name)} is not loaded.")
        if name not in self._adapters or self._adapters[name][0] is not wanted:
            config = self._route().model.spec.replicas[0].lora_config
            self._adapters[name] = wanted, resolve_adapter(wanted, config)
        return self._adapters[name][1]

    def _cancel(self, request_ids: list[int]) -> None:
        for relayed in filter(None, map(self._open.get, request_ids)):
            relayed.ticket.client.cancel([relayed.generation.request.id])

    def _note_change(self, request_id: int) -> None:
        self._changed.add(request_id)
        self._has_news.set()

    async def _relay(self) -> None:
        """One message for each step, or for several if the router is behind."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            started = [each for each in self._unstarted if self._open[each].ticket.has_started]
            self._unstarted.difference_update(started)
            progress, self._lost = Progress(Deltas(), started, self._lost), {}
            if started:
                latest = max(self._open[each].ticket.start_time() for each in started)
                progress.started_seconds_ago = perf_counter() - latest
            changed, self._changed = self._changed, set()
            for request_id in changed:
                self._add_news(progress, request_id)
            if progress.lost:  # Or the router might send them straight back.
                await self._send_status()
            if changed or started or progress.lost:
                await self._send(progress)

    def _add_news(self, progress: Progress, request_id: int) -> None:
        """A token's scores, and the prompt's with the first, are never in a later message."""
        relayed, deltas = self._open[request_id], progress.deltas
        generation = relayed.generation
        new = slice(relayed.num_sent, len(generation.token_ids))
        if tokens := generation.token_ids[new]:
            if generation.prompt_scores and not relayed.num_sent:
                deltas.scores.append(Scores(request_id, generation.prompt_scores, 0))
            if generation.scores:
                deltas.scores.append(Scores(request_id, generation.scores[new]))
            deltas.request_ids += [request_id] * len(tokens)
            deltas.token_ids += tokens
            relayed.num_sent = new.stop
        if not generation.done:
            return
        del self._open[request_id]
        self._unstarted.discard(request_id)
        error, reason = generation.error, generation.finish_reason
        if reason is None or not isinstance(error, OutputError | None):
            progress.lost[request_id] = str(error)
            return
        counts = generation.num_drafted_tokens, generation.num_accepted_tokens
        cached, message = generation.num_cached_tokens, str(error) if error else None
        deltas.finishes.append(
            Finish(
                request_id,
                reason,
                cached,
                message,
                *counts,
                generation.num_pauses,
                generation.offer,
            )
        )

    async def _report(self) -> None:
        client: EngineClient | None = None
        cursor, num_steps = None, -1
        while self._open or not self._activity.is_closed:
            now = await self._send_status()
            (replica,) = self._route().model.replicas
            if replica.client is not client:  # A new engine has a new index.
                client, cursor, num_steps = replica.client, None, -1
            if not now.problem and (now.stats.total_steps != num_steps or self._open):
                with contextlib.suppress(EngineError):
                    data = await replica.client.ask(wire.ListPages(cursor))
                    events = msgspec.msgpack.decode(data, type=PageEvents)
                    if events.cursor != cursor:
                        await self._send(events)
                    else:
                        num_steps = now.stats.total_steps
                    cursor = events.cursor
            if self._unstarted:
                self._has_news.set()
            await asyncio.sleep(_BUSY_SECONDS if self._open else _IDLE_SECONDS)

    async def _send_status(self) -> Status:
        """Only if it has changed."""
        (replica,) = self._route().model.replicas
        assert replica.client.info is not None
        facts = replica.client.info, replica.stats, self._keys(), len(self._open)
        now = Status(self._identity, *facts, self._problem())
        if now != self._status:
            self._status = now
            await self._send(now)
        return now

    def _keys(self) -> dict[str, bytes]:
        keys = {}
        for name in self._directory.adapters:
            with contextlib.suppress(StokerError):  # Its files have gone.
                keys[name] = self._adapter(name).key
        return keys

    async def _send(self, message: FromWorker) -> None:
        await self._socket.send_bytes(msgspec.msgpack.encode(message))
