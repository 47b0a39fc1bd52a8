"""A block with multi-head latent attention.

Keys and values are never expanded from the latent. The keys' half of the expansion is applied to
the queries instead, and the values' half to attention's result.
"""

from dataclasses import dataclass

import torch

from stoker.layers.block import Block
from stoker.layers.formats import plain_weight
from stoker.ops.operands import Activations, Batch, LatentAttention, Linear, Norm


@dataclass(eq=False, kw_only=True)
class LatentBlock(Block):
    """`qkv` gives the queries, or their own latent, and then the one key."""

    attention: LatentAttention
    expansion: Linear  # From the latent to each head's key, and then its value.
    key_dim: int  # Of that key.
    query_norm: Norm | None = None
    query_expansion: Linear | None = None

    @property
    def norms(self) -> tuple[Norm, ...]:
        return *super().norms, self.attention.latent_norm, *filter(None, [self.query_norm])

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *super().linears, *filter(None, [self.query_expansion])

    @property
    def gates(self) -> tuple[Linear, ...]:
        return *super().gates, self.expansion

    @property
    def step_width(self) -> float:
        return super().step_width + 2 * self.attention.heads.widths[0]

    def mix(self, x: Activations, batch: Batch) -> Activations:
        ops, (num_heads, _, width) = batch.ops, self.attention.heads
        queries, keys = ops.linear(x, self.qkv).tensor_split([-width], 1)
        if self.query_norm and self.query_expansion:
            latent, _ = ops.add_norm(None, queries.contiguous(), self.query_norm)
            queries = ops.linear(latent, self.query_expansion)
        plain, turned = queries.unflatten(1, (num_heads, -1)).tensor_split([self.key_dim], 2)
        expansion = plain_weight(self.expansion, ops.dtype).unflatten(0, (num_heads, -1))
        to_keys, to_values = expansion.tensor_split([self.key_dim], 1)

        queries = torch.bmm(plain.transpose(0, 1), to_keys).transpose(0, 1)
        latents = ops.latent_attention(queries, turned, keys, self.attention, batch)
        return (
            torch.bmm(latents.transpose(0, 1), to_values.mT).transpose(0, 1).flatten(1).contiguous()
        )

    def fuse(self) -> None:
        super().fuse()
        self.attention.output_format = None
        if self.query_norm and self.query_expansion:
            self.query_norm.output_format = self.query_expansion.input_format
        weight = plain_weight(self.expansion, self.attention.latent_norm.weight.dtype)
        self.expansion = Linear(weight, reader="none", origin=self.expansion.origin)
