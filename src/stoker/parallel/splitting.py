"""What one rank keeps of a whole block, and of the vocabulary.

The first layer of attention and of an MLP is cut by rows, so that a rank has whole heads and whole
channels. The second is cut by columns to match, and its results add up across the ranks.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.core.errors import ConfigError
from stoker.core.layout import Place, even_part
from stoker.core.schemes import MIN_GROUP_SIZE
from stoker.layers.block import Block
from stoker.layers.cuts import Columns, Cut
from stoker.layers.gemma4_block import Gemma4Block
from stoker.layers.latent_block import LatentBlock
from stoker.models.qwen3_5 import DeltaBlock
from stoker.ops.operands import Attention, DeltaRule, Heads, Linear, Router

Cuts = dict[Linear, Cut]

_UNKNOWN_LAYERS = "Stoker cannot divide this model's layers. Use --pp-size, not --tp-size."


class _Run(NamedTuple):
    """So many rows for each query head, or for each KV head."""

    is_kv: bool
    width: int


def dense_part(place: Place) -> tuple[int, int]:
    """How many ranks share all but the experts, and which of them this is."""
    return (1, 0) if place.layout.attention_dp else (place.layout.tp_size, place.tp_rank)


def vocabulary_part(vocab_size: int, place: Place) -> range:
    """All but the last are equally long, so that gathered logits lie in order."""
    count, index = dense_part(place)
    width = -(-vocab_size // count)
    if (count - 1) * width >= vocab_size:
        raise ConfigError(f"A vocabulary of {vocab_size} is too small for {count} ranks.")
    return range(index * width, min((index + 1) * width, vocab_size))


def vocabulary_cut(vocab_size: int, place: Place) -> Cut:
    part = vocabulary_part(vocab_size, place)
    return Cut() if len(part) == vocab_size else Cut(_indexes(part))


def cuts_of(block: Block, place: Place) -> Cuts:
    """For every layer of a whole block."""
    count, index = dense_part(place)
    cuts: Cuts = {}
    if count > 1:
        cuts |= _attention_cuts(block, count, index)
        sizes = block.attention_out.num_inputs, count, index, block.attention.heads.num_query
        cuts[block.attention_out] = Cut(columns=_columns(*sizes))
    for mlp_in, mlp_out, *_ in _mlps(block):
        if mlp_in.num_experts:
            cuts |= _expert_cuts(mlp_in, mlp_out, place)
        elif count > 1:
            cuts |= _mlp_cuts(mlp_in, mlp_out, count, index)
    if count > 1 and not cuts.keys() >= set(block.linears):
        raise ConfigError(_UNKNOWN_LAYERS)
    return dict.fromkeys(block.linears + block.gates, Cut()) | cuts


def narrow(block: Block, place: Place) -> None:
    """Makes the rest of a block agree with layers that `cuts_of` has cut."""
    attention, part = block.attention, dense_part(place)
    if isinstance(attention, DeltaRule):
        channels = _rows_of(attention.heads, _runs_of(attention)[:3], *part)
        attention.filters = attention.filters[channels.to(attention.filters.device)]
    queries, keys = _head_parts(attention.heads, *part)
    attention.heads = Heads(len(queries), len(keys), attention.heads.dim)
    attention.first_kv_head = keys.start
    for name in ("slopes", "sinks", "log_rates", "step_bias"):  # Each has a number for each head.
        if (values := getattr(attention, name, None)) is not None:
            setattr(attention, name, values[queries.start : queries.stop].clone())
    if block.router is not None:
        block.router = _holding(block.router, block.mlp_in, block.mlp_out, place)
    if isinstance(block, Gemma4Block) and (side := block.experts) and side.mlp.router:
        router = _holding(side.mlp.router, side.mlp.mlp_in, side.mlp.mlp_out, place)
        block.experts = side._replace(mlp=side.mlp._replace(router=router))
    block.fuse()


def _mlps(block: Block) -> list[tuple[Any, ...]]:
    """Each begins with its two layers."""
    side = block.experts.mlp if isinstance(block, Gemma4Block) and block.experts else None
    return [(block.mlp_in, block.mlp_out), *filter(None, (block.shared, side))]


def _holding(router: Router, mlp_in: Linear, mlp_out: Linear, place: Place) -> Router:
    held = expert_part(mlp_in.num_experts, place)
    mlp_in.num_experts = mlp_out.num_experts = len(held)
    return router._replace(held=held) if place.layout.ep_size > 1 else router


def _head_parts(heads: Heads, count: int, index: int) -> tuple[range, range]:
    """With fewer KV heads than ranks, several ranks keep the same one."""
    queries, group = even_part(heads.num_query, count, index), heads.num_query // heads.num_kv
    return queries, range(queries.start // group, (queries.stop - 1) // group + 1)


def _runs_of(attention: Attention) -> list[_Run]:
    """Of the first layer's rows, which may end after any. The last are gates."""
    dim = attention.heads.dim
    if isinstance(attention, DeltaRule):
        return [_Run(True, dim)] * 2 + [_Run(False, attention.value_dim)] * 2
    return [_Run(False, dim), _Run(True, dim), _Run(True, dim), _Run(False, dim)]


