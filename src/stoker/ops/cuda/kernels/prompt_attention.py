"""Attention for rows of several tokens.

`store_kv` applies RoPE to the keys and writes the cache. It also leaves the step's keys and values,
rounded as the cache holds them, in `fresh`: contiguous and already widened, so `prompt` goes
through the page table only for earlier steps' tokens. Tiles read past their row's end in `fresh`,
which is safe because its values are always finite.

Both take tiles of tokens from a list that ends with -1. A tile is: its first token in the step,
its number of tokens, its slot, its first position, and its row's first token in the step.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.attention_parts import (
    NO_SCORE,
    adjust,
    as_cached,
    cache_offset,
    find_gap,
    head_dims,
    is_in_sight,
    load_cached,
    load_head,
    load_queries,
    sink_weight,
    store_nvfp4,
    stored_width,
    weigh,
    window_start,
)
from stoker.ops.cuda.kernels.common import (
    FP8_MAX,
    Pointer,
    Tensor,
    await_inputs,
    inverse_scale,
    leave_idle,
    prefetch,
)


@triton.jit(do_not_specialize=["table_width", "fresh_tokens"])
def store_kv(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    fresh: Pointer,  # [2, KV_HEADS, fresh_tokens, padded DIM]
    rotary: Pointer,
    page_table: Pointer,
    tiles: Pointer,
    path_positions: Pointer,  # Only where rows may be trees.
    table_width: int,
    fresh_tokens: int,
    key_gain: float,
    value_gain: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    first_token = tl.load(tile)
    ROW: tl.constexpr = stored_width(keys.dtype, DIM)
    await_inputs(HOPPER)
    while first_token >= 0:
        steps = tl.arange(0, BLOCK_TOKENS)[:, None]
        valid = steps < tl.load(tile + 1)
        token, position = first_token + steps, tl.where(valid, tl.load(tile + 3) + steps, 0)
        page = tl.load(page_table + tl.load(tile + 2) * table_width + position // PAGE)
        heads = qkv + ((token.to(tl.int64) * (GROUP + 2) + GROUP) * KV_HEADS + kv_head) * DIM
        angle = position if path_positions is None else tl.load(path_positions + token, valid, 0)
        k = load_head(heads, rotary, angle, valid, DIM, ROTATED)
        v = load_head(heads + KV_HEADS * DIM, rotary, position, valid, DIM, 0)
        k, v = as_cached(k * key_gain, keys), as_cached(v * value_gain, values)

        dims = head_dims(DIM)
        at = cache_offset(page, position, kv_head, KV_HEADS, ROW, PAGE)
        if ROW < DIM:
            k = store_nvfp4(keys + at, k, valid, DIM)
            v = store_nvfp4(values + at, v, valid, DIM)
        else:
            at += dims
            tl.store(keys + at, k, valid & (dims < DIM))
            tl.store(values + at, v, valid & (dims < DIM))
        at = (kv_head * fresh_tokens + token).to(tl.int64) * k.shape[1] + dims
        wide_v = v.to(tl.float32)
        finite_v = tl.where(tl.abs(wide_v) < float("inf"), wide_v, 0.0)
        tl.store(fresh + at, k.to(tl.float32), valid)
        tl.store(
            fresh + at + tl.cast(fresh_tokens, tl.int64) * KV_HEADS * k.shape[1], finite_v, valid
        )

        tile += tl.num_programs(0) // KV_HEADS * 5
        first_token = tl.load(tile)


@triton.jit
def _load_fresh(
    fresh: Pointer, row: Tensor, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr
) -> Tensor:
    if TMA:
        tile = fresh.load([row, 0])
    else:
        offsets = tl.arange(0, BLOCK_N)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(fresh + row.to(tl.int64) * WIDTH + offsets)
    return tile


@triton.jit
def _absorb(
    scores: Tensor, v: Tensor, gain: Tensor, top: Tensor, total: Tensor, mixed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a tile to the running softmax. With FP8 operands, `gain` has a value for each row."""
    if v.dtype.is_fp8():
        # Weights are rounded against their own tile's peak, and tiles are added in float32. So
        # neither FP8's short range nor the tensor cores' short accumulator loses a long tail.
        peak = tl.maximum(tl.max(scores, 1) * gain, NO_SCORE)
        new_top = tl.maximum(top, peak)
        weights = tl.exp2(scores * gain[:, None] - (peak - 8)[:, None])
        fade, share = tl.exp2(top - new_top), tl.exp2(peak - new_top) / 256
        total = total * fade + tl.sum(weights, 1) * share
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v) * share[:, None]
    else:
        weights, fade, new_top, total = weigh(scores, gain, top, total)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade, input_precision="ieee")
    return new_top, total, mixed


