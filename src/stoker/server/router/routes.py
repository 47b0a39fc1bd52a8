"""The admin calls of routing: a worker's for its routers, and a router's for its operator."""

import asyncio
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.engine import wire
from stoker.protocols.fields import decode_object, read_body
from stoker.protocols.refusals import ForbiddenError
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.activity import Activity
from stoker.server.gate import Table, caller_of
from stoker.server.models.directory import Directory
from stoker.server.router.link import WorkerLink
from stoker.server.router.messages import LINK_PATH, TEXT_PATH, VERSION, VERSION_HEADER
from stoker.server.router.text_files import TextFiles
from stoker.server.settings import Pool, ServerSettings

_PING_SECONDS = 30


class _WorkerBody(Struct):
    url: str
    action: Literal["add", "drain"] = "add"
    pool: Pool = "main"


class RoutingRoutes:
    def __init__(
        self,
        settings: ServerSettings,
        directory: Directory,
        activity: Activity,
        unused: UnusedFields,
    ) -> None:
        self._settings, self._directory, self._activity = settings, directory, activity
        self._unused_fields = unused

    def table(self) -> Table:
        return [
            ("admin", web.get(LINK_PATH, self._link)),
            ("admin", web.get(TEXT_PATH, self._send_text)),
            ("admin", web.get("/admin/workers", self._workers)),
            ("admin", web.post("/admin/workers", self._workers)),
        ]

    async def _send_text(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.msgpack.encode(await self._text_for(request)))

    async def _link(self, request: web.Request) -> web.StreamResponse:
        identity = (await self._text_for(request)).identity()
        socket = web.WebSocketResponse(heartbeat=_PING_SECONDS, max_msg_size=0, compress=False)
        if not socket.can_prepare(request).ok:
            raise RequestError("This route is for `stoker route`, which opens a WebSocket.")
        await socket.prepare(request)
        caller = caller_of(request)
        await WorkerLink(socket, self._directory, self._activity, caller, identity).run()
        await socket.close()
        return socket

    async def _text_for(self, request: web.Request) -> TextFiles:
        if not self._settings.options.allows_routing or not (name := self._settings.served_name):
            raise ForbiddenError("This call needs a server of one MODEL with --allow-routing.")
        if (version := request.headers.get(VERSION_HEADER)) != VERSION:
            raise RequestError(f"This worker runs Stoker {VERSION}, not {quoted(version)}.")
        await self._directory.wait_until_started()
        source = self._directory.find("tensorrt_llm").model.spec.text
        assert source is not None
        return await asyncio.to_thread(TextFiles.read, name, source)

    async def _workers(self, request: web.Request) -> web.Response:
        if (router := self._settings.options.router) is None:
            raise RequestError("Only `stoker route` has workers.")
        errand, unused = wire.Workers(), list[str]()
        if request.method == "POST":
            if not router.allows_joining:
                raise ForbiddenError("This call needs a router started with --allow-joining.")
            body, unused = read_body(decode_object(await request.read()), _WorkerBody)
            errand = wire.Workers(body.action, body.url, body.pool)
        await self._directory.wait_until_started()
        (hub,) = self._directory.find("tensorrt_llm").model.replicas
        answer, headers = await hub.client.ask(errand), self._unused_fields.report(unused)
        return web.Response(body=answer, content_type="application/json", headers=headers)
