"""Errors in OpenAI's shape."""

from typing import Any

import msgspec
from aiohttp import web

from stoker.core.checks import quoted
from stoker.core.errors import EngineError, RequestError


class UnknownModelError(RequestError):
    pass


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    # A template's own message can quote anything, even text that JSON cannot carry.
    message = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> web.Response:
    body = msgspec.json.encode(error_body(status, message, param, code))
    return web.Response(status=status, body=body, content_type="application/json")


def response_for(error: Exception, request: web.Request) -> web.Response:
    """The status is 500 only for a fault of Stoker's own."""
    match error:
        case UnknownModelError():
            return error_response(404, str(error), "model", "model_not_found")
        case RequestError():
            return error_response(400, str(error), error.param)
        case EngineError():
            return error_response(503, str(error))
        case web.HTTPNotFound():
            return error_response(
                404, f"There is no route {quoted(request.path)}. The API's base URL ends in /v1."
            )
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(error.allowed_methods))
            response = error_response(405, f"{quoted(request.path)} takes only {allowed}.")
            response.headers["Allow"] = error.headers["Allow"]
            return response
        case web.HTTPRequestEntityTooLarge():
            limit = request.client_max_size // 2**20
            return error_response(413, f"The request's body is larger than {limit} MiB.")
        case web.RequestPayloadError() | ConnectionError():
            return error_response(400, "The request's body is cut off or wrongly encoded.")
    return error_response(500, "Stoker failed on this request. The server's log has the cause.")
