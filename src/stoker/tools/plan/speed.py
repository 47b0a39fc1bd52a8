"""How long a step takes on a card: its ceilings, less what Stoker was measured to lose.

Each constant comes from the workload named by it: on an H100, and in Llama 3.1 8B's shape unless
another model is named.
"""

import math
from dataclasses import dataclass, field

from stoker.core.layout import Layout
from stoker.core.schemes import SCHEMES
from stoker.ops.cuda.sizes import MAX_EXPERT_TILE_ROWS
from stoker.tools.bench.ceilings import KNOWN_CARDS, Ceilings
from stoker.tools.plan.shape import Shape

_SECONDS_PER_LAYER = 12e-6  # One user, in FP8 as are the next two.
_SHARE_OF_PEAK = 0.94  # 128/128, with a full batch.
_FIRST_TOKEN_SECONDS = 1.1e-3  # The first token of 128.
_INT8_SHARE_OF_PEAK = 0.8  # 128/128. Its inputs are rounded by kernels of their own.
# To widen a 4-bit weight, and more for each of up to so many rows: INT4 for one user and for 16.
_WIDENING_SECONDS, _WIDENING_ROW_SECONDS, _MOST_WIDENING_ROWS = 0.10e-12, 0.010e-12, 64
_SLICE_SECONDS_PER_LAYER = 24e-6  # More, for several rows: a quarter of Llama 3.1 70B for 32 users.
_ROUTING_SECONDS_PER_LAYER = 6e-6  # The gate and the choice: Qwen3-30B-A3B for one user.
_TILE_ROWS = 128  # Not fitted: experts' tallest tiles, but for those of 4-bit weights.
# Assumed and never measured: an all-reduce's least time, and a link's rate in one direction.
_ALL_REDUCE_SECONDS, _NVLINK_BYTES_PER_S = 8e-6, 350e9


@dataclass(frozen=True)
class Card:
    name: str
    usable_bytes: float  # Without a process's own context.

    @property
    def ceilings(self) -> Ceilings:
        return KNOWN_CARDS[self.name]


CARDS = {"h100": Card("NVIDIA H100 80GB HBM3", 83.3e9), "h200": Card("NVIDIA H200", 148.4e9)}


