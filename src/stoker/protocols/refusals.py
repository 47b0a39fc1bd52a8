"""The reasons for which a server turns away a request that is valid, whatever its protocol."""

from stoker.core.errors import EngineError, StokerError


class AuthenticationError(StokerError):
    """The request has no key, or one that is not known."""


class ForbiddenError(StokerError):
    """The request's key or origin does not allow this call."""


class QueueError(EngineError):
    """The queue is full, a quota is used up, or a request has waited for too long."""

    def __init__(self, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class DeadlineError(EngineError):
    """A request has not ended by the time that it set itself."""
