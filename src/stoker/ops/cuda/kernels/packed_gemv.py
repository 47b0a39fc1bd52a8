"""`x @ weight.T` for one row and packed weights. `packed_parts` describes the arguments."""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, await_inputs
from stoker.ops.cuda.kernels.narrow import gain_of, lift_of, load_steps, offset_of, tiny_values
from stoker.ops.cuda.kernels.packed_parts import (
    find_groups,
    finish,
    input_at,
    load_zeros,
    run_of,
)


@triton.jit
def packed_gemv(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    out: Pointer,
    x_scale: Pointer,
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    X_SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One row, in float32. Tiles are [lanes, outputs, 8 words], and a thread keeps to its lane.

    Zero points and scales apply to a lane's sums, so a weight costs only its read and its product.
    """
    PLANES: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // 16 * 3 + 1
    WIDTH: tl.constexpr = K if PLANES == 1 else triton.cdiv(K, 128) * 32
    SPAN: tl.constexpr = max(run_of(GROUP, 32 * PLANES) // 32, 1)  # Planes under one scale.
    outputs = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)[None, :, None]
    lanes, members = tl.arange(0, LANES)[:, None, None] * 8, tl.arange(0, 8)[None, None, :]
    tiles = codes + outputs.to(tl.int64) * WIDTH + (lanes + members)
    ahead = tl.load(tiles, lanes + members < WIDTH, 0.0, eviction_policy="evict_first")
    await_inputs(HOPPER)

    # With a lane for each thread, one read of the inputs serves all of a thread's outputs.
    sums = tl.zeros((LANES, BLOCK_N, 1), tl.float32)
    for done in tl.static_range(0, WIDTH, LANES * 8):
        words = ahead
        if done + LANES * 8 < WIDTH:
            inside = done + LANES * 8 + lanes + members < WIDTH
            ahead = tl.load(tiles + done + LANES * 8, inside, 0.0, eviction_policy="evict_first")
        starts = done * PLANES + input_at(lanes, 0, PLANES)
        for first in tl.static_range(0, PLANES, SPAN):
            products, total = tl.zeros_like(sums), tl.zeros((LANES, 1, 1), tl.float32)
            for plane in tl.static_range(first, first + SPAN):
                at = tl.multiple_of(starts + plane * 32, (8, 8, 8)) + members
                inputs = tl.load(x + at, at < K, 0.0).to(tl.float32)
                raised = inputs * lift_of(NUMBER, plane)
                products += tl.sum(tiny_values(words, NUMBER, plane) * raised, 2, keep_dims=True)
                total += tl.sum(inputs, 2, keep_dims=True)
            groups, exist = find_groups(outputs, starts + first * 32, K, GROUP)
            products *= gain_of(NUMBER)
            if offset_of(NUMBER) > 0:
                products -= load_zeros(zeros, groups, exist, NUMBER) * total
            if scales is not None:
                products *= load_steps(scales, groups, exist, NUMBER)
            if X_SCALING == "group":
                products *= tl.load(x_scale + (starts + first * 32) // GROUP, exist, 0.0)
            sums += products

    y, row = tl.trans(tl.sum(sums, 0)), tl.zeros((1,), tl.int32)
    finish(
        y, row, tl.program_id(0), 0, out, x_scale, row_scales, bias, out_scale,
        1, N, X_SCALING, ACTIVATION, GATED,
    )  # fmt: skip
