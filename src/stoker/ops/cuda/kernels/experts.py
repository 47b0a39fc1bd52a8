"""A mixture of experts: choosing them, grouping tokens by them, and one GEMM for all of them.

A *pair* is a token with one of its choices, numbered `rank * tokens + token`.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import (
    Pointer,
    Tensor,
    activate,
    await_all_earlier,
    await_inputs,
    inverse_scale,
)
from stoker.ops.cuda.kernels.gemm import row_products, scale_and_shift, store_tile, tensor_scale
from stoker.ops.cuda.kernels.packed_gemm import first_tiles, multiply


@triton.jit
def _in_best_groups(
    merits: Tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> Tensor:
    groups, experts = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, merits.shape[0])
    belongs = groups[:, None] == experts[None, :] // SIZE
    own = tl.where(belongs, merits[None, :], float("-inf"))
    scores, best = tl.max(own, 1, return_indices=True)
    if BY_TWO:
        scores += tl.max(tl.where(experts[None, :] == best[:, None], float("-inf"), own), 1)
    ours, theirs = scores[:, None], scores[None, :]
    is_ahead = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    is_among_best = tl.sum(is_ahead.to(tl.int32), 1) < TOP
    return tl.max((belongs & is_among_best[:, None]).to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["tokens"])
def route(
    logits: Pointer,
    bias: Pointer,
    gains: Pointer,
    chosen: Pointer,  # [pairs]
    shares: Pointer,  # [pairs]
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZES: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    await_inputs(HOPPER)
    x = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    if SIGMOID:
        weights = tl.sigmoid(x)
    else:
        weights = tl.exp(x - tl.max(x))
        if bias is not None or not NORMALIZES:
            weights /= tl.sum(weights)
    if bias is not None:
        x = weights + tl.load(bias + experts, experts < EXPERTS, 0.0)
    # Padding may hold NaN, and even it must choose each expert at most once.
    left = tl.where(experts < EXPERTS, tl.where(x > -1e30, x, -1e30), float("-inf"))
    if TOP_GROUPS < GROUPS:
        is_open = _in_best_groups(left, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, bias is not None)
        left = tl.where(is_open, left, float("-inf"))
    # A warp reduces integers in one instruction, and floats in five shuffles.
    bits = left.to(tl.int32, bitcast=True)
    keys, ranks = bits ^ (bits >> 31 & 0x7FFFFFFF), tl.full(experts.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        keys, ranks = tl.where(is_best, -(2**31), keys), tl.where(is_best, rank, ranks)
    is_chosen = ranks < TOP_K
    if NORMALIZES:
        weights /= tl.sum(tl.where(is_chosen, weights, 0.0)) + 1e-20
    if gains is not None:
        weights *= tl.load(gains + experts, is_chosen)
    tl.store(chosen + ranks * tokens + token, experts, is_chosen)
    tl.store(shares + ranks * tokens + token, weights, is_chosen)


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


@triton.jit
def find_expert(programs: Tensor) -> tuple[Tensor, Tensor]:
    """From each expert's number of programs: this one's expert, and that expert's first."""
    is_before = tl.cumsum(programs) <= tl.program_id(0)
    return tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, programs, 0))


