"""One process that answers HTTP. The supervisor is the first; the others run this module."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from pathlib import Path

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from stoker.api.client import EngineClient
from stoker.core.errors import EngineError
from stoker.core.logs import show_logs
from stoker.server.errors import response_for
from stoker.server.listener import BACKLOG
from stoker.server.metrics import CONTENT_TYPE, Metrics
from stoker.server.routes import Routes
from stoker.server.settings import ServerSettings
from stoker.text.model_text import ModelText

DRAIN_SECONDS = 20.0  # Within the 30 that Kubernetes allows after SIGTERM.

_MAX_BODY_BYTES = 32 * 2**20
_SHUTTING_DOWN = "The server is shutting down."

logger = logging.getLogger("stoker.server.frontend")  # __name__ may be "__main__".


class Frontend:
    def __init__(self, settings: ServerSettings, index: int, text: ModelText) -> None:
        self._metrics = Metrics(settings.wiring, index, settings.model_name)
        self.client = EngineClient(
            settings.wiring, index, settings.config, text, self._metrics.count_generation
        )
        self.was_asked_to_stop = False
        self.is_draining = False
        self._leaving = asyncio.Event()
        self._num_handlers = 0
        self._app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        self._app.add_routes([web.get("/health", self._health), web.get("/metrics", self._scrape)])
        self._app.add_routes(Routes(settings, self.client).table())
        self.client.failure.add_done_callback(lambda _: self._leaving.set())

    def drain(self) -> None:
        """Takes no new requests, and gives open ones `DRAIN_SECONDS` to finish."""
        self.was_asked_to_stop = self.is_draining = True
        self._leaving.set()

    def stop(self) -> None:
        """Ends open requests with an error, now."""
        self.was_asked_to_stop, self.is_draining = True, False
        self.client.fail(_SHUTTING_DOWN)

    async def serve(self, listener: socket.socket) -> None:
        """Returns once it has been stopped or drained, or the engine has failed."""
        logger.addFilter(_is_our_fault)
        runner = web.AppRunner(
            self._app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=1
        )
        await runner.setup()
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        await site.start()
        gc.freeze()  # Keeps full collections, which pause every stream, short.
        await self._leaving.wait()
        await site.stop()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + DRAIN_SECONDS
        while self._num_handlers and self._is_working() and loop.time() < deadline:
            await asyncio.sleep(0.05)
        self.client.fail(_SHUTTING_DOWN)
        await runner.cleanup()
        self.client.close()

    def _is_working(self) -> bool:
        return self.client.info is not None and not self.client.failure.done()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self.was_asked_to_stop:
            return response_for(EngineError(_SHUTTING_DOWN), request)
        self._num_handlers += 1
        try:
            return await handler(request)
        except Exception as error:
            response = response_for(error, request)
            if response.status == 500:
                logger.exception("A request to %r failed.", request.path)
            elif request.method == "POST" and response.status < 500:
                self._metrics.count_rejection()
            return response
        finally:
            self._num_handlers -= 1

    async def _health(self, request: web.Request) -> web.Response:
        self._require_working()
        return web.json_response({"status": "ok"})

    async def _scrape(self, request: web.Request) -> web.Response:
        self._require_working()
        assert self.client.info is not None
        body = self._metrics.render(self.client.info, self.client.stats)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    def _require_working(self) -> None:
        if self.client.failure.done():
            raise EngineError(str(self.client.failure.result()))
        if self.client.info is None:
            raise EngineError("The model is still loading.")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for malformed HTTP, which it has already answered with a 400."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


async def _serve_as_child(settings: ServerSettings, index: int, listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    frontend = Frontend(settings, index, ModelText(settings.text))

    def on_parent_gone() -> None:
        loop.remove_reader(0)
        frontend.stop()

    loop.add_reader(0, on_parent_gone)  # The parent never writes, so this is end-of-file.
    loop.add_signal_handler(signal.SIGTERM, frontend.drain)
    await frontend.serve(listener)


def _main() -> None:
    path, index, fd = sys.argv[1:]
    show_logs()
    settings = ServerSettings.load(Path(path))
    uvloop.run(_serve_as_child(settings, int(index), socket.socket(fileno=int(fd))))


if __name__ == "__main__":
    _main()
