"""Caches that a page need not keep for as long as it lives.

A model may have a second, smaller pool, whose items are *twins* of pages: the keys and values of
windowed layers, or a snapshot of the recurrent layers' states after the page's last token. A prefix
hit ends where the twins allow a sequence to go on.

Steps run in order, so a twin may go to another page as soon as no later step can need it.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict

import numpy as np

from stoker.core.plan import Plan
from stoker.core.status import Capacity
from stoker.scheduler.sequence import Sequence


class Twins(ABC):
    def __init__(self, numbers: range, page_size: int) -> None:
        self._page_size = page_size
        self._twins: dict[int, int] = {}  # By page.
        self._blank = list(reversed(numbers))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Pages whose twins may be evicted.
        self._pages: dict[int, list[int]] = {}  # By slot: the slot table's own lists.
        self._copies: list[tuple[int, int]] = []

    def __contains__(self, page: object) -> bool:
        return page in self._twins

    def twin_of(self, page: int) -> int:
        return self._twins[page]

    def drop(self, page: int) -> None:
        """For a page that no sequence holds the twin of."""
        if page in self._twins:
            del self._idle[page]
            self._blank.append(self._twins.pop(page))

    @abstractmethod
    def can_resume(self, pages: list[int], start: int) -> bool:
        """Whether a sequence can go on from position `start`, with these pages before it."""

    @abstractmethod
    def seat(
        self, sequence: Sequence, pages: list[int], start: int, original: int | None, branch: int
    ) -> None:
        """`original` is the twin of any page that its last is a copy of.

        Others have shared its first `branch` tokens, or with -1, nobody ever will.
        """

    @abstractmethod
    def extend(self, plan: Plan) -> None:
        """Gives a finished plan's rows the twins that they write."""

    def release(self, slot: int) -> None:
        del self._pages[slot]

    def _take(self, page: int) -> int:
        """The page's twin, or a new one for it. It is not idle."""
        if page in self._twins:
            self._idle.pop(page, None)
        else:
            if not self._blank:
                self.drop(next(iter(self._idle)))
            self._twins[page] = self._blank.pop()
        return self._twins[page]


class WindowPages(Twins):
    """A sequence holds the twins of its pinned pages and of its window. The pool has room for that
    in every slot, so admission need not count them."""

    def __init__(self, capacity: Capacity) -> None:
        assert capacity.windows is not None
        super().__init__(range(capacity.windows.num_pages), capacity.page_size)
        self._size = capacity.windows.size
        self._num_pinned = -(-capacity.windows.num_pinned // capacity.page_size)
        self._num_holders: Counter[int] = Counter()
        # For each slot, the indexes of the window's first page, and of the page after its last.
        self._firsts, self._ends = np.zeros((2, capacity.max_batch_size), np.int32)
        self._updates: list[int] = []

    def can_resume(self, pages: list[int], start: int) -> bool:
        held = self._held(self._first_at(start), -(-start // self._page_size))
        return all(pages[index] in self._twins for index in reversed(held))

    def seat(
        self, sequence: Sequence, pages: list[int], start: int, original: int | None, branch: int
    ) -> None:
        slot, first, end = sequence.slot, self._first_at(start), -(-start // self._page_size)
        self._pages[slot], self._firsts[slot], self._ends[slot] = pages, first, end
        for index in self._held(first, start // self._page_size):
            self._hold(slot, index)
        if original is not None:
            self._copies.append((original, self._hold(slot, end - 1)))

    def extend(self, plan: Plan) -> None:
        slots, ends = plan.slots, plan.starts + plan.lengths
        firsts = np.maximum(ends - self._size + 1, 0) // self._page_size
        for row, wish in plan.wishes.items():
            ends[row] += wish.size
        ends = np.maximum(-(-ends // self._page_size), self._ends[slots])
        for row in np.flatnonzero(ends > self._ends[slots]).tolist():
            for index in range(self._ends[slots[row]], ends[row]):
                self._hold(int(slots[row]), index)
        # This step still reads what it passes, so that is given back only now.
        for row in np.flatnonzero(firsts > self._firsts[slots]).tolist():
            for index in range(max(self._firsts[slots[row]], self._num_pinned), firsts[row]):
                self._let_go(self._pages[slots[row]][index])
        self._firsts[slots], self._ends[slots] = firsts, ends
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


class Snapshots(Twins):
    """A running sequence's state is in its slot. A snapshot is copied there as it is seated.

    One is kept where the prompt's last full page ends, and one where the prompt left another
    sequence's. One more follows the sequence from page to page, for a pause or the next turn.
    """

    def __init__(self, capacity: Capacity) -> None:
        first, self._count = capacity.max_batch_size, capacity.num_snapshots
        super().__init__(range(first, first + self._count), capacity.page_size)
        self._kept_ends: dict[int, set[int]] = {}  # By slot, for those that others may share.
        self._following: dict[int, int] = {}  # By slot: the page whose snapshot is to move on.
        self._shared: set[int] = set()  # Such pages, once another sequence has begun from them.
        self._will_fork = np.zeros(capacity.max_batch_size, np.bool_)

    def can_resume(self, pages: list[int], start: int) -> bool:
        return pages[(start - 1) // self._page_size] in self._twins

    def seat(
        self, sequence: Sequence, pages: list[int], start: int, original: int | None, branch: int
    ) -> None:
        slot, size = sequence.slot, self._page_size
        self._pages[slot], self._will_fork[slot] = pages, sequence.request.fork is not None
        if branch >= 0:
            self._kept_ends[slot] = {branch, (len(sequence.request.prompt_ids) - 1) // size * size}
        if original is not None:
            self._copies.append((original, slot))
        elif start:
            page = pages[start // size - 1]
            self._copies.append((self._twins[page], slot))
            self._idle.move_to_end(page)
            self._shared.add(page)

    def extend(self, plan: Plan) -> None:
        size, ends = self._page_size, plan.starts + plan.lengths
        forks, last_tokens = plan.samples & self._will_fork[plan.slots], np.cumsum(plan.lengths) - 1
        for row in np.flatnonzero(forks | (ends // size > plan.starts // size)).tolist():
            slot, start, end = int(plan.slots[row]), int(plan.starts[row]), int(ends[row])
            if (kept := self._kept_ends.get(slot)) is None:
                continue
            for place in sorted({*kept, end // size * size, end * int(forks[row])}):
                if start < place <= end and len(plan.snapshots) < self._count:
                    twin = self._save(slot, (place - 1) // size, place in kept or bool(forks[row]))
                    plan.snapshots.append((int(last_tokens[row]) - end + place, twin))
        plan.state_copies, self._copies = self._copies, []

    def release(self, slot: int) -> None:
        self._kept_ends.pop(slot, None)
        self._following.pop(slot, None)
        super().release(slot)

    def _save(self, slot: int, index: int, is_kept: bool) -> int:
        page, previous = self._pages[slot][index], self._following.pop(slot, None)
        if previous is not None and previous not in self._shared:
            self.drop(previous)
        if not is_kept:
            self._following[slot] = page
        self._shared.discard(page)
        twin = self._take(page)
        self._idle[page] = None
        return twin


def twins_for(capacity: Capacity) -> Twins | None:
    if capacity.num_snapshots:
        return Snapshots(capacity)
    return WindowPages(capacity) if capacity.windows else None
