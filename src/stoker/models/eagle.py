"""EAGLE's drafts: one Llama layer, whose input is a hidden state and the next token's embedding.

EAGLE-1 and 2 project the pair, start from the target's last hidden state, and use its head. EAGLE-3
attends over the pair, starts from three of the target's layers, and has a smaller vocabulary.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.layers.block import Block
from stoker.layers.decoder import Decoder, Embedding
from stoker.layers.settings import Settings
from stoker.layers.source import Source
from stoker.models.llama import Llama
from stoker.ops.operands import Activations, Batch, Linear, Norm
from stoker.ops.reference import ReferenceOps

_EMBEDDING = "embed_tokens.weight"
# What files may hold besides a draft: copies from the target, and a norm that EAGLE-1 skips.
SPARE_TENSORS = (_EMBEDDING, "lm_head.", "t2d", "layers.0.input_layernorm.")


@dataclass(eq=False, kw_only=True)
class EagleModel(Decoder):
    projection: Linear
    sources: list[Block | Norm]  # The target's blocks whose inputs it reads, or the last norm.
    source_width: int
    state_norm: Norm | None = None  # EAGLE-3's, as is the next.
    target_ids: Tensor | None = None  # For each logit of its head.
    embedding_bytes: int = 0  # Of a table that is not the target's.
    states: Tensor = field(default_factory=lambda: torch.empty(0))  # [tokens, hidden]: the input

    @property
    def read_bytes(self) -> int:
        return sum(linear.size_bytes for linear in (*self.blocks[0].linears, self.head))

    @property
    def own_bytes(self) -> int:
        shared = self.head.size_bytes if self.state_norm is None else 0
        return self.read_bytes + self.projection.size_bytes + self.embedding_bytes - shared

    def first_states(self, features: Tensor, ops: ReferenceOps) -> Tensor:
        return features if self.state_norm is None else ops.linear(features, self.projection)

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        ops, (block,), embedded = batch.ops, self.blocks, batch.ops.embed(self.embedding, batch)
        states = self.states[: len(embedded)]
        if self.state_norm is None:
            x = residual = ops.linear(torch.cat([embedded, states], 1), self.projection)
        else:
            token_part, _ = ops.add_norm(None, embedded, block.attention_norm)
            state_part, residual = ops.add_norm(None, states, self.state_norm)
            x = torch.cat([token_part, state_part], 1)  # type: ignore[list-item]
        return ops.attention(ops.linear(x, block.qkv), block.attention, batch), residual

    def next_states(self, mixed: Activations, residual: Tensor, ops: ReferenceOps) -> Tensor:
        block = self.blocks[0]
        return ops.add_norm(*block.finish(mixed, residual.clone(), ops), block.mlp_norm)[1]

    def logits_for(self, states: Tensor, ops: ReferenceOps, logits: Tensor) -> None:
        """Over the target's vocabulary, so that both draw with the same noise."""
        x = states if self.state_norm is None else ops.add_norm(None, states, self.norm)[0]
        if self.target_ids is None:
            ops.logits(x, self.head, logits)
        else:
            logits.fill_(-torch.inf).index_copy_(1, self.target_ids, ops.linear(x, self.head))

    def predict(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps, logits: Tensor
    ) -> None:
        """Leaves its states as the input of the next level."""
        self.states[: len(residual)] = states = self.next_states(mixed, residual, ops)
        self.logits_for(states, ops, logits)


