"""Attention over keys and values that have been gathered, with all that a layer does to scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.ops.operands import Attention, Batch


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on `x` [tokens, heads, dim], by `angles` [tokens, rotated dims]."""
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def in_sight(
    attention: Attention, batch: Batch, row: slice, start: int
) -> tuple[Tensor, Tensor | slice, Tensor]:
    """What each of a row's tokens sees among the kept places, those, and their positions.

    Places that none sees are not kept, since their pages may now hold anything, even NaNs.
    """
    visible, ours = batch.visible(row, start), batch.path_positions[row, None]
    theirs = torch.cat([torch.arange(start, device=ours.device), ours[:, 0]])
    if attention.window is None:
        return visible, slice(None), theirs
    visible &= (theirs >= attention.window_start(ours)) | (theirs < attention.num_pinned)
    kept = visible.any(0)
    return visible[:, kept], kept, theirs[kept]


def attend_row(
    q: Tensor, k: Tensor, v: Tensor, scale: float, attention: Attention, batch: Batch, row: slice
) -> Tensor:
    """For one row of a batch. All are [1, heads, tokens, dim], and `k` and `v` end with the row."""
    start = k.shape[2] - q.shape[2]
    if attention.is_plain:
        visible = batch.visible(row, start)
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    visible, kept, theirs = in_sight(attention, batch, row, start)
    ours, k, v = batch.path_positions[row, None], k[:, :, kept], v[:, :, kept]
    bias = torch.where(visible, 0.0, -torch.inf)
    if attention.slopes is not None:
        bias = bias - attention.slopes[None, :, None, None] * (ours - theirs)
    if attention.score_cap is None and attention.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if attention.score_cap is not None:
        scores = torch.tanh(scores / attention.score_cap) * attention.score_cap
    scores += bias
    mixed = scores.softmax(-1) @ v
    if attention.sinks is not None:
        mixed *= torch.sigmoid(scores.logsumexp(-1, True) - attention.sinks[:, None, None])
    return mixed
