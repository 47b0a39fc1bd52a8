"""A matrix that lies in several files, of which only the part that is wanted gets put together."""

from dataclasses import dataclass

import torch
from torch import Tensor

ALL = slice(None)


@dataclass(frozen=True)
class Patchwork:
    """It answers to a tensor's names where it can do so without reading."""

    patches: list[Tensor]
    axis: int  # Along which they follow each other.

    @property
    def dtype(self) -> torch.dtype:
        return self.patches[0].dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.patches[0].shape
        length = sum(patch.shape[self.axis] for patch in self.patches)
        return (rows, length) if self.axis else (length, columns)

    def numel(self) -> int:
        return sum(patch.numel() for patch in self.patches)

    def t(self) -> "Patchwork":
        return Patchwork([patch.t() for patch in self.patches], 1 - self.axis)

    def view(self, dtype: torch.dtype) -> "Patchwork":
        return Patchwork([patch.view(dtype) for patch in self.patches], self.axis)

    def narrow(self, axis: int, start: int, length: int) -> "Patchwork":
        if axis != self.axis:
            return Patchwork([x.narrow(axis, start, length) for x in self.patches], self.axis)
        kept, stop = [], start + length
        for patch in self.patches:
            size = patch.shape[axis]
            first, end = (min(max(edge, 0), size) for edge in (start, stop))
            kept.append(patch.narrow(axis, first, end - first))
            start, stop = start - size, stop - size
        return Patchwork(kept, axis)


Stored = Tensor | Patchwork


def whole(stored: Stored) -> Tensor:
    return stored if isinstance(stored, Tensor) else torch.cat(stored.patches, stored.axis)


def take(matrix: Stored, rows: Tensor | None, columns: slice = ALL) -> Tensor:
    """None is all rows, and a patchwork's must ascend. The result may share its memory."""
    start, stop, _ = columns.indices(matrix.shape[1])
    matrix = matrix.narrow(1, start, stop - start)
    if rows is None:
        return whole(matrix)
    if isinstance(matrix, Tensor):  # PyTorch cannot index FP8 everywhere.
        octets = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
        return octets[rows].view(matrix.dtype)
    if matrix.axis == 1:
        return torch.cat([take(patch, rows) for patch in matrix.patches], 1)
    parts = []
    for patch in matrix.patches:
        parts.append(take(patch, rows[(rows >= 0) & (rows < len(patch))]))
        rows = rows - len(patch)
    return torch.cat(parts)
