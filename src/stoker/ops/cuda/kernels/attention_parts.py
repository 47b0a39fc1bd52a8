"""What the decode and prompt kernels share: RoPE, addresses in the cache, and online softmax.

Scores are in base 2. An FP8 cache holds values divided by a scale; kernels work on those values
as they are, and fold the scales into `gain` and the output.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor

NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def head_dims(DIM: tl.constexpr) -> Tensor:
    """[1, DIM padded to a power of two], in runs of 8 so that tensors of any type share a layout.

    Triton 3.6 garbles FP8 keys that it moves between two layouts.
    """
    dims = tl.arange(0, max(triton.next_power_of_2(DIM), 16))
    return tl.max_contiguous(tl.multiple_of(dims, 8), 8)[None, :]


@triton.jit
def load_head(
    heads: Pointer,  # [rows, 1]
    rotary: Pointer,
    positions: Tensor,  # [rows or 1, 1]
    valid: Tensor,  # [rows, 1]
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> Tensor:
    """Heads in float32 after RoPE, padded with zeros."""
    HALF: tl.constexpr = ROTATED // 2
    dims = head_dims(DIM)
    x = tl.load(heads + dims, valid & (dims < DIM), 0.0).to(tl.float32)
    if ROTATED > 0:
        RUN: tl.constexpr = min(HALF & -HALF, 8)
        index = tl.arange(0, dims.shape[1])
        pair = tl.max_contiguous(tl.multiple_of(index % HALF, RUN), RUN)[None, :]
        other = tl.max_contiguous(tl.multiple_of((index + HALF) % ROTATED, RUN), RUN)[None, :]
        turns, angles = dims < ROTATED, rotary + positions * ROTATED + pair
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0)
        partner = tl.load(heads + other, valid & turns, 0.0).to(tl.float32)
        x = x * cos + tl.where(dims < HALF, -partner, partner) * sin
    return x


@triton.jit
def load_queries(
    heads: Pointer,
    rotary: Pointer,
    positions: Tensor,
    valid: Tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> Tensor:
    """As `load_head`, with half the loads and registers where RoPE turns the whole head."""
    HALF: tl.constexpr = ROTATED // 2
    if max(triton.next_power_of_2(DIM), 16) == ROTATED:
        dims = tl.arange(0, HALF)[None, :]
        cos = tl.load(rotary + positions * ROTATED + dims)
        sin = tl.load(rotary + positions * ROTATED + HALF + dims)
        low = tl.load(heads + dims, valid, 0.0).to(tl.float32)
        high = tl.load(heads + HALF + dims, valid, 0.0).to(tl.float32)
        x = tl.join(low * cos - high * sin, high * cos + low * sin)
        x = tl.reshape(tl.permute(x, (0, 2, 1)), (heads.shape[0], ROTATED))
    else:
        x = load_head(heads, rotary, positions, valid, DIM, ROTATED)
    return x


@triton.jit
def cache_offset(
    page: Tensor,
    position: Tensor,
    kv_head: Tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> Tensor:
    return ((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM


@triton.jit
def load_cached(
    cache: Pointer,  # Keys or values.
    pages: Pointer,
    kv_head: Tensor,
    first: Tensor,
    end: Tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> Tensor:
    """A tile from position `first`, a multiple of its size. Past `end` may lie NaNs: mask them."""
    steps, dims = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    if PAGE >= BLOCK_N:
        cache += cache_offset(tl.load(pages + first // PAGE), first, kv_head, KV_HEADS, DIM, PAGE)
        offsets = steps * DIM + dims
    else:
        page = tl.load(pages + (first + steps) // PAGE, first + steps < end, 0)
        offsets = cache_offset(page, steps, kv_head, KV_HEADS, DIM, PAGE) + dims
    inside = steps < end - first
    if DIM < BLOCK_DIM:
        inside &= dims < DIM
    return tl.load(cache + offsets, inside, 0.0)


@triton.jit
def weigh(
    scores: Tensor, gain: Tensor, top: Tensor, total: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A tile's weights, how much earlier ones fade, and the running maximum and sum after it."""
    new_top = tl.maximum(top, tl.max(scores, 1) * gain)
    weights, fade = tl.exp2(scores * gain - new_top[:, None]), tl.exp2(top - new_top)
    return weights, fade[:, None], new_top, total * fade + tl.sum(weights, 1)
