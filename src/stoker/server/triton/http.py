"""Triton's HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.core.checks import Checks
from stoker.core.errors import RequestError, StokerError
from stoker.protocols.fields import decode_object
from stoker.protocols.job import Json, encode_json, sendable
from stoker.protocols.triton import http_codec
from stoker.protocols.triton.errors import no_settings, no_shared_memory
from stoker.protocols.triton.inference import Send
from stoker.protocols.triton.tensors import Output
from stoker.server.gate import caller_of
from stoker.server.streaming import EVENT_HEADERS
from stoker.server.triton.service import Mode, Service

_MODEL = "/v2/models/{name}"

_check = Checks(RequestError)


class TritonRoutes:
    def __init__(self, service: Service, max_input_bytes: int) -> None:
        self._service = service
        self._max_input_bytes = max_input_bytes

    def table(self) -> list[tuple[str, web.RouteDef]]:
        """Each route with the group of calls that it belongs to."""
        service, repository = self._service, "/v2/repository"
        rows: list[tuple[str, str, str, Handler]] = [
            ("health", "GET", "/v2/health/live", self._live),
            ("health", "GET", "/v2/health/ready", self._ready),
            ("metadata", "GET", "/v2", self._server_metadata),
            ("model-repository", "GET", "/v2/models", self._list_models),
            ("statistics", "GET", "/v2/models/stats", partial(_about, service.model_statistics)),
            ("model-repository", "POST", f"{repository}/index", self._index),
            ("model-repository", "POST", f"{repository}/models/{{name}}/load", self._load),
            ("model-repository", "POST", f"{repository}/models/{{name}}/unload", self._unload),
            ("shared-memory", "*", "/v2/{_:(system|cuda)sharedmemory/.*}", _no_shared_memory),
            ("trace", "*", "/v2/{_:(models/[^/]+/)?trace/setting}", _no_settings),
            ("logging", "*", "/v2/logging", _no_settings),
        ]
        for model in (_MODEL, _MODEL + "/versions/{version}"):
            rows += [
                ("metadata", "GET", model, partial(_about, service.model_metadata)),
                ("health", "GET", f"{model}/ready", self._model_ready),
                ("model-config", "GET", f"{model}/config", partial(_about, service.model_config)),
                ("statistics", "GET", f"{model}/stats", partial(_about, service.model_statistics)),
                ("inference", "POST", f"{model}/infer", self._infer),
                ("inference", "POST", f"{model}/generate", self._generate),
                ("inference", "POST", f"{model}/generate_stream", self._generate_stream),
            ]
        return [(api, web.route(method, path, handler)) for api, method, path, handler in rows]

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(text="", status=200 if self._service.is_live() else 400)

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(text="", status=200 if self._service.is_ready() else 400)

    async def _model_ready(self, request: web.Request) -> web.Response:
        if not self._service.is_model_ready(*_model_of(request)):
            raise RequestError("Model version not ready")
        return web.Response(text="")

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return _json_response(self._service.server_metadata())

    async def _list_models(self, request: web.Request) -> web.Response:
        return _json_response({"models": await self._service.index(only_ready=True)})

    async def _index(self, request: web.Request) -> web.Response:
        only_ready = _check.flag("ready", (await self._fields(request)).get("ready", False))
        return _json_response(await self._service.index(only_ready=only_ready))

    async def _load(self, request: web.Request) -> web.Response:
        await self._service.load(request.match_info["name"], await self._parameters(request))
        return web.Response(text="")

    async def _unload(self, request: web.Request) -> web.Response:
        await self._service.unload(request.match_info["name"], await self._parameters(request))
        return web.Response(text="")

    async def _infer(self, request: web.Request) -> web.Response:
        body, (name, version) = await self._body(request), _model_of(request)
        route = await self._service.route(name, version)
        json_size = request.headers.get(http_codec.JSON_SIZE_HEADER)
        call, choice = http_codec.read_infer(body, json_size, name)
        reply = _WholeReply()
        await self._service.infer(route, caller_of(request), version, call, Mode.INFER, reply.open)
        data, size = http_codec.write_infer(reply.head, reply.outputs, choice)
        if size is None:
            return web.Response(body=data, content_type="application/json", headers=reply.headers)
        headers = reply.headers | {http_codec.JSON_SIZE_HEADER: str(size)}
        return web.Response(body=data, content_type="application/octet-stream", headers=headers)

    async def _generate(self, request: web.Request) -> web.Response:
        reply = _WholeReply()
        await self._run_generate(request, Mode.GENERATE, reply)
        data = http_codec.write_generate(_flattened(reply.head), reply.outputs)
        return web.Response(body=data, content_type="application/json", headers=reply.headers)

    async def _generate_stream(self, request: web.Request) -> web.StreamResponse:
        reply = _EventReply(request)
        try:
            await self._run_generate(request, Mode.STREAM, reply)
        except ConnectionError:
            if not reply.response.prepared:
                raise
        except StokerError as error:
            if not reply.response.prepared:
                raise
            await reply.response.write_eof(_event(encode_json({"error": sendable(str(error))})))
        return reply.response

    async def _run_generate(
        self, request: web.Request, mode: Mode, reply: "_WholeReply | _EventReply"
    ) -> None:
        body, (name, version) = await self._body(request), _model_of(request)
        route = await self._service.route(name, version)
        call = http_codec.read_generate(body, route.pipeline.signature)
        await self._service.infer(route, caller_of(request), version, call, mode, reply.open)

    async def _body(self, request: web.Request) -> bytes:
        return await request.clone(client_max_size=self._max_input_bytes).read()

    async def _fields(self, request: web.Request) -> Json:
        body = await self._body(request)
        return decode_object(body) if body.strip() else {}

    async def _parameters(self, request: web.Request) -> Json:
        parameters = (await self._fields(request)).get("parameters") or {}
        if not isinstance(parameters, dict):
            raise _check.refuse("parameters", "an object", parameters)
        return parameters


class _WholeReply:
    def open(self, head: Json, headers: dict[str, str]) -> Send:
        self.head, self.headers = head, headers
        return self._keep

    async def _keep(self, outputs: Sequence[Output], is_final: bool) -> None:
        self.outputs = outputs


class _EventReply:
    """Its headers wait for the first event, so that an error before that gets its own status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=EVENT_HEADERS)
        self._request = request
        self._lock = asyncio.Lock()

    def open(self, head: Json, headers: dict[str, str]) -> Send:
        self._head = _flattened(head)
        self.response.headers.update(headers)
        return self._send

    async def _send(self, outputs: Sequence[Output], is_final: bool) -> None:
        event = _event(http_codec.write_generate(self._head, outputs))
        async with self._lock:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            await (self.response.write_eof if is_final else self.response.write)(event)


async def _about(
    answer: Callable[[str, str], Awaitable[Json]], request: web.Request
) -> web.Response:
    return _json_response(await answer(*_model_of(request)))


async def _no_shared_memory(request: web.Request) -> web.Response:
    raise no_shared_memory()


async def _no_settings(request: web.Request) -> web.Response:
    raise no_settings()


def _model_of(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("name", ""), request.match_info.get("version", "")


def _flattened(head: Json) -> Json:
    fields = head.copy()
    parameters = fields.pop("parameters", {})
    return fields | parameters


def _event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"


def _json_response(body: object) -> web.Response:
    return web.Response(body=encode_json(body), content_type="application/json")
