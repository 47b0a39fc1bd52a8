"""Turns a plan into device work: stage its inputs, run the model, sample.

A step has two parts, each a CUDA graph on a GPU. The trunk takes every token through the last
attention, and leaves the rows to be sampled in fixed buffers. The tail finishes those rows alone.
When the host has a say in sampling, the tail is launched piece by piece while the trunk runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan, StepOutput
from stoker.core.status import Capacity
from stoker.layers.decoder import Decoder
from stoker.ops.operands import FP8, Activations, Batch, Quantized, SlotTables
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.sampling import NUM_SETTINGS, pack_settings
from stoker.ops.staging import Download, Staging, upload
from stoker.worker.graphs import Graphs, pad, padded_sizes
from stoker.worker.prompt_scores import PromptScorer, Run, score_run
from stoker.worker.scoring import BLOCK_ROWS
from stoker.worker.steering import Reports, Steering

_MIN_PROMPT_STEP = 16
# Attention launches programs for as many rows as a step could hold. Large steps of few rows, such
# as a lone prompt, have graphs of their own without all those idle programs.
_FEW_ROWS, _LARGE_STEP = 16, 512


class StagedStep(NamedTuple):
    batch: Batch
    kept_indexes: Tensor  # The batch's tokens that are sampled from, then those scored
    sample_slots: Tensor  # [max_batch_size]
    sample_positions: Tensor  # [max_batch_size]


class LaunchedStep(NamedTuple):
    tokens: Download
    reports: Reports

    def wait(self) -> StepOutput:
        scores = [scores for read in self.reports.readers for scores in read()]
        return StepOutput(self.tokens.wait().copy(), scores, self.reports.errors)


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
        zeros = partial(torch.zeros, device=ops.device)
        mixed_dtype = FP8 if attention.output_format else ops.dtype
        num_kept = capacity.max_num_tokens + 2 * slots  # Scored rows, sampled rows and padding.
        self._mixed = zeros(num_kept, attention.heads.widths[0], dtype=mixed_dtype)
        self._residual = zeros(num_kept, hidden_size, dtype=ops.dtype)
        self.logits = torch.empty(slots, vocab_size, dtype=torch.float32, device=ops.device)
        self._sampled = ints(slots)
        self._steering = Steering(ops, vocab_size)
        self._scorer = PromptScorer(min(slots, BLOCK_ROWS))

    def run(self, plan: Plan) -> LaunchedStep:
        self._update_tables(plan)
        num_samples = int(np.count_nonzero(plan.samples))
        size, runs = self._size_of(plan), self._scorer.runs(plan)
        step, reports = self.stage(plan, size, runs), Reports()
        if self._graphs is None:
            self.trunk(self.model, step)
        else:
            self._graphs.replay(size)

        # Last first, and the sampled rows after all: padding overwrites the rows that follow it.
        end = num_samples + sum(len(run.indexes) for run in runs)
        for run in reversed(runs):
            end -= len(run.indexes)
            reports.readers.insert(0, score_run(run, self._logits_of(end, len(run.indexes))))
        if steered := self._steering.steered_rows(plan):
            logits = self._logits_of(0, num_samples)
            self._steering.sample(logits, steered, partial(self._draw, step), reports)
        elif num_samples and self._graphs is None:
            self.tail(self.model, step, num_samples)
        elif num_samples and self._graphs is not None:
            self._graphs.replay(pad(num_samples, self._row_sizes))
        return LaunchedStep(Download(self._sampled[:num_samples]), reports)

    def warm_up(self, capture_graphs: bool) -> None:
        """On a GPU: compile every kernel, and record each size of step from one of padding."""
        graphs = Graphs()
        graphs.rehearse(partial(self.ops.compile, self._rehearse))
        if capture_graphs:
            self.each_size(self.model, graphs.capture)
            self._graphs = graphs

    def _rehearse(self) -> None:
        """Launch each kernel at each size, with one block of each kind and the last."""
        *others, last = self.model.blocks
        kinds = {block.kind: block for block in others}
        self.each_size(replace(self.model, blocks=[*kinds.values(), last]), lambda _, work: work())
        no_rows = self._sampled[:0]
        self.ops.mask_logits(self.logits, no_rows, no_rows[:, None])

    def each_size(
        self, model: Decoder, visit: Callable[[StepSize | int, Callable[[], None]], None]
    ) -> None:
        """Largest first, so that later graphs fit in the memory that earlier ones took."""
        sizes = {self._mixed_size(n, rows) for n in self._token_sizes for rows in (1, n)}
        sizes |= {StepSize(n, n, False) for n in self._row_sizes}
        for size in sorted(sizes, reverse=True):
            step = self.stage(empty_plan(), size)
            visit(size, partial(self.trunk, model, step))
        for num_rows in reversed(self._row_sizes):
            visit(num_rows, partial(self.tail, model, step, num_rows))

    def stage(self, plan: Plan, size: StepSize, scored: Sequence[Run] = ()) -> StagedStep:
        staging, lengths = self._staging, plan.lengths
        positions, sampled = plan.positions(), np.cumsum(lengths)[plan.samples] - 1
        # The tail's inputs come first, since its graphs do not know the trunk's size.
        sample_slots = staging.put(plan.slots[plan.samples], self.capacity.max_batch_size)
        sample_positions = staging.put(positions[sampled], self.capacity.max_batch_size)
        kept = np.concatenate([sampled, *(run.indexes for run in scored)])
        kept_indexes = staging.put(kept, size.num_tokens + size.max_rows)
        batch = Batch(
            self.ops,
            staging.put(plan.token_ids, size.num_tokens, fill=0),
            staging.put(np.repeat(plan.slots, lengths), size.num_tokens),
            staging.put(positions, size.num_tokens, fill=0),
            self.tables,
            self.ops.plan_attention(plan, size, self.model.blocks[0].attention, staging),
        )
        staging.send()
        return StagedStep(batch, kept_indexes, sample_slots, sample_positions)

    def trunk(self, model: Decoder, step: StagedStep) -> None:
        self.ops.place_tokens(step.batch)
        mixed, residual = model.attend(step.batch)
        values = mixed.values if isinstance(mixed, Quantized) else mixed
        pairs = [(values, self._mixed), (residual, self._residual)]
        self.ops.gather_rows(pairs, step.kept_indexes)

    def tail(self, model: Decoder, step: StagedStep, num_rows: int) -> None:
        self._predict(model, slice(0, num_rows))
        self._draw(step, slice(0, num_rows))

    def _predict(self, model: Decoder, rows: slice) -> None:
        mixed: Activations = self._mixed[rows]
        wanted = model.blocks[-1].attention.output_format
        if wanted is not None and wanted.scale is not None:
            mixed = Quantized(self._mixed[rows], wanted.scale)
        logits = self.logits[: rows.stop - rows.start]
        model.predict(mixed, self._residual[rows], self.ops, logits)

    def _logits_of(self, first: int, count: int) -> Tensor:
        """Padded as a graph would be, so that no kernel has to be compiled."""
        padded = count if self._graphs is None else pad(count, self._row_sizes)
        self._predict(self.model, slice(first, first + padded))
        return self.logits[:count]

    def _draw(self, step: StagedStep, rows: slice) -> Tensor:
        slots, positions = step.sample_slots[rows], step.sample_positions[rows]
        self.ops.sample(self.logits[rows], slots, positions, self.tables, self._sampled[rows])
        return self._sampled[rows]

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
            for slot, request in plan.admitted:
                self._steering.admit(slot, request)
                self._scorer.admit(slot, request)
        if plan.page_copies:
            sources, targets = upload(np.array(plan.page_copies, np.int64).T.copy(), device)
            self.tables.history[targets] = self.tables.history[sources]
            for block in self.model.blocks:
                cache = block.attention.cache.view(torch.uint8)
                cache.index_copy_(1, targets, cache.index_select(1, sources))
