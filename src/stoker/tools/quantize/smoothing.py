"""SmoothQuant and AWQ. Both multiply a layer's columns by factors, and divide its inputs by them.

The division is folded into whatever makes those inputs, so the model's function does not change
and nothing extra runs. Inputs that come out of a nonlinearity cannot take one, and are left alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stoker.core.schemes import Scheme
from stoker.layers.block import Block
from stoker.ops.numbers import in_groups, real_weights, round_matrix
from stoker.ops.operands import Heads, Linear, Norm
from stoker.tools.quantize.statistics import BlockStatistics, InputStatistics

_AWQ_EXPONENTS = [step / 10 for step in range(10)]
_AWQ_CLIPS = [1 - step / 20 for step in range(10)]
_SEARCHED_ROWS = 512  # Enough to rank the exponents.
_CLIPPED_ELEMENTS = 2**24  # At a time.
# Keeps a channel that the text never used from making a float16 weight overflow or vanish.
_MAX_FACTOR = 256.0


@dataclass
class Link:
    """A linear layer, and the way to divide its inputs."""

    linear: Linear
    divide: Callable[[Tensor], None]
    # Gives channels that have one source their largest value, so that they get one factor.
    share: Callable[[Tensor], Tensor] = lambda by_channel: by_channel
    fit: Callable[[Tensor], Tensor] = lambda factors: factors  # The nearest that can be folded.

    def smooth(self, factors: Tensor, statistics: InputStatistics) -> None:
        factors = self.fit(factors)
        self.linear.weight *= factors
        self.divide(factors)
        statistics.divide(factors)


def links_of(block: Block, statistics: BlockStatistics, dtype: torch.dtype) -> Iterator[Link]:
    """Those that rescale another layer's rows come first, so that it is searched as it will be."""
    heads = block.attention.heads

    def divide_values(factors: Tensor) -> None:
        factors = factors.view(heads.num_kv, -1, heads.dim)[:, 0].flatten()
        _divide_rows(block.qkv, slice(-len(factors), None), factors)
        statistics.kv_amax[1] /= factors

    yield Link(block.attention_out, divide_values, partial(_share_in_groups, heads))
    if block.mlp_in.gated:
        yield Link(block.mlp_out, partial(_divide_rows, block.mlp_in, slice(1, None, 2)))
    # One norm cannot take two layers' factors.
    if block.attention_norm.name != block.mlp_norm.name:
        for linear, norm in [(block.qkv, block.attention_norm), (block.mlp_in, block.mlp_norm)]:
            yield Link(linear, partial(_divide_norm, norm), fit=partial(_storable, norm, dtype))


def _storable(norm: Norm, dtype: torch.dtype, factors: Tensor) -> Tensor:
    """A small weight that is stored less an offset keeps few digits, so factors are made to fit."""
    if not norm.offset:
        return factors
    stored = (norm.weight / factors - norm.offset).to(dtype).float() + norm.offset
    return torch.where(stored * norm.weight > 0, norm.weight / stored, 1.0)


def _divide_rows(linear: Linear, rows: slice, factors: Tensor) -> None:
    linear.weight[rows] /= factors[:, None]
    if linear.bias is not None:
        linear.bias[rows] /= factors


def _divide_norm(norm: Norm, factors: Tensor) -> None:
    norm.weight /= factors
    if norm.bias is not None:
        norm.bias /= factors


def _share_in_groups(heads: Heads, by_channel: Tensor) -> Tensor:
    grouped = by_channel.view(heads.num_kv, -1, heads.dim)
    return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()


def _around_one(factors: Tensor) -> Tensor:
    return (factors / factors.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR)


def smoothquant_factors(link: Link, statistics: InputStatistics, alpha: float) -> Tensor:
    """Moves the share `alpha` of each channel's range from the activations to the weights."""
    inputs = link.share(statistics.amax).clamp_min(1e-5)
    weights = link.share(link.linear.weight.abs().amax(0)).clamp_min(1e-5)
    return _around_one(inputs**alpha / weights ** (1 - alpha))


def awq_factors(link: Link, statistics: InputStatistics, scheme: Scheme) -> Tensor:
    """Enlarges the columns that meet large inputs, by as much as least changes the output."""
    weight, products = link.linear.weight, statistics.products
    assert products is not None
    # An odd stride takes gate rows and up rows alike.
    weight = weight[:: len(weight) // _SEARCHED_ROWS | 1]
    inputs = link.share(statistics.magnitudes / statistics.num_tokens).clamp_min(1e-5)
    relative = in_groups(weight.abs(), scheme.group_size)
    relative = (relative / relative.amax(2, keepdim=True).clamp_min(1e-12)).flatten(1).mean(0)
    weights = link.share(relative).clamp_min(1e-5)

    def loss(factors: Tensor) -> float:
        error = real_weights(round_matrix(weight * factors, scheme)) / factors - weight
        return float((error @ products).mul_(error).sum())

    candidates = [_around_one(inputs**a / weights ** (1 - a)) for a in _AWQ_EXPONENTS]
    return min([torch.ones_like(inputs), *candidates], key=loss)


def best_clip(weight: Tensor, products: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """[outputs, groups]: how far to shrink each group's range, to least change its output."""
    size = scheme.group_size or weight.shape[1]
    groups = weight.shape[1] // size
    own = products.view(groups, size, groups, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    own, best = own.contiguous(), []
    for rows in weight.split(max(_CLIPPED_ELEMENTS // weight.shape[1], 1)):
        losses = []
        for clip in _AWQ_CLIPS:
            error = real_weights(round_matrix(rows, scheme, dtype, clip=clip)).sub_(rows)
            error = in_groups(error, size).transpose(0, 1)
            losses.append((error @ own).mul_(error).sum(2).T)
        best.append(torch.stack(losses, 2).argmin(2))
    return weight.new_tensor(_AWQ_CLIPS)[torch.cat(best)]
