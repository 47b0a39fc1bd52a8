"""Counts the requests that a front end is answering, over any transport, so that it can drain."""

from stoker.core.errors import EngineError
from stoker.server.models.control import SHUTTING_DOWN


class Activity:
    """A context manager around each request."""

    def __init__(self) -> None:
        self.num_requests = 0
        self.is_closed = False

    def __enter__(self) -> None:
        if self.is_closed:
            raise EngineError(SHUTTING_DOWN)
        self.num_requests += 1

    def __exit__(self, *exception: object) -> None:
        self.num_requests -= 1
