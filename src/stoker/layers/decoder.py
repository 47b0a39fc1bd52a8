"""A decoder-only language model, and the interface through which a family describes one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from stoker.checkpoint.views import renamed, with_experts_apart
from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.layers.block import Block
from stoker.layers.rotary import Rotary
from stoker.layers.settings import Settings, text_config
from stoker.layers.source import Source
from stoker.layers.vision import Vision
from stoker.ops.operands import Activations, Batch, Heads, Linear, Norm, Origin
from stoker.ops.reference import ReferenceOps


@dataclass(eq=False)
class Embedding:
    tokens: Tensor  # [vocabulary, hidden]
    positions: Tensor | None = None  # [context, hidden], where positions are learned
    names: tuple[str, ...] = ()  # Theirs in a checkpoint.
    scale: float = 1.0
    norm: Norm | None = None
    vision: Vision | None = None  # Its results replace the embeddings of an image's tokens.

    @classmethod
    def load(cls, source: Source, hidden_size: int, rows: dict[str, int]) -> "Embedding":
        """`rows` has the name and the length of the tokens' table, and of any for positions."""
        tokens, *positions = (source.tensor(name, n, hidden_size) for name, n in rows.items())
        return cls(tokens, positions[0] if positions else None, tuple(rows))

    def named_tensors(self) -> dict[str, Tensor]:
        tables = [self.tokens] if self.positions is None else [self.tokens, self.positions]
        named = dict(zip(self.names, tables, strict=True))
        named |= self.norm.named_tensors() if self.norm else {}
        return named | (self.vision.weights if self.vision else {})

    def __call__(self, batch: Batch) -> Tensor:
        return self.finish(self.tokens.index_select(0, batch.token_ids), batch)

    def finish(self, x: Tensor, batch: Batch) -> Tensor:
        """All that follows the lookup."""
        if self.scale != 1:
            x *= torch.tensor(self.scale, dtype=x.dtype).item()  # Rounded, as in training.
        if self.vision is not None:
            x = self.vision.overlay(x, batch)
        if self.positions is not None:
            x += self.positions.index_select(0, batch.path_positions)
        return x if self.norm is None else cast(Tensor, batch.ops.add_norm(None, x, self.norm)[0])


@dataclass(eq=False)
class Decoder:
    embedding: Embedding
    blocks: list[Block]
    norm: Norm
    head: Linear
    logit_cap: float | None = None
    # For drafters: where every token's input to a block, or the last norm's result, is copied to.
    taps: dict[Block | Norm, list[Tensor]] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        linears = [self.head, *(x for block in self.blocks for x in block.linears + block.gates)]
        tokens, positions = self.embedding.tokens, self.embedding.positions
        size_bytes = sum(x.size_bytes for x in linears if x.weight is not tokens)
        size_bytes += sum(x.nbytes for block in self.blocks for x in block.extras.values())
        if vision := self.embedding.vision:
            size_bytes += sum(x.nbytes for x in vision.weights.values())
        return size_bytes + tokens.nbytes + (0 if positions is None else positions.nbytes)

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        """Everything up to the last attention, which every token of a step needs."""
        ops, last = batch.ops, self.blocks[-1]
        delta, residual = None, ops.embed(self.embedding, batch)
        for block in self.blocks:
            mixed, residual = block.attend(delta, residual, batch)
            self._tap(block, residual)
            if block is not last:
                delta, residual = block.finish(mixed, residual, ops)
        if self.norm in self.taps:
            self._tap(
                self.norm, ops.add_norm(*last.finish(mixed, residual.clone(), ops), self.norm)[0]
            )
        return mixed, residual

    def _tap(self, source: Block | Norm, x: Any) -> None:
        for target in self.taps.get(source, ()):
            target[: len(x)] = x

    def predict(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps, logits: Tensor
    ) -> None:
        """The rest, for whichever rows of `attend`'s result are sampled."""
        x, _ = ops.add_norm(*self.blocks[-1].finish(mixed, residual, ops), self.norm)
        self.apply_head(x, ops, logits)

    def apply_head(self, x: Activations, ops: ReferenceOps, logits: Tensor) -> None:
        ops.logits(x, self.head, logits)
        if self.logit_cap is not None:
            logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)


