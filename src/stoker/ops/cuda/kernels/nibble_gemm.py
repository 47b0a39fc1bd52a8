"""`x @ weight.T` for a few 16-bit rows and 4-bit weights, which go from memory to registers.

Warps take turns along K, `STEP` inputs at a time, and meet only to add their sums. A product does
not care in which order it meets the inputs, so a lane's pairs are simply the words that it loaded:
two neighbouring words of `ops.packed` give a pair for each plane. `lanes` names the tiles' parts,
and `packed_parts` the arguments.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs
from stoker.ops.cuda.kernels.lanes import (
    Registers,
    add_columns,
    add_warps,
    fma_pairs,
    load_words,
    mask_and_set,
    multiply_tiles,
    pair_of,
)
from stoker.ops.cuda.kernels.packed_parts import finish, run_of

STEP = tl.constexpr(256)  # Two chunks, which fill a line of the cache.
TWICE = tl.constexpr(0x10001)

Row: TypeAlias = tl.tuple  # A step's codes, scales and zeros, as loaded.


@triton.constexpr_function
def _gains(number: str, operand: tl.dtype) -> tuple[float, float]:
    """For scales and for sums. FP4's moved bits are its value over 2**126, or 2**14 in float16."""
    if number == "int4":
        return 1.0, 1.0
    return (2.0**110, 2.0**16) if operand.is_bf16() else (2.0**7, 2.0**7)


