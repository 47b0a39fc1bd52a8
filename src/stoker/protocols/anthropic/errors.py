"""Errors in Anthropic's shape."""

from stoker.core.errors import PromptTooLongError
from stoker.protocols.job import Json, sendable

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_body(status: int, message: str, cause: Exception | None = None) -> Json:
    if isinstance(cause, PromptTooLongError):
        message = f"prompt is too long: {message}"  # Agents look for these words.
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": sendable(message)}}
