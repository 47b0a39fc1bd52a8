"""Turns a plan into device work: stage its inputs, run the model, sample.

A step has two parts, each a CUDA graph on a GPU. The trunk takes every token through the last
attention, and leaves the rows to be sampled in fixed buffers. The tail finishes those rows alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.core.status import Capacity
from stoker.layers.decoder import Decoder
from stoker.ops.operands import FP8, Activations, Batch, Quantized, SlotTables
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.sampling import NUM_SETTINGS, pack_settings
from stoker.ops.staging import Staging, upload
from stoker.worker.graphs import Graphs, pad, padded_sizes

_MIN_PROMPT_STEP = 16
# Attention launches programs for as many rows as a step could hold. Large steps of few rows, such
# as a lone prompt, have graphs of their own without all those idle programs.
_FEW_ROWS, _LARGE_STEP = 16, 512


class StagedStep(NamedTuple):
    batch: Batch
    sample_indexes: Tensor  # [rows]: which of the batch's tokens are sampled from
    sample_slots: Tensor  # [max_batch_size]
    sample_positions: Tensor  # [max_batch_size]


def empty_plan() -> Plan:
    none = np.zeros(0, np.int32)
    return Plan(none, none, none, none.astype(bool), none, none.reshape(0, 3), [])


class Runner:
    def __init__(self, model: Decoder, ops: ReferenceOps, capacity: Capacity) -> None:
        self.model, self.ops, self.capacity = model, ops, capacity
        self._graphs: Graphs | None = None
        slots = capacity.max_batch_size
        self._row_sizes = padded_sizes(slots)
        sizes = padded_sizes(capacity.max_num_tokens)
        self._token_sizes = [n for n in sizes if n >= min(_MIN_PROMPT_STEP, sizes[-1])]

        ints = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self.tables = SlotTables(
            pages=ints(slots, -(-capacity.max_seq_len // capacity.page_size)),
            history=ints(capacity.num_pages, capacity.page_size),
            last_sampled=ints(slots),
            settings=ints(slots, NUM_SETTINGS),
        )
        self._staging = Staging.for_steps(capacity.max_num_tokens, slots, ops.device)
        attention = model.blocks[-1].attention
        vocab_size, hidden_size = model.embedding.tokens.shape
        empty = partial(torch.empty, device=ops.device)
        mixed_dtype = FP8 if attention.output_format else ops.dtype
        self._mixed = empty(slots, attention.heads.widths[0], dtype=mixed_dtype)
        self._residual = empty(slots, hidden_size, dtype=ops.dtype)
        self.logits = empty(slots, vocab_size, dtype=torch.float32)
        self._sampled = ints(slots)

    def run(self, plan: Plan) -> Tensor:
        """Queue the step. The result, its sampled tokens, is overwritten by the next step."""
        self._update_tables(plan)
        num_samples = int(np.count_nonzero(plan.samples))
        size = self._size_of(plan)
        step = self.stage(plan, size)
        if self._graphs is None:
            self.trunk(self.model, step, num_samples)
            if num_samples:
                self.tail(self.model, step, num_samples)
        else:
            self._graphs.replay(size)
            if num_samples:
                self._graphs.replay(pad(num_samples, self._row_sizes))
        return self._sampled[:num_samples]

    def warm_up(self, capture_graphs: bool) -> None:
        """On a GPU: compile every kernel, and record each size of step from one of padding."""
        graphs = Graphs()
        two_blocks = replace(self.model, blocks=self.model.blocks[-2:])
        rehearsal = partial(self.each_size, two_blocks, lambda key, work: work())
        graphs.rehearse(partial(self.ops.compile, rehearsal))
        if capture_graphs:
            self.each_size(self.model, graphs.capture)
            self._graphs = graphs

    def each_size(
        self, model: Decoder, visit: Callable[[StepSize | int, Callable[[], None]], None]
    ) -> None:
        """Largest first, so that later graphs fit in the memory that earlier ones took."""
        sizes = {self._mixed_size(n, rows) for n in self._token_sizes for rows in (1, n)}
        sizes |= {StepSize(n, n, False) for n in self._row_sizes}
        for size in sorted(sizes, reverse=True):
            step = self.stage(empty_plan(), size)
            visit(size, partial(self.trunk, model, step, size.max_rows))
        for num_rows in reversed(self._row_sizes):
            visit(num_rows, partial(self.tail, model, step, num_rows))

    def stage(self, plan: Plan, size: StepSize) -> StagedStep:
        staging, lengths = self._staging, plan.lengths
        positions, sampled = plan.positions(), np.cumsum(lengths)[plan.samples] - 1
        # The tail's inputs come first, since its graphs do not know the trunk's size.
        sample_slots = staging.put(plan.slots[plan.samples], self.capacity.max_batch_size)
        sample_positions = staging.put(positions[sampled], self.capacity.max_batch_size)
        sample_indexes = staging.put(sampled, size.max_rows, fill=0)
        batch = Batch(
            self.ops,
            staging.put(plan.token_ids, size.num_tokens, fill=0),
            staging.put(np.repeat(plan.slots, lengths), size.num_tokens),
            staging.put(positions, size.num_tokens, fill=0),
            self.tables,
            self.ops.plan_attention(plan, size, self.model.blocks[0].attention, staging),
        )
        staging.send()
        return StagedStep(batch, sample_indexes, sample_slots, sample_positions)

    def trunk(self, model: Decoder, step: StagedStep, num_rows: int) -> None:
        self.ops.place_tokens(step.batch)
        mixed, residual = model.attend(step.batch)
        values = mixed.values if isinstance(mixed, Quantized) else mixed
        pairs = [(values, self._mixed), (residual, self._residual)]
        self.ops.gather_rows(pairs, step.sample_indexes[:num_rows])

    def tail(self, model: Decoder, step: StagedStep, num_rows: int) -> None:
        rows = slice(num_rows)
        mixed: Activations = self._mixed[rows]
        wanted = model.blocks[-1].attention.output_format
        if wanted is not None and wanted.scale is not None:
            mixed = Quantized(self._mixed[rows], wanted.scale)
        logits = self.logits[rows]
        model.predict(mixed, self._residual[rows], self.ops, logits)
        slots, positions = step.sample_slots[rows], step.sample_positions[rows]
        self.ops.sample(logits, slots, positions, self.tables, self._sampled[rows])

    def _size_of(self, plan: Plan) -> StepSize:
        num_tokens, num_rows = len(plan.token_ids), len(plan.slots)
        if self._graphs is None:
            return StepSize(num_tokens, num_rows, num_tokens > num_rows)
        if num_tokens == num_rows:
            num_rows = pad(num_rows, self._row_sizes)
            return StepSize(num_rows, num_rows, False)
        return self._mixed_size(pad(num_tokens, self._token_sizes), num_rows)

    def _mixed_size(self, num_tokens: int, num_rows: int) -> StepSize:
        max_rows = _FEW_ROWS if num_rows <= _FEW_ROWS and num_tokens >= _LARGE_STEP else num_tokens
        return StepSize(num_tokens, min(max_rows, self.capacity.max_batch_size), True)

    def _update_tables(self, plan: Plan) -> None:
        device = self.ops.device
        if len(plan.page_updates):
            slots, indexes, pages = upload(np.ascontiguousarray(plan.page_updates.T), device)
            self.tables.pages[slots, indexes] = pages
        if plan.admitted:
            slots = upload(np.array([slot for slot, _ in plan.admitted], np.int32), device)
            settings = pack_settings([request for _, request in plan.admitted])
            self.tables.settings[slots] = upload(settings, device)
