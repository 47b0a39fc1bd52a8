"""What has entered and left the prefix index, for routers. It is kept only once one has asked."""

from collections import deque
from collections.abc import Collection
from itertools import islice

from msgspec import Struct

KEY_BYTES = 8  # A wrong match only sends a request to the wrong server.
_MAX_EVENTS = 2**16


class PageEvents(Struct, array_like=True, tag="pages"):
    cursor: int  # Where to go on from.
    is_whole: bool  # Whether `added` is the whole index.
    added: list[bytes]
    removed: list[bytes]


class Journal:
    def __init__(self) -> None:
        self._changed: deque[bytes] = deque(maxlen=_MAX_EVENTS)
        self._count = 0

    def note(self, key: bytes) -> None:
        self._changed.append(key)
        self._count += 1

    def since(self, cursor: int | None, indexed: Collection[bytes]) -> PageEvents:
        """A reader that is new, or too far behind, gets the whole index."""
        if cursor is None or not 0 <= self._count - cursor <= len(self._changed):
            return PageEvents(self._count, True, [key[:KEY_BYTES] for key in indexed], [])
        events = PageEvents(self._count, False, [], [])
        for key in set(islice(reversed(self._changed), self._count - cursor)):
            (events.added if key in indexed else events.removed).append(key[:KEY_BYTES])
        return events
