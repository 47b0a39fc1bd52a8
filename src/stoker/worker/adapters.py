"""Adapters on their way from disk to the device, and the rows of a step that use each."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from stoker.checkpoint.peft import read_peft_folder
from stoker.checkpoint.weights import open_weight_file
from stoker.core.errors import ModelError
from stoker.core.lora import Adapter, LoraConfig
from stoker.core.plan import Ints, Plan
from stoker.layers.adapters import AdapterWeights, Banks
from stoker.ops.operands import AdapterRows

# So many adapters may be read ahead of their use, whatever the size of the host's cache.
_MAX_AHEAD = 8


class Adapters:
    def __init__(self, banks: Banks, config: LoraConfig, num_slots: int) -> None:
        self.banks, self.config = banks, config
        self._units: list[tuple[int, ...]] = [()] * num_slots
        self._is_adapted = np.zeros(num_slots, np.bool_)
        self._reader = ThreadPoolExecutor(2, thread_name_prefix="stoker-adapter")
        self._ahead: dict[bytes, Future[AdapterWeights]] = {}
        self._wanted: set[bytes] = set()  # Asked for since the last step was planned.
        self._cache: OrderedDict[bytes, AdapterWeights] = OrderedDict()  # Least recent first.
        self._cached_bytes = 0

    def fetch(self, adapter: Adapter) -> AdapterWeights | None:
        """None until it has been read. What has been returned once stays until `end_turn`."""
        key = adapter.key
        self._wanted.add(key)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        if key not in self._ahead and len(self._ahead) < _MAX_AHEAD:
            self._ahead[key] = self._reader.submit(self._read, adapter)
        reading = self._ahead.get(key)
        return reading.result() if reading is not None and reading.done() else None

    def check(self, adapter: Adapter) -> None:
        """Raises `ModelError` unless it fits the model. Any thread may call it."""
        self._read(adapter)

    def end_turn(self) -> None:
        """Called after each attempt to plan a step."""
        for key in [key for key, x in self._ahead.items() if x.done() and key not in self._wanted]:
            if (reading := self._ahead.pop(key)).exception() is None:
                self._cache[key] = reading.result()
                self._cached_bytes += _size_bytes(reading.result())
        while self._cached_bytes > self.config.host_cache_bytes:
            self._cached_bytes -= _size_bytes(self._cache.popitem(last=False)[1])
        self._wanted.clear()

    def take_changes(self, plan: Plan) -> None:
        for units, weights in plan.adapter_loads:
            self.banks.install(units, weights)
        for slot, _ in plan.admitted:
            self._units[slot] = units = plan.adapter_units.get(slot, ())
            self._is_adapted[slot] = bool(units)

    def are_used(self, plan: Plan) -> bool:
        return bool(self._is_adapted[plan.slots].any())

    def rows_of(self, slots: Ints) -> list[AdapterRows]:
        """`slots` has each row's."""
        rows: dict[tuple[int, ...], list[int]] = {}
        for row, slot in enumerate(slots.tolist()):
            if units := self._units[slot]:
                rows.setdefault(units, []).append(row)
        return [AdapterRows(units, np.array(each, np.int32)) for units, each in rows.items()]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    @torch.inference_mode()
    def _read(self, adapter: Adapter) -> AdapterWeights:
        try:
            folder = read_peft_folder(Path(adapter.folder))
            weights = self.banks.arrange(folder, open_weight_file(folder.weights_path))
            key = read_peft_folder(Path(adapter.folder)).key
        except ModelError:
            raise
        except Exception as error:  # Whatever its files hold, it must fail only its own requests.
            raise ModelError(f"Cannot load the adapter {adapter.folder}: {error}") from None
        if key != adapter.key:
            raise ModelError(
                f"{adapter.folder} changed while it was in use. Send the request again."
            )
        return weights


def _size_bytes(weights: AdapterWeights) -> int:
    return sum(down.nbytes + up.nbytes for pairs in weights.values() for down, up in pairs)
