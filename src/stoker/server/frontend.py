"""One process that answers requests. The supervisor is the first; the others run this module."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

import stoker
from stoker.core.errors import EngineError, StokerError
from stoker.core.logs import show_logs
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.activity import Activity
from stoker.server.admin import AdminRoutes
from stoker.server.gate import Gate, Table
from stoker.server.listener import BACKLOG, tls_context
from stoker.server.metrics.scrape import Scraper
from stoker.server.models.control import SHUTTING_DOWN
from stoker.server.models.directory import Directory
from stoker.server.router.routes import RoutingRoutes
from stoker.server.routes import Routes
from stoker.server.settings import ServerSettings, Tls
from stoker.server.stalls import drop_stalled_clients, limit_stalls
from stoker.server.status_page import page_routes
from stoker.server.triton.http import TritonRoutes
from stoker.server.triton.service import Service

if TYPE_CHECKING:
    from stoker.server.triton.grpc import GrpcServer

_LAST_WORDS_SECONDS = 1.0  # For the errors that end open requests to be sent.

logger = logging.getLogger("stoker.server.frontend")  # __name__ may be "__main__".


class Frontend:
    def __init__(self, settings: ServerSettings, index: int) -> None:
        self.directory = Directory(settings, index)
        self.is_draining = False
        self._settings = settings
        self._activity = Activity()
        self._leaving = asyncio.Event()
        self._runners: list[web.AppRunner] = []
        self._grpc: GrpcServer | None = None
        self.directory.failure.add_done_callback(lambda _: self._leaving.set())
        self._sweeps: list[asyncio.Task[None]] = []
        unused_fields = UnusedFields()
        self._service = Service(self.directory, unused_fields)
        self._scraper = Scraper(settings, self.directory)
        self._routes = Routes(settings, self.directory, unused_fields)
        self.table: Table = [
            *page_routes(),
            *self._probes(),
            *self._scraper.table(),
            *self._routes.table(),
            *AdminRoutes(settings, self.directory, unused_fields).table(),
            *RoutingRoutes(settings, self.directory, self._activity, unused_fields).table(),
            *TritonRoutes(self._service, settings.options.max_input_bytes).table(),
        ]

    @property
    def was_asked_to_stop(self) -> bool:
        return self._activity.is_closed

    def drain(self) -> None:
        """Takes no new requests, and gives open ones some time to finish."""
        self._activity.is_closed = self.is_draining = True
        self._leaving.set()

    def stop(self) -> None:
        """Ends open requests with an error, now."""
        self._activity.is_closed, self.is_draining = True, False
        self.directory.fail(SHUTTING_DOWN)

    async def open(self, to_supervisor: socket.socket) -> None:
        settings = self._settings
        logger.addFilter(_is_our_fault)
        if settings.grpc_target is not None:
            from stoker.server.triton.grpc import GrpcServer  # It needs an extra.

            self._grpc = GrpcServer(self._service, settings.options, self._activity)
            await self._grpc.start(settings.grpc_target)
        if settings.http_fd is not None:
            listener, tls = socket.socket(fileno=settings.http_fd), settings.options.http_tls
            gate = Gate(
                settings.options,
                listener,
                self._activity,
                has_keys=True,
                on_rejection=self._routes.count_rejection,
            )
            await self._listen(gate.application(self.table), listener, tls)
        if settings.metrics_fd is not None:
            listener = socket.socket(fileno=settings.metrics_fd)
            gate = Gate(settings.options, listener, self._activity, has_keys=False)
            await self._listen(
                gate.application([*self._probes(), *self._scraper.table()]), listener, None
            )
        gc.freeze()  # Keeps full collections, which pause every stream, short.
        await self.directory.supervisor.open(to_supervisor)

    async def serve(self) -> None:
        """Returns once it has been stopped or drained, or an engine has failed."""
        await self._leaving.wait()
        loop, drain_seconds = asyncio.get_running_loop(), self._settings.options.drain_seconds
        closing = [asyncio.create_task(self._grpc.stop(drain_seconds + 5))] if self._grpc else []
        for runner in self._runners:
            for site in runner.sites:
                await site.stop()
        deadline = loop.time() + drain_seconds
        while self._activity.num_requests and self._is_working() and loop.time() < deadline:
            await asyncio.sleep(0.05)
        self.directory.fail(SHUTTING_DOWN)
        deadline = loop.time() + _LAST_WORDS_SECONDS
        while self._activity.num_requests and loop.time() < deadline:
            await asyncio.sleep(0.01)
        await asyncio.gather(*(runner.cleanup() for runner in self._runners))
        if self._grpc:
            await asyncio.gather(self._grpc.stop(_LAST_WORDS_SECONDS), *closing)
        self.directory.close()

    async def _listen(self, app: web.Application, listener: socket.socket, tls: Tls | None) -> None:
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=1
        )
        await runner.setup()
        context = tls_context(tls) if tls else None
        stall_seconds = self._settings.options.limits.max_stall_seconds
        limit_stalls(listener, stall_seconds)
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=context).start()
        assert runner.server is not None
        self._sweeps.append(asyncio.create_task(drop_stalled_clients(runner.server, stall_seconds)))
        self._runners.append(runner)

    def _is_working(self) -> bool:
        return not self.directory.is_starting and not self.directory.failure.done()

    def _probes(self) -> Table:
        async def answer(why_not: Callable[[], str | None], request: web.Request) -> web.Response:
            if problem := why_not():
                raise EngineError(problem)
            return web.json_response({"status": "ok"})

        async def version(request: web.Request) -> web.Response:
            return web.json_response({"version": stoker.__version__})

        ready = partial(answer, self.directory.why_not_ready)
        spellings = ("/health", "/health_generate", "/ping")  # Also trtllm-serve's and vLLM's.
        return [
            *(("health", web.get(path, ready)) for path in spellings),
            ("metadata", web.get("/version", version)),
            ("health", web.get("/health/live", partial(answer, self.directory.why_not_live))),
        ]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for malformed HTTP, which it has already answered with a 400."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


async def _serve_as_child(settings: ServerSettings, index: int, link: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    frontend = Frontend(settings, index)

    def on_parent_gone() -> None:
        loop.remove_reader(0)
        frontend.stop()

    loop.add_reader(0, on_parent_gone)  # The parent never writes, so this is end-of-file.
    loop.add_signal_handler(signal.SIGTERM, frontend.drain)
    await frontend.open(link)
    await frontend.serve()


def _main() -> None:
    path, index, fd = sys.argv[1:]
    show_logs()
    settings = ServerSettings.load(Path(path))
    try:
        uvloop.run(_serve_as_child(settings, int(index), socket.socket(fileno=int(fd))))
    except StokerError:
        sys.exit(1)  # The supervisor is a front end too, and reports the same cause.


if __name__ == "__main__":
    _main()
