"""Experts for many tokens, on Hopper, whose tensor memory accelerator cannot gather rows.

So rows are first copied into the order of their experts. Each expert's begin a new tile, and a
*place* is a row in that order. `experts` says what a pair is.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, activate, await_inputs, inverse_scale
from stoker.ops.cuda.kernels.experts import find_expert
from stoker.ops.cuda.kernels.gemm import halves, scale_and_shift, store_tile, tensor_scale
from stoker.ops.cuda.kernels.packed_gemm import sums_gain, wide_weights


@triton.jit(do_not_specialize=["tokens", "num_pairs"])
def lay_out(
    members: Pointer,
    counts: Pointer,
    pairs: Pointer,  # [places]: each one's pair, or `num_pairs`
    tiles: Pointer,  # The number in use. Then each one's expert, its first tile and its pairs.
    tokens: int,
    num_pairs: int,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    tile, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    await_inputs(HOPPER)
    heights = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_M)
    expert, first = find_expert(heights)
    count, rows = tl.load(counts + expert, expert < EXPERTS, 0), tl.arange(0, BLOCK_M)
    own = (tile - first) * BLOCK_M + rows
    found = tl.load(members + expert * tokens + own, own < count, num_pairs)
    tl.store(pairs + tile * BLOCK_M + rows, found)
    tl.store(tiles, tl.sum(heights), tile == 0)
    tl.store(tiles + 1 + 3 * tile, expert)
    tl.store(tiles + 2 + 3 * tile, first)
    tl.store(tiles + 3 + 3 * tile, count)


@triton.jit(do_not_specialize=["x_rows", "num_pairs"])
def sort_rows(
    x: Pointer,  # A row for each token, or for each pair.
    pairs: Pointer,
    out: Pointer,
    x_rows: int,
    num_pairs: int,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(HOPPER)
    pair, inside = tl.load(pairs + place), columns < WIDTH
    if pair < num_pairs:  # Whatever padding holds reaches no other row.
        row = tl.load(x + (pair % x_rows).to(tl.int64) * WIDTH + columns, inside)
        tl.store(out + place * WIDTH + columns, row, inside)


@triton.jit
def _regroup(x: Tensor, FIRST: tl.constexpr) -> Tensor:
    """Takes each 16 rows as a grid with `FIRST` rows, and transposes it."""
    grid = tl.reshape(x, (x.shape[0] // 16, FIRST, 16 // FIRST, x.shape[1]))
    return tl.reshape(tl.permute(grid, (0, 2, 1, 3)), x.shape)


@triton.jit
def _multiply_packed(
    x: tl.tensor_descriptor,
    codes: tl.tensor_descriptor,
    scales: Pointer,
    zeros: Pointer,
    m: Tensor,
    n: Tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> Tensor:
    """Weights are the left operand, since only that can come from registers.

    A thread's sums are eight rows apart, so that is where a gate and its up are put.
    """
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N: tl.constexpr = codes.block_shape[0]
    outputs = tl.minimum(n + tl.arange(0, BLOCK_N), ROWS - 1)[:, None]
    outputs = _regroup(outputs, 8) if GATED else outputs
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for chunk in tl.range(triton.cdiv(K, 128), num_stages=3 if BLOCK_M > 128 else 5):
        words = codes.load([n, chunk * 32])
        words = _regroup(words, 8) if GATED else words
        left = wide_weights(
            words, scales, zeros, outputs, chunk * 128, K, NUMBER, GROUP, x.dtype, HOPPER
        )
        sums = tl.dot(left, x.load([m, chunk * 128]).T, sums)
    return (_regroup(sums, 2) if GATED else sums).T


@triton.jit
def _find_tile(
    tiles: Pointer, tile: Tensor, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its first place and weight row, its column of tiles, and its expert's pairs from it on.

    An expert's tiles run together, so that its rows and its weights both stay in L2.
    """
    ACROSS: tl.constexpr = triton.cdiv(N, BLOCK_N)
    entry = tiles + 1 + tile // ACROSS * 3
    expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    index, height = tile - first * ACROSS, tl.cdiv(count, BLOCK_M)
    down, across = index % height, index // height
    return (first + down) * BLOCK_M, expert * N + across * BLOCK_N, across, count - down * BLOCK_M


