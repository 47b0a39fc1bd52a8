"""Runs calibration text through one block, and keeps what the algorithms need to know of it."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.layers.block import Block
from stoker.layers.decoder import Embedding
from stoker.ops.fp8 import real_values
from stoker.ops.operands import Activations, Batch, Linear, Norm
from stoker.ops.reference import ReferenceOps
from stoker.worker.calibration import State, cache_for, text_batch

_BATCH_TOKENS = 2048


@dataclass
class InputStatistics:
    """Of one linear layer's inputs, by channel."""

    amax: Tensor
    magnitudes: Tensor  # Summed over tokens.
    products: Tensor | None  # `x.T @ x`. A change `e` to a row costs `e @ products @ e`.
    num_tokens: int = 0

    def add(self, x: Tensor) -> None:
        sizes = x.abs()
        self.amax = torch.maximum(self.amax, sizes.amax(0))
        self.magnitudes += sizes.sum(0)
        if self.products is not None:
            self.products.addmm_(x.T, x)
        self.num_tokens += len(x)

    def divide(self, factors: Tensor) -> None:
        self.amax, self.magnitudes = self.amax / factors, self.magnitudes / factors
        if self.products is not None:
            self.products.div_(factors).div_(factors[:, None])


@dataclass
class BlockStatistics:
    inputs: dict[Linear, InputStatistics]
    kv_amax: Tensor  # [2, kv heads * dim]


class _RecordingOps(ReferenceOps):
    def __init__(self, device: torch.device, keeps_products: bool) -> None:
        super().__init__(device, torch.float32)
        self._keeps_products = keeps_products
        self.inputs: dict[Linear, InputStatistics] = {}

    def record(self, x: Activations, linear: Linear) -> None:
        x, width = real_values(x), linear.num_inputs
        if linear not in self.inputs:
            products = x.new_zeros(width, width) if self._keeps_products else None
            self.inputs[linear] = InputStatistics(x.new_zeros(width), x.new_zeros(width), products)
        self.inputs[linear].add(x)

    def linear(self, x: Activations, linear: Linear) -> Activations:
        self.record(x, linear)
        return super().linear(x, linear)

    def expert(self, x: Activations, linear: Linear, index: int) -> Activations:
        self.record(x, linear)
        return super().expert(x, linear, index)


class HiddenStates:
    """The text between two blocks. It waits in host memory, and visits the device in batches."""

    def __init__(self, rows: list[list[int]], embedding: Embedding, keeps_products: bool) -> None:
        self._device, self._keeps_products = embedding.tokens.device, keeps_products
        self._plain = ReferenceOps(self._device, torch.float32)
        count = max(_BATCH_TOKENS // max(map(len, rows)), 1)
        self._rows = [rows[first : first + count] for first in range(0, len(rows), count)]
        self._states = [embedding(text_batch(self._plain, rows)).cpu() for rows in self._rows]
        self._carried: list[dict[Hashable, Tensor]] = [{} for _ in self._rows]

    def observe(self, block: Block, *, advance: bool) -> BlockStatistics:
        ops = _RecordingOps(self._device, self._keeps_products)
        kv_amax = self._run(block, ops, advance)
        return BlockStatistics(ops.inputs, kv_amax)

    def advance(self, block: Block) -> None:
        self._run(block, self._plain, True)

    def observe_head(self, norm: Norm, head: Linear) -> InputStatistics:
        ops = _RecordingOps(self._device, self._keeps_products)
        for state in self._states:
            ops.record(ops.add_norm(None, state.to(self._device), norm)[0], head)
        return ops.inputs[head]

    def sample(self) -> tuple[State, Batch]:
        """The first row alone."""
        row = self._rows[0][0]
        batch = text_batch(self._plain, [row])
        batch.carried = {key: x[: len(row)] for key, x in self._carried[0].items()}
        return (None, self._states[0][: len(row)].to(self._device)), batch

    def _run(self, block: Block, ops: ReferenceOps, advance: bool) -> Tensor:
        attention, peaks = block.attention, []
        for index, rows in enumerate(self._rows):
            batch = text_batch(ops, rows)
            batch.carried, attention.cache = self._carried[index], cache_for(batch, attention)
            mixed, residual = block.attend(None, self._states[index].to(self._device), batch)
            peaks.append(attention.cache.abs().amax((1, 3)).flatten(1))
            delta, residual = block.finish(mixed, residual, ops)
            if advance:
                self._states[index] = (residual if delta is None else residual + delta).cpu()
        attention.cache = torch.empty(0)
        return torch.stack(peaks).amax(0)
