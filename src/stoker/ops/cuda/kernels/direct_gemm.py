"""`x @ weight.T` for a few rows, with 16-bit or FP8 weights that go straight to registers.

It is to `gemm.skinny_gemm` what `lane_gemm` is to `packed_gemm`, and it uses their words. Both
operands have one type, so a lane loads the same bytes of a token's row as of a row of weights.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, activate, await_inputs, inverse_scale
from stoker.ops.cuda.kernels.gemm import scale_and_shift, store_tile, tensor_scale
from stoker.ops.cuda.kernels.lanes import Registers, add_warps, load_words, multiply_tiles


@triton.jit
def _load_turn(
    rows: Registers, word: Tensor, DEPTH: tl.constexpr, IS_READ_ONCE: tl.constexpr
) -> list[list[Registers]]:
    """For each half of a line, four words of each row."""
    pieces = []
    for half in tl.static_range(2 * DEPTH):
        pieces += [[load_words(row + word + half * 16, 4, IS_READ_ONCE) for row in rows]]
    return pieces


@triton.jit
def _rows(
    matrix: Pointer,
    first: Tensor,
    last: Tensor,
    thread: Tensor,
    K: tl.constexpr,
    COUNT: tl.constexpr,
) -> Registers:
    """Every eighth of `COUNT` rows, in words."""
    rows = []
    for offset in tl.static_range(0, COUNT, 8):
        row = tl.minimum(first + offset + thread % 32 // 4, last).to(tl.int64)
        rows += [(matrix + row * K).to(tl.pointer_type(tl.int32))]
    return rows


@triton.jit(do_not_specialize=["M"])
def direct_gemm(
    x: Pointer,
    weight: Pointer,
    out: Pointer,  # [PARTS, M, outputs]
    x_scale: Pointer,
    weight_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,  # Whole turns.
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,  # Lines in a warp's turn. The next turn's weights are in flight meanwhile.
    HOPPER: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = x.dtype.element_ty
    TURNS: tl.constexpr = K * OPERAND.primitive_bitwidth // 1024 // (PARTS * WARPS * DEPTH)
    DOWN: tl.constexpr = BLOCK_M // 8
    thread, part = tl.arange(0, WARPS * 32), tl.program_id(2)
    word = (part * TURNS * WARPS + thread // 32) * DEPTH * 32 + thread % 4 * 4
    weight_rows = _rows(weight, tl.program_id(1) * BLOCK_N, N - 1, thread, K, BLOCK_N)
    x_rows = _rows(x, tl.program_id(0) * BLOCK_M, M - 1, thread, K, BLOCK_M)
    ahead = _load_turn(weight_rows, word, DEPTH, True)
    nothing, sums = tl.zeros(thread.shape, tl.float32), []
    for _ in tl.static_range(BLOCK_N // 16 * DOWN):
        sums += [[nothing, nothing, nothing, nothing]]
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    for turn in tl.static_range(TURNS):
        weights, inputs = ahead, _load_turn(x_rows, word, DEPTH, False)
        word += WARPS * DEPTH * 32
        if turn + 1 < TURNS:
            ahead = _load_turn(weight_rows, word, DEPTH, True)
        before, sums = sums, []
        for tile in tl.static_range(len(before)):
            total = before[tile]
            for half in tl.static_range(2 * DEPTH):
                upper, lower = weights[half][tile // DOWN * 2], weights[half][tile // DOWN * 2 + 1]
                right = inputs[half][tile % DOWN]
                for i in tl.static_range(0, 4, 2):
                    left = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                    total = multiply_tiles(left, [right[i], right[i + 1]], total, OPERAND)
            sums += [total]

    for tile in tl.static_range(len(sums)):
        across = tl.program_id(1) * (BLOCK_N // 16) + tile // DOWN
        rows = tl.program_id(0) * BLOCK_M + tile % DOWN * 8 + tl.arange(0, 8)
        y = scale_and_shift(
            add_warps(sums[tile]) * scale, rows, across * 16 + tl.arange(0, 16), x_scale,
            weight_scale, bias, part == 0, M, N, PER_TOKEN, PER_CHANNEL,
        )  # fmt: skip
        y = activate(y, ACTIVATION, GATED, False) * out_gain
        store_tile(out + part * M * N, y, rows, across, M, N // (1 + GATED))
