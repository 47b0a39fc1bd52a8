"""Which adapters are on the device. Its room comes in units, and an adapter takes some by its rank.

An adapter stays while any slot holds it, and after that until its units are needed.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from stoker.core.lora import Adapter

# Starts reading an adapter, and gives its weights once they are in memory. Raises if they are bad.
Fetch = Callable[[Adapter], Any | None]


class AdapterUnits:
    def __init__(self, num_units: int, fetch: Fetch) -> None:
        self._fetch = fetch
        self._free = list(range(num_units))
        self._resident: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()  # Least recent first.
        self._num_holders: Counter[bytes] = Counter()
        self._loads: list[tuple[tuple[int, ...], Any]] = []

    def is_at_hand(self, adapter: Adapter) -> bool:
        return adapter.key in self._resident or self._fetch(adapter) is not None

    def has_room(self, adapter: Adapter) -> bool:
        if adapter.key in self._resident:
            return True
        idle = (units for key, units in self._resident.items() if key not in self._num_holders)
        return len(self._free) + sum(map(len, idle)) >= adapter.num_units

    def hold(self, adapter: Adapter) -> tuple[int, ...]:
        """It must be at hand, and have room."""
        if adapter.key not in self._resident:
            idle = (key for key in list(self._resident) if key not in self._num_holders)
            while len(self._free) < adapter.num_units:
                self._free += self._resident.pop(next(idle))
            units = tuple(self._free.pop() for _ in range(adapter.num_units))
            self._resident[adapter.key] = units
            self._loads.append((units, self._fetch(adapter)))
        self._num_holders[adapter.key] += 1
        return self._resident[adapter.key]

    def release(self, adapter: Adapter) -> None:
        self._num_holders[adapter.key] -= 1
        if not self._num_holders[adapter.key]:
            del self._num_holders[adapter.key]
            self._resident.move_to_end(adapter.key)

    def take_loads(self) -> list[tuple[tuple[int, ...], Any]]:
        loads, self._loads = self._loads, []
        return loads