def _rows_of(heads: Heads, runs: list[_Run], count: int, index: int) -> Tensor:
    parts, rows, first = _head_parts(heads, count, index), [], 0
    for is_kv, width in runs:
        rows.append(first + _spread(_indexes(parts[is_kv]), width))
        first += heads[is_kv] * width
    return torch.cat(rows)


def _attention_cuts(block: Block, count: int, index: int) -> Cuts:
    if isinstance(block, LatentBlock):
        return _latent_cuts(block, count, index)
    heads, runs = block.attention.heads, _runs_of(block.attention)
    ends = list(accumulate(heads[is_kv] * width for is_kv, width in runs))
    if len(block.qkv.weight) not in ends:
        raise ConfigError(_UNKNOWN_LAYERS)
    runs = runs[: ends.index(len(block.qkv.weight)) + 1]
    cuts = {block.qkv: Cut(_rows_of(heads, runs, count, index))}
    if isinstance(block, DeltaBlock):
        cuts[block.controls] = Cut(_rows_of(heads, [_Run(False, 1)] * 2, count, index))
    return cuts


def _latent_cuts(block: LatentBlock, count: int, index: int) -> Cuts:
    """Every rank computes and keeps the latents, and expands them for its own heads."""
    heads = block.attention.heads
    own = _indexes(even_part(heads.num_query, count, index))

    def rows_of(width: int) -> Tensor:
        return _spread(own, width // heads.num_query)

    cuts = {block.expansion: Cut(rows_of(len(block.expansion.weight)))}
    if (queries := block.query_expansion) is not None:
        return cuts | {block.qkv: Cut(), queries: Cut(rows_of(len(queries.weight)))}
    width = len(block.qkv.weight) - heads.dim
    return cuts | {block.qkv: Cut(torch.cat([rows_of(width), width + torch.arange(heads.dim)]))}


def _mlp_cuts(mlp_in: Linear, mlp_out: Linear, count: int, index: int) -> Cuts:
    columns = _channels(mlp_out.num_inputs, count, index)
    rows = _spread(torch.arange(columns.start, columns.stop), 1 + mlp_in.gated)
    return {mlp_in: Cut(rows), mlp_out: Cut(columns=columns)}


def expert_part(num_experts: int, place: Place) -> range:
    layout = place.layout
    return even_part(num_experts, layout.ep_size, place.tp_rank // layout.moe_tp_size)


def _expert_cuts(mlp_in: Linear, mlp_out: Linear, place: Place) -> Cuts:
    count, experts = place.layout.moe_tp_size, _indexes(expert_part(mlp_in.num_experts, place))
    cuts = {mlp_in: Cut(), mlp_out: Cut()}
    if count > 1:
        cuts = _mlp_cuts(mlp_in, mlp_out, count, place.tp_rank % count)
    for linear, (rows, columns) in cuts.items():
        band = len(linear.weight) // linear.num_experts
        rows = torch.arange(band) if rows is None else rows
        cuts[linear] = Cut((experts[:, None] * band + rows).flatten(), columns)
    return cuts


def _channels(size: int, count: int, index: int) -> Columns:
    """In whole groups of quantized weights where they go round, even if that is uneven."""
    if size < count:
        raise ConfigError(f"An MLP of {size} channels is too narrow for {count} ranks.")
    has_groups = size % MIN_GROUP_SIZE == 0 and size // MIN_GROUP_SIZE >= count
    return _columns(size, count, index, size // MIN_GROUP_SIZE if has_groups else size)


def _columns(size: int, count: int, index: int, num_units: int) -> Columns:
    starts = [even_part(num_units, count, each).start * size // num_units for each in range(count)]
    return Columns(starts[index], [*starts, size][index + 1], math.gcd(*starts))


def _indexes(part: range) -> Tensor:
    return torch.arange(part.start, part.stop)


def _spread(units: Tensor, width: int) -> Tensor:
    """The rows of some units of `width` rows each."""
    return (units[:, None] * width + torch.arange(width)).flatten()
