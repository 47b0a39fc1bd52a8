"""Multi-head latent attention. All heads read one latent, which is both their key and their value.

`store_latents` writes the step's tokens first, so the other two read only the cache. Their products
are transposed, with the cache on the left: tensor cores need that side to be tall, and one rank's
heads are few. So a *column* is one head of one token.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.attention_parts import (
    NO_SCORE,
    as_cached,
    find_gap,
    head_dims,
    is_in_sight,
    window_start,
)
from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs, leave_idle, prefetch


@triton.jit
def _load_turned(
    heads: Pointer,  # [rows, 1]
    rotary: Pointer,
    positions: Tensor,
    valid: Tensor,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Tensor:
    """After RoPE, in float32, with the first of every pair in the first half."""
    HALF: tl.constexpr = ROTATED // 2
    dims = tl.arange(0, max(triton.next_power_of_2(ROTATED), 16))[None, :]
    pair, inside = dims % HALF, valid & (dims < ROTATED)
    low = heads + (2 * pair if INTERLEAVED else pair)
    high = tl.load(low + (1 if INTERLEAVED else HALF), inside, 0.0).to(tl.float32)
    low = tl.load(low, inside, 0.0).to(tl.float32)
    angles = rotary + positions * ROTATED + pair
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    return tl.where(dims < HALF, low * cos - high * sin, high * cos + low * sin)


@triton.jit(do_not_specialize=["table_width"])
def store_latents(
    keys: Pointer,
    weight: Pointer,
    cache: Pointer,
    rotary: Pointer,
    page_table: Pointer,
    slots: Pointer,
    positions: Pointer,
    path_positions: Pointer,
    table_width: int,
    key_stride: int,
    eps: float,
    key_gain: float,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0), head_dims(LATENT)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    gain = tl.load(weight + dims, dims < LATENT, 0.0).to(tl.float32) * key_gain
    await_inputs(HOPPER)
    if slot >= 0:
        one = tl.zeros((1, 1), tl.int32)
        row = keys + token.to(tl.int64) * key_stride + one
        x = tl.load(row + dims, dims < LATENT, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / LATENT + eps) * gain
        angle = tl.load(path_positions + token) + one
        turned = _load_turned(row + LATENT, rotary, angle, one == 0, ROTATED, INTERLEAVED)
        page = tl.load(page_table + slot * table_width + position // PAGE).to(tl.int64)
        at = cache + (page * PAGE + position % PAGE) * (LATENT + ROTATED)
        tl.store(at + dims, as_cached(x, cache), dims < LATENT)
        rest = tl.arange(0, turned.shape[1])[None, :]
        tl.store(at + LATENT + rest, as_cached(turned * key_gain, cache), rest < ROTATED)


@triton.jit
def _load_part(rows: Pointer, inside: Tensor, DIM: tl.constexpr) -> Tensor:
    dims = head_dims(DIM)
    if dims.shape[1] > DIM:
        inside &= dims < DIM
    return tl.load(rows + dims, inside, 0.0)


@triton.jit
def _mix(
    q: Tensor,  # [columns, latent]
    turned: Tensor,  # [columns, rotated]
    cache: Pointer,
    pages: Pointer,
    begin: Tensor,
    end: Tensor,
    ends: Tensor,  # [1, columns]: where each stops seeing
    ancestors: Tensor,  # [1, columns], for a tree that starts at `root`
    root: Tensor,
    node_positions: Pointer,  # That tree's
    positions: Tensor,  # [1, columns], or one for all
    lowest: Tensor,  # No more than any of those
    gain: Tensor,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    WINDOW: tl.constexpr,
    PINNED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """The mean latent [latent, columns], and log2 of each column's sum of weights."""
    ROW: tl.constexpr = LATENT + ROTATED
    ROW_BYTES: tl.constexpr = ROW * cache.dtype.element_ty.primitive_bitwidth // 8
    steps = tl.arange(0, BLOCK_N)[:, None]
    top = tl.full((q.shape[0],), NO_SCORE, tl.float32)
    totals = tl.zeros((BLOCK_N, q.shape[0]), tl.float32)  # Summed last: that crosses warps.
    mixed = tl.zeros((q.shape[1], q.shape[0]), tl.float32)
    stop = end
    if WINDOW:
        earliest = window_start(lowest, WINDOW, 0)
        gap_start, gap = find_gap(begin, end, earliest, PINNED, BLOCK_N)
        stop -= gap
    for step in range(begin, stop, BLOCK_N):
        first = step
        if WINDOW:
            first += tl.where(step < gap_start, 0, gap)
        theirs, inside = first + steps, steps < end - first
        if WINDOW:
            inside &= is_in_sight(theirs, earliest, PINNED)
        if PAGE >= BLOCK_N:
            page = tl.load(pages + first // PAGE).to(tl.int64)
            rows = cache + (page * PAGE + first % PAGE) * ROW + steps * ROW
        else:
            page = tl.load(pages + theirs // PAGE, inside, 0).to(tl.int64)
            rows = cache + (page * PAGE + steps % PAGE) * ROW
        latents = _load_part(rows, inside, LATENT).to(q.dtype)
        rest = _load_part(rows + LATENT, inside, ROTATED).to(q.dtype)
        if PREFETCH:  # Shared memory holds too few tiles to keep DRAM busy, so L2 holds more.
            ahead = first + PREFETCH * BLOCK_N
            later = tl.load(pages + ahead // PAGE, ahead < end, 0).to(tl.int64)
            size_bytes = tl.minimum(tl.maximum(end - ahead, 1), BLOCK_N) * ROW_BYTES
            prefetch(cache + (later * PAGE + ahead % PAGE) * ROW, size_bytes, 1)

        scores = tl.dot(rest, turned.T, input_precision="ieee")
        scores = tl.dot(latents, q.T, scores, input_precision="ieee")
        is_seen = theirs < ends
        if ancestors is not None:
            nodes = theirs - root
            is_seen &= (nodes < 0) | (ancestors >> tl.minimum(tl.maximum(nodes, 0), 63) & 1 != 0)
            if WINDOW:
                theirs = tl.load(node_positions + nodes, (nodes >= 0) & (theirs < end), theirs)
        if WINDOW:
            is_seen &= is_in_sight(theirs, window_start(positions, WINDOW, 0), PINNED)
        scores = tl.where(is_seen, scores * gain, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)[None, :]
        top, totals = new_top, totals * fade + weights
        mixed = tl.dot(latents.T, weights.to(q.dtype), mixed * fade, input_precision="ieee")
    total = tl.maximum(tl.sum(totals, 0), 1e-20)  # A window may have passed this whole part.
    return mixed / total[None, :], top + tl.log2(total)


@triton.jit(do_not_specialize=["table_width"])
def latent_decode(
    queries: Pointer,
    turned: Pointer,
    cache: Pointer,
    rotary: Pointer,
    page_table: Pointer,
    items: Pointer,  # As `decode` has them, but with a length for the position.
    out: Pointer,
    parts: Pointer,
    part_weights: Pointer,
    table_width: int,
    query_token_stride: int,
    query_head_stride: int,
    turned_token_stride: int,
    turned_head_stride: int,
    gain: float,
    out_gain: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    PINNED: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(HEADS, BLOCK_M)
    item = items + tl.program_id(0) // BLOCKS * 6
    token, slot, length = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    begin, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if token < 0:
        leave_idle(HOPPER)
        return
    await_inputs(HOPPER)
    heads = tl.program_id(0) % BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
    head, valid = heads[:, None].to(tl.int64), heads[:, None] < HEADS
    q = _load_part(queries + token * query_token_stride + head * query_head_stride, valid, LATENT)
    at = turned + token * turned_token_stride + head * turned_head_stride
    rest = _load_turned(at, rotary, length - 1, valid, ROTATED, INTERLEAVED)
    mixed, weight = _mix(
        q.to(OPERAND), rest.to(OPERAND), cache, page_table + slot * table_width, begin, end, end,
        None, 0, None, length - 1, length - 1, gain, LATENT, ROTATED, WINDOW, PINNED, PAGE, BLOCK_N,
        PREFETCH,
    )  # fmt: skip

    dims, columns = tl.arange(0, q.shape[1])[:, None], heads[None, :]
    inside = (dims < LATENT) & (columns < HEADS)
    if part < 0:
        tl.store(out + (token * HEADS + columns) * LATENT + dims, mixed * out_gain, inside)
    else:
        tl.store(parts + (part * HEADS + columns) * LATENT + dims, mixed * out_gain, inside)
        tl.store(part_weights + part * HEADS + heads, weight, heads < HEADS)


@triton.jit(do_not_specialize=["table_width"])
def latent_prompt(
    queries: Pointer,
    turned: Pointer,
    cache: Pointer,
    rotary: Pointer,
    page_table: Pointer,
    tiles: Pointer,  # As `prompt` has them.
    out: Pointer,
    path_positions: Pointer,
    ancestors: Pointer,
    table_width: int,
    query_token_stride: int,
    query_head_stride: int,
    turned_token_stride: int,
    turned_head_stride: int,
    gain: float,
    out_gain: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    PINNED: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = min(HEADS, BLOCK_M)
    BLOCKS: tl.constexpr = triton.cdiv(HEADS, GROUP)
    tile, columns = tiles + tl.program_id(0) // BLOCKS * 5, tl.arange(0, BLOCK_M)
    heads = (tl.program_id(0) % BLOCKS * GROUP + columns % GROUP).to(tl.int64)
    first_token = tl.load(tile)
    await_inputs(HOPPER)
    while first_token >= 0:
        count, position, row_token = tl.load(tile + 1), tl.load(tile + 3), tl.load(tile + 4)
        steps = tl.minimum(columns // GROUP, count - 1)
        tokens = (first_token + steps).to(tl.int64)
        valid = (columns < count * GROUP) & (heads < HEADS)
        at = queries + tokens * query_token_stride + heads * query_head_stride
        q = _load_part(at[:, None], valid[:, None], LATENT).to(OPERAND)
        at = turned + tokens * turned_token_stride + heads * turned_head_stride
        angles = tl.load(path_positions + tokens)[:, None]
        rest = _load_turned(at[:, None], rotary, angles, valid[:, None], ROTATED, INTERLEAVED)
        seen = None if ancestors is None else tl.load(ancestors + tokens)[None, :]
        root = position - first_token + row_token
        mixed, _ = _mix(
            q, rest.to(OPERAND), cache, page_table + tl.load(tile + 2) * table_width,
            0, position + count, (position + steps + 1)[None, :],
            seen, root, path_positions + row_token, angles.T, position if seen is None else root,
            gain, LATENT, ROTATED, WINDOW, PINNED, PAGE, BLOCK_N, 0,
        )  # fmt: skip
        dims = tl.arange(0, q.shape[1])[:, None]
        targets = out + ((tokens * HEADS + heads) * LATENT)[None, :] + dims
        tl.store(targets, mixed * out_gain, valid[None, :] & (dims < LATENT))
        tile += tl.num_programs(0) // BLOCKS * 5
        first_token = tl.load(tile)
