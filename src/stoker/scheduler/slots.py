"""The running sequences, one array element a slot, and the pages that they hold.

Counts here include the steps in flight. A sequence gets pages for all its known tokens when it is
seated, so from then on it grows by one page at a time. Leaving takes two calls: `vacate` ends the
sequence's part in planning, and `release` frees its slot and pages once no step names them.
"""

import heapq
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from stoker.core.lora import Adapter
from stoker.core.plan import Ints, Plan, Verdict
from stoker.core.request import Request
from stoker.core.status import Capacity
from stoker.scheduler.adapters import AdapterUnits
from stoker.scheduler.host_tier import TieredPool
from stoker.scheduler.pages import PagePool
from stoker.scheduler.prefix import PrefixIndex
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.snapshots import Snapshots
from stoker.scheduler.twins import WindowPages

Indexes = NDArray[np.intp]


class SlotTable:
    def __init__(
        self,
        capacity: Capacity,
        reuse_pages: bool,
        adapters: AdapterUnits,
        is_loading_pages: Callable[[], bool],
    ) -> None:
        self.adapters = adapters
        num_slots = capacity.max_batch_size
        self.page_size = capacity.page_size
        snapshots = Snapshots(capacity) if capacity.num_snapshots else None
        self.windows = WindowPages(capacity) if capacity.windows else None
        self._twins = snapshots or self.windows
        self.index = PrefixIndex(capacity.page_size, reuse_pages, self._twins)
        if self._twins:
            self._twins.key_of = self.index.key_of
        self.tier = None
        if capacity.num_host_pages:
            self.tier = TieredPool(capacity, self.index, snapshots, is_loading_pages)
        self.pool = self.tier or PagePool(capacity.num_pages, self.index, self._twins)
        self.free_slots = list(range(num_slots))  # A heap.
        self.sequences: dict[int, Sequence] = {}
        self.pages: list[list[int]] = [[] for _ in range(num_slots)]
        self.total_max_pages = 0

        self.occupied = np.zeros(num_slots, np.bool_)
        self.decoding = np.zeros(num_slots, np.bool_)  # Its next row is its last sampled token.
        self.has_stated_output = np.zeros(num_slots, np.bool_)
        self.arrival = np.zeros(num_slots, np.int64)
        self.prompt_length = np.zeros(num_slots, np.int32)
        self.length = np.zeros(num_slots, np.int32)
        self.limit = np.zeros(num_slots, np.int32)
        self.num_computed = np.zeros(num_slots, np.int32)
        self.num_pages = np.zeros(num_slots, np.int32)
        self.max_pages = np.zeros(num_slots, np.int32)
        self.num_borrowed = np.zeros(num_slots, np.int32)  # Pages that others held before it.

        self._page_updates: list[int] = []
        self._admitted: list[tuple[int, Request]] = []
        self._page_copies: list[tuple[int, int]] = []
        self._held_adapters: dict[int, Adapter] = {}
        self._adapter_units: dict[int, tuple[int, ...]] = {}

    @property
    def num_free(self) -> int:
        """The pages that running sequences can still grow by."""
        free = self.pool.num_free
        return min(free, self.windows.num_free) if self.windows else free

    @property
    def num_used(self) -> int:
        """In pages, as the same share of them that the fullest pool has in use."""
        if not (windows := self.windows):
            return self.pool.num_used
        share = windows.num_used / (windows.num_used + windows.num_free)
        return max(self.pool.num_used, round(share * (self.pool.num_used + self.pool.num_free)))

    @property
    def total_restored_tokens(self) -> int:
        return self.tier.total_loaded_pages * self.page_size if self.tier else 0

    def forget_pages(self, pages: Iterable[int]) -> None:
        """No later sequence will find them."""
        for page in filter(self.index.__contains__, pages):
            self.pool.forget(page)

    def forget_forks(self, request_ids: Iterable[int | None]) -> None:
        """These requests will not be forked again."""
        for request_id in request_ids:
            if (page := self.index.last_page(request_id)) is not None:
                self.pool.forget(page)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def max_pages_of(self, sequence: Sequence) -> int:
        return self.pages_for(sequence.limit - 1)  # The last token is never computed.

    def num_pending(self, slot: int) -> int:
        """Its known tokens that no step has been planned for."""
        return int(self.length[slot] - self.num_computed[slot])

    def match(self, sequence: Sequence) -> list[int]:
        """The full pages that it can begin from."""
        pages = self.index.match(sequence)
        if self._twins and self._page_to_copy(sequence, pages) is None:
            while pages and not self._twins.can_resume(pages, len(pages) * self.page_size):
                pages.pop()
        return pages

    def restore(self, sequence: Sequence) -> bool:
        """Brings its pages back from host memory. Whether it should step aside meanwhile."""
        # Loads come first in a step, and could overwrite a page that a fork is to copy.
        may_load = not self._page_copies
        return bool(self.tier and self.tier.restore(sequence, bool(self.decoding.any()), may_load))

    def count_cached(self, sequence: Sequence, cached: list[int]) -> int:
        """How many of its tokens need no computing, given the full pages that it matched."""
        can_copy = self._page_to_copy(sequence, cached) is not None
        return sequence.length - 1 if can_copy else len(cached) * self.page_size

    def seat(self, sequence: Sequence, cached: list[int], num_borrowed: int) -> None:
        # Before allocating, which may evict that page. It is read before anything is written.
        source = self._page_to_copy(sequence, cached)
        num_cached = self.count_cached(sequence, cached)
        slot = sequence.slot = heapq.heappop(self.free_slots)
        self.pool.share(cached)
        if self._twins:
            num_shared = len(self.index.match(sequence)) * self.page_size
            branch = num_shared if self.index.is_indexed(sequence) else -1
            self._twins.begin(slot, cached, source)
        num_pages = self.pages_for(sequence.length)
        pages = cached + [self.pool.allocate() for _ in range(num_pages - len(cached))]
        for index, page in enumerate(pages):
            self._page_updates += (slot, index, page)
        self._admitted.append((slot, sequence.resumed_request()))
        if self._twins:
            self._twins.seat(sequence, pages, num_cached, branch)
        if source is not None:
            self._page_copies.append((source, pages[-1]))
        if (adapter := sequence.request.adapter) is not None:
            self._held_adapters[slot] = adapter
            self._adapter_units[slot] = self.adapters.hold(adapter)

        self.sequences[slot] = sequence
        self.pages[slot] = pages
        self.occupied[slot] = True
        self.has_stated_output[slot] = sequence.stated_output > 0
        self.arrival[slot] = sequence.arrival
        self.prompt_length[slot] = len(sequence.request.prompt_ids)
        self.length[slot] = sequence.length
        self.limit[slot] = sequence.limit
        self.num_computed[slot] = num_cached
        self.num_pages[slot] = num_pages
        self.max_pages[slot] = max_pages = self.max_pages_of(sequence)
        self.num_borrowed[slot] = num_borrowed
        self.total_max_pages += max_pages

    def grow(self, slots: Indexes) -> None:
        """Give each slot one more page."""
        for slot in slots.tolist():
            pages = self.pages[slot]
            pages.append(self.pool.allocate())
            self._page_updates += (slot, len(pages) - 1, pages[-1])
            if self.windows:
                self.windows.cover(slot, len(pages))
        self.num_pages[slots] += 1

    def cover(self, slot: int, num_tokens: int) -> int:
        """How many of its pending tokens, up to so many, have room in every cache."""
        num_tokens = min(num_tokens, self.num_pending(slot))
        if not self.windows:
            return num_tokens
        start = int(self.num_computed[slot])
        num_pages = self.windows.cover(slot, self.pages_for(start + num_tokens))
        return min(num_tokens, num_pages * self.page_size - start)

    def make_room(self, slot: int, num_tokens: int, may_grow: bool) -> int:
        """For how many of so many more tokens it has pages, after taking any that can be spared."""
        num_computed = int(self.num_computed[slot])
        missing = self.pages_for(num_computed + num_tokens) - len(self.pages[slot])
        if may_grow and self.num_free >= missing + len(self.sequences):
            for _ in range(missing):
                self.grow(np.array([slot]))
        return min(num_tokens, len(self.pages[slot]) * self.page_size - num_computed)

    def accept(self, slot: int, verdict: Verdict) -> None:
        self.num_computed[slot] += len(verdict.token_ids)
        self.length[slot] += len(verdict.token_ids)
        self.decoding[slot] &= self.length[slot] < self.limit[slot]
        if self._twins:
            self._twins.accept(slot, verdict)

    def advance(self, slots: Indexes, ends: Ints) -> NDArray[np.bool_]:
        """Count a planned step's rows as computed. Returns which of them sample."""
        lengths = self.length[slots]
        samples = ends == lengths
        lengths += samples
        self.num_computed[slots] = ends
        self.length[slots] = lengths
        self.decoding[slots] = samples & (lengths < self.limit[slots])
        return samples

    def vacate(self, slot: int) -> None:
        sequence = self.sequences.pop(slot)
        sequence.slot = -1
        # Output pages are indexed here, not as they fill, which keeps hashing out of most steps.
        end = min(sequence.length, int(self.num_computed[slot]))
        self.index.add(sequence, self.pages[slot], len(sequence.request.prompt_ids), end)
        if sequence.request.fork and sequence.length == sequence.limit and end % self.page_size:
            self.index.add_last_page(sequence.request.id, self.pages[slot][-1])
        self.occupied[slot] = self.decoding[slot] = False
        self.total_max_pages -= self.max_pages_of(sequence)

    def release(self, slot: int) -> None:
        if self._twins:
            self._twins.release(slot)
        self.pool.release(self.pages[slot])
        self.pages[slot] = []
        if adapter := self._held_adapters.pop(slot, None):
            self.adapters.release(adapter)
        heapq.heappush(self.free_slots, slot)

    def add_changes(self, plan: Plan) -> None:
        """Tell `plan` all that the worker has not heard of."""
        plan.page_updates = np.array(self._page_updates, np.int32).reshape(-1, 3)
        plan.admitted, plan.page_copies = self._admitted, self._page_copies
        plan.adapter_units, plan.adapter_loads = self._adapter_units, self.adapters.take_loads()
        self._page_updates, self._admitted, self._page_copies, self._adapter_units = [], [], [], {}
        if self._twins:
            self._twins.extend(plan)
        if self.tier:
            plan.host_copies = self.tier.take_copies()

    def _page_to_copy(self, sequence: Sequence, cached: list[int]) -> int | None:
        fork = sequence.request.fork
        if fork is None or len(cached) < (sequence.length - 1) // self.page_size:
            return None
        page = self.index.last_page(fork.parent_id)
        if page is None or not self._twins:
            return page
        return page if self._twins.can_resume([*cached, page], sequence.length - 1) else None
