"""Cuts a step's rows into the work lists that the attention kernels read, longest work first."""

import numpy as np

from stoker.core.plan import Ints


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` pieces of each row `i`: each piece's row, and its number within the row."""
    rows = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return rows, np.arange(len(rows), dtype=np.int32) - (np.cumsum(counts) - counts)[rows]


def decode_items(
    tokens: Ints, slots: Ints, positions: Ints, tile: int, min_tiles: int, max_extra: int
) -> tuple[Ints, Ints]:
    """Items and merges. Sequences above `min_tiles` may split, into `max_extra` more items."""
    if not len(tokens):  # As in a step of prompts.
        return np.zeros((0, 6), np.int32), np.zeros((0, 3), np.int32)
    tiles = np.maximum(-(-positions // tile), 1)
    counts = -(-tiles // max(-(-int(tiles.sum()) // max_extra), min_tiles))
    rows, piece = _spread(counts)
    span = (-(-tiles // counts) * tile)[rows]
    begin = piece * span
    end = np.minimum(begin + span, positions[rows])
    parts = np.where(counts > 1, counts, 0)
    first_part = np.cumsum(parts) - parts
    part = np.where(parts[rows] > 0, first_part[rows] + piece, -1)
    items = np.stack([tokens[rows], slots[rows], positions[rows], begin, end, part], 1)
    merges = np.stack([tokens, first_part, parts], 1)[parts > 0]
    return items[np.argsort(begin - end)], merges


def quickest_span(tiles: Ints, num_at_once: int, most_waves: int) -> int:
    """The most tiles for an item, where items run in waves and each costs two tiles to start."""
    shares = np.arange(2, 4 * most_waves + 1) * num_at_once / 4
    spans = np.append(np.ceil(tiles.sum() / shares), tiles.max()).astype(np.int32)
    spans = spans.clip(min=spans[-2])
    counts = -(-tiles[:, None] // spans)
    waves, longest = -(-counts.sum(0) // num_at_once), (-(-tiles[:, None] // counts)).max(0)
    return int(spans[(waves * (longest + 2)).argmin()])


def prompt_tiles(tokens: Ints, slots: Ints, starts: Ints, lengths: Ints, tile: int) -> Ints:
    rows, piece = _spread(-(-lengths // tile))
    offset = piece * tile
    count, position = np.minimum(lengths[rows] - offset, tile), starts[rows] + offset
    tiles = np.stack([tokens[rows] + offset, count, slots[rows], position, tokens[rows]], 1)
    return tiles[np.argsort(-position, kind="stable")]
