"""Moves a step's small arrays to and from the device, without waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.core.plan import Ints
from stoker.ops.operands import Tree


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy without waiting. PyTorch reuses the pinned buffer only once it has been read."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    return _pinned(array).to(device, non_blocking=True)


def _pinned(array: np.ndarray) -> Tensor:
    """NumPy copies, since PyTorch would wake a thread on every core, and leave them spinning."""
    pinned = torch.empty_like(torch.from_numpy(array), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned


class Download:
    """A copy of a tensor as it will be once the work queued so far has run."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.Event() if tensor.is_cuda else None
        if self._arrived is not None:
            self._arrived.record()

    def wait(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.numpy()


def _view(ints: Tensor, start: int, end: int, shape: tuple[int, ...]) -> Tensor:
    return ints[start:end].view(shape)


class Packet:
    """Staged arrays that have yet to be sent."""

    def __init__(self, ints: np.ndarray, device_ints: Tensor) -> None:
        self._host = _pinned(ints) if device_ints.is_cuda else torch.from_numpy(ints.copy())
        self._target, self.ints = device_ints[: len(ints)], self._host.numpy()

    def host_view(self, staged: Tensor) -> np.ndarray:
        """What `send` will put in a view that `Staging.put` returned."""
        start = int(staged.storage_offset())
        return self.ints[start : start + staged.numel()].reshape(staged.shape)

    def places_of(self, column: np.ndarray) -> np.ndarray:
        """Where in `ints` a column of a host view lies."""
        offset_bytes = column.ctypes.data - self.ints.ctypes.data
        return (offset_bytes + np.arange(len(column)) * column.strides[0]) // 4

    def send(self) -> None:
        self._target.copy_(self._host, non_blocking=True)


class Staging:
    """Packs arrays into one device buffer.

    An array's address depends only on the room asked for before it, so a CUDA graph captured for
    one step finds the inputs of every later step of the same padded size.
    """

    def __init__(self, num_ints: int, device: torch.device) -> None:
        self._device_ints = torch.zeros(num_ints, dtype=torch.int32, device=device)
        self._host_ints = np.zeros(num_ints, np.int32)
        self._used = 0
        self._held: list[Packet] | None = None
        # Steps of one size ask for the same ones, and two of PyTorch's views cost more than a copy.
        self._view = lru_cache(4096)(partial(_view, self._device_ints))

    @classmethod
    def for_steps(cls, max_tokens: int, max_rows: int, device: torch.device) -> "Staging":
        # Tokens and rows take a few integers each, and so do the items of work lists.
        return cls(64 * (max_tokens + max_rows) + 2**17, device)

    def put(self, array: NDArray[np.integer], room: int, fill: int = -1) -> Tensor:
        """The device's view of `array`, padded to `room` rows. It is valid after `send`."""
        shape = (room, *array.shape[1:])
        start = self._used
        end = start + room * (array.shape[1] if array.ndim == 2 else 1)
        host = self._host_ints[start:end].reshape(shape)
        host[: len(array)] = array
        host[len(array) :] = fill
        self._used = -(-end // 4) * 4  # Kernels are compiled for 16-byte alignment.
        return self._view(start, end, shape)

    def send(self) -> None:
        packet, self._used = Packet(self._host_ints[: self._used], self._device_ints), 0
        if self._held is None:
            packet.send()
        else:
            self._held.append(packet)

    @contextmanager
    def holding(self) -> Iterator[list[Packet]]:
        """Meanwhile `send` only collects packets."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None


def stage_tree(positions: Ints, ancestors: NDArray[np.int64], room: int, staging: Staging) -> Tree:
    halves = staging.put(ancestors.view(np.int32).reshape(-1, 2), room)
    return Tree(staging.put(positions, room, fill=0), halves.view(torch.int64)[:, 0])
