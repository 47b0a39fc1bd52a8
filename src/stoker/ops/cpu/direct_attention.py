"""Paged attention over a float32 cache, in which decode rows read the pages where they lie.

`embedding_bag` adds up weighted rows of a table, in parallel and with no copy. Weighted by
probabilities, the rows of values add up to attention's result. Weighted by a query's elements, the
rows of a *transposed* page of keys add up to that page's scores. So here, unlike in the reference,
a page's keys are stored as [kv heads, dim, page size].

Every index is worked out once a step and shared by all layers. Small arrays go through NumPy, whose
calls cost less than PyTorch's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.ops.operands import Attention, Batch, Heads
from stoker.ops.scores import attend_row

Floats = NDArray[np.float32]
Indexes = NDArray[np.int64]


class DirectAttention:
    def __init__(
        self, rows: list[tuple[int, int, int]], attention: Attention, batch: Batch
    ) -> None:
        """`rows` are (slot, start, length), and `attention` is any of the layers of its kind."""
        self._batch = replace(batch, prepared={})  # A copy, which does not refer back to this.
        page_size = attention.cache.shape[3]
        page_table, positions = batch.tables.pages_of(attention).numpy(), batch.positions.numpy()
        indexes, self._new_offsets = np.divmod(positions.astype(np.int64), page_size)
        self._new_pages = page_table[batch.slots.numpy(), indexes].astype(np.int64)
        self._rotation = None
        if attention.rotary is not None:
            cos, sin = np.split(attention.rotary.numpy()[batch.path_positions.numpy()], 2, 1)
            self._rotation = cos[:, None, None], np.stack([-sin, sin], 1)[:, None]

        self._prompts, decodes, first = [], [], 0
        for slot, start, length in rows:
            end = start + length
            pages = page_table[slot, : -(-end // page_size)].astype(np.int64)
            if length == 1:
                decodes.append(_decode(first, pages, end, attention))
            else:
                tokens = slice(first, first + length)
                self._prompts.append((tokens, pages, prompt_mask(batch, tokens, start)))
            first += length
        self._decodes = _Decodes(decodes, attention.heads, page_size) if decodes else None

    def run(self, qkv: Tensor, attention: Attention) -> Tensor:
        """[tokens, query heads * dim]. Overwrites `qkv`."""
        num_query, num_kv, dim = attention.heads
        heads = qkv.numpy().reshape(qkv.shape[0], -1, dim)
        if self._rotation is not None:
            cos, sin = self._rotation
            rotated = heads[:, :-num_kv, : 2 * cos.shape[-1]]
            pairs = rotated.reshape(*rotated.shape[:2], 2, -1)
            swapped = pairs[:, :, ::-1] * sin
            pairs *= cos
            pairs += swapped

        cache = attention.cache.numpy()
        keys, values = cache[0].reshape(cache.shape[1], num_kv, dim, -1), cache[1]
        keys[self._new_pages, :, :, self._new_offsets] = heads[:, num_query:-num_kv]
        values[self._new_pages, :, self._new_offsets] = heads[:, -num_kv:]

        if self._decodes and not self._prompts:
            return torch.from_numpy(self._decodes.attend(heads, keys, values, attention))
        mixed = np.empty((len(heads), num_query * dim), np.float32)
        if self._decodes:
            mixed[self._decodes.tokens] = self._decodes.attend(heads, keys, values, attention)
        for tokens, pages, mask in self._prompts:
            new = torch.from_numpy(heads[tokens]).transpose(0, 1)[None]
            q, k, v = new.split((num_query, num_kv, num_kv), 1)
            if mask is not None:
                k = _join_pages(keys[pages].swapaxes(2, 3), mask.shape[1])
                v = _join_pages(values[pages], mask.shape[1])
            scale = attention.score_scale
            if attention.is_plain:
                result = F.scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
                )
            else:
                result = attend_row(q, k, v, scale, attention, self._batch, tokens)
            mixed[tokens] = result[0].transpose(0, 1).flatten(1).numpy()
        return torch.from_numpy(mixed)


def prompt_mask(batch: Batch, tokens: slice, start: int) -> Tensor | None:
    """None where attention is simply causal."""
    if start == 0 and batch.tree is None:
        return None
    return torch.where(batch.visible(tokens, start), 0.0, -torch.inf)


def _join_pages(pages: Floats, length: int) -> Tensor:
    """From [pages, kv heads, page size, dim] to [1, kv heads, length, dim]."""
    by_head = torch.from_numpy(pages).transpose(0, 1).contiguous()
    return by_head.flatten(1, 2)[None, :, :length]


class _Decode(NamedTuple):
    token: int  # In the step.
    pages: Indexes
    seen: slice | Indexes  # Among the positions of those pages.
    distances: Indexes  # How far back each of them is.


def _decode(token: int, pages: Indexes, length: int, attention: Attention) -> _Decode:
    if attention.window is None:
        return _Decode(token, pages, slice(length), np.arange(length - 1, -1, -1))
    page_size, start = attention.cache.shape[3], max(attention.window_start(length - 1), 0)
    positions = np.append(np.arange(min(attention.num_pinned, start)), np.arange(start, length))
    held, index = np.unique(positions // page_size, return_inverse=True)
    seen = index * page_size + positions % page_size
    return _Decode(token, pages[held], seen, length - 1 - positions)


class _Bags:
    """Runs of rows of a table, of the given sizes."""

    def __init__(self, rows: Indexes, sizes: Indexes) -> None:
        self.sizes = sizes
        self.starts = sizes.cumsum() - sizes
        self._rows, self._starts = torch.from_numpy(rows), torch.from_numpy(self.starts)

    def add_up(self, table: Floats, weights: Floats) -> Floats:
        flat_table = torch.from_numpy(table.reshape(-1, table.shape[-1]))
        sums, *_ = torch.embedding_bag(
            flat_table, self._rows, self._starts, per_sample_weights=torch.from_numpy(weights)
        )
        return sums.numpy()


class _Decodes:
    """All the one-token rows of a step."""

    def __init__(self, rows: list[_Decode], heads: Heads, page_size: int) -> None:
        num_query, num_kv, dim = heads
        tokens, page_lists, seen, self._distances = zip(*rows, strict=True)
        self.tokens = np.array(tokens)
        query_heads = np.arange(num_query)
        pages = np.concatenate(page_lists)
        num_pages = [len(pages) for pages in page_lists]

        # A bag of keys for each page and query head. Heads that share keys come together.
        blocks = pages[:, None] * num_kv + query_heads // (num_query // num_kv)
        key_rows = (blocks[:, :, None] * dim + np.arange(dim)).ravel()
        self._keys = _Bags(key_rows, np.full(blocks.size, dim))
        self._token_of_page = np.repeat(self.tokens, num_pages)

        # A bag of values for each row and query head. The scores of positions that are not yet
        # written may be NaN, and are left out.
        scores = np.arange(blocks.size * page_size).reshape(len(pages), num_query, page_size)
        places = np.stack([scores, blocks[:, :, None] * page_size + np.arange(page_size)])
        by_head = places.swapaxes(1, 2).reshape(2, num_query, -1)
        starts = (np.cumsum(num_pages) - num_pages) * page_size
        visible = [
            by_head[:, :, start:][:, :, each].reshape(2, -1)
            for start, each in zip(starts, seen, strict=True)
        ]
        self._visible_scores, value_rows = np.concatenate(visible, 1)
        self._values = _Bags(value_rows, np.repeat(list(map(len, self._distances)), num_query))

    def attend(self, heads: Floats, keys: Floats, values: Floats, attention: Attention) -> Floats:
        queries = heads[:, : attention.heads.num_query] * attention.score_scale
        scores = self._keys.add_up(keys, queries.take(self._token_of_page, 0).ravel())
        weights, bags = scores.ravel()[self._visible_scores], self._values
        if not attention.is_plain:
            weights = self._adjusted(weights, attention)
        tops = np.maximum.reduceat(weights, bags.starts)
        weights -= tops.repeat(bags.sizes)
        np.exp(weights, out=weights)
        mixed = bags.add_up(values, weights)
        totals = np.add.reduceat(weights, bags.starts)
        if attention.sinks is not None:
            totals += np.exp(
                (np.tile(attention.sinks.numpy(), len(self.tokens)) - tops).clip(max=80)
            )
        mixed /= totals[:, None]
        return mixed.reshape(len(self.tokens), -1)

    def _adjusted(self, scores: Floats, attention: Attention) -> Floats:
        if (cap := attention.score_cap) is not None:
            scores = np.tanh(scores / cap) * cap
        if attention.slopes is not None:
            slopes = attention.slopes.numpy()
            scores -= np.concatenate([np.outer(slopes, each).ravel() for each in self._distances])
        return scores
