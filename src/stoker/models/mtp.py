"""DeepSeek's layer for multi-token prediction, which its checkpoint holds after the last block.

It has the interface of an EAGLE draft: it pairs the target's last hidden state with the next
token's embedding, and uses the target's head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.layers import Family, Norm, Source
from stoker.layers.block import Block, normed
from stoker.layers.decoder import Decoder
from stoker.models.deepseek import DeepseekV2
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


def mtp_block(family: Family, source: Source) -> Block:
    """It has yet to get its RoPE table and its fusions, as any of a family's blocks has."""
    if not (isinstance(family, DeepseekV2) and family.num_draft_layers):
        raise ModelError("It has no layer for multi-token prediction (num_nextn_predict_layers).")
    return family.block(source, family.num_layers)


def load_mtp(
    family: Family, source: Source, block: Block, target: Decoder, ops: ReferenceOps
) -> MtpModel:
    """`block` is from `mtp_block`, in its final formats."""
    assert isinstance(family, DeepseekV2)
    layer, hidden = f"model.layers.{family.num_layers}", family.hidden_size
    token_norm, state_norm, last_norm = (
        family.norm(source, f"{layer}.{name}", hidden)
        for name in ("enorm", "hnorm", "shared_head.norm")
    )
    model = MtpModel(
        target.embedding,
        [block],
        last_norm,
        target.head,
        projection=source.linear({f"{layer}.eh_proj": hidden}, 2 * hidden),
        sources=[target.norm],
        source_width=hidden,
        pair_norms=(token_norm, state_norm),
    )
    for linear in (*block.linears, *block.gates, model.projection):
        ops.prepare(linear)
    return model