@triton.jit
def _load_groups(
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
def _element(words: Registers, INDEX: tl.constexpr, KIND: tl.constexpr) -> Tensor:
    """Of those that `_load_groups` read, in float32."""
    BITS: tl.constexpr = KIND.primitive_bitwidth
    field = words[INDEX * BITS // 32] >> INDEX * BITS % 32
    field = field.to(tl.int8 if BITS == 8 else tl.int16 if BITS == 16 else tl.int32)
    return field.to(KIND, bitcast=True).to(tl.float32)


@triton.jit
def _int4_pairs(
    row: Row, RUN: tl.constexpr, GROUP: tl.constexpr, OPERAND: tl.constexpr
) -> Registers:
    """Less their zero point. In a float whose last bit counts one, a code needs no conversion."""
    BASE: tl.constexpr = 128.0 if OPERAND.is_bf16() else 1024.0
    codes, _, zeros = row
    shift = tl.full(codes[0].shape, -BASE - 8, tl.float32)
    if len(zeros) > 0:
        shift -= _element(zeros, RUN * 32 // GROUP, tl.int8)
    shift = pair_of(shift, OPERAND)
    base: tl.constexpr = (0x4300 if OPERAND.is_bf16() else 0x6400) * TWICE
    one: tl.constexpr = (0x3F80 if OPERAND.is_bf16() else 0x3C00) * TWICE
    pairs = []
    for i in tl.static_range(4):
        raised = mask_and_set(codes[RUN // 4 * 4 + i] >> RUN % 4 * 4, 15 * TWICE, base)
        pairs += [fma_pairs(raised, one, shift, OPERAND)]
    return pairs


@triton.jit
def _fp4_pairs(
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


@triton.jit
def _row(thread: Tensor, FIRST: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr) -> Tensor:
    row = tl.program_id(1) * BLOCK_N + FIRST + thread % 32 // 4
    return tl.minimum(row, N - 1) if N % BLOCK_N else row


@triton.jit
def _fetch(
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
            row = _row(thread, first, N, BLOCK_N)
            at = codes + row.to(tl.int64) * (K // 4) + thread % 4 * 8 + step * (STEP // 4)
            words = load_words(at, 4, True) + load_words(at + 32, 4, True)
            own_scales = _load_groups(scales, row, step, K, GROUP)
            rows += [(words, own_scales, _load_groups(zeros, row, step, K, GROUP))]
        steps += [rows]
    return steps


@triton.jit
def _load_inputs(
    x: Pointer, thread: Tensor, step: Tensor, M: Tensor, K: tl.constexpr, BLOCK_M: tl.constexpr
) -> list[list[Registers]]:
    """For each run of 32 inputs, and each tile of tokens. One token's runs take a column each."""
    member, runs = thread % 32 // 4, []
    x += tl.minimum(step, K // STEP - 1) * STEP + thread % 4 * 8
    if BLOCK_M == 1:
        own = load_words(x + member * 32, 4)
    for run in tl.static_range(STEP // 32):
        tiles = []
        if BLOCK_M == 1:
            tiles += [[tl.where(member == run, pair, 0) for pair in own]]
        else:
            for first in tl.static_range(0, BLOCK_M, 8):
                token = tl.minimum(tl.program_id(0) * BLOCK_M + first + member, M - 1)
                tiles += [load_words(x + token.to(tl.int64) * K + run * 32, 4)]
        runs += [tiles]
    return runs


@triton.jit
def _multiply_step(
    rows: list[Row],
    inputs: list[list[Registers]],
    gain: Tensor,
    quarter: Tensor,
    sums: list[Registers],  # For each tile of weights, then of tokens.
    scales: Pointer,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    OPERAND: tl.constexpr,
) -> list[Registers]:
    """Integers are multiplied as they are, and each group's sum is scaled."""
    DOWN: tl.constexpr = len(inputs[0])
    SPAN: tl.constexpr = run_of(GROUP, STEP) // 32
    nothing, products = tl.zeros(quarter.shape, tl.float32), sums
    for run in tl.static_range(STEP // 32):
        if NUMBER == "int4":
            left = [_int4_pairs(row, run, GROUP, OPERAND) for row in rows]
            if run % SPAN == 0:
                products = [[nothing, nothing, nothing, nothing] for _ in sums]
        else:
            left = [_fp4_pairs(row, gain, quarter, run, GROUP, OPERAND) for row in rows]
        before, products = products, []
        for tile in tl.static_range(len(sums)):
            upper, lower = left[tile // DOWN * 2], left[tile // DOWN * 2 + 1]
            pairs, product = inputs[run][tile % DOWN], before[tile]
            for i in tl.static_range(0, 4, 2):
                weights = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                product = multiply_tiles(weights, [pairs[i], pairs[i + 1]], product, OPERAND)
            products += [product]
        if NUMBER == "int4" and (run + 1) % SPAN == 0:
            steps = [gain for _ in rows]
            if scales is not None:
                steps = [
                    _element(row[1], run // SPAN, scales.dtype.element_ty) * gain for row in rows
                ]
            before, sums = sums, []
            for tile in tl.static_range(len(before)):
                total = []
                for i in tl.static_range(4):
                    step = steps[tile // DOWN * 2 + i // 2]
                    total += [before[tile][i] + products[tile][i] * step]
                sums += [total]
    return sums if NUMBER == "int4" else products


@triton.jit(do_not_specialize=["M"])
def nibble_gemm(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    out: Pointer,  # [PARTS, M, outputs]
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,  # Steps in a turn. The next turn's weights are in flight meanwhile.
    HOPPER: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = x.dtype.element_ty
    TURNS: tl.constexpr = triton.cdiv(K // STEP, PARTS * WARPS * DEPTH)
    DOWN: tl.constexpr = triton.cdiv(BLOCK_M, 8)
    thread, part = tl.arange(0, WARPS * 32), tl.program_id(2)
    step = (part * TURNS * WARPS + thread // 32) * DEPTH
    ahead = _fetch(codes, scales, zeros, thread, step, N, K, GROUP, BLOCK_N, DEPTH)
    nothing, sums = tl.zeros(thread.shape, tl.float32), []
    for _ in tl.static_range(BLOCK_N // 16 * DOWN):
        sums += [[nothing, nothing, nothing, nothing]]
    row_gains = []
    for first in tl.static_range(0, BLOCK_N, 8):
        own = 1.0 if row_scales is None else tl.load(row_scales + _row(thread, first, N, BLOCK_N))
        row_gains += [own]
    await_inputs(HOPPER)

    for turn in range(TURNS):
        weights, inputs = ahead, []
        for index in tl.static_range(DEPTH):
            inputs += [_load_inputs(x, thread, step + index, M, K, BLOCK_M)]
        if turn + 1 < TURNS:
            later = step + WARPS * DEPTH
            ahead = _fetch(codes, scales, zeros, thread, later, N, K, GROUP, BLOCK_N, DEPTH)
        for index in tl.static_range(DEPTH):
            gain = nothing + _gains(NUMBER, OPERAND)[0]
            if TURNS * PARTS * WARPS * DEPTH * STEP != K:  # Steps past the end repeat the last.
                gain = tl.where(step + index < K // STEP, gain, 0.0)
            sums = _multiply_step(
                weights[index],
                inputs[index],
                gain,
                thread % 4,
                sums,
                scales,
                NUMBER,
                GROUP,
                OPERAND,
            )
        step += WARPS * DEPTH

    for tile in tl.static_range(len(sums)):
        scaled = []
        for i in tl.static_range(4):
            scaled += [sums[tile][i] * row_gains[tile // DOWN * 2 + i // 2]]
        y = add_columns(scaled) if BLOCK_M == 1 else add_warps(scaled)
        y *= _gains(NUMBER, OPERAND)[1]
        tokens = tl.program_id(0) * BLOCK_M + tile % DOWN * 8 + tl.arange(0, y.shape[0])
        finish(
            y, tokens, tl.program_id(1) * (BLOCK_N // 16) + tile // DOWN, part, out, None,
            None, bias, out_scale, M, N, None, ACTIVATION, GATED,
        )  # fmt: skip
