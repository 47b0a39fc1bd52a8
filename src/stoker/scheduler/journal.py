"""What has entered and left the prefix index, for routers. It is kept only once one has asked."""

from collections import deque
from itertools import islice
from typing import Any

from msgspec import Struct

from stoker.core.request import Request
from stoker.scheduler.prefix import PrefixIndex
from stoker.scheduler.sequence import Sequence

_KEY_BYTES = 8  # A wrong match only sends a request to the wrong server.
_MAX_EVENTS = 2**16


class PageEvents(Struct, array_like=True, tag="pages"):
    cursor: int  # Where to go on from.
    is_whole: bool  # Whether `added` is the whole index.
    added: list[bytes]
    removed: list[bytes]


class _Journal(dict[bytes, Any]):
    """Takes the place of an index's own dict."""

    def __init__(self, pages: dict[bytes, Any]) -> None:
        super().__init__(pages)
        self.events: deque[bytes] = deque(maxlen=_MAX_EVENTS)
        self.count = 0

    def __setitem__(self, key: bytes, page: Any) -> None:
        super().__setitem__(key, page)
        self.events.append(key)
        self.count += 1

    def __delitem__(self, key: bytes) -> None:
        super().__delitem__(key)
        self.events.append(key)
        self.count += 1


def events_since(index: PrefixIndex, cursor: int | None) -> PageEvents:
    """A reader that is new, or too far behind, gets the whole index."""
    if not isinstance(journal := index._pages, _Journal):
        journal = index._pages = _Journal(journal)
    if cursor is None or not 0 <= journal.count - cursor <= len(journal.events):
        return PageEvents(journal.count, True, [key[:_KEY_BYTES] for key in journal], [])
    events = PageEvents(journal.count, False, [], [])
    for key in set(islice(reversed(journal.events), journal.count - cursor)):
        (events.added if key in journal else events.removed).append(key[:_KEY_BYTES])
    return events


def page_keys(request: Request, page_size: int) -> list[bytes]:
    """The keys, as events have them, of the pages that an engine would look for."""
    length = len(request.prompt_ids) + len(request.output_ids)
    sequence, index = Sequence(request, 0, length, length, 0), PrefixIndex(page_size, True)
    sequence.load_tokens()
    keys = (index.wanted_key(sequence, page) for page in range(length // page_size))
    return [key[:_KEY_BYTES] for key in keys if key]
