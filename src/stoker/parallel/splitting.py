"""What one rank keeps of a whole block, and of the vocabulary.

The first layer of attention and of an MLP is cut by rows, so that a rank has whole heads and whole
channels. The second is cut by columns to match, and its results add up across the ranks.
"""

import math

import torch
from torch import Tensor

from stoker.core.errors import ConfigError
from stoker.core.layout import Place, even_part
from stoker.core.schemes import MIN_GROUP_SIZE
from stoker.layers.block import Block
from stoker.layers.cuts import Columns, Cut
from stoker.layers.latent_block import LatentBlock
from stoker.ops.operands import Heads, Linear

Cuts = dict[Linear, Cut]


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
        is_latent = isinstance(block, LatentBlock)
        cuts |= (_latent_cuts if is_latent else _attention_cuts)(block, count, index)  # type: ignore[arg-type]
        sizes = block.attention_out.num_inputs, count, index, block.attention.heads.num_query
        cuts[block.attention_out] = Cut(columns=_columns(*sizes))
    if block.router is not None:
        cuts |= _expert_cuts(block.mlp_in, block.mlp_out, place)
    elif count > 1:
        cuts |= _mlp_cuts(block.mlp_in, block.mlp_out, count, index)
    if count > 1 and block.shared is not None:
        cuts |= _mlp_cuts(block.shared.mlp_in, block.shared.mlp_out, count, index)
    if count > 1 and not cuts.keys() >= set(block.linears):
        raise ConfigError("Stoker cannot divide this model's layers. Use --pp_size, not --tp_size.")
    return dict.fromkeys(block.linears + block.gates, Cut()) | cuts


def narrow(block: Block, place: Place) -> None:
    """Makes the rest of a block agree with layers that `cuts_of` has cut."""
    attention = block.attention
    queries, keys = _head_parts(attention.heads, *dense_part(place))
    attention.heads = Heads(len(queries), len(keys), attention.heads.dim)
    attention.first_kv_head = keys.start
    if attention.slopes is not None:
        attention.slopes = attention.slopes[queries.start : queries.stop].clone()
    if attention.sinks is not None:
        attention.sinks = attention.sinks[queries.start : queries.stop].clone()
    if block.router is not None and place.layout.ep_size > 1:
        held = _expert_part(block.mlp_in.num_experts, place)
        block.router = block.router._replace(held=held)
        block.mlp_in.num_experts = block.mlp_out.num_experts = len(held)
    block.fuse()


def _head_parts(heads: Heads, count: int, index: int) -> tuple[range, range]:
    """With fewer KV heads than ranks, several ranks keep the same one."""
    queries, group = even_part(heads.num_query, count, index), heads.num_query // heads.num_kv
    return queries, range(queries.start // group, (queries.stop - 1) // group + 1)


def _attention_cuts(block: Block, count: int, index: int) -> Cuts:
    heads = block.attention.heads
    queries, keys = _head_parts(heads, count, index)
    firsts = heads.num_query, heads.num_query + heads.num_kv
    kept = torch.cat([_indexes(queries), *(_indexes(keys) + first for first in firsts)])
    return {block.qkv: Cut(_spread(kept, heads.dim))}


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


def _expert_part(num_experts: int, place: Place) -> range:
    layout = place.layout
    return even_part(num_experts, layout.ep_size, place.tp_rank // layout.moe_tp_size)


def _expert_cuts(mlp_in: Linear, mlp_out: Linear, place: Place) -> Cuts:
    count, experts = place.layout.moe_tp_size, _indexes(_expert_part(mlp_in.num_experts, place))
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
