"""Gemma 4's block. It may borrow keys and values, and may have an embedding and experts of its own.

A block that borrows runs attention on its donor's keys and values for the step. That writes what
the cache already holds, so it needs no kernel of its own.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.layers.block import Block, Mlp, normed
from stoker.ops.operands import Activations, Batch, Linear, Norm
from stoker.ops.reference import ReferenceOps


class LayerEmbeddings(NamedTuple):
    """Makes every layer's small embedding of a token, from its id and its main embedding."""

    table: Tensor  # [vocabulary, layers * width]
    projection: Linear
    norm: Norm

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        width = len(self.norm.weight)
        projected = batch.ops.linear(embedded, self.projection) * embedded.shape[1] ** -0.5
        own = self.table.index_select(0, batch.token_ids)
        own *= torch.tensor(width**0.5, dtype=own.dtype).item()
        both = normed(projected.view(-1, width), self.norm, batch.ops).view(own.shape) + own
        return (both * 0.5**0.5).unflatten(1, (-1, width))


class Infusion(NamedTuple):
    """Adds a layer's own embedding, gated by its hidden state."""

    index: int  # type: ignore[assignment]
    gate: Linear
    projection: Linear
    norm: Norm


class SideExperts(NamedTuple):
    """Experts that work beside the block's MLP."""

    mlp: Mlp
    router_norm: Norm
    input_norm: Norm
    result_norm: Norm
    dense_norm: Norm  # For the MLP's result.


@dataclass(eq=False, kw_only=True)
class Gemma4Block(Block):
    """`qkv` may lack the values, which are then the raw keys, or both keys and values."""

    query_norm: Norm
    key_norm: Norm | None
    result_norms: tuple[Norm, Norm]
    gain: Tensor  # [1]: multiplies the hidden state last.
    loan: int | None  # The lender's index, in a block that lends keys and values or borrows them.
    embeddings: LayerEmbeddings | None = None  # In the first block.
    infusion: Infusion | None = None
    experts: SideExperts | None = None

    @property
    def norms(self) -> tuple[Norm, ...]:
        parts = [self.query_norm, self.key_norm, *(self.experts or ())[1:]]
        parts += [each and each.norm for each in (self.embeddings, self.infusion)]
        return *super().norms, *filter(None, parts)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *super().linears, *(self.experts.mlp[:2] if self.experts else ())

    @property
    def gates(self) -> tuple[Linear, ...]:
        gates = [self.infusion.gate, self.infusion.projection] if self.infusion else []
        gates += [self.embeddings.projection] if self.embeddings else []
        router = self.experts and self.experts.mlp.router
        return *gates, *([router.gate] if router else [])

    @property
    def mixed_width(self) -> int:
        return super().mixed_width + (len(self.infusion.gate.weight) if self.infusion else 0)

    @property
    def kind(self) -> Hashable:
        return super().kind, self.loan, self.embeddings is None

    def share_used(self, linear: Linear) -> float:
        router = self.experts and self.experts.mlp.router
        return router.top_k / linear.num_experts if router and linear.num_experts else 1

    def attend(
        self, delta: Tensor | None, residual: Tensor, batch: Batch
    ) -> tuple[Activations, Tensor]:
        if self.embeddings is not None:
            batch.carried["embeddings"] = self.embeddings(residual, batch)
        mixed, residual = super().attend(delta, residual, batch)
        if self.infusion is not None:  # It rides along, since `finish` may get only some rows.
            own = batch.carried["embeddings"][:, self.infusion.index]
            mixed = torch.cat([mixed, own], 1)  # type: ignore[list-item]
        return mixed, residual

    def attend_to(self, qkv: Tensor, batch: Batch) -> Activations:
        ops, heads, loan = batch.ops, self.attention.heads, self.loan
        query_width, key_width, _ = heads.widths
        if self.key_norm is None:
            queries = normed(qkv.view(-1, heads.dim), self.query_norm, ops).view(qkv.shape)
            return ops.attention(
                torch.cat([queries, batch.carried[loan]], 1), self.attention, batch
            )
        if qkv.shape[1] < sum(heads.widths):
            qkv = torch.cat([qkv, qkv[:, query_width:]], 1)
        ops.norm_heads(qkv, heads, self.query_norm, self.key_norm)
        values = qkv[:, -key_width:].unflatten(1, (-1, heads.dim))
        values.copy_(F.rms_norm(values, [heads.dim], eps=self.key_norm.eps))
        if loan is not None:
            batch.carried[loan] = qkv[:, query_width:].clone()
        return ops.attention(qkv, self.attention, batch)

    def finish(
        self, mixed: Any, residual: Tensor, ops: ReferenceOps
    ) -> tuple[Tensor | None, Tensor]:
        mixed, own = mixed.tensor_split([self.attention_out.num_inputs], 1)
        first, second = self.result_norms
        delta = normed(ops.linear(mixed.contiguous(), self.attention_out), first, ops)
        x, residual = ops.add_norm(delta, residual, self.mlp_norm)
        y = ops.linear(ops.linear(x, self.mlp_in), self.mlp_out)
        if (side := self.experts) is not None:
            assert side.mlp.router is not None
            inputs, routed = (normed(residual, n, ops) for n in (side.input_norm, side.router_norm))
            parts = ops.experts(inputs, side.mlp.router, *side.mlp[:2], routed)
            total: Any = ops.add_norm(parts, torch.zeros_like(residual), side.result_norm)[0]
            y = normed(y, side.dense_norm, ops) + total
        residual = residual + normed(y, second, ops)
        if (infusion := self.infusion) is not None:
            y = ops.linear(ops.linear(residual, infusion.gate) * own, infusion.projection)
            residual += normed(y, infusion.norm, ops)
        return None, residual.mul_(self.gain)

    def select_tokens(self, ids: Tensor) -> None:
        if (own := self.embeddings) is not None:
            table = own.table[ids]
            self.embeddings = own._replace(table=table)
            self.extras = {name: table if x is own.table else x for name, x in self.extras.items()}

    def fuse(self) -> None:
        super().fuse()
        self.attention.output_format = None
