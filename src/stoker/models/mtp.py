"""A model's own layer for multi-token prediction, as DeepSeek V3 and Qwen3.5 have.

It has the interface of an EAGLE draft: it pairs the target's last hidden state with the next
token's embedding, and uses the target's head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.layers import DraftLayer, Norm
from stoker.layers.block import normed
from stoker.layers.decoder import Decoder
from stoker.models.eagle import EagleModel
from stoker.ops.operands import Activations, Batch
from stoker.ops.reference import ReferenceOps


@dataclass(eq=False, kw_only=True)
class MtpModel(EagleModel):
    pair_norms: tuple[Norm, Norm]  # For the embedding, and for the state.

    @property
    def read_bytes(self) -> int:
        block = self.blocks[0]
        layers = sum(x.size_bytes * block.share_used(x) for x in block.linears + block.gates)
        return round(layers) + self.head.size_bytes

    @property
    def own_bytes(self) -> int:
        block = self.blocks[0]
        return sum(x.size_bytes for x in (*block.linears, *block.gates, self.projection))

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        ops, embedded = batch.ops, self.embedding(batch)
        parts = zip((embedded, self.states[: len(embedded)]), self.pair_norms, strict=True)
        pair = torch.cat([normed(x, norm, ops) for x, norm in parts], 1)
        return self.blocks[0].attend(None, ops.linear(pair, self.projection), batch)

    def next_states(self, mixed: Activations, residual: Tensor, ops: ReferenceOps) -> Tensor:
        delta, residual = self.blocks[0].finish(mixed, residual.clone(), ops)
        return ops.add_norm(delta, residual, self.norm)[0]  # type: ignore[return-value]


def as_draft_model(layer: DraftLayer, target: Decoder) -> MtpModel:
    return MtpModel(
        target.embedding,
        [layer.block],
        layer.norm,
        target.head,
        projection=layer.projection,
        sources=[target.norm],
        source_width=target.embedding.tokens.shape[1],
        pair_norms=layer.pair_norms,
    )
