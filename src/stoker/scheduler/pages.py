"""The pool of KV pages.

A page is in use (held by one sequence or shared by several), idle (free, but still in the prefix
index) or blank. Idle pages are evicted only when no blank one is left: least recently used first
and, within a sequence, deepest first.
"""

from collections import OrderedDict

from stoker.scheduler.prefix import PrefixIndex
from stoker.scheduler.twins import Twins


class PagePool:
    def __init__(self, num_pages: int, index: PrefixIndex, twins: Twins | None = None) -> None:
        self._index, self._twins = index, twins
        self._num_holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._num_holders) - self.num_free

    def count_in_use(self, pages: list[int]) -> int:
        return sum(self._num_holders[page] > 0 for page in pages)

    def count_unshared(self, pages: list[int]) -> int:
        return sum(self._num_holders[page] == 1 for page in pages)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            if self._twins:
                self._twins.evict(page)
            self._index.remove(page)
        self._num_holders[page] = 1
        return page

    def allocate_for_loan(self, count: int) -> list[int] | None:
        """Pages that are written at once, and not by a step. None if that must wait."""
        return [self.allocate() for _ in range(count)]

    def share(self, pages: list[int]) -> None:
        """Hold pages that the index supplied."""
        for page in pages:
            self._idle.pop(page, None)
            self._num_holders[page] += 1

    def forget(self, page: int) -> None:
        """Take a page out of the index, since nobody will ask for it again."""
        self._index.remove(page)
        if page in self._idle:
            del self._idle[page]
            self._erase(page)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._num_holders[page] -= 1
            if self._num_holders[page] == 0:
                if page in self._index:
                    self._idle[page] = None
                else:
                    self._erase(page)

    def _erase(self, page: int) -> None:
        self._blank.append(page)
        if self._twins:
            self._twins.drop(page)
