"""One process that answers requests. The supervisor is the first; the others run this module."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from stoker.core.errors import EngineError, StokerError
from stoker.core.logs import show_logs
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.activity import Activity
from stoker.server.errors import response_for
from stoker.server.listener import BACKLOG
from stoker.server.metrics.scrape import Scraper
from stoker.server.models.control import SHUTTING_DOWN
from stoker.server.models.directory import Directory
from stoker.server.restrictions import check_access
from stoker.server.routes import Routes
from stoker.server.settings import ServerSettings
from stoker.server.triton.http import TritonRoutes
from stoker.server.triton.service import Service

if TYPE_CHECKING:
    from stoker.server.triton.grpc import GrpcServer

_MAX_BODY_BYTES = 32 * 2**20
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
        settings, unused_fields = self._settings, UnusedFields()
        logger.addFilter(_is_our_fault)
        service = Service(self.directory, unused_fields)
        scraper = Scraper(settings, self.directory)
        self._routes = Routes(settings, self.directory, unused_fields)
        if settings.grpc_target is not None:
            from stoker.server.triton.grpc import GrpcServer  # It needs an extra.

            self._grpc = GrpcServer(service, settings.options, self._activity)
            await self._grpc.start(settings.grpc_target)
        if settings.http_fd is not None:
            app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
            triton = TritonRoutes(service, settings.options.max_input_bytes)
            table = [("health", web.get("/health", self._health))]
            table += [*self._routes.table(), *triton.table()]
            app.add_routes([*scraper.table(), *(self._restricted(*row) for row in table)])
            await self._listen(app, settings.http_fd)
        if settings.metrics_fd is not None:
            app = web.Application()
            app.add_routes(scraper.table())
            await self._listen(app, settings.metrics_fd)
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

    async def _listen(self, app: web.Application, fd: int) -> None:
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=1
        )
        await runner.setup()
        await web.SockSite(runner, socket.socket(fileno=fd), backlog=BACKLOG).start()
        self._runners.append(runner)

    def _is_working(self) -> bool:
        return not self.directory.is_starting and not self.directory.failure.done()

    def _restricted(self, api: str, route: web.RouteDef) -> web.RouteDef:
        restrictions = self._settings.options.http_restrictions

        async def check_first(request: web.Request) -> web.StreamResponse:
            check_access(restrictions, api, request.headers)
            return await route.handler(request)

        return web.route(route.method, route.path, check_first) if restrictions else route

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            with self._activity:
                return await handler(request)
        except Exception as error:
            response = response_for(error, request)
            if response.status == 500 and not isinstance(error, StokerError):
                logger.exception("A request to %r failed.", request.path)
            elif request.method == "POST" and response.status < 500:
                self._routes.count_rejection(request)
            return response

    async def _health(self, request: web.Request) -> web.Response:
        self.directory.raise_if_failed()
        if self.directory.is_starting:
            raise EngineError("The model is still loading.")
        if not self.directory.is_ready:
            raise EngineError("A model has failed to load. The server's log has the cause.")
        return web.json_response({"status": "ok"})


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
