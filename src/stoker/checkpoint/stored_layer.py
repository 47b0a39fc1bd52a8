"""The tensors under one linear layer's name, read for all of its weights or for one rank's.

Files are mapped, so what is not taken from them is not read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stoker.checkpoint.matrix import unpack_bits
from stoker.checkpoint.patchwork import ALL, Stored, take, whole
from stoker.checkpoint.uploads import copy_to
from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.core.schemes import Scheme

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Dtypes = tuple[torch.dtype, ...]


@dataclass(frozen=True)
class StoredLayer:
    """Each tensor is checked, and copied to the device.

    Matrices come as [wanted rows, wanted columns], or with a column for each group of those.
    """

    weights: Weights
    name: str
    outputs: int
    inputs: int
    device: torch.device
    transposed: bool = False
    rows: Tensor | None = None  # Those that are wanted, in ascending order. None is all.
    columns: slice = field(default_factory=lambda: ALL)
    input_order: Tensor | None = None  # With act-order, the input that each wanted column meets.

    @property
    def num_rows(self) -> int:
        return self.outputs if self.rows is None else len(self.rows)

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.weights

    def peek(self, suffix: str) -> Stored:
        return self.weights.peek(f"{self.name}.{suffix}")

    def holds(self, suffix: str, *dtypes: torch.dtype) -> bool:
        return self.has(suffix) and self.peek(suffix).dtype in dtypes

    def read(self, suffix: str, dtypes: Dtypes, *shape: int) -> Tensor:
        """All of a tensor."""
        return copy_to(self.device, whole(self._checked(suffix, dtypes, shape)))

    def scalar(self, suffix: str) -> Tensor:
        scale = self.read(suffix, FLOATS, 1).float()
        if not 0 < scale.item() < math.inf:
            raise ModelError(
                f"The tensor {self.name}.{suffix} is {scale.item()}, which cannot be a scale. "
                "The checkpoint was not calibrated: quantize the model again."
            )
        return scale

    def scales(self, suffix: str, scheme: Scheme, block_rows: int = 1) -> Tensor:
        """From one scale for the tensor, or for each row or block of rows."""
        if scheme.num_groups(self.inputs) == 1 and self.peek(suffix).numel() == 1:
            block_rows = self.outputs
        if block_rows == 1:
            return self.table(suffix, FLOATS, scheme.group_size)
        blocks, places = self._blocks(suffix, FLOATS, block_rows, scheme.group_size, False)
        return blocks[places // block_rows]

    def table(
        self, suffix: str, dtypes: Dtypes, group_size: int = 1, *, transposed: bool = False
    ) -> Tensor:
        """From an element for each group of a row's inputs. A size of 0 is the whole row."""
        stored = self._matrix(suffix, dtypes, 1, group_size, transposed)
        if group_size == 1 and self.input_order is not None:
            return take(take(stored, self.rows).to(self.device).T, self.input_order).T.contiguous()
        return self._take(stored, self.rows, group_size).contiguous()

    def packed_by_input(
        self, suffix: str, dtypes: Dtypes, bits: int, *, transposed: bool = False
    ) -> Tensor:
        """Unsigned fields, from words that each hold a run of one row's."""
        count = dtypes[0].itemsize * 8 // bits
        stored = self._matrix(suffix, dtypes, 1, count, transposed)
        if self.input_order is not None:  # The wanted columns lie in words all along the row.
            words = take(stored, self.rows).to(self.device)
            return unpack_bits(words, bits)[:, self.input_order]
        start, stop, _ = self.columns.indices(self.inputs)
        fields = unpack_bits(self._take(stored, self.rows, count), bits)
        return fields.narrow(1, start % count, stop - start)

    def packed_by_output(
        self,
        suffix: str,
        dtypes: Dtypes,
        bits: int,
        group_size: int = 1,
        *,
        transposed: bool = False,
        unpack: Callable[[Tensor, int], Tensor] = unpack_bits,
    ) -> Tensor:
        """Unsigned fields, from words that each hold a run of one column's."""
        count = dtypes[0].itemsize * 8 // bits
        words, places = self._blocks(suffix, dtypes, count, group_size, transposed)
        return unpack(words.T, bits).T[places].contiguous()

    def in_act_order(self, suffix: str, scheme: Scheme) -> "StoredLayer":
        """With act-order, a group's columns are scattered. The result reads them gathered."""
        if not self.has(suffix):
            return self
        groups = self.read(suffix, (torch.int32, torch.int64), self.inputs)
        in_order = torch.arange(self.inputs, device=groups.device)
        in_order //= scheme.group_size or self.inputs
        if (groups == in_order).all() or (groups == -1).all():
            return self
        ordered, order = groups.sort(stable=True)
        if not (ordered == in_order).all():
            raise ModelError(
                f"The tensor {self.name}.{suffix} does not make groups of the size in config.json. "
                "Check that the config and the weights are of the same model."
            )
        return replace(self, input_order=order[self.columns].int())

    def _blocks(
        self, suffix: str, dtypes: Dtypes, height: int, width: int, transposed: bool
    ) -> tuple[Tensor, Tensor]:
        """The blocks of `height` rows that hold wanted ones, and the places of those in them."""
        stored = self._matrix(suffix, dtypes, height, width, transposed)
        used, places = None, torch.arange(self.outputs)
        if self.rows is not None:
            used, blocks = (self.rows // height).unique_consecutive(return_inverse=True)
            places = blocks * height + self.rows % height
        return self._take(stored, used, width), places.to(self.device)

    def _take(self, stored: Stored, rows: Tensor | None, width: int) -> Tensor:
        (start, stop, _), width = self.columns.indices(self.inputs), width or self.inputs
        taken = take(stored, rows, slice(start // width, -(-stop // width)))
        return copy_to(self.device, taken)

    def _matrix(
        self, suffix: str, dtypes: Dtypes, height: int, width: int, transposed: bool
    ) -> Stored:
        """One with an element for each `height` outputs and `width` inputs."""
        shape = -(-self.outputs // height), -(-self.inputs // (width or self.inputs))
        if transposed:
            return self._checked(suffix, dtypes, shape[::-1]).t()
        return self._checked(suffix, dtypes, shape)

    def _checked(self, suffix: str, dtypes: Dtypes, shape: tuple[int, ...]) -> Stored:
        stored = self.peek(suffix)
        # Producers differ in the axes of length one that they keep.
        same_shape = [n for n in stored.shape if n != 1] == [n for n in shape if n != 1]
        if stored.dtype not in dtypes or not same_shape:
            raise ModelError(
                f"The tensor {self.name}.{suffix} is {stored.dtype} of shape {list(stored.shape)}, "
                f"but config.json implies {dtypes[0]} of shape {list(shape)}. "
                "Check that the config and the weights are of the same model."
            )
        return stored if stored.shape == shape else whole(stored).reshape(shape)
