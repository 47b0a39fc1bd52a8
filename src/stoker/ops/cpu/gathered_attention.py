"""Paged attention over a 16-bit cache: gather and widen what some rows see, then one fused call.

Every index is worked out once a step and shared by all layers. Only written positions are ever
gathered, as the rest of a page may hold NaNs. Arithmetic is float32, and the cache has the
reference's layout.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.ops.cpu.direct_attention import prompt_mask
from stoker.ops.operands import Attention, Batch

# Decode rows share a call while their keys and values fit the CPU's cache and need little padding.
_MAX_GROUP_BYTES = 2 * 2**20
_MAX_PADDING_BYTES = 2**17


class Row(NamedTuple):
    slot: int
    first_token: int  # In the batch.
    end: int  # How many positions its last token sees.


class Group(NamedTuple):
    """One prompt row, or several decode rows."""

    tokens: slice | Tensor
    num_rows: int
    is_prompt: bool
    sources: Tensor  # [2 * rows * kv heads * positions]: vectors of the cache to gather
    mask: Tensor | None


class GatheredAttention:
    def __init__(
        self, rows: list[tuple[int, int, int]], attention: Attention, batch: Batch
    ) -> None:
        """`rows` are (slot, start, length), and `attention` is any one of the layers."""
        _, num_pages, num_kv, self._page_size, dim = attention.cache.shape
        self._page_table = batch.tables.pages.numpy()
        self._page_stride = num_kv * self._page_size
        # Where each head's keys, then its values, lie within page 0.
        halves = np.array([[0], [num_pages * self._page_stride]])
        self._head_offsets = halves + np.arange(num_kv) * self._page_size

        written = self._locate(batch.slots.numpy(), batch.positions.numpy())
        self._targets = torch.from_numpy((written[:, None, None] + self._head_offsets).ravel())
        self._rotation = None
        if attention.rotary is not None:
            cos, sin = attention.rotary[batch.path_positions].chunk(2, -1)
            self._rotation = cos[:, None, None], torch.stack([-sin, sin], 1)[:, None]

        self._groups, decodes, first_token = [], [], 0
        for slot, start, length in rows:
            row = Row(slot, first_token, start + length)
            if length == 1:
                decodes.append(row)
            else:
                self._groups.append(self._prompt_group(row, start, batch))
            first_token += length
        self._groups += map(self._decode_group, _by_length(decodes, 2 * num_kv * dim * 4))

    def run(self, qkv: Tensor, attention: Attention) -> Tensor:
        """[tokens, query heads * dim] in float32. Overwrites `qkv`."""
        num_query, num_kv, dim = attention.heads
        num_tokens = qkv.shape[0]
        heads = qkv.float().view(num_tokens, -1, dim)
        if self._rotation is not None:
            cos, sin = self._rotation
            half = cos.shape[-1]
            shape, strides = (num_tokens, num_query + num_kv, 2, half), (heads.stride(0), dim)
            pairs = heads.as_strided(shape, (*strides, half, 1))
            swapped = pairs.flip(2)
            pairs.mul_(cos).addcmul_(swapped, sin)

        queries, new = heads.split_with_sizes((num_query, 2 * num_kv), 1)
        cache = attention.cache.view(-1, dim)
        cache.index_copy_(0, self._targets, new.reshape(-1, dim).type_as(cache))
        if num_tokens == 1:
            return _attend(self._groups[0], queries, cache, attention)
        mixed = torch.empty(num_tokens, num_query * dim)
        for group in self._groups:
            mixed[group.tokens] = _attend(group, queries[group.tokens], cache, attention)
        return mixed

    def _locate(self, slots: NDArray, positions: NDArray) -> NDArray[np.int64]:
        """The cache vector that holds the first head's key at each position."""
        indexes, offsets = np.divmod(positions, self._page_size)
        return self._page_table[slots, indexes].astype(np.int64) * self._page_stride + offsets

    def _sources(self, rows: list[Row]) -> Tensor:
        """Shorter rows are padded with their last position."""
        slots, _, ends = np.array(rows).T[:, :, None]
        located = self._locate(slots, np.minimum(np.arange(ends.max()), ends - 1))
        return torch.from_numpy((self._head_offsets[:, None, :, None] + located[:, None]).ravel())

    def _prompt_group(self, row: Row, start: int, batch: Batch) -> Group:
        tokens = slice(row.first_token, row.first_token + row.end - start)
        return Group(tokens, 1, True, self._sources([row]), prompt_mask(batch, tokens, start))

    def _decode_group(self, rows: list[Row]) -> Group:
        _, tokens, ends = np.array(rows).T
        mask = None
        if rows[-1].end < rows[0].end:
            visible = np.arange(rows[0].end) < ends[:, None, None, None]
            mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)))
        return Group(torch.from_numpy(tokens), len(rows), False, self._sources(rows), mask)


def _by_length(rows: list[Row], position_bytes: int) -> Iterator[list[Row]]:
    """Groups of rows of like length, each with its longest first."""
    group: list[Row] = []
    for row in sorted(rows, key=lambda row: -row.end):
        if group and (
            (len(group) + 1) * group[0].end * position_bytes > _MAX_GROUP_BYTES
            or (group[0].end - row.end) * position_bytes > _MAX_PADDING_BYTES
        ):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _attend(group: Group, queries: Tensor, cache: Tensor, attention: Attention) -> Tensor:
    num_query, num_kv, dim = attention.heads
    held = cache.index_select(0, group.sources).float()
    keys, values = held.view(2, group.num_rows, num_kv, -1, dim).unbind()
    if group.is_prompt:
        mixed = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys,
            values,
            group.mask,
            is_causal=group.mask is None,
            scale=attention.score_scale,
            enable_gqa=True,
        ).transpose(1, 2)
    else:
        # The query heads that share a key head stand in for positions, so it is read once.
        queries = queries.view(group.num_rows, num_kv, -1, dim)
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, group.mask, scale=attention.score_scale
        )
    return mixed.reshape(-1, num_query * dim)
