"""A model's sizes, as its family builds it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stoker.layers.block import Block
from stoker.layers.census import Census
from stoker.layers.decoder import Family
from stoker.models.registry import find_family
from stoker.ops.kv_cache import cache_shape
from stoker.worker.caches import state_bytes
from stoker.worker.memory import expert_padding


class AttentionShape(NamedTuple):
    kv_width: int  # The values that a token has in the cache that this layer reads.
    is_borrowed: bool  # That cache is another layer's.
    width: int  # Query heads x head size.
    window: float
    num_kv_heads: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: Family
    census: Census
    num_layers: int
    hidden_size: int
    context: int
    num_params: int
    head_params: int
    shared_params: int  # In the layers' quantizable matrices that every token meets.
    expert_params: int
    expert_share: float  # Of the experts, that a token meets.
    top_ks: list[int]  # For each layer that has experts, how many a token meets.
    step_width: int  # The outputs of one layer's products, for a token.
    expert_padding: int
    attention: list[AttentionShape]
    state_bytes: int  # For each sequence, whatever its length.

    def kv_values(self, num_tokens: float) -> float:
        """What attention reads of a sequence of this length, over all layers."""
        return sum(layer.kv_width * min(num_tokens, layer.window) for layer in self.attention)

    def stored_values(self, num_tokens: float) -> float:
        """What the cache holds of it, if windows give nothing back."""
        return num_tokens * sum(x.kv_width for x in self.attention if not x.is_borrowed)

    def kv_copies(self, tp_size: int) -> float:
        """Ranks that share a KV head, or latents, each keep it."""
        kept = sum(x.kv_width * max(tp_size / x.num_kv_heads, 1) for x in self.attention)
        return kept / sum(x.kv_width for x in self.attention) if kept else 1

    def attention_flops(self, num_tokens: int) -> float:
        """For a prompt: two products of two operations, over each pair of tokens that meet."""
        return sum(
            2 * layer.width * (num_tokens**2 - max(num_tokens - layer.window, 0) ** 2)
            for layer in self.attention
        )


def read_shape(config: dict[str, Any]) -> Shape:
    family = find_family(config)
    census = Census(family)
    linears = [(x, block.share_used(x)) for block in census.blocks for x in block.linears]
    return Shape(
        family=family,
        census=census,
        num_layers=family.num_layers,
        hidden_size=family.hidden_size,
        context=family.max_seq_len,
        num_params=census.total,
        head_params=family.vocab_size * family.hidden_size,
        shared_params=sum(census.in_matrix(x) for x, _ in linears if not x.num_experts),
        expert_params=sum(census.in_matrix(x) for x, _ in linears if x.num_experts),
        expert_share=max((share for x, share in linears if x.num_experts), default=0),
        top_ks=[top_k for block in census.blocks if (top_k := _top_k(block))],
        step_width=round(max(block.step_width for block in census.blocks)),
        expert_padding=max(map(expert_padding, census.blocks)),
        attention=[
            AttentionShape(
                math.prod(cache_shape(block.attention, 1, 1, torch.bfloat16)),
                index in family.donors,
                block.attention.heads.widths[0],
                block.attention.window or math.inf,
                block.attention.heads.num_kv,
            )
            for index, block in enumerate(census.blocks)
            if block.attention.num_parts
        ],
        state_bytes=sum(state_bytes(block.attention, torch.bfloat16) for block in census.blocks),
    )


def _top_k(block: Block) -> int:
    """Not `block.router`'s, since Gemma 4 keeps its own elsewhere."""
    return round(max(block.share_used(x) * x.num_experts for x in block.linears))
