"""Medusa and ReDrafter: small heads on the target's last hidden state, with no KV of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.plan import Plan
from stoker.core.speculative import SpeculativeConfig
from stoker.layers.decoder import Decoder
from stoker.layers.settings import Settings
from stoker.layers.source import Source
from stoker.ops.operands import Linear
from stoker.ops.reference import ReferenceOps
from stoker.worker.drafters.base import DEFAULT_DEPTH
from stoker.worker.drafters.trees import Growth, TreeDrafter, frontier_slots
from stoker.worker.runner import Runner, StagedStep
from stoker.worker.verification import Samples


class _Head:
    """Residual SiLU layers, and then logits."""

    def __init__(self, source: Source, name: str, depth: int, width: int, vocab_size: int) -> None:
        self._layers = [
            source.linear({f"{name}.{index}.linear": width}, width, bias=True, activation="silu")
            for index in range(depth)
        ]
        self._out = source.linear({f"{name}.{depth}": vocab_size}, width)
        self._out.reader = "sampler"
        self.linears = [*self._layers, self._out]

    def __call__(self, x: Tensor, ops: ReferenceOps, logits: Tensor) -> None:
        for layer in self._layers:
            x = x + ops.linear(x, layer)
        ops.logits(x, self._out, logits)


class _HeadDrafter(TreeDrafter):
    layers_per_depth = 1

    def _adopt(self, linears: list[Linear], ops: ReferenceOps) -> None:
        for linear in linears:
            ops.prepare(linear)
        self.linears = linears
        self.weight_bytes = sum(linear.size_bytes for linear in linears)

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        super().attach(target, capture_graphs)
        hidden_size = target.model.embedding.tokens.shape[1]
        self._hidden = self.zeros(target.capacity.max_num_tokens, hidden_size)
        target.model.taps[target.model.norm] = [self._hidden]

    def follow(self, plan: Plan, step: StagedStep, samples: Samples, sampled: Tensor) -> None:
        if len(sampled):
            self.remember(samples, step, self._hidden)


class Medusa(_HeadDrafter):
    """Each head guesses one place, whatever the others guess."""

    def __init__(
        self,
        config: SpeculativeConfig,
        target: Decoder,
        source: Source,
        ops: ReferenceOps,
        prefix: str,
        shape: tuple[int, int],  # Heads, and layers in each.
    ) -> None:
        vocab_size, hidden_size = target.embedding.tokens.shape
        num_heads, num_layers = shape
        super().__init__(config, min(config.max_draft_len or num_heads, num_heads), hidden_size)
        self._heads = [
            _Head(source, f"{prefix}{index}", num_layers, hidden_size, vocab_size)
            for index in range(self.max_depth)
        ]
        self._adopt([linear for head in self._heads for linear in head.linears], ops)
        self.bytes_per_depth = self.weight_bytes // self.max_depth

    def expand(self, growths: list[Growth], depth: int, logits: Tensor) -> None:
        self._heads[depth](self.root_states(frontier_slots(growths)), self.ops, logits)


class ReDrafter(_HeadDrafter):
    """One head, which also reads a recurrent state of the tokens drafted so far."""

    def __init__(
        self,
        config: SpeculativeConfig,
        target: Decoder,
        source: Source,
        ops: ReferenceOps,
        settings: Settings,
    ) -> None:
        self._embeddings = target.embedding.tokens
        vocab_size, hidden = self._embeddings.shape
        super().__init__(config, config.max_draft_len or DEFAULT_DEPTH, hidden)
        width = settings.count("exit_dim", 2 * hidden)
        self._head = _Head(source, "lm_head", settings.count("num_draft_layers"), width, vocab_size)
        self._entry: list[Linear] = []
        self._recurrence: list[Linear] = []
        if width != 2 * hidden:
            self._entry = [source.linear({"input_proj": width}, 2 * hidden, bias=True)]
        if settings.flag("rnn", False):
            self._recurrence = [
                source.linear({name: hidden}, hidden, bias=name == "rnn_u")
                for name in ("rnn_w", "rnn_u")
            ]
        self._adopt([*self._head.linears, *self._entry, *self._recurrence], ops)
        self.bytes_per_depth = self.weight_bytes

    def expand(self, growths: list[Growth], depth: int, logits: Tensor) -> None:
        nodes = [node for growth in growths for node in growth.frontier]
        embedded = self._embeddings[self.upload([node.token for node in nodes])]
        parents = [node.parent.state for node in nodes if node.parent]
        before = torch.stack(parents) if parents else torch.zeros_like(embedded)  # type: ignore[arg-type]
        if self._recurrence:
            from_token, from_state = self._recurrence
            states = F.silu(
                self.ops.linear(embedded, from_token) + self.ops.linear(before, from_state)
            )
        else:
            states = embedded + before
        for node, state in zip(nodes, states, strict=True):
            node.state = state
        x = torch.cat([self.root_states(frontier_slots(growths)), states], 1)
        self._head(self.ops.linear(x, self._entry[0]) if self._entry else x, self.ops, logits)
