"""`x @ weight.T` for a few 16-bit rows, with 4-bit weights that go straight to registers.

Programs are small and many, as in `gemv`, so they start while the kernel before still runs. Warps
take turns along K, and meet only to add their sums. A *step* is a 128-byte line of each row of
weights, and a *run* 32 inputs. A product does not care in which order it meets the inputs,
so a lane's share of a tile is simply the words that it loaded.

`lanes` names the tiles' parts, and `packed_parts` describes the arguments.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs
from stoker.ops.cuda.kernels.lanes import (
    Registers,
    add_warps,
    load_words,
    multiply_run,
)
from stoker.ops.cuda.kernels.nibbles import (
    STEP,
    Row,
    element,
    fetch_weights,
    fp4_pairs,
    gains,
    int4_pairs,
    load_row_gains,
)
from stoker.ops.cuda.kernels.packed_parts import finish, run_of

RUNS = tl.constexpr(8)  # In a step.


@triton.jit
def _load_inputs(
    x: Pointer,
    thread: Tensor,
    step: Tensor,
    M: Tensor,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> list[list[Registers]]:
    """For each run, and each tile of tokens."""
    member, runs = thread % 32 // 4, []
    x = x.to(tl.pointer_type(tl.int32)) + tl.minimum(step, STEPS - 1) * (RUNS * 16) + thread % 4 * 4
    for run in tl.static_range(RUNS):
        tiles = []
        for first in tl.static_range(0, BLOCK_M, 8):
            token = tl.minimum(tl.program_id(0) * BLOCK_M + first + member, M - 1)
            tiles += [load_words(x + token.to(tl.int64) * (STEPS * RUNS * 16) + run * 16, 4)]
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
    for run in tl.static_range(len(inputs)):
        if NUMBER == "int4":
            left = [int4_pairs(row, run, GROUP, OPERAND) for row in rows]
            if run % SPAN == 0:
                products = [[nothing, nothing, nothing, nothing] for _ in sums]
        else:
            left = [fp4_pairs(row, gain, quarter, run, GROUP, OPERAND) for row in rows]
        before, products = products, []
        for tile in tl.static_range(len(sums)):
            upper, lower = left[tile // DOWN * 2], left[tile // DOWN * 2 + 1]
            pairs = inputs[run][tile % DOWN]
            products += [multiply_run(upper, lower, pairs, before[tile], OPERAND)]
        if NUMBER == "int4" and (run + 1) % SPAN == 0:
            steps = [gain for _ in rows]
            if scales is not None:
                steps = [
                    element(row[1], run // SPAN, scales.dtype.element_ty) * gain for row in rows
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
def lane_gemm(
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
    STEPS: tl.constexpr = K // STEP
    TURNS: tl.constexpr = triton.cdiv(STEPS, PARTS * WARPS * DEPTH)
    DOWN: tl.constexpr = BLOCK_M // 8
    thread, part = tl.arange(0, WARPS * 32), tl.program_id(2)
    step = (part * TURNS * WARPS + thread // 32) * DEPTH
    ahead = fetch_weights(codes, scales, zeros, thread, step, N, K, GROUP, BLOCK_N, DEPTH)
    nothing, sums = tl.zeros(thread.shape, tl.float32), []
    for _ in tl.static_range(BLOCK_N // 16 * DOWN):
        sums += [[nothing, nothing, nothing, nothing]]
    row_gains = load_row_gains(row_scales, thread, N, BLOCK_N)
    await_inputs(HOPPER)

    for turn in range(TURNS):
        weights, inputs = ahead, []
        for index in tl.static_range(DEPTH):
            inputs += [_load_inputs(x, thread, step + index, M, STEPS, BLOCK_M)]
        if turn + 1 < TURNS:
            later = step + WARPS * DEPTH
            ahead = fetch_weights(codes, scales, zeros, thread, later, N, K, GROUP, BLOCK_N, DEPTH)
        for index in tl.static_range(DEPTH):
            gain, runs = nothing + gains(NUMBER, OPERAND)[0], inputs[index]
            if TURNS * PARTS * WARPS * DEPTH != STEPS:  # Steps past the end repeat the last.
                gain = tl.where(step + index < STEPS, gain, 0.0)
            sums = _multiply_step(
                weights[index], runs, gain, thread % 4, sums, scales, NUMBER, GROUP, OPERAND
            )
        step += WARPS * DEPTH

    for tile in tl.static_range(len(sums)):
        scaled = []
        for i in tl.static_range(4):
            scaled += [sums[tile][i] * row_gains[tile // DOWN * 2 + i // 2]]
        y = add_warps(scaled) * gains(NUMBER, OPERAND)[1]
        tokens = tl.program_id(0) * BLOCK_M + tile % DOWN * 8 + tl.arange(0, y.shape[0])
        finish(
            y, tokens, tl.program_id(1) * (BLOCK_N // 16) + tile // DOWN, part, out, None,
            None, bias, out_scale, M, N, None, ACTIVATION, GATED,
        )  # fmt: skip
