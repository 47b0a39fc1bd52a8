"""How long a step takes on a card: its ceilings, less what Stoker was measured to lose.

The constants come from Llama 3.1 8B's shape on an H100, each from the workload named by it.
"""

import math
from dataclasses import dataclass

from stoker.core.schemes import SCHEMES
from stoker.tools.bench.ceilings import KNOWN_CARDS, Ceilings
from stoker.tools.plan.shape import Shape

_SECONDS_PER_LAYER = 12e-6  # One user, in FP8 as are the next two.
_SHARE_OF_PEAK = 0.94  # 128/128, with a full batch.
_FIRST_TOKEN_SECONDS = 2.0e-3  # The first token of 128.
_INT8_SHARE_OF_PEAK = 0.8  # 128/128. Its inputs are rounded by kernels of their own.
# To widen a 4-bit weight, and more for each of up to so many rows: INT4 for one user and for 16.
_WIDENING_SECONDS, _WIDENING_ROW_SECONDS, _MOST_WIDENING_ROWS = 0.12e-12, 0.008e-12, 64


@dataclass(frozen=True)
class Card:
    name: str
    usable_bytes: float  # Without a process's own context.

    @property
    def ceilings(self) -> Ceilings:
        return KNOWN_CARDS[self.name]


CARDS = {"h100": Card("NVIDIA H100 80GB HBM3", 83.3e9), "h200": Card("NVIDIA H200", 148.4e9)}


@dataclass(frozen=True)
class Loaded:
    """A model in one format on one card."""

    shape: Shape
    card: Card
    quantization: str | None
    kv_bytes_per_value: float
    only_experts: bool = False  # The format is not the other layers'.

    @property
    def bytes_per_weight(self) -> float:
        if (scheme := SCHEMES.get(self.quantization or "")) is None:
            return 2
        scale_bytes = {"nvfp4": 1, "mxfp4": 1, "fp8": 0}.get(scheme.weights, 4)
        return scheme.bits / 8 + (scale_bytes / scheme.group_size if scheme.group_size else 0)

    @property
    def weight_bytes(self) -> int:
        shape = self.shape
        rest = shape.num_params - shape.shared_params - shape.expert_params
        return round(self._shared_bytes + shape.expert_params * self.bytes_per_weight + 2 * rest)

    @property
    def _shared_bytes(self) -> float:
        return self.shape.shared_params * (2 if self.only_experts else self.bytes_per_weight)

    def kv_bytes(self, num_tokens: float) -> float:
        """At most: windows give pages back only where the batch is small enough."""
        return (
            self.shape.stored_values(num_tokens) * self.kv_bytes_per_value + self.shape.state_bytes
        )

    def kv_read_bytes(self, num_tokens: float) -> float:
        """A state is also written back."""
        return (
            self.shape.kv_values(num_tokens) * self.kv_bytes_per_value + 2 * self.shape.state_bytes
        )

    def decode_seconds(self, batch_size: int, context: float) -> float:
        reading = batch_size * self.kv_read_bytes(context) / self.card.ceilings.kv_read_bytes_per_s
        return self._pass_seconds(batch_size, batch_size) + reading

    def first_token_seconds(self, length: int) -> float:
        return (
            self._pass_seconds(length, 1) + self._attention_seconds(length) + _FIRST_TOKEN_SECONDS
        )

    def prefill_seconds(self, length: int) -> float:
        """What a prompt adds to steps that run anyway."""
        return self._arithmetic_seconds(length) + self._attention_seconds(length)

    def _pass_seconds(self, num_tokens: int, num_samples: int) -> float:
        shape, ceilings = self.shape, self.card.ceilings
        experts_read = shape.expert_params * (1 - (1 - shape.expert_share) ** num_tokens)
        layer_bytes = self._shared_bytes + experts_read * self.bytes_per_weight
        widening = 0.0
        if self.bytes_per_weight < 1:
            num_packed = experts_read + shape.shared_params * (not self.only_experts)
            rows = min(num_tokens, _MOST_WIDENING_ROWS)
            widening = num_packed * (_WIDENING_SECONDS + rows * _WIDENING_ROW_SECONDS)
        head_flops = 2 * shape.head_params * num_samples
        # Where reading and arithmetic take about as long, neither hides the other (256 users).
        return (
            math.hypot(
                self._arithmetic_seconds(num_tokens),
                layer_bytes / ceilings.read_bytes_per_s,
                widening,
            )
            + math.hypot(
                head_flops / ceilings.flops, 2 * shape.head_params / ceilings.read_bytes_per_s
            )
            + shape.num_layers * _SECONDS_PER_LAYER
        )

    def _arithmetic_seconds(self, num_tokens: int) -> float:
        shape, ceilings, scheme = (
            self.shape,
            self.card.ceilings,
            SCHEMES.get(self.quantization or ""),
        )
        peak = ceilings.fp8_flops if scheme and scheme.inputs in ("fp8", "int8") else ceilings.flops
        num_params = shape.shared_params + shape.expert_params * shape.expert_share
        share = _INT8_SHARE_OF_PEAK if scheme and scheme.inputs == "int8" else _SHARE_OF_PEAK
        return 2 * num_params * num_tokens / (peak * share)

    def _attention_seconds(self, length: int) -> float:
        return self.shape.attention_flops(length) / self.card.ceilings.flops
