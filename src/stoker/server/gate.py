"""What every HTTP request passes on its way in and out: origin, key, id, and errors' shape."""

import logging
import socket
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.core.errors import StokerError
from stoker.server.access.caller import Caller, request_id_from
from stoker.server.access.keys import ANONYMOUS, OPEN_APIS, Keys
from stoker.server.access.origins import Origins
from stoker.server.access.restrictions import check_access
from stoker.server.activity import Activity
from stoker.server.errors import response_for
from stoker.server.listener import is_on_loopback
from stoker.server.settings import AccessOptions, ServerOptions

logger = logging.getLogger(__name__)

Table = Sequence[tuple[str, web.RouteDef]]  # Each route with the group of calls that it belongs to.

_CALLER = web.RequestKey("caller", Caller)
_MAX_BODY_BYTES = 32 * 2**20


def caller_of(request: web.Request) -> Caller:
    return request[_CALLER]


class Gate:
    """For one port. Without `has_keys`, only other origins are kept from it."""

    def __init__(
        self,
        options: ServerOptions,
        listener: socket.socket,
        activity: Activity,
        *,
        has_keys: bool,
        on_rejection: Callable[[web.Request], None] = lambda request: None,
    ) -> None:
        self._options, self._activity, self._on_rejection = options, activity, on_rejection
        self._keys = Keys(options.access if has_keys else AccessOptions())
        self._restrictions = options.http_restrictions if has_keys else []
        self._origins = Origins(
            options.access,
            is_on_loopback=is_on_loopback(listener),
            needs_keys=has_keys and bool(options.access.tenants),
        )
        self._apis: dict[Handler, str] = {}

    def application(self, table: Table) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        app.add_routes([route for _, route in table])
        app.on_response_prepare.append(self._add_headers)
        self._apis = {route.handler: api for api, route in table}
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers, api = request.headers, self._apis.get(request.match_info.handler, "unknown")
        try:
            self._origins.check(headers)
            if request.method == "OPTIONS" and "Access-Control-Request-Method" in headers:
                return _preflight(request)  # Browsers send no key with it.
            request[_CALLER] = Caller.of(self._keys.identify(api, headers), headers)
            check_access(self._restrictions, api, headers)
            with self._activity:
                return await handler(request)
        except Exception as error:
            response = response_for(error, request)
            fields = {"request_id": _id_of(request), "path": request.path[:200]}
            if response.status == 500 and not isinstance(error, StokerError):
                logger.exception("A request has failed.", extra={"fields": fields})
                return response
            if request.method == "POST" and api == "inference" and response.status < 500:
                self._on_rejection(request)
            if self._options.logs_requests and api not in OPEN_APIS:
                # Not the message, which may quote a prompt.
                refusal = fields | {"status": response.status}
                logger.info("A request got an error.", extra={"fields": refusal})
            return response

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = _id_of(request)
        response.headers["X-Content-Type-Options"] = "nosniff"
        if (origin := request.headers.get("Origin")) and self._origins.allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers["Vary"] = "Origin"


def _id_of(request: web.Request) -> str:
    if _CALLER not in request:
        request[_CALLER] = Caller(ANONYMOUS, request_id_from(request.headers.get("x-request-id")))
    return caller_of(request).request_id


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
