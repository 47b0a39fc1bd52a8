"""A mixture of experts: choosing them, grouping tokens by them, and one GEMM for all of them.

A *pair* is a token with one of its choices, numbered `rank * tokens + token`.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, activate, await_inputs, inverse_scale
from stoker.ops.cuda.kernels.gemm import scale_and_shift, store_tile, tensor_scale


@triton.jit(do_not_specialize=["tokens"])
def route(
    logits: Pointer,
    chosen: Pointer,  # [pairs]
    shares: Pointer,  # [pairs]
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    await_inputs(HOPPER)
    x = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    weights = tl.exp(x - tl.max(x))
    # Padding may hold NaN, and even it must choose each expert at most once.
    left = tl.where(experts < EXPERTS, tl.where(x > -1e30, x, -1e30), float("-inf"))
    best, picked = tl.zeros(ranks.shape, tl.int32), tl.zeros(ranks.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        expert = tl.argmax(left, 0)
        best = tl.where(ranks == rank, expert, best)
        picked += tl.where(ranks == rank, tl.sum(tl.where(experts == expert, weights, 0.0)), 0.0)
        left = tl.where(experts == expert, float("-inf"), left)
    total = tl.sum(picked) if NORMALIZES else tl.sum(weights)
    tl.store(chosen + ranks * tokens + token, best, ranks < TOP_K)
    tl.store(shares + ranks * tokens + token, picked / total, ranks < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def group(
    chosen: Pointer,
    members: Pointer,  # [experts, tokens]: each one's pairs, in order
    counts: Pointer,
    tokens: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    await_inputs(HOPPER)
    for first in range(0, tokens * TOP_K, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_mine = tl.load(chosen + pairs, pairs < tokens * TOP_K, -1) == expert
        places = count + tl.cumsum(is_mine.to(tl.int32)) - 1
        tl.store(members + expert * tokens + places, pairs, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens", "x_rows", "num_pairs"])
def grouped_gemm(
    x: Pointer,  # A row for each token, or for each pair.
    weight: Pointer,  # [EXPERTS * N, K]
    out: Pointer,  # A row for each pair.
    x_scale: Pointer,
    weight_scale: Pointer,
    out_scale: Pointer,
    shares: Pointer,
    members: Pointer,
    counts: Pointer,
    tokens: int,
    x_rows: int,
    num_pairs: int,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The grid has tiles for the worst routing. Each program finds its own, or ends."""
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_M)
    is_before = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0))
    places = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    is_used = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * tokens + places, is_used, num_pairs)
    rows = pairs % x_rows

    columns, depth = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    own = expert * N + tl.minimum(columns, N - 1)
    weights = weight + own.to(tl.int64)[:, None] * K + depth[None, :]
    inputs = x + rows[None, :].to(tl.int64) * K + depth[:, None]
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        inside = (K % BLOCK_K == 0) | (k + depth < K)
        left = tl.load(weights + k, inside[None, :], 0.0)
        right = tl.load(inputs + k, inside[:, None] & is_used[None, :], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")

    y, width = tl.trans(sums) * scale, EXPERTS * N
    y = scale_and_shift(
        y, rows, own, x_scale, weight_scale, None, True, x_rows, width, PER_TOKEN, PER_CHANNEL
    )
    y = activate(y, ACTIVATION, GATED, False) * out_gain
    if shares is not None:
        y *= tl.load(shares + pairs, is_used, 0.0)[:, None]
    store_tile(out, y, pairs, tl.program_id(1), num_pairs, N // (1 + GATED))
