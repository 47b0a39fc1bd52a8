"""The prefix index: which page holds which tokens.

A full page is keyed by a SHA-256 of its parent's key and its own tokens and images, so a key stands
for the whole prefix and nobody can craft a collision. A page enters once the step that fills it is
planned: steps run in order, so any later step finds it written.

A fork shares its parent's full pages in the same way, even with reuse off, and copies the last
page, which is keyed by the parent's id. Whatever has been evicted by then is computed again.
"""

from collections.abc import Container
from hashlib import sha256

from stoker.core.request import Request
from stoker.scheduler.journal import KEY_BYTES, Journal, PageEvents
from stoker.scheduler.sequence import Sequence


def _last_page_key(request_id: int | None) -> bytes:
    return f"last page of {request_id}".encode()


def page_keys(request: Request, page_size: int) -> list[bytes]:
    """The keys, as events have them, of the pages that an engine would look for."""
    length = len(request.prompt_ids) + len(request.output_ids)
    sequence, index = Sequence(request, 0, length, length, 0), PrefixIndex(page_size, True)
    sequence.load_tokens()
    keys = (index.wanted_key(sequence, page) for page in range(length // page_size))
    return [key[:KEY_BYTES] for key in keys if key]


class PrefixIndex:
    def __init__(self, page_size: int, enabled: bool, twins: Container[int] | None = None) -> None:
        self._twins = twins
        self._page_size = page_size
        self._enabled = enabled
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._journal: Journal | None = None

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def key_of(self, page: int) -> bytes:
        return self._keys.get(page, b"")

    def match(self, sequence: Sequence) -> list[int]:
        """The pages of its longest indexed prefix that leaves a token to sample from."""
        pages: list[int] = []
        for index in range(self._count_reusable(sequence)):
            page = self._pages.get(self._key(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def wanted_key(self, sequence: Sequence, index: int) -> bytes | None:
        """The key of one of its pages, if it could take that page from another sequence."""
        return self._key(sequence, index) if index < self._count_reusable(sequence) else None

    def promised_key(self, sequence: Sequence, index: int) -> bytes | None:
        """The key under which one of its pages will enter, if its known tokens fill that page."""
        is_full = (index + 1) * self._page_size <= sequence.length
        return self._key(sequence, index) if is_full and self.is_indexed(sequence) else None

    def add(self, sequence: Sequence, pages: list[int], start: int, end: int) -> None:
        """Index the pages that its positions from `start` to `end` complete."""
        if self.is_indexed(sequence):
            for index in range(start // self._page_size, end // self._page_size):
                self._enter(self._key(sequence, index), pages[index])

    def add_last_page(self, request_id: int, page: int) -> None:
        self._enter(_last_page_key(request_id), page)

    def last_page(self, request_id: int | None) -> int | None:
        return self._pages.get(_last_page_key(request_id))

    def remove(self, page: int) -> None:
        if page in self._keys:
            del self._pages[key := self._keys.pop(page)]
            if self._journal:
                self._journal.note(key)

    def events_since(self, cursor: int | None) -> PageEvents:
        self._journal = self._journal or Journal()
        return self._journal.since(cursor, self._pages)

    def is_indexed(self, sequence: Sequence) -> bool:
        return self._enabled or sequence.request.fork is not None

    def _count_reusable(self, sequence: Sequence) -> int:
        is_scoring = sequence.request.prompt_detail is not None and not sequence.output_length
        may_reuse = self.is_indexed(sequence) and not is_scoring
        return (sequence.length - 1) // self._page_size if may_reuse else 0

    def _enter(self, key: bytes, page: int) -> None:
        if (old := self._pages.get(key)) is not None:
            if self._twins is None or old in self._twins:
                return
            del self._keys[old]  # It has lost its twin, and the new page will have one.
        self._pages[key], self._keys[page] = page, key
        if self._journal:
            self._journal.note(key)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.page_keys
        while len(keys) <= index:
            start = len(keys) * self._page_size
            tokens = sequence.tokens[start : start + self._page_size].tobytes()
            for image in sequence.request.images:
                if image.start < start + self._page_size and start < image.end:
                    tokens += image.key + image.start.to_bytes(4)
            keys.append(sha256((keys[-1] if keys else self._root(sequence)) + tokens).digest())
        return keys[index]

    def _root(self, sequence: Sequence) -> bytes:
        """Whatever shapes a page besides its tokens."""
        request = sequence.request
        fork, adapter, scope = request.fork, request.adapter, request.cache_scope or bytes(32)
        family = 0 if self._enabled or fork is None else fork.family
        return family.to_bytes(32, signed=True) + (adapter.key if adapter else bytes(32)) + scope
