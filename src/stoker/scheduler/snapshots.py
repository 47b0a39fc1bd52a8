"""The states of recurrent layers: which are kept, where, and when they are copied.

A running sequence's state is in its slot. A snapshot is copied there as it is seated. One is kept
where the prompt's last full page ends, and one where the prompt left another sequence's. One more
follows the sequence from page to page, for a pause or the next turn. Evicted ones go to any host
memory, and come from there straight to a slot.

A state cannot give back a token, so a step keeps the state after each token of a draft, and the
verdict picks among them.
"""

from collections import OrderedDict

import numpy as np

from stoker.core.plan import Plan, Verdict
from stoker.core.status import Capacity
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.twins import Twins


class Snapshots(Twins):
    def __init__(self, capacity: Capacity) -> None:
        first, self._count = capacity.max_batch_size, capacity.num_snapshots
        super().__init__(range(first, first + self._count), capacity.page_size)
        self._kept_ends: dict[int, set[int]] = {}  # By slot, for those that others may share.
        self._following: dict[int, int] = {}  # By slot: the page whose snapshot is to move on.
        self._shared: set[int] = set()  # Such pages, once another sequence has begun from them.
        self._will_fork = np.zeros(capacity.max_batch_size, np.bool_)
        self._sources: dict[int, int] = {}  # By target: the next step's copies.
        self._first_draft_state = first + self._count
        self._drafted: dict[int, tuple[int, int]] = {}  # By slot: its row's start and first state.
        self.on_host: OrderedDict[bytes, int] = OrderedDict()  # By key, least recently used first.
        self._blank_on_host = [capacity.num_states + i for i in range(capacity.num_host_snapshots)]

    def evict(self, page: int) -> None:
        key, blank = self.key_of(page), self._blank_on_host
        if key and page in self._twins and key not in self.on_host and (blank or self.on_host):
            self.on_host[key] = blank.pop() if blank else self.on_host.popitem(last=False)[1]
            self._copy(self._twins[page], self.on_host[key])
        super().evict(page)

    def forget_on_host(self, key: bytes) -> None:
        if key in self.on_host:
            self._blank_on_host.append(self.on_host.pop(key))

    def can_resume(self, pages: list[int], start: int) -> bool:
        page = pages[(start - 1) // self._page_size]
        return page in self._twins or self.key_of(page) in self.on_host

    def begin(self, slot: int, cached: list[int], source: int | None) -> None:
        if source is None and not cached:
            return
        page = cached[-1] if source is None else source
        if page not in self._twins:
            self.on_host.move_to_end(key := self.key_of(page))
            self._copy(self.on_host[key], slot)
            return
        self._copy(self._twins[page], slot)
        if source is None:
            self._idle.move_to_end(page)
            self._shared.add(page)

    def seat(self, sequence: Sequence, pages: list[int], start: int, branch: int) -> None:
        slot, size = sequence.slot, self._page_size
        self._pages[slot], self._will_fork[slot] = pages, sequence.request.fork is not None
        if branch >= 0:
            self._kept_ends[slot] = {branch, (len(sequence.request.prompt_ids) - 1) // size * size}

    def extend(self, plan: Plan) -> None:
        size, ends = self._page_size, plan.starts + plan.lengths
        forks, last_tokens = plan.samples & self._will_fork[plan.slots], np.cumsum(plan.lengths) - 1
        for row in np.flatnonzero(forks | (ends // size > plan.starts // size)).tolist():
            slot, start, end = int(plan.slots[row]), int(plan.starts[row]), int(ends[row])
            if (kept := self._kept_ends.get(slot)) is None or row in plan.wishes:
                continue
            for place in sorted({*kept, end // size * size, end * int(forks[row])}):
                if start < place <= end and len(plan.snapshots) < self._count:
                    twin = self._save(slot, (place - 1) // size, place in kept or bool(forks[row]))
                    plan.snapshots.append((int(last_tokens[row]) - end + place, twin))
        state = self._first_draft_state
        for row, wish in plan.wishes.items():
            plan.draft_states[row], self._drafted[wish.slot] = state, (int(plan.starts[row]), state)
            state += wish.size
        plan.state_copies = [(source, target) for target, source in self._sources.items()]
        self._sources = {}

    def accept(self, slot: int, verdict: Verdict) -> None:
        (start, first), num_hits = self._drafted.pop(slot), len(verdict.token_ids)
        after_each = [*range(first, first + verdict.num_drafted), slot]
        index = (start + 1 + num_hits) // self._page_size - 1  # Of its newest full page.
        last = (index + 1) * self._page_size - 1
        if last >= start and slot in self._kept_ends:
            self._copy(after_each[last - start], self._save(slot, index, is_kept=False))
        if after_each[num_hits] != slot:
            self._copy(after_each[num_hits], slot)

    def release(self, slot: int) -> None:
        self._kept_ends.pop(slot, None)
        self._following.pop(slot, None)
        super().release(slot)

    def _copy(self, source: int, target: int) -> None:
        """A step reads all sources first, so the copy of a copy is taken from the original."""
        self._sources[target] = self._sources.get(source, source)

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
