"""The prefix index: which page holds which tokens.

A full page is keyed by a SHA-256 of its parent's key and its own tokens, so a key stands for the
whole prefix and nobody can craft a collision. A page enters once the step that fills it is planned:
steps run in order, so any later step finds it written.
"""

from hashlib import sha256

from stoker.scheduler.sequence import Sequence


class PrefixIndex:
    def __init__(self, page_size: int, enabled: bool) -> None:
        self._page_size = page_size
        self._enabled = enabled
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def match(self, sequence: Sequence) -> list[int]:
        """The pages of its longest indexed prefix that leaves a token to sample from."""
        pages: list[int] = []
        if self._enabled:
            for index in range((sequence.length - 1) // self._page_size):
                page = self._pages.get(self._key(sequence, index))
                if page is None:
                    break
                pages.append(page)
        return pages

    def add(self, sequence: Sequence, pages: list[int], start: int, end: int) -> None:
        """Index the pages that its positions from `start` to `end` complete."""
        if self._enabled:
            for index in range(start // self._page_size, end // self._page_size):
                key = self._key(sequence, index)
                if key not in self._pages:
                    self._pages[key] = pages[index]
                    self._keys[pages[index]] = key

    def remove(self, page: int) -> None:
        del self._pages[self._keys.pop(page)]

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.page_keys
        while len(keys) <= index:
            start = len(keys) * self._page_size
            tokens = sequence.tokens[start : start + self._page_size].tobytes()
            keys.append(sha256((keys[-1] if keys else bytes(32)) + tokens).digest())
        return keys[index]
