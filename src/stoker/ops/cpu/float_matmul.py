"""Float32 products with FP8 and FP4 weights, widened a block at a time in few passes.

No CPU op reads these numbers. Their sign, exponent and mantissa are moved into a float16's fields,
whose exponent has a higher bias, and the activations make up for that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix, pack_bits
from stoker.ops.numbers import NUMBERS
from stoker.ops.packed import WIDENED_ELEMENTS

_NAME = "PyTorch, widened a block at a time"
_NIBBLE_LIFTS = torch.tensor([[2**12], [2**8], [2**4], [1]], dtype=torch.int16)  # To a word's top.


class Fp8Matmul:
    name = _NAME

    def __init__(self, matrix: QuantizedMatrix) -> None:
        step = _block_rows(matrix)
        self._scales = matrix.scales.float()
        self._blocks = list(
            zip(matrix.codes.view(torch.int8).split(step), self._scales.split(step), strict=True)
        )

    def __call__(self, x: Tensor) -> Tensor:
        x, num_groups, products = x * 2**8, self._scales.shape[1], []
        for codes, scales in self._blocks:
            bits = codes.to(torch.int16).mul_(2**7).bitwise_and_(~0x4000)
            weights = bits.view(torch.float16).float()
            if num_groups > 1:
                weights.unflatten(1, (num_groups, -1)).mul_(scales[:, :, None])
            products.append(F.linear(x, weights))
        y = torch.cat(products, 1)
        return y if num_groups > 1 else y.mul_(self._scales.T)


class Fp4Matmul:
    """Inputs are ordered by their place in a group, and then by group, so that scaling runs along
    whole rows of scales. Nibble `j` of each word is in quarter `j` of that order."""

    name = _NAME

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._number, self._row_scales = NUMBERS[matrix.scheme.weights], matrix.row_scales
        self._group_size, step = matrix.scheme.group_size, _block_rows(matrix)
        quarters = self._by_place(matrix.codes).unflatten(1, (4, -1))
        words = pack_bits(quarters.mT.flatten(1), 4, torch.int16)[:, None]
        self._blocks = list(zip(words.split(step), matrix.scales[:, None].split(step), strict=True))

    def __call__(self, x: Tensor) -> Tensor:
        x, products = self._by_place(x) * 2**14, []
        for words, scales in self._blocks:
            bits = (words * _NIBBLE_LIFTS).bitwise_right_shift_(3).bitwise_and_(-0x7200)
            values = bits.view(torch.float16).float().view(len(words), self._group_size, -1)
            products.append(F.linear(x, values.mul_(self._number.steps(scales)).flatten(1)))
        y = torch.cat(products, 1)
        return y if self._row_scales is None else y.mul_(self._row_scales)

    def _by_place(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._group_size)).mT.flatten(1)


def _block_rows(matrix: QuantizedMatrix) -> int:
    return max(WIDENED_ELEMENTS["cpu"] // matrix.codes.shape[1], 1)