def load_eagle(
    config: dict[str, Any],
    source: Source,
    weights: Weights | None,
    target: Decoder,
    ops: ReferenceOps,
    context: int,
) -> EagleModel:
    """`weights` is None when they are random."""
    settings = Settings(config)
    family, source_width = Llama(settings), target.embedding.tokens.shape[1]
    hidden, vocab_size = family.hidden_size, family.vocab_size
    if family.num_layers != 1:
        raise ModelError(
            f"It has {family.num_layers} layers, and only drafts of one are supported."
        )
    settings.refuse("norm_before_residual")
    family.qkv_bias = settings.flag("qkv_bias", family.qkv_bias)  # Drafts for Qwen2 have it.
    layer, is_third = "layers.0", "draft_vocab_size" in settings
    if weights is not None:
        layer = "midlayer" if any(x.startswith("midlayer.") for x in weights.names()) else layer
        is_third = layer == "midlayer" or f"{layer}.hidden_norm.weight" in weights
    attention_norm = replace(target.norm)  # Never used: EAGLE-1 has none.
    if is_third:
        attention_norm = source.norm(f"{layer}.input_layernorm", hidden, family.eps)
    block = family.layer(source, layer, attention_norm, qkv_inputs=hidden * (1 + is_third))
    assert family.rotary is not None
    block.attention.rotary = family.rotary.table(context, source.device)
    block.fuse()
    embedding = Embedding(target.embedding.tokens)
    has_own = hidden != source_width or _stores_another(weights, embedding.tokens)
    if has_own:
        embedding = Embedding(source.tensor(_EMBEDDING, vocab_size, hidden))

    if is_third:
        indexes = _source_layers(config, len(target.blocks))
        sources: list[Block | Norm] = [target.blocks[index] for index in indexes]
        num_logits = settings.count("draft_vocab_size", vocab_size)
        model = EagleModel(
            embedding,
            [block],
            source.norm("norm", hidden, family.eps),
            source.linear({"lm_head": num_logits}, hidden),
            projection=source.linear({"fc": hidden}, len(sources) * source_width),
            sources=sources,
            source_width=source_width,
            state_norm=source.norm(f"{layer}.hidden_norm", hidden, family.eps),
            target_ids=_target_ids(weights, num_logits, vocab_size).to(source.device),
        )
        model.head.reader = "sampler"
        ops.prepare(model.head)
    else:
        has_bias = settings.flag("bias", True) if weights is None else "fc.bias" in weights
        model = EagleModel(
            embedding,
            [block],
            target.norm,
            target.head,
            projection=source.linear({"fc": hidden}, 2 * hidden, bias=has_bias),
            sources=[target.norm],
            source_width=source_width,
        )
    model.embedding_bytes = embedding.tokens.nbytes if has_own else 0
    for linear in (*block.linears, model.projection):
        ops.prepare(linear)
    return model


def _stores_another(weights: Weights | None, table: Tensor) -> bool:
    """Whether its embedding is more than a 16-bit copy of the target's, by a sample of rows."""
    if weights is None or _EMBEDDING not in weights:
        return False
    stored, step = weights.read(_EMBEDDING), max(len(table) // 1024, 1)
    if stored.shape != table.shape:
        return True
    return not torch.allclose(stored[::step].float(), table[::step].float().cpu(), 0.01, 1e-6)


def _source_layers(config: dict[str, Any], num_layers: int) -> list[int]:
    """The target's, whose inputs EAGLE-3 reads."""
    indexes = [2, num_layers // 2, num_layers - 3]
    section = config.get("eagle_config")
    if isinstance(section, dict) and (ids := section.get("eagle_aux_hidden_state_layer_ids")):
        # These count layers' outputs.
        indexes = [i + 1 if type(i) is int else -1 for i in ids] if isinstance(ids, list) else [-1]
    if not all(0 <= index < num_layers for index in indexes):
        raise ModelError(
            f"It reads the inputs of layers {indexes}, and the target has {num_layers}."
        )
    return indexes


def _target_ids(weights: Weights | None, num_logits: int, vocab_size: int) -> Tensor:
    ids = torch.arange(num_logits)
    if weights is not None and "d2t" in weights:
        offsets = weights.read("d2t")
        ids = ids + offsets.long() if offsets.shape == ids.shape else ids - 1
    elif weights is not None and num_logits < vocab_size:
        raise ModelError(f"It has {num_logits} logits, and no d2t to say whose tokens they are.")
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ModelError("Its d2t does not map its logits into the target's vocabulary.")
    return ids
