"""`x @ weight.T` for one row, a few rows and many rows, each with the same fused ending.

`x` is [M, K] and `weight` [N, K]. The ending applies scales, bias, an activation that may be
gated, and the next layer's FP8 scale. The two for several rows also take INT8.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import (
    Pointer,
    Tensor,
    activate,
    await_inputs,
    inverse_scale,
    prefetch,
)


@triton.jit
def tensor_scale(
    x_scale: Pointer, weight_scale: Pointer, PER_TOKEN: tl.constexpr, PER_CHANNEL: tl.constexpr
) -> Tensor:
    scale = 1.0
    if x_scale is not None and not PER_TOKEN:
        scale *= tl.load(x_scale)
    if weight_scale is not None and not PER_CHANNEL:
        scale *= tl.load(weight_scale)
    return scale


@triton.jit
def scale_and_shift(
    y: Tensor,
    rows: Tensor,
    columns: Tensor,
    x_scale: Pointer,
    weight_scale: Pointer,
    bias: Pointer,
    takes_bias: Tensor,
    M: Tensor,
    N: Tensor,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> Tensor:
    if PER_TOKEN:
        y *= tl.load(x_scale + rows, rows < M, 0.0)[:, None]
    if PER_CHANNEL:
        y *= tl.load(weight_scale + columns, columns < N, 0.0)[None, :]
    if bias is not None:
        y += tl.load(bias + columns, (columns < N) & takes_bias, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit
def store_tile(
    out: Pointer, y: Tensor, rows: Tensor, tile: Tensor, M: Tensor, width: Tensor
) -> None:
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    at = rows[:, None].to(tl.int64) * width + columns
    tl.store(out + at, y, (rows[:, None] < M) & (columns < width))


@triton.jit
def halves(y: Tensor) -> tuple[Tensor, Tensor]:
    """The left columns, and the right."""
    return tl.split(tl.permute(tl.reshape(y, (y.shape[0], 2, y.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def row_products(x: Pointer, weights: Pointer, ahead: Tensor, K: tl.constexpr) -> Tensor:
    """[1, outputs]. `ahead` is the tile that `weights` points at, already being loaded."""
    BLOCK_K: tl.constexpr = ahead.shape[1]
    depth = tl.arange(0, BLOCK_K)[None, :]
    # A product of two FP8 values is exact in float16, which takes half the instructions. Dividing
    # by 256 keeps a lane's sum of up to 32 of them in range.
    in_halves: tl.constexpr = ahead.dtype.primitive_bitwidth == 8 and K <= 32 * BLOCK_K
    wide: tl.constexpr = tl.float16 if in_halves else tl.float32
    shrink: tl.constexpr = 256.0 if in_halves else 1.0
    sums = tl.zeros(ahead.shape, wide)
    for k in tl.static_range(0, K, BLOCK_K):
        tile = ahead
        if k + BLOCK_K < K:
            inside = k + BLOCK_K + depth < K
            ahead = tl.load(weights + k + BLOCK_K, inside, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + k + depth, k + depth < K, 0.0).to(wide) * (1 / shrink)
        sums += tile.to(wide) * inputs
    return tl.sum(sums.to(tl.float32), 1)[None, :] * shrink


@triton.jit
def gemv(
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    x_scale: Pointer,
    weight_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    N: tl.constexpr,
    K: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One row, without tensor cores. Weights stream in while the kernel before still runs."""
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)[None, :]
    weights = weight + tl.minimum(columns, N - 1).to(tl.int64)[:, None] * K + depth
    ahead = tl.load(weights, depth < K, 0.0, eviction_policy="evict_first")
    itemsize: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    if PREFETCH:
        for i in tl.static_range(BLOCK_N):
            column = tl.minimum(tl.program_id(0) * BLOCK_N + i, N - 1).to(tl.int64)
            prefetch(weight + column * K, min(K * itemsize, PREFETCH), 1)
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    y = row_products(x, weights, ahead, K) * scale
    row = tl.zeros((1,), tl.int32)
    y = scale_and_shift(
        y, row, columns, x_scale, weight_scale, bias, True, 1, N, PER_TOKEN, PER_CHANNEL
    )
    y = activate(y, ACTIVATION, GATED, False) * out_gain
    store_tile(out, y, row, tl.program_id(0), 1, N // (1 + GATED))


@triton.jit(do_not_specialize=["M"])
def skinny_gemm(
    x: Pointer,
    weight: Pointer,
    out: Pointer,  # [PARTS, M, outputs]
    x_scale: Pointer,
    weight_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A few rows. Weights are the left operand, since tensor cores need that side to be tall.

    With several parts, each sums a slice of K and the next kernel adds them up.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    part = tl.program_id(2)
    span: tl.constexpr = triton.cdiv(K, PARTS * BLOCK_K) * BLOCK_K
    weight_rows = weight + tl.minimum(columns, N - 1).to(tl.int64) * K + part * span
    if PREFETCH:
        itemsize: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
        size_bytes = tl.minimum(tl.minimum(K - part * span, span) * itemsize, PREFETCH)
        prefetch(weight_rows, tl.maximum(size_bytes, 0), BLOCK_N)
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    depth = tl.arange(0, BLOCK_K)
    weights = weight_rows[:, None] + depth[None, :]
    inputs = x + rows[None, :].to(tl.int64) * K + part * span + depth[:, None]
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if x.dtype.element_ty.is_int8() else tl.float32)
    for k in range(0, span, BLOCK_K):
        inside = (span * PARTS == K) | (part * span + k + depth < K)
        left = tl.load(weights + k, inside[None, :], 0.0, eviction_policy="evict_first")
        right = tl.load(inputs + k, inside[:, None] & (rows[None, :] < M), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)

    y = tl.trans(sums) * scale
    y = scale_and_shift(
        y, rows, columns, x_scale, weight_scale, bias, part == 0, M, N, PER_TOKEN, PER_CHANNEL
    )
    y = activate(y, ACTIVATION, GATED, False) * out_gain
    store_tile(out + part * M * N, y, rows, tl.program_id(1), M, N // (1 + GATED))


@triton.jit
def _write_tile(
    out: tl.tensor_descriptor,
    part: Tensor,
    row: Tensor,
    column: Tensor,
    y: Tensor,
    ADDS: tl.constexpr,
) -> None:
    if len(out.block_shape) == 3:
        out.store([part, row, column], y[None, :, :])
    elif ADDS:  # L2 does the addition, so the residual never comes to the SM.
        out.atomic_add([row, column], y)
    else:
        out.store([row, column], y)


@triton.jit
def _find_tile(
    tile: Tensor,
    down: Tensor,
    across: Tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    """Its part of K, its first row and its first column."""
    BAND: tl.constexpr = 2048 // BLOCK_M  # Row tiles that share each weight tile while it is in L2.
    part = 0
    if PARTS > 1:
        part, tile = tile // (down * across), tile % (down * across)
    band, in_band = tile // (BAND * across), tile % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    return part, (band * BAND + in_band % height) * BLOCK_M, in_band // height * BLOCK_N


@triton.jit(do_not_specialize=["M"])
def tiled_gemm(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,  # With several parts: [PARTS, M, outputs]
    weight_rows: Pointer,  # What `weight` describes, for the prefetch.
    x_scale: Pointer,
    weight_scale: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: int,
    K: int,
    PER_TOKEN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    PARTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """On Hopper: each SM keeps one program, fed by the tensor memory accelerator.

    Parts and the prefetch are as in `skinny_gemm`, for steps with too few tiles to fill the card.
    """
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    STORE_N: tl.constexpr = out.block_shape[-1]
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    num_steps = tl.cdiv(K, PARTS * BLOCK_K)  # A descriptor reads zeros past the end.
    if PREFETCH:
        part, m, n = _find_tile(tl.program_id(0), down, across, BLOCK_M, BLOCK_N, PARTS)
        first = part * num_steps * BLOCK_K
        if m == 0 and first < K:
            own = tl.minimum(n + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
            size_bytes = tl.minimum((K - first) * (x.dtype.primitive_bitwidth // 8), PREFETCH)
            prefetch(weight_rows + own * K + first, size_bytes, BLOCK_N)
    scale = tensor_scale(x_scale, weight_scale, PER_TOKEN, PER_CHANNEL)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    num_tiles = down * across * PARTS
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        part, m, n = _find_tile(tile, down, across, BLOCK_M, BLOCK_N, PARTS)
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if x.dtype.is_int8() else tl.float32)
        for step in range(num_steps):
            k = (part * num_steps + step) * BLOCK_K
            left, right = x.load([m, k]), weight.load([n, k])
            y = tl.dot(left, right.T, y, out_dtype=y.dtype)

        rows, columns = m + tl.arange(0, BLOCK_M), n + tl.arange(0, BLOCK_N)
        y = scale_and_shift(
            y * scale,
            rows,
            columns,
            x_scale,
            weight_scale,
            bias,
            part == 0,
            M,
            N,
            PER_TOKEN,
            PER_CHANNEL,
        )
        y = (activate(y, ACTIVATION, GATED, HOPPER and not out.dtype.is_fp16()) * out_gain).to(
            out.dtype
        )
        n //= 1 + GATED
        if y.shape[1] == STORE_N:
            _write_tile(out, part, m, n, y, ADDS)
        else:  # Half a tile at a time leaves shared memory for another stage of loads.
            low, high = halves(y)
            _write_tile(out, part, m, n, low, ADDS)
            _write_tile(out, part, m, n + STORE_N, high, ADDS)
