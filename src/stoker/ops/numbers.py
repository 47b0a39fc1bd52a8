"""The narrow number formats: how each picks its scales, rounds a value, and reads one back."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.schemes import Number, Scheme
from stoker.ops.fp8 import MIN_AMAX, divided, scale_for, widen
from stoker.ops.operands import FP8, FP8_MAX

FP4_MAX = 6.0


class NumberFormat(ABC):
    largest: float  # What a symmetric group's largest magnitude is scaled to.

    def scales(self, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        """The nearest scales that can be stored. None is zero."""
        least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        return wanted.clamp_min(max(least, MIN_AMAX / self.largest)).to(dtype)

    def steps(self, scales: Tensor) -> Tensor:
        """Stored scales in float32."""
        return widen(scales)

    @abstractmethod
    def encode(self, x: Tensor) -> Tensor:
        """The nearest codes, ties going to even, and saturating. May overwrite `x`."""

    def decode(self, codes: Tensor) -> Tensor:
        return widen(codes)


class Integers(NumberFormat):
    def __init__(self, bits: int, largest: float) -> None:
        self.low, self.high, self.largest = -(1 << bits - 1), (1 << bits - 1) - 1, largest

    def encode(self, x: Tensor) -> Tensor:
        return x.round_().clamp_(self.low, self.high).to(torch.int8)


class Fp8(NumberFormat):
    largest = FP8_MAX

    def encode(self, x: Tensor) -> Tensor:
        return x.clamp_(-FP8_MAX, FP8_MAX).to(FP8)


class Fp4(NumberFormat):
    """E2M1: codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign."""

    largest = FP4_MAX

    def encode(self, x: Tensor) -> Tensor:
        size = x.abs().clamp_(max=FP4_MAX)
        # Where the code is a linear function of the value, it is the least of these three.
        code = torch.minimum(size * 2, torch.minimum(size + 2, size / 2 + 4)).round_()
        return code.to(torch.uint8) | (x < 0).to(torch.uint8) << 3

    def decode(self, codes: Tensor) -> Tensor:
        # Sign, exponent and mantissa land in a float16's fields, whose exponent bias is 14 higher.
        bits = (codes.to(torch.int16) << 12 >> 3) & -0x7200
        return bits.view(torch.float16).float().mul_(2**14)


class Nvfp4(Fp4):
    def scales(self, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        return wanted.clamp(2**-9, FP8_MAX).to(FP8)


class Mxfp4(Fp4):
    def scales(self, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        """The power of two that puts the largest magnitude between 3.5 and 7."""
        exponents = (wanted * (FP4_MAX / 3.5)).view(torch.int32) >> 23
        return exponents.clamp(1, 254).to(torch.uint8)

    def steps(self, scales: Tensor) -> Tensor:
        return (scales.int() << 23).view(torch.float32)


NUMBERS: dict[Number, NumberFormat] = {
    "fp8": Fp8(),
    "int8": Integers(8, 127.0),
    "int4": Integers(4, 7.5),
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
}


def in_groups(x: Tensor, group_size: int) -> Tensor:
    """[rows, groups, group size], with a short last group padded by zeros."""
    size = group_size or x.shape[1]
    return (F.pad(x, (0, -x.shape[1] % size)) if x.shape[1] % size else x).unflatten(1, (-1, size))


def steps_of(matrix: QuantizedMatrix) -> Tensor:
    """[outputs, groups]: what a code's value is multiplied by."""
    steps = NUMBERS[matrix.scheme.weights].steps(matrix.scales)
    return steps if matrix.row_scales is None else steps * matrix.row_scales[:, None]


def round_matrix(
    x: Tensor,
    scheme: Scheme,
    scale_dtype: torch.dtype = torch.float32,
    *,
    clip: Tensor | float = 1.0,
    block_rows: int = 1,
    global_scale: Tensor | None = None,
) -> QuantizedMatrix:
    """Round to nearest, with each group's range shrunk by `clip` ([outputs, groups], or a number).

    `block_rows` rows share their scales. NVFP4 takes `global_scale` from `x` unless it is given.
    """
    number, groups = NUMBERS[scheme.weights], in_groups(x.float(), scheme.group_size)
    low, high = groups.amin(2).clamp_(max=0) * clip, groups.amax(2).clamp_(min=0) * clip
    matrix = QuantizedMatrix(scheme, x, x)
    if scheme.symmetric:
        wanted = divided(torch.maximum(-low, high), number.largest)
    else:
        assert isinstance(number, Integers)
        wanted = divided(high - low, number.high - number.low)
    if block_rows > 1:
        shared = in_groups(wanted.T, block_rows).amax(2).T
        wanted = shared.repeat_interleave(block_rows, 0)[: len(x)]
    if scheme.weights == "nvfp4":
        if global_scale is None:
            global_scale = scale_for(wanted.amax())
        matrix.row_scales, wanted = global_scale.repeat(len(x)), wanted / global_scale
    matrix.scales = number.scales(wanted, scale_dtype)
    gains = 1 / steps_of(matrix)
    scaled = groups * gains[:, :, None]
    if not scheme.symmetric:
        assert isinstance(number, Integers)
        matrix.zeros = number.encode(number.low - low * gains)
        scaled += matrix.zeros[:, :, None]
    matrix.codes = number.encode(scaled).flatten(1)[:, : x.shape[1]]
    return matrix


def real_weights(matrix: QuantizedMatrix) -> Tensor:
    """In float32, and in the order of the matrix's own columns."""
    values = NUMBERS[matrix.scheme.weights].decode(matrix.codes)
    groups = in_groups(values, matrix.scheme.group_size)
    if matrix.zeros is not None:
        groups -= matrix.zeros[:, :, None]
    return groups.mul_(steps_of(matrix)[:, :, None]).flatten(1)[:, : values.shape[1]]


def real_inputs(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Activations as `matrix` meets them: scaled, reordered and rounded, in float32."""
    x, scheme = x.float(), matrix.scheme
    if matrix.input_gain is not None:
        x = x * matrix.input_gain
    if matrix.input_order is not None:
        x = x[:, matrix.input_order]
    if scheme.inputs is None:
        return x
    if scheme.input_scaling == "static":
        assert matrix.input_scale is not None
        number = NUMBERS[scheme.inputs]
        return number.decode(number.encode(x * (1 / matrix.input_scale))) * matrix.input_scale
    as_weights = Scheme(scheme.inputs, scheme.group_size if scheme.input_scaling == "group" else 0)
    return real_weights(round_matrix(x, as_weights, global_scale=matrix.input_scale))
