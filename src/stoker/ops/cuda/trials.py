"""Random inputs for an op, and its distance from the reference on them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.ops.fp8 import quantize, real_values
from stoker.ops.kv_cache import to_cache
from stoker.ops.operands import (
    Activations,
    Attention,
    Batch,
    Linear,
    SlotTables,
)
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.staging import Staging, stage_tree


def relative_error(got: Activations, wanted: Activations) -> float:
    """That of the worst row, so that one wrong token cannot hide among thousands."""
    ours, theirs = real_values(got), real_values(wanted)
    norms = theirs.norm(dim=1)
    errors = (ours - theirs).norm(dim=1) / norms.clamp_min(norms.mean() / 4)
    return float(errors.nan_to_num(nan=torch.inf).max())


def linear_input(ops: ReferenceOps, linear: Linear, rows: int) -> Activations:
    x = torch.randn(rows, linear.num_inputs, dtype=ops.dtype, device=ops.device)
    return x if linear.input_format is None else quantize(x, linear.input_format)


class AttentionTrial:
    """Rows of `(start, length)` over scattered pages of a layer's cache, as it stands."""

    def __init__(
        self,
        ops: ReferenceOps,
        attention: Attention,
        rows: list[tuple[int, int]],
        size: StepSize,
        trees: dict[int, list[int]] | None = None,
    ) -> None:
        self._ops, self._attention, self._size = ops, attention, size
        _, num_pages, _, page_size, _ = attention.cache.shape
        starts, lengths = np.array(rows, np.int32).T
        slots, none = np.arange(len(rows), dtype=np.int32), np.zeros(0, np.int32)
        self._plan = Plan(slots, starts, lengths, lengths > 0, none, trees=trees or {})
        counts = -(-(starts + lengths) // page_size)
        table = np.zeros((len(rows), counts.max()), np.int32)
        pages = np.random.default_rng(0).permutation(num_pages)[: counts.sum()]
        table[np.arange(counts.max()) < counts[:, None]] = pages
        table_on_device, unused = torch.from_numpy(table).to(ops.device), torch.empty(0)
        self._tables = SlotTables(table_on_device, unused, unused, unused)
        width = sum(attention.heads.widths)
        self.qkv = torch.randn(size.num_tokens, width, dtype=ops.dtype, device=ops.device)
        self.num_tokens = int(lengths.sum())

    def batch(self, ops: ReferenceOps | None = None) -> Batch:
        ops, plan = ops or self._ops, self._plan
        staging = Staging.for_steps(self._size.num_tokens, self._size.max_rows, ops.device)
        slots = staging.put(np.repeat(plan.slots, plan.lengths), self.num_tokens)
        positions = staging.put(plan.positions(), self.num_tokens)
        work = ops.plan_attention(plan, self._size, self._attention, staging)
        tree = stage_tree(*plan.tree_layout(), self.num_tokens, staging) if plan.trees else None
        staging.send()
        return Batch(ops, slots, slots, positions, self._tables, work, tree)

    def run(self) -> Tensor:
        result = self._ops.attention(self.qkv, self._attention, self.batch())
        return real_values(result)[: self.num_tokens]

    def reference(self) -> tuple[Tensor, Tensor]:
        """The result, and the cache that goes with it."""
        ops = ReferenceOps(self._ops.device, self._ops.dtype)
        copy = replace(self._attention, cache=self._attention.cache.clone())
        return real_values(
            ops.attention(self.qkv[: self.num_tokens], copy, self.batch(ops))
        ), copy.cache


def fill_cache(attention: Attention) -> None:
    """With keys and values like those that a trial writes."""
    for half, scale in zip(attention.cache, attention.cache_scales, strict=False):
        for pages in half.split(1024):
            shape = (*pages.shape[:-1], attention.heads.dim)
            values = torch.randn(shape, dtype=torch.float16, device=half.device)
            pages.copy_(to_cache(values, scale, half.dtype))
