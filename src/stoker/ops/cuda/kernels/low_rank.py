"""LoRA for rows of many adapters at once: `shrink` to each adapter's rank, then `expand` and add.

Both take tiles from a list. A tile is TILE rows that share an adapter, then its UNITS units, each
padded with -1. Only the ranks that a unit uses are read.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, await_inputs

TILE = tl.constexpr(16)
RANKS = tl.constexpr(16)  # At a time.


@triton.jit
def shrink(
    x: Pointer,  # [rows, K], or token ids to look up
    down: Pointer,  # [units, RANK, K]
    ranks: Pointer,
    tiles: Pointer,
    narrow: Pointer,  # [tiles, UNITS, RANK / RANKS, PARTS, TILE, RANKS]
    K: tl.constexpr,
    RANK: tl.constexpr,
    UNITS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOKS_UP: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    tile, block, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    entry, first_rank = tiles + tile * (TILE + UNITS), block % (RANK // RANKS) * RANKS
    unit = tl.load(entry + TILE + block // (RANK // RANKS))
    rows = tl.load(entry + tl.arange(0, TILE))[:, None]
    await_inputs(HOPPER)
    rank = tl.load(ranks + unit, unit >= 0, 0)
    if first_rank < rank:
        columns = first_rank + tl.arange(0, RANKS)[None, :]
        weights = down + (unit.to(tl.int64) * RANK + columns) * K
        if LOOKS_UP:
            ids = tl.load(x + rows, rows >= 0, 0)
            sums = tl.load(weights + ids, columns < rank, 0.0).to(tl.float32)
        else:
            span: tl.constexpr = triton.cdiv(K, PARTS * BLOCK_K) * BLOCK_K
            sums = tl.zeros((TILE, RANKS), tl.float32)
            for k in range(0, span, BLOCK_K):
                depth = part * span + k + tl.arange(0, BLOCK_K)
                at = rows.to(tl.int64) * K + depth[None, :]
                left = tl.load(x + at, (rows >= 0) & (depth[None, :] < K), 0.0)
                right = tl.load(
                    weights + depth[:, None], (columns < rank) & (depth[:, None] < K), 0.0
                )
                left = left.to(tl.float32).to(right.dtype)
                sums = tl.dot(left, right, sums, input_precision="ieee")
        place = ((tile * tl.num_programs(1) + block) * PARTS + part) * TILE * RANKS
        cells = tl.arange(0, TILE)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
        tl.store(narrow + place + cells, sums)


@triton.jit
def expand(
    narrow: Pointer,
    x_scale: Pointer,  # For FP8 inputs.
    up: Pointer,  # [units, RANK, N]
    ranks: Pointer,
    tiles: Pointer,
    y: Pointer,  # [rows, N]
    N: tl.constexpr,
    RANK: tl.constexpr,
    UNITS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    tile, columns = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    entry = tiles + tile * (TILE + UNITS)
    rows, first_unit = tl.load(entry + tl.arange(0, TILE))[:, None], tl.load(entry + TILE)
    await_inputs(HOPPER)
    if tl.load(ranks + first_unit, first_unit >= 0, 0) > 0:
        gain = tl.full((TILE, 1), 1.0, tl.float32)
        if x_scale is not None:
            gain = tl.load(x_scale + (rows if PER_TOKEN else rows * 0), rows >= 0, 0.0)
        cells = tl.arange(0, TILE)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
        sums = tl.zeros((TILE, BLOCK_N), tl.float32)
        for index in range(UNITS):
            unit = tl.load(entry + TILE + index)
            rank = tl.load(ranks + unit, unit >= 0, 0)
            for first_rank in range(0, rank, RANKS):
                block = (tile * UNITS + index) * (RANK // RANKS) + first_rank // RANKS
                left = tl.zeros((TILE, RANKS), tl.float32)
                for part in tl.static_range(PARTS):
                    left += tl.load(narrow + (block * PARTS + part) * TILE * RANKS + cells)
                depth = first_rank + tl.arange(0, RANKS)[:, None]
                at = (unit.to(tl.int64) * RANK + depth) * N + columns
                right = tl.load(up + at, (depth < rank) & (columns < N), 0.0)
                sums = tl.dot((left * gain).to(right.dtype), right, sums, input_precision="ieee")
        at, inside = rows.to(tl.int64) * N + columns, (rows >= 0) & (columns < N)
        tl.store(y + at, tl.load(y + at, inside).to(tl.float32) + sums, inside)
