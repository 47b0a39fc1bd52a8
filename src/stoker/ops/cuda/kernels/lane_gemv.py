"""As `lane_gemm`, for one row, where widening the weights would take longer than reading them.

So codes meet the tensor cores as the tiny floats that their bits already are. The tile's eight
columns are free: each run of a chunk takes two, and its sums end in the quarter with its number.
Scales and zero points then apply to those sums, and not to every weight.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs
from stoker.ops.cuda.kernels.lanes import (
    Registers,
    add_quarters,
    fma_pairs,
    load_words,
    multiply_run,
    pair_of,
)
from stoker.ops.cuda.kernels.nibbles import (
    STEP,
    Row,
    as_float,
    fetch_weights,
    fp4_scale,
    load_row_gains,
    tiny_pairs,
    tiny_unit,
)
from stoker.ops.cuda.kernels.packed_parts import finish


@triton.jit
def _group_bits(
    words: Registers, CHUNK: tl.constexpr, place: Tensor, GROUP: tl.constexpr, BITS: tl.constexpr
) -> Tensor:
    """Of those that `load_groups` read, the one for the input at `place` in a chunk, lowest."""
    FIRST: tl.constexpr = CHUNK * 128 // GROUP * BITS
    word, shift = words[FIRST // 32], FIRST % 32
    if GROUP < 128:
        shift += place // GROUP * BITS
        for i in tl.static_range(1, max(128 // GROUP * BITS // 32, 1)):
            word = tl.where(shift // 32 == i, words[FIRST // 32 + i], word)
    return word >> shift % 32


@triton.jit
def _scaled(
    row: Row,
    products: Registers,  # Its two columns of this quarter's run.
    input_sum: Tensor,
    place: Tensor,
    scales: Pointer,
    CHUNK: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
) -> Tensor:
    _, own_scales, own_zeros = row
    y = products[0]
    if NUMBER == "int4":
        zero = 8.0
        if len(own_zeros) > 0:
            zero += as_float(_group_bits(own_zeros, CHUNK, place, GROUP, 8), tl.int8)
        y -= zero * input_sum
        if scales is not None:
            KIND: tl.constexpr = scales.dtype.element_ty
            y *= as_float(
                _group_bits(own_scales, CHUNK, place, GROUP, KIND.primitive_bitwidth), KIND
            )
    else:
        bits = _group_bits(own_scales, CHUNK, place, GROUP, 8)
        y *= fp4_scale(bits, GROUP)
        if GROUP == 16:
            y += products[1] * fp4_scale(bits >> 8, GROUP)
    return y


@triton.jit
def lane_gemv(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    out: Pointer,  # [PARTS, 1, outputs]
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = x.dtype.element_ty
    STEPS: tl.constexpr = K // STEP
    TURNS: tl.constexpr = triton.cdiv(STEPS, PARTS * WARPS * DEPTH)
    LIFT: tl.constexpr = 2.0**96 if OPERAND.is_bf16() else 1.0  # Keeps products in float32's range.
    thread, part = tl.arange(0, WARPS * 32), tl.program_id(2)
    member, quarter, place = thread % 32 // 4, thread % 4, thread % 4 * 32
    step = (part * TURNS * WARPS + thread // 32) * DEPTH
    ahead = fetch_weights(codes, scales, zeros, thread, step, N, K, GROUP, 16, DEPTH)
    nothing, picks = tl.zeros(thread.shape, tl.float32), []
    for run in tl.static_range(4):  # Groups of 16 are half a run, and take a column each.
        is_picked = (member // 2 == run) & ((GROUP > 16) | (member % 2 == quarter // 2))
        picks += [pair_of(tl.where(is_picked, LIFT, nothing), OPERAND)]
    row_gains = load_row_gains(row_scales, thread, N, 16)
    gain = nothing + 1 / (tiny_unit(NUMBER, OPERAND) * LIFT)
    if NUMBER == "int4":
        gain = tl.where(quarter % 2 == 1, gain / 16, gain)
    one, sums = pair_of(nothing + 1, OPERAND), [nothing, nothing]
    words = x.to(tl.pointer_type(tl.int32)) + member // 2 * 16 + quarter * 4
    await_inputs(HOPPER)

    for turn in range(TURNS):
        weights, inputs = ahead, []
        for index in tl.static_range(2 * DEPTH):
            at = tl.minimum(step + index // 2, STEPS - 1) * (STEP // 2) + index % 2 * 64
            inputs += [load_words(words + at, 4)]
        if turn + 1 < TURNS:
            later = step + WARPS * DEPTH
            ahead = fetch_weights(codes, scales, zeros, thread, later, N, K, GROUP, 16, DEPTH)
        for index in tl.static_range(2 * DEPTH):
            rows, product, input_sum = weights[index // 2], [nothing for _ in picks], nothing
            if NUMBER == "int4":
                ones = [one for _ in picks]
                input_sum = multiply_run(ones, ones, inputs[index], product, OPERAND)[0]
            for run in tl.static_range(4):
                left = [tiny_pairs(row, index % 2 * 4 + run, NUMBER, OPERAND) for row in rows]
                right = [fma_pairs(pair, picks[run], 0, OPERAND) for pair in inputs[index]]
                product = multiply_run(left[0], left[1], right, product, OPERAND)
            before, sums = sums, []
            for i in tl.static_range(2):
                mine = [product[2 * i] * gain, product[2 * i + 1] * gain]
                y = _scaled(rows[i], mine, input_sum, place, scales, index % 2, NUMBER, GROUP)
                if TURNS * PARTS * WARPS * DEPTH != STEPS:  # Steps past the end repeat the last.
                    y = tl.where(step + index // 2 < STEPS, y, 0.0)
                sums += [before[i] + y]
        step += WARPS * DEPTH

    y, row = add_quarters(sums[0] * row_gains[0], sums[1] * row_gains[1]), tl.zeros((1,), tl.int32)
    finish(
        y, row, tl.program_id(1), part, out, None, None, bias, out_scale,
        1, N, None, ACTIVATION, GATED,
    )  # fmt: skip
