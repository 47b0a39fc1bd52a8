"""Host memory as a second tier of the prefix index.

Idle pages are saved shortly before they would be evicted. When a sequence comes up for admission,
its saved pages are loaded into idle pages of the device, where it finds them as usual.

Copies run in the order planned, beside the steps. The worker makes a step wait for any that
involves one of its pages, so all that is decided here is how to make that rare.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from stoker.core.plan import HostCopy
from stoker.core.status import Capacity
from stoker.scheduler.pages import PagePool
from stoker.scheduler.prefix import PrefixIndex
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.snapshots import Snapshots


class TieredPool(PagePool):
    def __init__(
        self,
        capacity: Capacity,
        index: PrefixIndex,
        snapshots: Snapshots | None,
        is_loading: Callable[[], bool],
    ) -> None:
        super().__init__(capacity.num_pages, index, snapshots)
        self._snapshots = snapshots
        self._is_loading = is_loading  # The worker's word.
        self.total_loaded_pages = 0
        self._page_size = capacity.page_size
        self._saved: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.
        self._blank_places = list(reversed(range(capacity.num_host_pages)))
        # What two steps can take. Any more would be held twice for long.
        two_steps = 2 * -(-capacity.max_num_tokens // capacity.page_size)
        self._most_saved_ahead = capacity.num_host_pages // 4
        self._num_saved_ahead = min(two_steps, self._most_saved_ahead)
        self._copies: list[HostCopy] = []
        self._has_allocated = False
        self._awaited: Sequence | None = None  # The one whose pages are on their way.

    def allocate(self) -> int:
        if not self._blank:
            self._save(next(iter(self._idle)))
        self._has_allocated = True
        return super().allocate()

    def allocate_for_loan(self, count: int) -> list[int] | None:
        """A copy that waits for the next step would come too late, so they are saved ahead."""
        if self._copies:
            return None
        self._num_saved_ahead = min(max(self._num_saved_ahead, 2 * count), self._most_saved_ahead)
        self._has_allocated = True
        return [PagePool.allocate(self) for _ in range(count)]

    def forget(self, page: int) -> None:
        if (place := self._saved.pop(key := self._index.key_of(page), None)) is not None:
            self._blank_places.append(place)
        if self._snapshots:
            self._snapshots.forget_on_host(key)
        super().forget(page)

    def restore(self, sequence: Sequence, may_wait: bool, may_load: bool) -> bool:
        """Starts to load its saved pages. Whether it should step aside for now."""
        sequence.load_tokens()
        is_busy = self._is_loading() or any(copy.is_load for copy in self._copies)
        if may_wait and is_busy and sequence is self._awaited:
            return True
        index, keys = self._index, list[bytes]()
        cached = index.match(sequence)
        while (key := index.wanted_key(sequence, len(cached) + len(keys)) or b"") in self._saved:
            keys.append(key)
        while keys and self._snapshots and keys[-1] not in self._snapshots.on_host:
            keys.pop()  # It could not go on from there.
        num_needed = -(-sequence.length // self._page_size) - self.count_in_use(cached)
        if not keys or num_needed > self.num_free:
            return False
        # Each waits once, and for one load: others might evict its pages again and again.
        waits = may_wait and not sequence.has_awaited_pages
        if (waits and is_busy) or not may_load:
            return True
        self._load(sequence, cached, keys)
        if waits:
            self._awaited, sequence.has_awaited_pages = sequence, True
        return waits

    def take_copies(self) -> list[HostCopy]:
        if self._has_allocated:
            for page in islice(self._idle, max(self._num_saved_ahead - len(self._blank), 0)):
                self._save(page)
        copies, self._copies, self._has_allocated = self._copies, [], False
        return copies

    def _load(self, sequence: Sequence, cached: list[int], keys: list[bytes]) -> None:
        # Out of the tier first, or the saves that make room on the device could take their places.
        places = [self._saved.pop(key) for key in keys]
        self.share(cached)
        pages = [self.allocate() for _ in keys]
        self._copies += (HostCopy(True, *pair) for pair in zip(pages, places, strict=True))
        self._blank_places += reversed(places)
        self.total_loaded_pages += len(pages)
        held = cached + pages
        self._index.add(sequence, held, len(cached) * self._page_size, len(held) * self._page_size)
        self.release(held)

    def _save(self, page: int) -> None:
        if (key := self._index.key_of(page)) in self._saved:
            self._saved.move_to_end(key)
        elif key and (self._blank_places or self._saved):
            blank = self._blank_places
            place = self._saved[key] = blank.pop() if blank else self._saved.popitem(False)[1]
            self._copies.append(HostCopy(False, page, place))
