"""Errors whose message is meant for the user: it names the cause and says what to do."""


class StokerError(Exception):
    """Base of every error that is shown without a traceback."""


class ConfigError(StokerError, ValueError):
    """A setting is out of range, or cannot be met on this machine."""


class ModelError(StokerError):
    """A model cannot be found, read or run."""


class RequestError(StokerError, ValueError):
    """One request is invalid. `param` names the field at fault, when there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """Agents shorten their history when they see this one."""


class EngineError(StokerError):
    """The engine has failed or has been shut down."""


class OutputError(EngineError):
    """One request's own grammar, logits processor or adapter failed. The engine goes on."""
