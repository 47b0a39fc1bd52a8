"""Caches that a page need not keep for as long as it lives.

A model may have a second, smaller pool, whose items are *twins* of pages: the keys and values of
windowed layers, or a snapshot of the recurrent layers' states after the page's last token. A prefix
hit ends where the twins allow a sequence to go on.

Steps run in order, so a twin may go to another page as soon as no later step can need it.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable

import numpy as np

from stoker.core.plan import Plan, Verdict
from stoker.core.status import Capacity
from stoker.scheduler.sequence import Sequence


class Twins(ABC):
    def __init__(self, numbers: range, page_size: int) -> None:
        self.key_of: Callable[[int], bytes] = lambda page: b""  # In the prefix index.
        self._page_size = page_size
        self._twins: dict[int, int] = {}  # By page.
        self._blank = list(reversed(numbers))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Pages whose twins may be evicted.
        self._pages: dict[int, list[int]] = {}  # By slot: the slot table's own lists.

    def __contains__(self, page: object) -> bool:
        return page in self._twins

    def drop(self, page: int) -> None:
        """For a page that no sequence holds the twin of."""
        if page in self._twins:
            del self._idle[page]
            self._blank.append(self._twins.pop(page))

    def evict(self, page: int) -> None:
        """As `drop`, for a twin that may be wanted again."""
        self.drop(page)

    @abstractmethod
    def can_resume(self, pages: list[int], start: int) -> bool:
        """Whether a sequence can go on from position `start`, with these pages before it."""

    @abstractmethod
    def begin(self, slot: int, cached: list[int], source: int | None) -> None:
        """Comes before new pages evict anything. Its last page will be a copy of any `source`."""

    @abstractmethod
    def seat(self, sequence: Sequence, pages: list[int], start: int, branch: int) -> None:
        """Others have shared its first `branch` tokens, or with -1, nobody ever will."""

    @abstractmethod
    def extend(self, plan: Plan) -> None:
        """Called with each finished plan."""

    def accept(self, slot: int, verdict: Verdict) -> None:  # noqa: B027
        """Called for each wish, before another step is planned."""

    def release(self, slot: int) -> None:
        del self._pages[slot]

    def _take(self, page: int) -> int:
        """The page's twin, or a new one for it. It is not idle."""
        if page in self._twins:
            self._idle.pop(page, None)
        else:
            if not self._blank:
                self.evict(next(iter(self._idle)))
            self._twins[page] = self._blank.pop()
        return self._twins[page]


class WindowPages(Twins):
    """A sequence holds the twins of its pinned pages and of its window, and during a step those of
    its new tokens. They can run out, as pages can."""

    def __init__(self, capacity: Capacity) -> None:
        assert capacity.windows is not None
        super().__init__(range(capacity.windows.num_pages), capacity.page_size)
        self._size = capacity.windows.size
        self._num_pinned = -(-capacity.windows.num_pinned // capacity.page_size)
        self._num_holders: Counter[int] = Counter()
        # For each slot, the indexes of the window's first page, and of the page after its last.
        self._firsts, self._ends = np.zeros((2, capacity.max_batch_size), np.int32)
        self._updates: list[int] = []
        self._copies: list[tuple[int, int]] = []
        self._original: int | None = None  # The twin that the sequence being seated copies.

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._num_holders)

    def has_room(self, cached: list[int], start: int, end: int) -> bool:
        """For a new sequence that computes these positions after its `cached` pages."""
        held = self._held(self._first_at(start), start // self._page_size)
        num_idle = sum(cached[index] in self._idle for index in held)
        return num_idle + -(-end // self._page_size) - start // self._page_size <= self.num_free

    def cover(self, slot: int, num_pages: int) -> int:
        """Gives a slot twins up to so many pages, as far as they last. Returns how far that is."""
        begin = int(self._ends[slot])
        self._ends[slot] = end = max(min(num_pages, begin + self.num_free), begin)
        for index in range(begin, end):
            self._hold(slot, index)
        return end

    def can_resume(self, pages: list[int], start: int) -> bool:
        held = self._held(self._first_at(start), -(-start // self._page_size))
        return all(pages[index] in self._twins for index in reversed(held))

    def begin(self, slot: int, cached: list[int], source: int | None) -> None:
        self._original = None if source is None else self._twins[source]

    def seat(self, sequence: Sequence, pages: list[int], start: int, branch: int) -> None:
        slot, first, end = sequence.slot, self._first_at(start), -(-start // self._page_size)
        self._pages[slot], self._firsts[slot], self._ends[slot] = pages, first, end
        for index in self._held(first, start // self._page_size):
            self._hold(slot, index)
        if self._original is not None:
            self._copies.append((self._original, self._hold(slot, end - 1)))

    def extend(self, plan: Plan) -> None:
        slots, ends = plan.slots, plan.starts + plan.lengths
        firsts = np.maximum(ends - self._size + 1, 0) // self._page_size
        # This step still reads what it passes, so that is given back only now.
        for row in np.flatnonzero(firsts > self._firsts[slots]).tolist():
            for index in range(max(self._firsts[slots[row]], self._num_pinned), firsts[row]):
                self._let_go(self._pages[slots[row]][index])
        self._firsts[slots] = firsts
        if self._updates:
            plan.window_updates = np.array(self._updates, np.int32).reshape(-1, 3)
        plan.window_copies, self._updates, self._copies = self._copies, [], []

    def release(self, slot: int) -> None:
        for index in reversed(self._held(self._firsts[slot], self._ends[slot])):
            self._let_go(self._pages[slot][index])
        super().release(slot)

    def _first_at(self, start: int) -> int:
        return max(start - self._size + 1, 0) // self._page_size

    def _held(self, first: int, end: int) -> list[int]:
        return [*range(min(self._num_pinned, first)), *range(first, end)]

    def _hold(self, slot: int, index: int) -> int:
        page = self._pages[slot][index]
        self._num_holders[page] += 1
        self._updates += (slot, index, twin := self._take(page))
        return twin

    def _let_go(self, page: int) -> None:
        self._num_holders[page] -= 1
        if not self._num_holders[page]:
            del self._num_holders[page]
            self._idle[page] = None
