"""Device functions that turn a lane's 4-bit weights into pairs, for `lane_gemm`.

Two neighbouring words of `ops.packed` give a pair for each plane. A run is a chunk's plane.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor
from stoker.ops.cuda.kernels.lanes import Registers, fma_pairs, load_words, mask_and_set, pair_of

STEP = tl.constexpr(256)  # Inputs in a line of weights.
TWICE = tl.constexpr(0x10001)

Row: TypeAlias = tl.tuple  # A step's codes, scales and zeros, as loaded.


@triton.constexpr_function
def gains(number: str, operand: tl.dtype) -> tuple[float, float]:
    """For scales and for sums. FP4's moved bits are its value over 2**126, or 2**14 in float16."""
    if number == "int4":
        return 1.0, 1.0
    return (2.0**110, 2.0**16) if operand.is_bf16() else (2.0**7, 2.0**7)


@triton.jit
def load_groups(
    table: Pointer, row: Tensor, step: Tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> Registers:
    words = []
    if table is not None:
        at = table + row * (K // GROUP) + step * STEP // GROUP
        bits: tl.constexpr = max(STEP // GROUP, 1) * table.dtype.element_ty.primitive_bitwidth
        if bits < 32:
            words = [tl.load(at.to(tl.pointer_type(tl.int8 if bits == 8 else tl.int16)))]
        else:
            words = load_words(at, bits // 32)
    return words


@triton.jit
def element(words: Registers, INDEX: tl.constexpr, KIND: tl.constexpr) -> Tensor:
    """Of those that `load_groups` read, in float32."""
    BITS: tl.constexpr = KIND.primitive_bitwidth
    field = words[INDEX * BITS // 32] >> INDEX * BITS % 32
    field = field.to(tl.int8 if BITS == 8 else tl.int16 if BITS == 16 else tl.int32)
    return field.to(KIND, bitcast=True).to(tl.float32)


@triton.jit
def int4_pairs(
    row: Row, RUN: tl.constexpr, GROUP: tl.constexpr, OPERAND: tl.constexpr
) -> Registers:
    """Less their zero point. In a float whose last bit counts one, a code needs no conversion."""
    BASE: tl.constexpr = 128.0 if OPERAND.is_bf16() else 1024.0
    codes, _, zeros = row
    shift = tl.full(codes[0].shape, -BASE - 8, tl.float32)
    if len(zeros) > 0:
        shift -= element(zeros, RUN * 32 // GROUP, tl.int8)
    shift = pair_of(shift, OPERAND)
    base: tl.constexpr = (0x4300 if OPERAND.is_bf16() else 0x6400) * TWICE
    one: tl.constexpr = (0x3F80 if OPERAND.is_bf16() else 0x3C00) * TWICE
    pairs = []
    for i in tl.static_range(4):
        raised = mask_and_set(codes[RUN // 4 * 4 + i] >> RUN % 4 * 4, 15 * TWICE, base)
        pairs += [fma_pairs(raised, one, shift, OPERAND)]
    return pairs


@triton.jit
def fp4_pairs(
    row: Row,
    gain: Tensor,
    quarter: Tensor,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    OPERAND: tl.constexpr,
) -> Registers:
    """Times their scale, which is exact."""
    codes, scales, _ = row
    if GROUP == 16:
        bits = scales[RUN // 2] >> quarter // 2 * 8 >> RUN % 2 * 16 << 20 & 0x7F00000
        scale = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        scale = ((scales[RUN // 4] >> RUN % 4 * 8 & 255) << 23).to(tl.float32, bitcast=True)
    scale = pair_of(scale * gain, OPERAND)
    LOW: tl.constexpr = RUN % 2 * 4
    pairs = []
    for i in tl.static_range(4):
        bits = codes[RUN // 4 * 4 + i] >> RUN % 4 // 2 * 8 & 15 * TWICE << LOW
        if OPERAND.is_bf16():  # One product moves the sign and the magnitude.
            bits = bits * (0x1040 >> LOW) & 0x81C0 * TWICE - 2**32
        else:
            bits = (bits << 12 - LOW | bits << 9 - LOW) & 0x8E00 * TWICE - 2**32
        pairs += [fma_pairs(bits, scale, 0, OPERAND)]
    return pairs
