"""Kernels that treat each token's row alone: norms, activations, quantizing, and moving rows.

A store to an FP8 pointer rounds to even and saturates, as the reference does.
"""

import triton
import triton.language as tl

from stoker.core.plan import LAST_SAMPLED
from stoker.ops.cuda.kernels.common import (
    FP8_MAX,
    Pointer,
    Tensor,
    activate,
    await_inputs,
    inverse_scale,
)
from stoker.ops.fp8 import MIN_AMAX

_LAST_SAMPLED = tl.constexpr(LAST_SAMPLED)
_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def _scale_by_token(x: Tensor, token_scales: Pointer) -> Tensor:
    if token_scales is not None:
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x)), _MIN_AMAX), FP8_MAX)
        tl.store(token_scales + tl.program_id(0), scale)
        x *= tl.div_rn(1.0, scale)
    return x


@triton.jit
def add_norm(
    delta: Pointer,  # [PARTS, tokens, WIDTH]
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    out_scale: Pointer,
    token_scales: Pointer,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    CENTERED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        for part in tl.static_range(PARTS):
            x += tl.load(delta + part * tl.num_programs(0) * WIDTH + at, inside, 0.0).to(tl.float32)
        x = x.to(residual.dtype.element_ty)
        tl.store(residual + at, x, inside)
        x = x.to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, _scale_by_token(x * out_gain, token_scales), inside)


@triton.jit
def norm_heads(
    qkv: Pointer,
    query_weight: Pointer,
    key_weight: Pointer,
    eps: float,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    weights = tl.load(query_weight + dims, dims < DIM), tl.load(key_weight + dims, dims < DIM)
    gain = tl.where(heads < QUERY_HEADS, weights[0], weights[1]).to(tl.float32)
    at = qkv + (tl.program_id(0).to(tl.int64) * (QUERY_HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    inside = (heads < QUERY_HEADS + KV_HEADS) & (dims < DIM)
    await_inputs(HOPPER)
    x = tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * gain, inside)


@triton.jit
def quantize(
    source: Pointer,
    out: Pointer,
    out_scale: Pointer,
    token_scales: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)
    x = tl.load(source + at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, _scale_by_token(x * out_gain, token_scales), columns < WIDTH)


@triton.jit
def activation(
    source: Pointer,
    out: Pointer,
    out_scale: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """What a library's GEMM leaves undone."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    y = activate(x, ACTIVATION, GATED, False) * out_gain
    columns = tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + row * (WIDTH // (1 + GATED)) + columns, y, columns < WIDTH // (1 + GATED))


@triton.jit
def _copy_row(source: Pointer, target: Pointer, row: Tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH)
    tl.store(target + tl.program_id(0).to(tl.int64) * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def look_up(
    table: Pointer, out: Pointer, token_ids: Pointer, WIDTH: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    await_inputs(HOPPER)
    _copy_row(table, out, tl.load(token_ids + tl.program_id(0)).to(tl.int64), WIDTH)


@triton.jit
def gather_rows(
    first: Pointer,
    first_out: Pointer,
    second: Pointer,
    second_out: Pointer,
    indexes: Pointer,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row = tl.load(indexes + tl.program_id(0)).to(tl.int64)
    await_inputs(HOPPER)
    if row >= 0:
        _copy_row(first, first_out, row, FIRST_WIDTH)
        _copy_row(second, second_out, row, SECOND_WIDTH)


@triton.jit(do_not_specialize=["num_tokens", "table_width"])
def place_tokens(
    token_ids: Pointer,
    slots: Pointer,
    positions: Pointer,
    page_table: Pointer,
    history: Pointer,
    last_sampled: Pointer,
    num_tokens: int,
    table_width: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A step's first kernel. It never starts early, so later ones find the tables up to date."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + at, at < num_tokens, -1)
    position = tl.load(positions + at, at < num_tokens, 0)
    token = tl.load(token_ids + at, at < num_tokens, 0)
    real = slot >= 0
    token = tl.where(token == _LAST_SAMPLED, tl.load(last_sampled + slot, real, 0), token)
    page = tl.load(page_table + slot * table_width + position // PAGE, real, 0)
    tl.store(token_ids + at, token, real)
    tl.store(history + page * PAGE + position % PAGE, token, real)
