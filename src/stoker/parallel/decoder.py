"""A decoder of which this rank holds one stage's layers, or a slice of them.

Blocks run as they always do. They are handed ops that return a `Term` where a result is only this
rank's part, and the norm that reads it adds up all the ranks'.
"""

from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.layers.decoder import Decoder, Embedding
from stoker.ops.operands import Activations, Batch, Linear, Norm
from stoker.ops.reference import ReferenceOps
from stoker.parallel.act_order import Regrouping
from stoker.parallel.mesh import Mesh
from stoker.parallel.reducing import Reducer, Term
from stoker.parallel.splitting import dense_part, vocabulary_part


@dataclass(eq=False, kw_only=True)
class RankDecoder(Decoder):
    """Its embedding's table is a stand-in, and so is its head before the last stage."""

    mesh: Mesh
    reducer: Reducer
    table: Embedding | None  # The rank's rows, in the first stage.
    summed: set[Linear]  # The layers whose results are terms.
    regroupings: dict[Linear, Regrouping]
    # What the stage before has sent, and what goes to the next. A token's row has its hidden
    # state, and then those of any earlier layers that a drafter reads.
    inbox: Tensor = field(default_factory=lambda: torch.empty(0))
    outbox: Tensor = field(default_factory=lambda: torch.empty(0))
    relays: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # From the inbox, to a tap.

    @property
    def size_bytes(self) -> int:
        tokens = self.table.tokens if self.table else None
        linears = [x for block in self.blocks for x in block.linears + block.gates]
        linears += [self.head] * (self.mesh.after is None and self.head.weight is not tokens)
        whole = list(self.embedding.vision.weights.values()) if self.embedding.vision else []
        whole += [] if tokens is None else [tokens]
        return sum(x.size_bytes for x in linears) + sum(x.nbytes for x in whole)

    def attend(self, batch: Batch) -> tuple[Activations, Tensor]:
        ops = cast(ReferenceOps, RankOps(batch.ops, self))
        mixed, residual = super().attend(replace(batch, ops=ops))
        if self.mesh.after is not None:
            last = self.blocks[-1]
            _, total = ops.add_norm(*last.finish(mixed, residual, ops), last.attention_norm)
            self.send_on(total)
        return mixed, residual

    def receive(self, batch: Batch) -> Tensor:
        """In place of the embedding, in any stage but the first."""
        count = len(batch.token_ids)
        for source, target in self.relays:
            target[:count] = source[:count]
        if self.embedding.vision is not None:
            self.embedding.vision.note_shifts(batch)
        hidden = self.inbox[:count, : self.embedding.tokens.shape[1]]
        return hidden.clone(memory_format=torch.contiguous_format)

    def send_on(self, hidden: Tensor) -> None:
        self.outbox[: len(hidden), : hidden.shape[1]] = hidden

    def relay_taps(self, own: range, taps: dict[int, list[Tensor]]) -> None:
        """Takes the inputs of some layers, by index, to their targets in the last stage."""
        width, indexes = self.embedding.tokens.shape[1], sorted(taps)
        earlier = [index for index in indexes if index < own.start]
        if self.mesh.after is not None:
            passed = [index for index in indexes if index < own.stop]
            self.outbox = self.outbox.repeat(1, 1 + len(passed))
            parts = self.outbox.split(width, 1)[1:]
            taps = {index: [part] for index, part in zip(passed, parts, strict=True)}
            self.taps |= {self.blocks[i - own.start]: taps[i] for i in passed if i in own}
        if earlier:
            self.inbox = self.inbox.repeat(1, 1 + len(earlier))
            pairs = zip(earlier, self.inbox.split(width, 1)[1:], strict=True)
            self.relays = [(part, target) for index, part in pairs for target in taps[index]]

    def predict(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps, logits: Tensor
    ) -> None:
        if self.mesh.after is None:
            super().predict(mixed, residual, cast(ReferenceOps, RankOps(ops, self)), logits)


class RankOps:
    """Around any other ops, since an adapter's product on a slice is a term too."""

    def __init__(self, ops: ReferenceOps, model: RankDecoder) -> None:
        self._ops, self._model, self._group = ops, model, model.mesh.stage
        self._is_split = dense_part(model.mesh.place)[0] > 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, embedding: Embedding, batch: Batch) -> Tensor:
        model, ids = self._model, batch.token_ids
        if model.table is None:
            return model.receive(batch)
        if not self._is_split:
            return embedding.finish(self._ops.embed(model.table, batch), batch)
        if model.mesh.after is None:
            self._group.broadcast(ids)  # Only the leader's device has the newest tokens.
        part = vocabulary_part(len(embedding.tokens), model.mesh.place)
        own_ids = (ids - part.start).clamp(0, len(part) - 1)
        x = self._ops.embed(model.table, replace(batch, token_ids=own_ids))
        x.masked_fill_((own_ids + part.start != ids)[:, None], 0)
        return embedding.finish(model.reducer.total(Term(x)), batch)

    def linear(self, x: Activations, linear: Linear) -> Any:
        if regroup := self._model.regroupings.get(linear):
            x = regroup(x)
        y = self._ops.linear(x, linear)
        return Term(y) if linear in self._model.summed else y

    def linear_onto(self, x: Activations, linear: Linear, residual: Tensor) -> Any:
        if linear in self._model.summed:
            return self.linear(x, linear)
        return self._ops.linear_onto(x, linear, residual)

    def experts(self, *arguments: Any) -> Any:
        y = self._ops.experts(*arguments)
        return Term(y) if self._is_split else y

    def add_norm(self, delta: Any, residual: Any, norm: Norm) -> tuple[Activations, Tensor]:
        if isinstance(residual, Term):
            residual = self._model.reducer.total(residual)
        if isinstance(delta, Term):
            return self._model.reducer.add_norm(delta, residual, norm)
        return self._ops.add_norm(delta, residual, norm)

    def logits(self, x: Activations, head: Linear, out: Tensor) -> None:
        if not self._is_split:
            return self._ops.logits(x, head, out)
        (rows, vocab_size), count = out.shape, self._group.size
        own, width = out.new_empty(rows, len(head.weight)), -(-vocab_size // count)
        self._ops.logits(x, head, own)
        if own.shape[1] < width:
            own = F.pad(own, (0, width - own.shape[1]))
        gathered = self._group.all_gather(own).transpose(0, 1)
        if count * width == vocab_size:
            out.view(rows, count, width).copy_(gathered)
        else:
            out.copy_(gathered.flatten(1)[:, :vocab_size])
