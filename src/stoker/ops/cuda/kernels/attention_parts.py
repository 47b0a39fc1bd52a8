"""What the decode and prompt kernels share: RoPE, addresses in the cache, and online softmax.

Scores are in base 2. A narrow cache holds values divided by a scale; kernels work on those values
as they are, and fold the scales into `gain` and the output. A cache of unsigned bytes is NVFP4.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import LOG2_E, Pointer, Tensor
from stoker.ops.cuda.kernels.narrow import (
    fp4_codes,
    nvfp4_scales,
    round_to_int8,
    store_bytes,
    tiny_values,
)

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


@triton.constexpr_function
def stored_width(cache: tl.pointer_type, dim: int) -> int:
    return dim // 2 + dim // 16 if cache.element_ty.is_uint8() else dim


@triton.jit
def as_cached(x: Tensor, cache: Pointer) -> Tensor:
    """Heads as the cache will hold them. INT8 stays in float32, and NVFP4 waits for its store."""
    if cache.dtype.element_ty.is_int8():
        x = round_to_int8(x)
    elif not cache.dtype.element_ty.is_uint8():
        x = x.to(cache.dtype.element_ty)
    return x


@triton.jit
def store_nvfp4(heads: Pointer, x: Tensor, valid: Tensor, DIM: tl.constexpr) -> Tensor:
    """Writes `x` [rows, padded DIM] at `heads` [rows, 1], and returns it as it was rounded."""
    ROWS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // 16
    groups = tl.reshape(x, (ROWS, GROUPS, 16))
    bits, steps = nvfp4_scales(tl.div_rn(tl.max(tl.abs(groups), 2), 6.0))
    codes = fp4_codes(groups * tl.div_rn(1.0, steps)[:, :, None])
    index = tl.arange(0, GROUPS)[None, :]
    store_bytes(heads + DIM // 2 + index, bits, valid & (index < DIM // 16))
    low, high = tl.split(tl.permute(tl.reshape(codes, (ROWS, GROUPS, 2, 8)), (0, 1, 3, 2)))
    index, pairs = (
        tl.arange(0, GROUPS * 8)[None, :],
        tl.reshape(low | high << 4, (ROWS, GROUPS * 8)),
    )
    store_bytes(heads + index, pairs, valid & (index < DIM // 2))
    return tl.reshape(tiny_values(codes, "nvfp4", 0) * 2.0**126 * steps[:, :, None], x.shape)


@triton.jit
def _load_nvfp4(
    heads: Pointer, valid: Tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> Tensor:
    """In float32. Each byte is read once for each of its halves, so that no value has to move."""
    dims = tl.arange(0, BLOCK_DIM)
    at = tl.max_contiguous(tl.multiple_of(dims // 16 * 8 + dims % 8, 8), 8)[None, :]
    inside = valid & (dims < DIM)[None, :]
    codes = tl.load(heads + at, inside, 0).to(tl.int32) >> (dims % 16 // 8 * 4)[None, :]
    bits = tl.load(heads + DIM // 2 + (dims // 16)[None, :], inside, 0)
    return tiny_values(codes, "nvfp4", 0) * 2.0**126 * (tiny_values(bits, "fp8", 0) * 2.0**120)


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
    wanted: Tensor,  # [BLOCK_N, 1], or None for all before `end`
) -> Tensor:
    """A tile from position `first`, a multiple of its size. What is masked may hold NaNs."""
    steps, dims = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    ROW: tl.constexpr = stored_width(cache.dtype, DIM)
    if PAGE >= BLOCK_N:
        cache += cache_offset(tl.load(pages + first // PAGE), first, kv_head, KV_HEADS, ROW, PAGE)
        starts = steps * ROW
    else:
        page = tl.load(pages + (first + steps) // PAGE, first + steps < end, 0)
        starts = cache_offset(page, steps, kv_head, KV_HEADS, ROW, PAGE)
    offsets, inside = starts + dims, steps < end - first
    if wanted is not None:
        inside &= wanted
    if cache.dtype.element_ty.is_uint8():
        tile = _load_nvfp4(cache + starts, inside, DIM, BLOCK_DIM)
    else:
        if DIM < BLOCK_DIM:
            inside &= dims < DIM
        tile = tl.load(cache + offsets, inside, 0.0)
    return tile


@triton.jit
def window_start(position: Tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr) -> Tensor:
    return tl.maximum(position - WINDOW + 1, position // CHUNK * CHUNK if CHUNK else 0)


@triton.jit
def find_gap(
    begin: Tensor, end: Tensor, oldest: Tensor, PINNED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """The start and the length of the whole tiles between the pinned positions and the window."""
    start = tl.maximum(begin, triton.cdiv(PINNED, BLOCK_N) * BLOCK_N)
    return start, tl.maximum(tl.minimum(oldest, end) // BLOCK_N * BLOCK_N - start, 0)


@triton.jit
def is_in_sight(positions: Tensor, oldest: Tensor, PINNED: tl.constexpr) -> Tensor:
    seen = positions >= oldest
    if PINNED:
        seen |= positions < PINNED
    return seen


@triton.jit
def sink_weight(sinks: Pointer, head: Tensor, top: Tensor) -> Tensor:
    """What a head's sink adds to the sum of its weights."""
    return tl.exp2(tl.minimum(tl.load(sinks + head) * LOG2_E - top, 100.0))


@triton.jit
def adjust(
    scores: Tensor,
    gain: Tensor,
    distances: Tensor,
    slopes: Pointer,
    head: Tensor,  # [rows, 1]
    CAP: tl.constexpr,
) -> Tensor:
    """A layer's cap and ALiBi, on scores that `gain` has yet to multiply."""
    if CAP > 0:
        cap = CAP * LOG2_E / gain
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    if slopes is not None:
        scores -= tl.load(slopes + head) * (LOG2_E / gain) * distances
    return scores


@triton.jit
def weigh(
    scores: Tensor, gain: Tensor, top: Tensor, total: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A tile's weights, how much earlier ones fade, and the running maximum and sum after it."""
    new_top = tl.maximum(top, tl.max(scores, 1) * gain)
    weights, fade = tl.exp2(scores * gain - new_top[:, None]), tl.exp2(top - new_top)
    return weights, fade[:, None], new_top, total * fade + tl.sum(weights, 1)
