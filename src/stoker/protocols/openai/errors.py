"""Errors in OpenAI's shape."""

from stoker.core.errors import PromptTooLongError, RequestError
from stoker.protocols.job import Json, UnknownModelError, sendable
from stoker.protocols.refusals import AuthenticationError, DeadlineError, QueueError

_CODES = {
    UnknownModelError: "model_not_found",
    PromptTooLongError: "context_length_exceeded",
    AuthenticationError: "invalid_api_key",
    QueueError: "rate_limit_exceeded",
    DeadlineError: "deadline_exceeded",
}


def error_body(status: int, message: str, cause: Exception | None = None) -> Json:
    error = {
        "message": sendable(message),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": cause.param if isinstance(cause, RequestError) else None,
        "code": next((code for kind, code in _CODES.items() if isinstance(cause, kind)), None),
    }
    return {"error": error}
