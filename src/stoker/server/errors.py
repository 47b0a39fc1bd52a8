"""The status and body for each failure, in the shape of the protocol that the route belongs to."""

import difflib

from aiohttp import web

from stoker.core.checks import quoted
from stoker.core.errors import EngineError, OutputError, RequestError, StokerError
from stoker.protocols.anthropic import errors as anthropic
from stoker.protocols.job import UnknownModelError, encode_json, sendable
from stoker.protocols.openai import errors as openai
from stoker.protocols.refusals import AuthenticationError, DeadlineError, ForbiddenError, QueueError
from stoker.protocols.triton import errors as triton


def response_for(error: Exception, request: web.Request) -> web.Response:
    status, message = _explain(error, request)
    if is_triton_route(request):
        status = triton.status_of(error)[0] if isinstance(error, StokerError) else status
        body = encode_json({"error": sendable(message)})
    else:
        protocol = anthropic if is_from_anthropic_client(request) else openai
        body = encode_json(protocol.error_body(status, message, error))
    response = web.Response(status=status, body=body, content_type="application/json")
    if isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    elif isinstance(error, QueueError):
        response.headers["Retry-After"] = str(error.retry_seconds)
    elif isinstance(error, AuthenticationError):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def is_triton_route(request: web.Request) -> bool:
    return request.path.split("/")[1:2] == ["v2"]


def is_from_anthropic_client(request: web.Request) -> bool:
    """Both APIs have /v1/models, where only a header tells their clients apart."""
    return "/v1/messages" in request.path or "anthropic-version" in request.headers


def _advice_on_route(request: web.Request) -> str:
    path = request.path[:200]
    known = {resource.canonical for resource in request.app.router.resources()}
    if f"/v1{path}" in known or path.startswith("/v1/v1/"):
        return "The base URL ends in /v1 for OpenAI's clients, and has no /v1 for Anthropic's."
    if near := difflib.get_close_matches(path, known, 1, 0.82):
        return f"Did you mean {near[0]}?"
    if "/v1/completions" not in known:
        return "This port has only /metrics and /health."
    return (
        "Stoker generates text, at /v1/chat/completions, /v1/completions, /v1/responses and "
        "/v1/messages, and has a chat box at /."
    )


def _explain(error: Exception, request: web.Request) -> tuple[int, str]:
    """The status is 500 only for a fault of Stoker's own."""
    match error:
        case UnknownModelError():
            return 404, str(error)
        case AuthenticationError():
            return 401, str(error)
        case triton.RestrictedError() | ForbiddenError():
            return 403, str(error)
        case QueueError():
            return 429, str(error)
        case DeadlineError():
            return 504, str(error)
        case RequestError() | OutputError():
            return 400, str(error)
        case EngineError():
            return 503, str(error)
        case StokerError():
            return 500, str(error)
        case web.HTTPNotFound() if is_triton_route(request):
            return 404, f"Not Found: there is no route {quoted(request.path)}."
        case web.HTTPNotFound():
            return 404, f"There is no route {quoted(request.path)}. {_advice_on_route(request)}"
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(error.allowed_methods))
            return 405, f"{quoted(request.path)} takes only {allowed}."
        case web.HTTPRequestEntityTooLarge() if is_triton_route(request):
            return 413, "The request's body is larger than the server's --http-max-input-size."
        case web.HTTPRequestEntityTooLarge():
            return 413, f"The request's body is larger than {request.client_max_size // 2**20} MiB."
        case web.RequestPayloadError() | ConnectionError():
            return 400, "The request's body is cut off or wrongly encoded."
    return 500, triton.message_of(error)
