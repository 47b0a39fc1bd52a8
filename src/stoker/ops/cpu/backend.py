"""The ops that a CPU runs.

With one user, a small model spends as long in calls to PyTorch as in reading its weights, so these
paths make as few calls as they can.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.ops import sampling
from stoker.ops.cpu.direct_attention import DirectAttention
from stoker.ops.cpu.gathered_attention import GatheredAttention
from stoker.ops.cpu.matmul import choose_matmul, has_half_weight_gemm
from stoker.ops.cpu.quantized_matmul import choose_quantized_matmul, drop_weights, repack
from stoker.ops.cpu.threads import thread_limit
from stoker.ops.operands import Activations, Attention, Batch, Linear, Norm, SlotTables
from stoker.ops.reference import ACTIVATIONS, Places, ReferenceOps, gate_with


def default_dtype() -> torch.dtype:
    """What `dtype="auto"` means on this CPU: float32 wherever its weights can stay in 16 bits."""
    return torch.float32 if has_half_weight_gemm() else torch.bfloat16


class CpuOps(ReferenceOps):
    multiplies_fp4 = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._products: dict[Linear, Callable[[Any], Tensor]] = {}
        self._experts: dict[Linear, list[Linear]] = {}

    def prepare(self, linear: Linear) -> None:
        """May leave only the weight's shape and size in `linear`, so that it is not held twice."""
        if linear.reader == "none":
            return
        if linear.num_experts:
            self._prepare_experts(linear)
            return
        rows: Tensor | slice = slice(None)
        if linear.gated:  # All gates, then all ups: strided activations are five times slower.
            rows = torch.arange(len(linear.weight)).view(-1, 2).T.flatten()
        with thread_limit.applied():
            if not linear.is_quantized:
                self._prepare_wide(linear, rows)
            elif kind := choose_quantized_matmul(linear):
                self._products[linear] = repack(linear, kind, rows)
                drop_weights(linear)

    def _prepare_wide(self, linear: Linear, rows: Tensor | slice) -> None:
        weight, bias = linear.weight[rows], None if linear.bias is None else linear.bias[rows]
        self._products[linear], packed_dtype, _ = choose_matmul(weight, bias)
        if packed_dtype or linear.gated:
            linear.weight = torch.empty_like(weight, dtype=packed_dtype, device="meta")

    def _prepare_experts(self, linear: Linear) -> None:
        bands = self._experts[linear] = [linear.expert(i) for i in range(linear.num_experts)]
        for band in bands:
            self.prepare(band)
        drop_weights(linear)
        linear.weight = torch.empty_like(linear.weight, dtype=bands[0].weight.dtype)

    def add_norm(
        self, delta: Tensor | None, residual: Tensor, norm: Norm
    ) -> tuple[Activations, Tensor]:
        is_odd = norm.weight.dtype != self.dtype or (norm.bias is not None and not norm.centered)
        if norm.output_format is not None or is_odd:
            return super().add_norm(delta, residual, norm)
        if self.dtype == torch.float32 and not norm.centered:
            return _add_rms_norm(delta, residual, norm), residual
        if delta is not None:
            residual.add_(delta)
        weight = norm.weight
        if norm.centered:
            return torch.layer_norm(residual, weight.shape, weight, norm.bias, norm.eps), residual
        return torch.rms_norm(residual, weight.shape, weight, norm.eps), residual

    def linear(self, x: Any, linear: Linear) -> Any:
        if (multiply := self._products.get(linear)) is None:
            return super().linear(x, linear)
        y = multiply(x)
        if linear.activation is not None:
            if linear.gated:
                y = gate_with(linear.activation, *y.chunk(2, 1))
            else:
                y = ACTIVATIONS[linear.activation](y)
        if linear.output_format is not None:
            return self.emit(y, linear.output_format)
        dtype = torch.float32 if linear.reader == "sampler" else self.dtype
        return y if y.dtype == dtype else y.to(dtype)

    def product(self, x: Any, linear: Linear) -> Tensor:
        if (multiply := self._products.get(linear)) is None:
            return super().product(x, linear)
        y = multiply(x)
        return torch.stack(y.chunk(2, 1), 2).flatten(1) if linear.gated else y

    def expert(self, x: Activations, linear: Linear, index: int) -> Any:
        if (bands := self._experts.get(linear)) is None:
            return super().expert(x, linear, index)
        return self.linear(x, bands[index])

    def move_tokens(self, attention: Attention, source: Places, target: Places) -> None:
        if attention.cache.dtype != torch.float32 or type(attention) is not Attention:
            return super().move_tokens(attention, source, target)
        keys, values = attention.cache
        keys = keys.view(*keys.shape[:2], keys.shape[3], -1)  # As `DirectAttention` stores them.
        keys[target[0], :, :, target[1]] = keys[source[0], :, :, source[1]]
        values[target[0], :, target[1]] = values[source[0], :, source[1]]

    def attention(self, qkv: Tensor, attention: Attention, batch: Batch) -> Activations:
        if attention.has_narrow_cache:
            return super().attention(qkv, attention, batch)
        if self.dtype != torch.float32 and not attention.is_plain:
            return super().attention(qkv, attention, batch)
        # Layers that are alike share all the indexes of a step.
        kind = (
            id(attention.rotary),
            attention.heads,
            attention.window,
            attention.num_pinned,
            attention.chunk,
        )
        if (prepared := batch.prepared.get(kind)) is None:
            method = DirectAttention if self.dtype == torch.float32 else GatheredAttention
            prepared = method(batch.attention_work, attention, batch)
            batch.prepared[kind] = prepared
        mixed = prepared.run(qkv, attention)
        if attention.output_format is None and mixed.dtype == self.dtype:
            return mixed
        return self.emit(mixed, attention.output_format)

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        tables: SlotTables,
        out: Tensor,
        nan_marks: Tensor | None = None,
    ) -> None:
        history, pages = tables.history.numpy(), tables.pages.numpy()
        all_settings, drawn = tables.settings.numpy(), out.numpy()
        rows = zip(logits.numpy(), slots.tolist(), positions.tolist(), strict=True)
        for index, (scores, slot, position) in enumerate(rows):
            tokens = history[pages[slot, : position // history.shape[1] + 1]].ravel()
            sampling.penalize(scores, all_settings[slot], tokens[: position + 1])
            drawn[index] = sampling.draw(scores, all_settings[slot], position)
            if nan_marks is not None and np.isnan(scores[drawn[index]]):
                nan_marks[index] = slot + 1
        tables.last_sampled.numpy()[slots.numpy()] = drawn


def _add_rms_norm(delta: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
    """PyTorch's RMSNorm is eight ops on a CPU, and each costs more than NumPy's."""
    x = residual.numpy()
    if delta is not None:
        x += delta.numpy()
    normed = x * norm.weight.numpy()
    normed *= ((np.vecdot(x, x) / x.shape[1] + norm.eps) ** -0.5)[:, None]
    return torch.from_numpy(normed)