@dataclass(frozen=True)
class Replica:
    """A model in one format, on the cards of one replica. Sizes are those of all its ranks."""

    shape: Shape
    card: Card
    quantization: str | None
    kv_bytes_per_value: float
    only_experts: bool = False  # The format is not the other layers'.
    layout: Layout = field(default_factory=Layout)

    @property
    def bytes_per_weight(self) -> float:
        scheme = SCHEMES.get(self.quantization or "")
        return 2 if scheme is None else scheme.bytes_per_weight

    @property
    def weight_bytes(self) -> int:
        shape = self.shape
        rest = shape.num_params - shape.shared_params - shape.expert_params
        return round(self._shared_bytes + shape.expert_params * self.bytes_per_weight + 2 * rest)

    @property
    def _shared_bytes(self) -> float:
        return self.shape.shared_params * (2 if self.only_experts else self.bytes_per_weight)

    def kv_bytes(self, num_tokens: float) -> float:
        """If windows give nothing back."""
        return self.shape.stored_values(num_tokens) * self._value_bytes + self.shape.state_bytes

    def kv_read_bytes(self, num_tokens: float) -> float:
        """A state is also written back."""
        return self.shape.kv_values(num_tokens) * self._value_bytes + 2 * self.shape.state_bytes

    @property
    def _value_bytes(self) -> float:
        return self.kv_bytes_per_value * self.shape.kv_copies(self.layout.tp_size)

    def decode_seconds(self, batch_size: int, context: float) -> float:
        rows = math.ceil(batch_size / self.layout.pp_size)  # Each stage has a step of its own.
        reading = rows * self.kv_read_bytes(context) / self.card.ceilings.kv_read_bytes_per_s
        return self._pass_seconds(rows, rows) + reading / self.layout.tp_size

    def first_token_seconds(self, length: int) -> float:
        return (
            self._pass_seconds(length, 1) + self._attention_seconds(length) + _FIRST_TOKEN_SECONDS
        )

    def prefill_seconds(self, length: int, batch_size: int) -> float:
        """What a prompt adds to steps that run anyway."""
        rows = math.ceil(batch_size / self.layout.pp_size)
        shared = self._arithmetic_seconds(self.shape.shared_params * length) / self.layout.tp_size
        experts = self._expert_seconds(rows + length) - self._expert_seconds(rows)
        sending = self.communication_seconds(length) - self.communication_seconds(0)
        return (shared + experts + self._attention_seconds(length) + sending) / self.layout.pp_size

    def communication_seconds(self, num_tokens: int) -> float:
        """Two all-reduces a layer. What passes between stages is left out."""
        if (size := self.layout.tp_size) == 1:
            return 0
        sent_bytes = 2 * (size - 1) / size * num_tokens * 2 * self.shape.hidden_size
        return 2 * self.shape.num_layers * (_ALL_REDUCE_SECONDS + sent_bytes / _NVLINK_BYTES_PER_S)

    def _pass_seconds(self, num_tokens: int, num_samples: int) -> float:
        shape, ceilings = self.shape, self.card.ceilings
        widening = 0.0
        if self.bytes_per_weight < 1 and not self.only_experts:
            rows = min(num_tokens, _MOST_WIDENING_ROWS)
            widening = shape.shared_params * (_WIDENING_SECONDS + rows * _WIDENING_ROW_SECONDS)
        head_flops = 2 * shape.head_params * num_samples
        # Where reading and arithmetic take about as long, neither hides the other (256 users).
        layers = math.hypot(
            self._arithmetic_seconds(shape.shared_params * num_tokens),
            self._shared_bytes / ceilings.read_bytes_per_s,
            widening,
        )
        head = math.hypot(
            head_flops / ceilings.flops, 2 * shape.head_params / ceilings.read_bytes_per_s
        )
        size = self.layout.tp_size
        fixed = _SECONDS_PER_LAYER + _SLICE_SECONDS_PER_LAYER * (size > 1 and num_tokens > 1)
        experts, sending = self._expert_seconds(num_tokens), self.communication_seconds(num_tokens)
        return (layers + head) / size + shape.num_layers * fixed + experts + sending

    def _expert_seconds(self, num_tokens: int) -> float:
        """With tokens spread evenly. Each expert that gets any multiplies whole tiles of rows."""
        shape, bytes_per_s = self.shape, self.card.ceilings.read_bytes_per_s
        if not shape.top_ks:
            return 0
        share_read = 1 - (1 - shape.expert_share) ** num_tokens
        num_read = shape.expert_params * share_read
        rows = num_tokens * shape.expert_share / share_read  # For each expert.
        padding = min(rows, _TILE_ROWS / 2)  # Its last tile is half empty. Few rows get low tiles.
        products = math.hypot(
            self._arithmetic_seconds(num_read * (rows + padding)),
            num_read * self.bytes_per_weight / bytes_per_s,
        )
        if self.bytes_per_weight < 1:  # Every tile widens its weights before it multiplies.
            products += num_read * _WIDENING_SECONDS * max(rows / MAX_EXPERT_TILE_ROWS + 0.5, 1)
        # For each of its experts, a token's row is read, written in order, and read as a result.
        moved_bytes = 3 * 2 * shape.hidden_size * num_tokens * sum(shape.top_ks)
        routing = len(shape.top_ks) * _ROUTING_SECONDS_PER_LAYER + moved_bytes / bytes_per_s
        return products / self.layout.tp_size + routing

    def _arithmetic_seconds(self, num_products: float) -> float:
        """Each is of one weight and one input."""
        ceilings, scheme = self.card.ceilings, SCHEMES.get(self.quantization or "")
        peak = ceilings.fp8_flops if scheme and scheme.inputs in ("fp8", "int8") else ceilings.flops
        share = _INT8_SHARE_OF_PEAK if scheme and scheme.inputs == "int8" else _SHARE_OF_PEAK
        return 2 * num_products / (peak * share)

    def _attention_seconds(self, length: int) -> float:
        return self.shape.attention_flops(length) / self.card.ceilings.flops / self.layout.tp_size
