"""What a process of the load generator is given, and what it records, over any transport."""

from collections.abc import Awaitable, Callable

from msgspec import Struct


class Job(Struct, kw_only=True):
    url: str
    headers: dict[str, str]
    bodies: list[bytes]
    timeout_s: float  # The longest silence in a response.
    num_users: int = 0  # Each sends its next request when its last one ends; or else
    send_at_s: list[float] = []  # each request leaves this long after the start.


class Trace(Struct, array_like=True):
    """The life of one request."""

    sent: float
    first_token: float = 0.0
    last_token: float = 0.0
    finished: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # Triton's protocol does not count them.
    gaps_s: bytes = b""  # float32: the time between one chunk of output and the next.
    error: str | None = None
    num_choices: int = 1  # They share `output_tokens`, and are generated side by side.


class JobResult(Struct):
    traces: list[Trace]
    cpu_share: float  # Near 1, this process and not the server set the pace.


class StreamError(Exception):
    """A response that cannot be measured."""


# Sends a body, and fills in its trace.
Sender = Callable[[bytes, Trace], Awaitable[None]]


def printable(message: str) -> str:
    """On one line, and with no terminal control characters."""
    return "".join(char if char.isprintable() else " " for char in message[:300]).strip()
