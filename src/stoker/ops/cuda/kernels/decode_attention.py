"""Attention for rows of one token, with RoPE and the cache write fused in.

A program takes one KV head of one item: a stretch of a sequence's earlier tokens. The item that
reaches the newest token also writes it. A sequence of several items leaves parts for `merge`.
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
    Pointer,
    Tensor,
    await_inputs,
    inverse_scale,
    leave_idle,
    prefetch,
)


@triton.jit
def _widen_byte(pairs: Tensor, BYTE: tl.constexpr, HOPPER: tl.constexpr) -> Tensor:
    """One of the two FP8 values in each 16 bits, as float16."""
    if HOPPER:
        x = tl.inline_asm_elementwise(
            """{
            .reg .b16 even, odd;
            prmt.b32 $0, $1, $1, 0x3120;
            mov.b32 {even, odd}, $0;
            cvt.rn.f16x2.e4m3x2 $0, """
            + ("odd; }" if BYTE else "even; }"),
            "=r,r",
            [pairs],
            dtype=tl.float16,
            is_pure=True,
            pack=2,
        )
    else:
        x = (pairs.to(tl.int16, bitcast=True) >> (8 * BYTE)).to(tl.int8)
        x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return x


@triton.jit(do_not_specialize=["table_width"])
def decode(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    rotary: Pointer,
    page_table: Pointer,
    items: Pointer,  # [items, 6]: token or -1, slot, position, begin, end, part or -1
    out: Pointer,
    out_scale: Pointer,
    parts: Pointer,  # [parts, heads, DIM]
    part_weights: Pointer,  # [parts, heads]: log2 of the part's sum of weights
    table_width: int,
    gain: float,
    key_gain: float,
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
    PREFETCH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    item, kv_head = items + tl.program_id(0) // KV_HEADS * 6, tl.program_id(0) % KV_HEADS
    token, slot, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    begin, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if token < 0:
        leave_idle(HOPPER)
        return
    pages = page_table + slot * table_width
    stop = end
    if WINDOW:
        oldest = window_start(position, WINDOW, CHUNK)
        if PINNED:
            gap_start, gap = find_gap(begin, end, oldest, PINNED, BLOCK_N)
            stop -= gap
        else:
            begin = tl.minimum(tl.maximum(begin, oldest // BLOCK_N * BLOCK_N), end)
    ROW: tl.constexpr = stored_width(keys.dtype, DIM)
    newest = cache_offset(tl.load(pages + position // PAGE), position, kv_head, KV_HEADS, ROW, PAGE)
    if PREFETCH:
        at = cache_offset(tl.load(pages + begin // PAGE), begin, kv_head, KV_HEADS, ROW, PAGE)
        row_bytes: tl.constexpr = ROW * keys.dtype.element_ty.primitive_bitwidth // 8
        size_bytes = tl.minimum(end - begin + 1, PAGE - begin % PAGE) * row_bytes
        prefetch(keys + at, size_bytes, 1)
        prefetch(values + at, size_bytes, 1)
        if ROTATED > 0 and ROTATED % 4 == 0:
            prefetch(rotary + position * ROTATED, ROTATED * 4, 1)
    out_gain = inverse_scale(out_scale) / value_gain
    await_inputs(HOPPER)

    row = qkv + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * DIM)
    members, one = tl.arange(0, BLOCK_M)[:, None], tl.zeros((1, 1), tl.int32)
    head = kv_head * GROUP + members
    q = load_queries(row + head * DIM, rotary, one + position, members < GROUP, DIM, ROTATED)
    q = q.to(OPERAND)

    writes = one + end == position
    key_row = row + (GROUP * KV_HEADS + kv_head) * DIM + one
    k = load_head(key_row, rotary, one + position, writes, DIM, ROTATED)
    v = load_head(key_row + KV_HEADS * DIM, rotary, one, writes, DIM, 0)
    k, v = as_cached(k * key_gain, keys), as_cached(v * value_gain, values)
    dims = head_dims(DIM)
    if ROW < DIM:
        k = store_nvfp4(keys + newest + one, k, writes, DIM)
        v = store_nvfp4(values + newest + one, v, writes, DIM)
    else:
        tl.store(keys + newest + dims, k, writes & (dims < DIM))
        tl.store(values + newest + dims, v, writes & (dims < DIM))
    # The newest token starts the softmax, so the loop reads nothing that this step writes.
    top = tl.where(end == position, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * gain, NO_SCORE)
    if CAP > 0:
        top = tl.where(end == position, adjust(top, 1.0, 0, None, head, CAP), NO_SCORE)
    total = tl.zeros((BLOCK_M,), tl.float32) + (end == position).to(tl.float32)
    mixed = tl.broadcast_to(v.to(tl.float32), q.shape)

    # Values reach the tensor cores transposed, and shared memory transposes only 16-bit items.
    # So FP8 values travel in pairs, and even and odd dims are summed apart.
    WIDTH: tl.constexpr = q.shape[1]
    IN_PAIRS: tl.constexpr = values.dtype.element_ty.is_fp8() and OPERAND.is_fp16() and DIM % 2 == 0
    if IN_PAIRS:
        mixed, odd = tl.split(tl.reshape(mixed, (BLOCK_M, WIDTH // 2, 2)))
    for step in range(begin, stop, BLOCK_N):
        first = step
        if PINNED:
            first += tl.where(step < gap_start, 0, gap)
        seen = (
            is_in_sight(first + tl.arange(0, BLOCK_N)[:, None], oldest, PINNED) if WINDOW else None
        )
        old = load_cached(
            keys, pages, kv_head, first, end, KV_HEADS, DIM, PAGE, BLOCK_N, WIDTH, seen
        )
        scores = tl.dot(q, old.to(OPERAND).T, input_precision="ieee")
        if CAP > 0 or slopes is not None:
            distances, own = (
                position - first - tl.arange(0, BLOCK_N)[None, :],
                head * (members < GROUP),
            )
            scores = adjust(scores, gain, distances, slopes, own, CAP)
        if WINDOW:
            theirs = first + tl.arange(0, BLOCK_N)[None, :]
            scores = tl.where(is_in_sight(theirs, oldest, PINNED), scores, float("-inf"))
        scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < end - first, scores, float("-inf"))
        weights, fade, top, total = weigh(scores, gain, top, total)
        weights = weights.to(OPERAND)
        if IN_PAIRS:
            pairs = values.to(tl.pointer_type(tl.float16))
            pairs = load_cached(
                pairs,
                pages,
                kv_head,
                first,
                end,
                KV_HEADS,
                DIM // 2,
                PAGE,
                BLOCK_N,
                WIDTH // 2,
                seen,
            )
            mixed = tl.dot(weights, _widen_byte(pairs, 0, HOPPER), mixed * fade)
            odd = tl.dot(weights, _widen_byte(pairs, 1, HOPPER), odd * fade)
        else:
            old = load_cached(
                values, pages, kv_head, first, end, KV_HEADS, DIM, PAGE, BLOCK_N, WIDTH, seen
            )
            mixed = tl.dot(weights, old.to(OPERAND), mixed * fade, input_precision="ieee")
    if IN_PAIRS:
        mixed = tl.interleave(mixed, odd)

    if sinks is not None:
        own = kv_head * GROUP + tl.minimum(tl.arange(0, BLOCK_M), GROUP - 1)
        total += tl.where(end == position, sink_weight(sinks, own, top), 0.0)
    if WINDOW:
        total = tl.maximum(total, 1e-20)  # The window may have passed this whole part.
    mixed *= (out_gain / total)[:, None]
    inside = (members < GROUP) & (dims < DIM)
    if part < 0:
        tl.store(out + (token.to(tl.int64) * GROUP * KV_HEADS + head) * DIM + dims, mixed, inside)
    else:
        head += part * GROUP * KV_HEADS
        tl.store(parts + head * DIM + dims, mixed, inside)
        tl.store(part_weights + head, (top + tl.log2(total))[:, None], members < GROUP)


@triton.jit
def merge(
    parts: Pointer,
    part_weights: Pointer,
    merges: Pointer,  # [merges, 3]: token or -1, first part, number of parts
    out: Pointer,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    head, entry = tl.program_id(0), merges + tl.program_id(1) * 3
    token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    dims = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    if token < 0:
        leave_idle(HOPPER)
        return
    await_inputs(HOPPER)
    while token >= 0:
        top, total = tl.full((), NO_SCORE, tl.float32), tl.zeros((), tl.float32)
        mixed = tl.zeros(dims.shape, tl.float32)
        for done in range(0, count, BLOCK_PARTS):
            index = done + tl.arange(0, BLOCK_PARTS)
            at = (first + index) * HEADS + head
            weights = tl.load(part_weights + at, index < count, NO_SCORE)
            inside = (index < count)[:, None] & (dims < DIM)[None, :]
            tile = tl.load(parts + at[:, None] * DIM + dims[None, :], inside, 0.0)
            new_top = tl.maximum(top, tl.max(weights))
            fade, weights = tl.exp2(top - new_top), tl.exp2(weights - new_top)
            total = total * fade + tl.sum(weights)
            mixed = mixed * fade + tl.sum(tile * weights[:, None], 0)
            top = new_top
        tl.store(out + (token.to(tl.int64) * HEADS + head) * DIM + dims, mixed / total, dims < DIM)
        entry += tl.num_programs(1) * 3
        token, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