@triton.jit
def _tile_rows(
    tile: Pointer,
    path_positions: Pointer,
    kv_head: Tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's token, query head and position, and whether it exists."""
    rows, count = tl.arange(0, BLOCK_M)[:, None], tl.load(tile + 1)
    steps = tl.minimum(rows // GROUP, count - 1)
    token = tl.load(tile) + steps
    angle = tl.load(tile + 3) + steps if path_positions is None else tl.load(path_positions + token)
    return token, kv_head * GROUP + rows % GROUP, angle, rows < count * GROUP


@triton.jit
def _tile_queries(
    qkv: Pointer,
    rotary: Pointer,
    tile: Pointer,
    path_positions: Pointer,
    kv_head: Tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """With their scale. In FP8, each row has its own."""
    token, head, angle, valid = _tile_rows(tile, path_positions, kv_head, GROUP, BLOCK_M)
    heads = qkv + (token.to(tl.int64) * (GROUP + 2) * KV_HEADS + head) * DIM
    q, scale = load_queries(heads, rotary, angle, valid, DIM, ROTATED), tl.full((), 1.0, tl.float32)
    if OPERAND.is_fp8():
        scale = tl.maximum(tl.max(tl.abs(q), 1), 1e-12) / FP8_MAX
        q /= scale[:, None]
    return q.to(OPERAND), scale


@triton.jit
def _prefetch_context(
    keys: Pointer,
    values: Pointer,
    pages: Pointer,
    kv_head: Tensor,
    cached: Tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """The first pages of this program's part."""
    ROW: tl.constexpr = stored_width(keys.dtype, DIM)
    share = tl.cdiv(cached, PARTS * BLOCK_N) * BLOCK_N
    first = tl.program_id(1) * share
    indexes = first // PAGE + tl.arange(0, COUNT)
    is_read = indexes * PAGE < tl.minimum(first + share, cached)
    at = cache_offset(tl.load(pages + indexes, is_read, 0), 0, kv_head, KV_HEADS, ROW, PAGE)
    size_bytes = tl.where(is_read, PAGE * ROW * keys.dtype.element_ty.primitive_bitwidth // 8, 16)
    prefetch(keys + at, size_bytes, COUNT)
    prefetch(values + at, size_bytes, COUNT)


@triton.jit(do_not_specialize=["table_width", "fresh_tokens"])
def prompt(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    fresh: Pointer,  # With TMA, a tensor descriptor.
    rotary: Pointer,
    page_table: Pointer,
    tiles: Pointer,
    path_positions: Pointer,
    ancestors: Pointer,
    out: Pointer,  # With several parts: [tokens * PARTS, heads, DIM], as `merge` reads them.
    part_weights: Pointer,
    out_scale: Pointer,
    table_width: int,
    fresh_tokens: int,
    gain: float,
    value_gain: float,
    slopes: Pointer,
    sinks: Pointer,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    PINNED: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,  # Programs that share the earlier tokens. The last takes the step's own.
    TMA: tl.constexpr,
    PREFETCH: tl.constexpr,  # Pages that go to L2 while the kernels before still run.
    HOPPER: tl.constexpr,
) -> None:
    """A program's rows are a tile's tokens times the query heads of one KV head."""
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    first_token = tl.load(tile)
    out_gain = inverse_scale(out_scale) / value_gain
    if first_token < 0:
        leave_idle(HOPPER)
        return
    if PREFETCH:
        _prefetch_context(
            keys, values, page_table + tl.load(tile + 2) * table_width, kv_head, tl.load(tile + 3),
            KV_HEADS, DIM, PAGE, BLOCK_N, PARTS, PREFETCH,
        )  # fmt: skip
    await_inputs(HOPPER)
    # Triton keeps an operand that a loop carries in shared memory, which saves the registers that
    # the tensor cores need to run ahead.
    q, q_scale = _tile_queries(
        qkv, rotary, tile, path_positions, kv_head, KV_HEADS, GROUP, DIM, ROTATED, OPERAND, BLOCK_M
    )
    while first_token >= 0:
        count, first_position, row_token = tl.load(tile + 1), tl.load(tile + 3), tl.load(tile + 4)
        pages = page_table + tl.load(tile + 2) * table_width
        token, head, angle, valid = _tile_rows(tile, path_positions, kv_head, GROUP, BLOCK_M)
        row_gain = gain * q_scale

        top = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
        total, mixed = tl.zeros((BLOCK_M,), tl.float32), tl.zeros(q.shape, tl.float32)
        columns = tl.arange(0, BLOCK_N)[None, :]
        cached = first_position - (first_token - row_token)
        ADJUSTS: tl.constexpr = WINDOW > 0 or CAP > 0 or slopes is not None
        first_cached, stop, first_fresh, score_gain = 0, cached, row_token, row_gain
        if OPERAND.is_fp8():
            score_gain = row_gain[:, None]
        if WINDOW:
            # A tree's nodes may be as early as its root.
            earliest = window_start(first_position if ancestors is None else cached, WINDOW, CHUNK)
            oldest = window_start(angle, WINDOW, CHUNK)
            first_fresh += tl.where(cached < PINNED, 0, tl.maximum(earliest - cached, 0))
            if PINNED:
                gap_start, gap = find_gap(0, cached, earliest, PINNED, BLOCK_N)
                stop -= gap
            else:
                first_cached = earliest // BLOCK_N * BLOCK_N
        is_last = PARTS == 1 or tl.program_id(1) == PARTS - 1
        if PARTS > 1:
            share = tl.cdiv(tl.maximum(stop - first_cached, 0), PARTS * BLOCK_N) * BLOCK_N
            first_cached += tl.program_id(1) * share
            stop = tl.minimum(stop, first_cached + share)
            first_fresh = tl.where(is_last, first_fresh, first_token + count)
        for step in range(first_cached, stop, BLOCK_N):
            first = step
            if PINNED:
                first += tl.where(step < gap_start, 0, gap)
            seen = (
                is_in_sight(first + tl.arange(0, BLOCK_N)[:, None], earliest, PINNED)
                if WINDOW
                else None
            )
            k = load_cached(
                keys, pages, kv_head, first, cached, KV_HEADS, DIM, PAGE, BLOCK_N, q.shape[1], seen
            )
            v = load_cached(
                values,
                pages,
                kv_head,
                first,
                cached,
                KV_HEADS,
                DIM,
                PAGE,
                BLOCK_N,
                q.shape[1],
                seen,
            )
            scores = tl.dot(q, k.to(OPERAND).T, input_precision="ieee")
            if ADJUSTS:
                scores = adjust(scores, score_gain, angle - first - columns, slopes, head, CAP)
            if WINDOW:
                is_seen = is_in_sight(first + columns, oldest, PINNED)
                scores = tl.where(is_seen, scores, float("-inf"))
            if first + BLOCK_N > cached:
                scores = tl.where(first + columns < cached, scores, float("-inf"))
            top, total, mixed = _absorb(scores, v.to(OPERAND), row_gain, top, total, mixed)
        for first in range(first_fresh, first_token + count, BLOCK_N):
            row = kv_head * fresh_tokens + first
            k = _load_fresh(fresh, row, BLOCK_N, q.shape[1], TMA)
            v = _load_fresh(fresh, row + KV_HEADS * fresh_tokens, BLOCK_N, q.shape[1], TMA)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if ADJUSTS:
                theirs = cached + first - row_token + columns
                if ancestors is not None:
                    theirs = tl.load(
                        path_positions + first + columns, first + columns < first_token + count
                    )
                scores = adjust(scores, score_gain, angle - theirs, slopes, head, CAP)
                if WINDOW:
                    scores = tl.where(is_in_sight(theirs, oldest, PINNED), scores, float("-inf"))
            if first + BLOCK_N > first_token:
                scores = tl.where(first + columns <= token, scores, float("-inf"))
            if ancestors is not None:  # noqa: SIM102
                if first < row_token + 64:
                    nodes = tl.minimum(first - row_token + columns, 63)
                    is_seen = tl.load(ancestors + token) >> nodes & 1 != 0
                    scores = tl.where(is_seen, scores, float("-inf"))
            top, total, mixed = _absorb(scores, v, row_gain, top, total, mixed)

        if sinks is not None:
            own = kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
            total += tl.where(is_last, sink_weight(sinks, own, top), 0.0)
        if PARTS > 1:
            token, total = token * PARTS + tl.program_id(1), tl.maximum(total, 1e-20)
            weight = (top + tl.log2(total))[:, None]
            tl.store(part_weights + token * GROUP * KV_HEADS + head, weight, valid)
        dims = tl.arange(0, q.shape[1])[None, :]
        at = (token.to(tl.int64) * GROUP * KV_HEADS + head) * DIM + dims
        tl.store(out + at, mixed * (out_gain / total)[:, None], valid & (dims < DIM))
        tile += tl.num_programs(0) // KV_HEADS * 5
        first_token = tl.load(tile)
        if first_token >= 0:
            q, q_scale = _tile_queries(
                qkv, rotary, tile, path_positions, kv_head, KV_HEADS, GROUP, DIM, ROTATED, OPERAND,
                BLOCK_M,
            )  # fmt: skip
