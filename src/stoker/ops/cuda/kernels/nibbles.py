"""Device functions that load a lane's 4-bit weights and turn them into pairs.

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
def tiny_unit(number: str, operand: tl.dtype) -> float:
    """What `tiny_pairs` makes of a one."""
    if number == "int4":
        return 2.0**-133 if operand.is_bf16() else 2.0**-24
    return 2.0**-126 if operand.is_bf16() else 2.0**-14


@triton.constexpr_function
def gains(number: str, operand: tl.dtype) -> tuple[float, float]:
    """For scales and for sums. Between them they undo FP4's `tiny_unit`."""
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
def _weight_row(
    thread: Tensor, FIRST: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> Tensor:
    row = tl.program_id(1) * BLOCK_N + FIRST + thread % 32 // 4
    return tl.minimum(row, N - 1) if N % BLOCK_N else row


@triton.jit
def load_row_gains(
    row_scales: Pointer, thread: Tensor, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> Registers:
    """For every eighth of the program's rows of weights."""
    found = []
    for first in tl.static_range(0, BLOCK_N, 8):
        if row_scales is None:
            found += [1.0]
        else:
            found += [tl.load(row_scales + _weight_row(thread, first, N, BLOCK_N))]
    return found


@triton.jit
def fetch_weights(
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    thread: Tensor,
    first_step: Tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> list[list[Row]]:
    """For each step of a turn, every eighth of the program's rows of weights."""
    steps = []
    for index in tl.static_range(DEPTH):
        step, rows = tl.minimum(first_step + index, K // STEP - 1), []
        for first in tl.static_range(0, BLOCK_N, 8):
            row = _weight_row(thread, first, N, BLOCK_N)
            at = codes.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (K // 8)
            at += step * 32 + thread % 4 * 4
            words = load_words(at, 4, True) + load_words(at + 16, 4, True)
            own_scales = load_groups(scales, row, step, K, GROUP)
            rows += [(words, own_scales, load_groups(zeros, row, step, K, GROUP))]
        steps += [rows]
    return steps


@triton.jit
def as_float(bits: Tensor, KIND: tl.constexpr) -> Tensor:
    """The number in the lowest bits."""
    WIDTH: tl.constexpr = KIND.primitive_bitwidth
    bits = bits.to(tl.int8 if WIDTH == 8 else tl.int16 if WIDTH == 16 else tl.int32)
    return bits.to(KIND, bitcast=True).to(tl.float32)


@triton.jit
def element(words: Registers, INDEX: tl.constexpr, KIND: tl.constexpr) -> Tensor:
    """Of those that `load_groups` read, in float32."""
    BITS: tl.constexpr = KIND.primitive_bitwidth
    return as_float(words[INDEX * BITS // 32] >> INDEX * BITS % 32, KIND)


@triton.jit
def fp4_scale(bits: Tensor, GROUP: tl.constexpr) -> Tensor:
    """The one in the lowest byte: NVFP4's FP8, or MXFP4's power of two."""
    if GROUP == 16:
        scale = (bits << 20 & 0x7F00000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        scale = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def tiny_pairs(
    row: Row, RUN: tl.constexpr, NUMBER: tl.constexpr, OPERAND: tl.constexpr
) -> Registers:
    """The codes' own bits, as floats. INT4's stay in place, so an odd run's are 16 times larger."""
    LOW: tl.constexpr = RUN % 2 * 4
    pairs = []
    for i in tl.static_range(4):
        bits = row[0][RUN // 4 * 4 + i] >> RUN % 4 // 2 * 8 & 15 * TWICE << LOW
        if NUMBER != "int4" and OPERAND.is_bf16():  # One product moves the sign and the magnitude.
            bits = bits * (0x1040 >> LOW) & 0x81C0 * TWICE - 2**32
        elif NUMBER != "int4":
            bits = (bits << 12 - LOW | bits << 9 - LOW) & 0x8E00 * TWICE - 2**32
        pairs += [bits]
    return pairs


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
    if GROUP == 16:
        bits = row[1][RUN // 2] >> quarter // 2 * 8 >> RUN % 2 * 16
    else:
        bits = row[1][RUN // 4] >> RUN % 4 * 8
    scale = pair_of(fp4_scale(bits, GROUP) * gain, OPERAND)
    return [fma_pairs(pair, scale, 0, OPERAND) for pair in tiny_pairs(row, RUN, "fp4", OPERAND)]