@triton.jit
def _store(
    y: Tensor,
    out: Pointer,
    shares: Pointer,
    places: Tensor,
    pairs: Tensor,
    num_pairs: Tensor,
    across: Tensor,
    WIDTH: tl.constexpr,
    STAYS_SORTED: tl.constexpr,
) -> None:
    if shares is not None:
        y *= tl.load(shares + pairs, pairs < num_pairs, 0.0)[:, None]
    y = y.to(out.dtype.element_ty)
    rows, end = (places, 2**31 - 1) if STAYS_SORTED else (pairs, num_pairs)
    if y.numel * y.dtype.primitive_bitwidth <= 2**17:
        store_tile(out, y, rows, across, end, WIDTH)
    else:  # Half a tile at a time leaves shared memory for another stage of loads.
        low, high = halves(y)
        store_tile(out, low, rows, 2 * across, end, WIDTH)
        store_tile(out, high, rows, 2 * across + 1, end, WIDTH)


@triton.jit(do_not_specialize=["x_rows", "num_pairs"])
def sorted_gemm(
    x: tl.tensor_descriptor,  # [places, K]
    weight: tl.tensor_descriptor,  # [EXPERTS * N, K]
    weight_scale: Pointer,
    out: Pointer,  # A row for each pair, or if it `STAYS_SORTED`, for each place.
    x_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    shares: Pointer,
    pairs: Pointer,
    tiles: Pointer,
    x_rows: int,  # Before it was sorted.
    num_pairs: int,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    STAYS_SORTED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """As `gemm.tiled_gemm`, each SM keeps one program."""
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    num_tiles = tl.load(tiles) * triton.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        m, n, across, _ = _find_tile(tiles, tile, N, BLOCK_M, BLOCK_N)
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(triton.cdiv(K, BLOCK_K)):
            y = tl.dot(x.load([m, k * BLOCK_K]), weight.load([n, k * BLOCK_K]).T, y)

        places = m + tl.arange(0, BLOCK_M)
        own = tl.load(pairs + places)
        y = scale_and_shift(
            y * scale, own % x_rows, n + tl.arange(0, BLOCK_N), x_scale, weight_scale, bias, True,
            x_rows, EXPERTS * N, PER_TOKEN, PER_CHANNEL,
        )  # fmt: skip
        y = activate(y, ACTIVATION, GATED, HOPPER and not out.dtype.element_ty.is_fp16()) * out_gain
        _store(y, out, shares, places, own, num_pairs, across, N // (1 + GATED), STAYS_SORTED)


@triton.jit(do_not_specialize=["num_pairs"])
def sorted_packed_gemm(
    x: tl.tensor_descriptor,
    x_half: tl.tensor_descriptor,  # The same, in lower tiles.
    x_quarter: tl.tensor_descriptor,
    codes: tl.tensor_descriptor,
    scales: Pointer,
    zeros: Pointer,
    row_scales: Pointer,
    out: Pointer,
    bias: Pointer,
    shares: Pointer,
    pairs: Pointer,
    tiles: Pointer,
    num_pairs: int,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    STAYS_SORTED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """4-bit weights are widened for each tile, so tiles are tall. An expert's last may be lower."""
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N: tl.constexpr = codes.block_shape[0]
    await_inputs(HOPPER)
    if tl.program_id(0) >= tl.load(tiles) * triton.cdiv(N, BLOCK_N):
        return
    m, n, across, left = _find_tile(tiles, tl.program_id(0), N, BLOCK_M, BLOCK_N)
    halvings = (left <= BLOCK_M // 2).to(tl.int32) + (left <= BLOCK_M // 4).to(tl.int32)
    for level in tl.static_range(3):
        if halvings == level:
            y = _multiply_packed(
                (x, x_half, x_quarter)[level], codes, scales, zeros, m, n, EXPERTS * N, K, NUMBER,
                GROUP, GATED, HOPPER,
            ) * sums_gain(NUMBER, x.dtype, HOPPER)  # fmt: skip
            places = m + tl.arange(0, y.shape[0])
            y = scale_and_shift(
                y, places, n + tl.arange(0, BLOCK_N), None, row_scales, bias, True, 0, EXPERTS * N,
                False, row_scales is not None,
            )  # fmt: skip
            y = activate(y, ACTIVATION, GATED, HOPPER and x.dtype.is_bf16())
            own = tl.load(pairs + places)
            _store(y, out, shares, places, own, num_pairs, across, N // (1 + GATED), STAYS_SORTED)
