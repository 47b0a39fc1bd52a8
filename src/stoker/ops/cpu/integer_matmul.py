"""Float32 products with INT4 and INT8 weights, which a few rows read without widening them.

FBGEMM's quantized `embedding_bag` adds up weighted rows of a table of 4-bit or 8-bit integers. So a
matrix is kept transposed, in panels of outputs: a row of the table is one input's weights for one
panel. Weighted by the activations, a group's rows add up to its share of the outputs, before its
scales. Zero points are one more row in each group, weighted by minus the sum of its activations.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix, pack_bits, to_unsigned
from stoker.ops.cpu.matmul import direct_call, has_half_weight_gemm
from stoker.ops.packed import WIDENED_ELEMENTS

_PANEL = 128
_MAX_ROWS_WITHOUT_WIDENING = 8  # Each row of activations reads all the weights again.
# By bits: the op, and the type of the scale and the offset that end each row of its table.
_BAG_OPS = {4: "embedding_bag_4bit_rowwise_offsets", 8: "embedding_bag_byte_rowwise_offsets"}
_ENDING_DTYPES = {4: torch.float16, 8: torch.float32}


@cache
def has_integer_bags() -> bool:
    """Without FBGEMM's kernels for x86, PyTorch adds up one element at a time."""
    exist = all(hasattr(torch.ops.quantized, name) for name in _BAG_OPS.values())
    return exist and has_half_weight_gemm()


class IntegerMatmul:
    name = "FBGEMM, on integers in place; widened for many rows"

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._num_outputs, self._bits = len(matrix.codes), matrix.scheme.bits
        self._has_zeros = matrix.zeros is not None
        self._scales = _in_panels(matrix.scales)  # [panels, groups, panel]
        groups = matrix.codes.unflatten(1, (matrix.scales.shape[1], -1))
        if matrix.zeros is not None:
            groups = torch.cat([groups, matrix.zeros[:, :, None]], 2)
        self._bag_size = groups.shape[2]
        self._table = _as_table(groups.flatten(1), self._bits)
        self._add_up: Callable[..., Tensor] = direct_call(
            getattr(torch.ops.quantized, _BAG_OPS[self._bits]).default
        )

    def __call__(self, x: Tensor) -> Tensor:
        # PyTorch gives 4-bit bags only one thread, so more threads make widening pay sooner.
        num_threads = torch.get_num_threads() if self._bits == 4 else 1
        is_few = len(x) <= max(_MAX_ROWS_WITHOUT_WIDENING // num_threads, 1)
        y = self._by_bags(x) if is_few else self._by_widening(x)
        return y if y.shape[1] == self._num_outputs else y[:, : self._num_outputs].contiguous()

    def _by_bags(self, x: Tensor) -> Tensor:
        """Small arrays go through NumPy, whose calls cost less than PyTorch's."""
        num_panels, num_groups, _ = self._scales.shape
        groups = x.numpy().reshape(len(x), 1, num_groups, -1)
        if self._has_zeros:
            groups = np.concatenate([groups, -groups.sum(3, keepdims=True)], 3)
        weights = torch.from_numpy(groups.repeat(num_panels, 1).ravel())
        rows = _every_row(len(self._table))
        rows = rows.repeat(len(x)) if len(x) > 1 else rows
        starts = torch.arange(0, len(rows), self._bag_size, dtype=torch.int32)
        sums = self._add_up(self._table, rows, starts, per_sample_weights=weights)
        shares = sums.view(-1, num_panels, num_groups, _PANEL).mul_(self._scales)
        return (shares.sum(2) if num_groups > 1 else shares).view(len(x), -1)

    def _by_widening(self, x: Tensor) -> Tensor:
        num_panels, num_groups, _ = self._scales.shape
        step = max(WIDENED_ELEMENTS["cpu"] // (_PANEL * x.shape[1]), 1)
        table = self._table.view(num_panels, num_groups, self._bag_size, -1)
        products: list[Tensor] = []
        for rows, scales in zip(table.split(step), self._scales.split(step), strict=True):
            panels = self._less_zeros(rows).mul_(scales[:, :, None].float()).flatten(1, 2)
            products += torch.bmm(x.expand(len(panels), -1, -1), panels).unbind()
        return torch.cat(products, 1)

    def _less_zeros(self, rows: Tensor) -> Tensor:
        """[panels, groups, inputs, panel] in float32, from those groups' rows of the table."""
        if self._bits == 4:  # Each nibble moves into a byte of its own.
            pairs = rows.to(torch.int16)
            rows = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
        fields = rows[..., :_PANEL]
        if self._has_zeros:
            return fields[:, :, :-1].float().sub_(fields[:, :, -1:].float())
        return (fields - (1 << self._bits - 1)).view(torch.int8).float()


def _in_panels(x: Tensor) -> Tensor:
    """From [outputs, columns] to [panels, columns, panel], padded with zeros."""
    return F.pad(x, (0, 0, 0, -len(x) % _PANEL)).unflatten(0, (-1, _PANEL)).mT.contiguous()


def _as_table(codes: Tensor, bits: int) -> Tensor:
    fields = pack_bits(_in_panels(to_unsigned(codes, bits)), bits, torch.uint8).flatten(0, 1)
    # With this scale and offset, the unsigned fields read as the codes.
    ending = torch.tensor([1, -(1 << bits - 1)], dtype=_ENDING_DTYPES[bits]).view(torch.uint8)
    return torch.cat([fields, ending.expand(len(fields), -1)], 1)


@lru_cache(16)
def _every_row(count: int) -> Tensor:
    """Layers of one shape share it."""
    return torch.arange(count, dtype=torch.int32)