class DraftLayer(NamedTuple):
    """For multi-token prediction: a block that takes a hidden state and the token after it."""

    pair_norms: tuple[Norm, Norm]  # For the token's embedding, and for the state.
    projection: Linear  # Of that pair.
    block: Block
    norm: Norm  # Before the model's own head.

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.projection, *self.block.linears, *self.block.gates

    def named_tensors(self) -> dict[str, Tensor]:
        """All its weights but those of linear layers."""
        norms = (*self.pair_norms, self.norm)
        own = {name: x for norm in norms for name, x in norm.named_tensors().items()}
        return own | self.block.named_tensors()


class Family(ABC):
    """Reads a config, then builds a decoder's parts one at a time from a source of weights."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_seq_len: int
    heads: Heads
    rotary: Rotary | None = None
    num_experts = 0
    donors: Mapping[int, int] = {}  # For each layer that reads another's cache, that layer.
    has_states = False  # Some layers are recurrent.
    has_latents = False  # Attention keeps latents, and not keys and values.
    carries_across_blocks = False  # Blocks read more of earlier ones than the hidden state.
    has_plain_blocks = True  # Tools may rescale or divide them as they would Llama's.
    tied: bool
    head_name = "lm_head"
    head_bias = False
    logit_cap: float | None = None
    defaults: ClassVar[dict[str, Any]] = {}  # For keys that a config leaves out.
    unused_prefixes: tuple[str, ...] = ()  # Any other weight that is not read is an error.
    base_prefix: str  # Checkpoints saved without a head leave this off every name.
    renames: Mapping[str, str] = {}  # From patterns in other spellings of its weights' names.
    reads_text_config = False  # Its settings lie under that key, beside those of an encoder.

    @classmethod
    def settings_of(cls, config: dict[str, Any]) -> Settings:
        return Settings(cls.defaults | (text_config(config) if cls.reads_text_config else config))

    def rearrange(self, weights: Weights) -> Weights:
        """For checkpoints that do not store each layer under the name that the family asks for."""
        if self.num_experts:
            weights = self.experts_apart(weights)
        return renamed(weights, self.renames) if self.renames else weights

    def experts_apart(self, weights: Weights) -> Weights:
        """With a name for each expert's layers, where one tensor stacks them all."""
        return with_experts_apart(weights, self.num_experts)

    @abstractmethod
    def __init__(self, config: Settings) -> None: ...

    @abstractmethod
    def embedding(self, source: Source) -> Embedding: ...

    @abstractmethod
    def block(self, source: Source, index: int) -> Block: ...

    @abstractmethod
    def final_norm(self, source: Source) -> Norm: ...

    def draft_layer(self, source: Source) -> DraftLayer | None:
        """None if the family has none, or these weights leave it out."""
        return None

    def head(self, source: Source, embedding: Embedding) -> Linear:
        """A stored head that differs from the embedding is used, even if the config says tied."""
        if self.tied and not source.stores_linear(self.head_name):
            origin = Origin({self.head_name: self.vocab_size})
            bias = (
                source.tensor(f"{self.head_name}.bias", self.vocab_size) if self.head_bias else None
            )
            return Linear(embedding.tokens, bias, reader="sampler", origin=origin)
        head = source.linear(
            {self.head_name: self.vocab_size}, self.hidden_size, bias=self.head_bias
        )
        head.reader = "sampler"
        if self.tied and not head.is_quantized and torch.equal(head.weight, embedding.tokens):
            head.weight = embedding.tokens
        return head


def split_heads(hidden_size: int, num_query: int, num_kv: int, dim: int | None = None) -> Heads:
    if num_query % num_kv or (dim is None and hidden_size % num_query):
        raise ModelError(
            f"config.json: {num_query} attention heads do not fit "
            f"{num_kv} key-value heads and a hidden size of {hidden_size}."
        )
    return Heads(num_query, num_kv, dim or hidden_size // num_query)