@triton.jit
def _multiply_plain(
    x: Pointer,
    weight: Pointer,
    outputs: Tensor,
    rows: Tensor,
    is_row: Tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Tensor:
    depth = tl.arange(0, BLOCK_K)
    weights = weight + outputs.to(tl.int64) * K + depth[None, :]
    inputs = x + rows.to(tl.int64) * K + depth[:, None]
    sums = tl.zeros((outputs.shape[0], rows.shape[1]), tl.float32)
    for k in range(0, K, BLOCK_K):
        inside = (K % BLOCK_K == 0) | (k + depth < K)
        left = tl.load(weights + k, inside[None, :], 0.0)
        right = tl.load(inputs + k, inside[:, None] & is_row, 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens", "x_rows", "num_pairs"])
def grouped_gemm(
    x: Pointer,  # A row for each token, or for each pair.
    weight: Pointer,  # [EXPERTS * N, K], or a packed matrix's codes
    scales: Pointer,
    zeros: Pointer,
    weight_scale: Pointer,
    out: Pointer,  # A row for each pair.
    x_scale: Pointer,
    bias: Pointer,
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
    NUMBER: tl.constexpr,  # None for weights that are not packed. See `packed_parts`.
    GROUP: tl.constexpr,
    X_SCALING: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The grid has tiles for the worst routing. Each program finds its own, or ends.

    An expert's programs run together, so that its weights and its tokens both stay in L2.
    """
    PER_TOKEN: tl.constexpr = X_SCALING == "token"
    ACROSS: tl.constexpr = triton.cdiv(N, BLOCK_N)
    scale = tensor_scale(x_scale, weight_scale, X_SCALING != "static", PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    programs = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_M) * ACROSS
    expert, first = find_expert(programs)
    if expert >= EXPERTS:
        return
    index, count = tl.program_id(0) - first, tl.load(counts + expert)
    tile, across = index % tl.cdiv(count, BLOCK_M), index // tl.cdiv(count, BLOCK_M)
    places = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    is_used = places < count
    pairs = tl.load(members + expert * tokens + places, is_used, num_pairs)
    rows = pairs % x_rows
    own = expert * N + tl.minimum(across * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)

    if NUMBER is None:
        y = _multiply_plain(x, weight, own[:, None], rows[None, :], is_used[None, :], K, BLOCK_K).T
    else:
        tiles, inputs = first_tiles(x, weight, rows[None, :], own[:, None], K, GROUP)
        y = multiply(
            tiles, inputs, scales, zeros, x_scale, own[:, None], rows[None, :], is_used[None, :], 0,
            K, NUMBER, GROUP, X_SCALING, 1, HOPPER,
        ).T  # fmt: skip

    y, width = y * scale, EXPERTS * N
    y = scale_and_shift(
        y, rows, own, x_scale, weight_scale, bias, True, x_rows, width, PER_TOKEN, PER_CHANNEL
    )
    y = activate(y, ACTIVATION, GATED, False) * out_gain
    if shares is not None:
        y *= tl.load(shares + pairs, is_used, 0.0)[:, None]
    store_tile(out, y, pairs, across, num_pairs, N // (1 + GATED))


@triton.jit(do_not_specialize=["x_rows"])
def pair_gemv(
    x: Pointer,
    weight: Pointer,
    weight_scale: Pointer,
    out: Pointer,
    x_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    shares: Pointer,
    chosen: Pointer,
    x_rows: int,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_ROUTED: tl.constexpr,  # It follows another of these, so routing ended before it started.
    HOPPER: tl.constexpr,
) -> None:
    """For so few tokens that they seldom share an expert. Each pair reads its own weights."""
    across, pair, depth = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    if not IS_ROUTED:
        await_all_earlier(HOPPER)
    expert = tl.load(chosen + pair)
    is_held = (expert >= 0) & (expert < EXPERTS)
    own = expert * N + tl.minimum(across * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    weights = weight + own.to(tl.int64)[:, None] * K + depth
    first = tl.load(weights, is_held & (depth < K), 0.0, eviction_policy="evict_first")
    share = 1.0 if shares is None else tl.load(shares + pair)
    if IS_ROUTED:
        await_inputs(HOPPER)
    if not is_held:
        return
    y = row_products(x + pair % x_rows * K, weights, first, K) * scale

    pairs = tl.full((1,), pair, tl.int32)
    y = scale_and_shift(
        y, pairs % x_rows, own, x_scale, weight_scale, bias, True, x_rows, EXPERTS * N,
        PER_TOKEN, PER_CHANNEL,
    )  # fmt: skip
    y = activate(y, ACTIVATION, GATED, False) * (out_gain * share)
    store_tile(out, y, pairs, across, pair + 1, N // (1 + GATED))
