"""Multi-head latent attention in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.ops.kv_cache import from_cache, indexable, to_cache
from stoker.ops.operands import Batch, LatentAttention
from stoker.ops.scores import in_sight, rotate


def attend_to_latents(
    queries: Tensor, turned: Tensor, keys: Tensor, layer: LatentAttention, batch: Batch
) -> Tensor:
    assert layer.rotary is not None
    dim, norm, angles = layer.latent_dim, layer.latent_norm, layer.rotary[batch.path_positions]

    def turn(x: Tensor) -> Tensor:
        halves = torch.cat([x[..., 0::2], x[..., 1::2]], -1) if layer.is_interleaved else x
        return rotate(halves.float(), angles)

    latents = F.rms_norm(keys[:, :dim].float(), [dim], norm.weight.float(), norm.eps)
    keys = torch.cat([latents, turn(keys[:, None, dim:])[:, 0]], 1)
    queries = torch.cat([queries.float(), turn(turned)], 2)

    cache, scale = indexable(layer.cache)[0, :, 0], layer.cache_scales[0]
    page_size, page_table = cache.shape[1], batch.tables.pages_of(layer)
    pages = page_table[batch.slots, batch.positions // page_size]
    cache[pages, batch.positions % page_size] = indexable(to_cache(keys, scale, layer.cache.dtype))

    mixed, first = [], 0
    for slot, start, length in batch.attention_work:
        end, row = start + length, slice(first, first + length)
        visible, kept, _ = in_sight(layer, batch, row, start)
        stored = cache[page_table[slot, : -(-end // page_size)]].flatten(0, 1)[:end][kept]
        held = from_cache(stored.view(layer.cache.dtype))
        scores = queries[row] @ held.T * (layer.score_scale * scale)
        scores.masked_fill_(~visible[:, None], -torch.inf)
        mixed.append(scores.softmax(-1) @ held[:, :dim])
        first += length
    return torch.cat(mixed) * scale
