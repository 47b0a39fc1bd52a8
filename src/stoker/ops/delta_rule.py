"""Gated DeltaNet in plain PyTorch.

Each head's state `S` maps keys to values. A token decays it, and then moves what it holds for the
token's key towards the token's value: `S += k (strength * (v - S.T @ k)).T`. Its result is
`S.T @ q`. A chunk's corrections depend on one another through one triangular system.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.ops.operands import Batch, DeltaRule

KEY_EPS = 1e-6
_CHUNK = 64


def apply_delta_rule(qkvz: Tensor, controls: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
    channels, taps = layer.filters.shape
    inputs, gates = qkvz.float().tensor_split([channels], 1)
    writes, forgets = controls.float().T.chunk(2)
    strengths = writes.sigmoid()
    decays = -layer.log_rates.exp()[:, None] * F.softplus(forgets + layer.step_bias[:, None])
    snapshots = [-1] * len(qkvz) if batch.snapshots is None else batch.snapshots.tolist()

    results, first = [], 0
    for slot, start, length in batch.attention_work:
        state, recent = map(inputs.new_zeros, layer.state_shapes)
        if start and layer.states is not None and layer.recent is not None:
            state, recent = layer.states[slot], layer.recent[slot].float()
        last = first + length
        saves = {token + 1 for token in range(first, last) if snapshots[token] >= 0}
        for begin, end in pairwise(sorted({*range(first, last, _CHUNK), *saves, last})):
            recent = torch.cat([recent, inputs[begin:end]])
            filtered = F.silu((recent.unfold(0, taps, 1) * layer.filters).sum(2))
            recent, chunk = recent[end - begin :], slice(begin, end)
            heads = _split_heads(filtered, layer)
            result, state = _advance(state, *heads, strengths[:, chunk], decays[:, chunk])
            results.append(result.transpose(0, 1))
            if end in saves:
                _save(layer, snapshots[end - 1], state, recent)
        _save(layer, slot, state, recent)
        first = last
    norm = layer.norm
    normed = F.rms_norm(torch.cat(results), [layer.value_dim], norm.weight.float(), norm.eps)
    return normed.flatten(1) * F.silu(gates)


def _save(layer: DeltaRule, row: int, state: Tensor, recent: Tensor) -> None:
    if layer.states is not None and layer.recent is not None:
        layer.states[row], layer.recent[row] = state, recent


def _split_heads(x: Tensor, layer: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [value heads, tokens, dim]."""
    num_values, num_keys, dim = layer.heads
    both, values = x.tensor_split([2 * num_keys * dim], 1)
    both = both.unflatten(1, (-1, dim)).transpose(0, 1)
    both = both * torch.rsqrt(both.square().sum(2, True) + KEY_EPS)
    queries, keys = both.repeat_interleave(num_values // num_keys, 0).chunk(2)
    return queries * layer.score_scale, keys, values.unflatten(1, (num_values, -1)).transpose(0, 1)


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's results, and the state after it. `decays` are logarithms."""
    total = decays.cumsum(1)[:, :, None]
    between = (total - total.mT).clamp(max=0).exp().tril()  # What a token keeps of earlier ones.
    kept, strengths = total.exp(), strengths[:, :, None]
    corrections = strengths * (v - kept * (k @ state))
    if k.shape[1] > 1:
        coupling = strengths * (k @ k.mT) * between
        corrections = torch.linalg.solve_triangular(
            coupling, corrections, upper=False, unitriangular=True
        )
    results = kept * (q @ state) + (q @ k.mT * between) @ corrections
    return results, torch.baddbmm(state * kept[:, -1:], k.mT * between[:, -1:], corrections)
