"""Attention over keys and values that have been gathered, with a layer's window, cap and ALiBi."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.ops.operands import Attention, Batch


def attend_row(
    q: Tensor, k: Tensor, v: Tensor, scale: float, attention: Attention, batch: Batch, row: slice
) -> Tensor:
    """For one row of a batch. All are [1, heads, tokens, dim], and `k` and `v` end with the row."""
    start = k.shape[2] - q.shape[2]
    visible = batch.visible(row, start)
    if attention.is_plain:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    positions = batch.path_positions[row]
    distances = positions[:, None] - torch.cat([torch.arange(start, device=q.device), positions])
    if attention.window is not None:
        passed = max(start - attention.window + 1, 0)
        visible, distances = (
            (visible & (distances < attention.window))[:, passed:],
            distances[:, passed:],
        )
        k, v = k[:, :, passed:], v[:, :, passed:]
    bias = torch.where(visible, 0.0, -torch.inf)
    if attention.slopes is not None:
        bias = bias - attention.slopes[None, :, None, None] * distances
    if attention.score_cap is None:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh(q @ k.mT * (scale / attention.score_cap)) * attention.score_cap
    return (scores + bias).softmax(-1) @ v
