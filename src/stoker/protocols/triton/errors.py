"""The failures that only this protocol tells apart, and the status of every failure."""

from stoker.core.errors import (
    ConfigError,
    EngineError,
    ModelError,
    OutputError,
    RequestError,
    StokerError,
)
from stoker.protocols.job import UnknownModelError
from stoker.protocols.refusals import AuthenticationError, ForbiddenError


class UnsupportedError(RequestError):
    """A call or an input that Triton has and Stoker does not."""


class RestrictedError(RequestError):
    """The call needs a key that the request lacks."""


class HookError(StokerError):
    """The operator's own code has failed."""


# The first match gives HTTP's status and gRPC's.
_STATUSES: tuple[tuple[type[Exception], int, str], ...] = (
    (UnknownModelError, 404, "NOT_FOUND"),
    (UnsupportedError, 501, "UNIMPLEMENTED"),
    (RestrictedError, 403, "UNAVAILABLE"),
    (AuthenticationError, 401, "UNAUTHENTICATED"),
    (ForbiddenError, 403, "PERMISSION_DENIED"),
    (RequestError, 400, "INVALID_ARGUMENT"),
    (OutputError, 400, "INVALID_ARGUMENT"),
    (ModelError, 400, "INVALID_ARGUMENT"),
    (ConfigError, 400, "INVALID_ARGUMENT"),
    (EngineError, 503, "UNAVAILABLE"),
)


def no_shared_memory() -> UnsupportedError:
    return UnsupportedError("Shared memory is not supported. Send tensors in the request itself.")


def no_settings() -> UnsupportedError:
    return UnsupportedError("Triton's tracing and its settings for the log are not supported.")


def status_of(error: Exception) -> tuple[int, str]:
    matches = ((http, grpc) for kind, http, grpc in _STATUSES if isinstance(error, kind))
    return next(matches, (500, "INTERNAL"))


def message_of(error: Exception) -> str:
    if isinstance(error, StokerError):
        return str(error)
    return "Stoker failed on this request. The server's log has the cause."
