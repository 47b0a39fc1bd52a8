"""Quantized weights as they lie in memory, and their product in plain PyTorch.

8-bit codes keep their order. 4-bit codes lie in chunks of 128 inputs, as 32 words of 16 bits:
nibble `j` of word `i` is input `32 * j + i`. So masking a run of words gives the weights of a run
of inputs, and a kernel never has to move a value between threads. Engines store this layout.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix, pack_bits, to_signed, to_unsigned, unpack_bits
from stoker.ops.numbers import real_inputs, real_weights

CHUNK, PLANE = 128, 32
WIDENED_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}  # At a time. A CPU's stay in its cache.


@dataclass(eq=False, kw_only=True)
class PackedMatrix(QuantizedMatrix):
    """Its `codes` are packed."""

    num_inputs: int
    in_pairs: bool = False  # Two neighbours to a byte instead, as Blackwell's tensor cores read.

    @classmethod
    def pack(cls, matrix: QuantizedMatrix) -> "PackedMatrix":
        codes, num_inputs = matrix.codes, matrix.codes.shape[1]
        if matrix.scheme.bits == 4:
            nibbles = to_unsigned(codes, 4) if matrix.scheme.weights == "int4" else codes
            planes = F.pad(nibbles, (0, -num_inputs % CHUNK)).unflatten(1, (-1, 4, PLANE))
            codes = pack_bits(planes.transpose(2, 3).flatten(1), 4, torch.int16)
        named = matrix.tensors() | {"codes": codes}
        tensors: dict[str, Any] = {name: x.contiguous() for name, x in named.items()}
        return cls(matrix.scheme, **tensors, num_inputs=num_inputs)

    @property
    def size_bytes(self) -> int:
        return sum(x.nbytes for x in self.tensors().values())

    @property
    def kind(self) -> Hashable:
        """Matrices of one shape and kind launch the same kernels."""
        return self.scheme, *((name, x.dtype) for name, x in self.tensors().items())

    def unpack(self) -> QuantizedMatrix:
        codes = self.codes
        if self.in_pairs:
            codes = unpack_bits(codes, 4)
        elif self.scheme.bits == 4:
            words = codes.unflatten(1, (-1, PLANE))
            planes = torch.stack([words >> shift for shift in (0, 4, 8, 12)], 2)
            codes = planes.to(torch.uint8).bitwise_and_(15).flatten(1)
            codes = to_signed(codes, 4) if self.scheme.weights == "int4" else codes
        return QuantizedMatrix(
            self.scheme, **self.tensors() | {"codes": codes[:, : self.num_inputs]}
        )

    def paired(self) -> "PackedMatrix":
        return replace(self, codes=pack_bits(self.unpack().codes, 4, torch.uint8), in_pairs=True)

    def pick_by_gain(self, products: list[Tensor]) -> Tensor:
        """Each output from the product that was made with its own gain."""
        assert self.gain_of_row is not None
        return torch.stack(products).gather(0, self.gain_of_row.expand(1, len(products[0]), -1))[0]

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weight.T` in float32. Only a few rows of weights are wide at any time."""
        if self.gain_of_row is not None and self.input_gain is not None:
            products = [self.with_gain(i).multiply(x) for i in range(len(self.input_gain))]
            return self.pick_by_gain(products)
        x = real_inputs(x, self)
        step = max(WIDENED_ELEMENTS[x.device.type] // self.num_inputs, 1)
        blocks = (self.select(slice(n, n + step)) for n in range(0, len(self.codes), step))
        return torch.cat([F.linear(x, real_weights(block.unpack())) for block in blocks], 1)
