"""Runs one model on a plan: stages its inputs, and launches its two parts.

Each part is a CUDA graph on a GPU. The trunk takes every token through the last attention, and
leaves the rows to be sampled in fixed buffers. The tail finishes those rows alone. It can also be
launched piece by piece, for when the host has a say in sampling.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Ints, Plan
from stoker.core.status import Capacity
from stoker.layers.adapters import AdaptedOps
from stoker.layers.decoder import Decoder
from stoker.ops.operands import FP8, Activations, Batch, Quantized, SlotTables
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.sampling import NUM_SETTINGS
from stoker.ops.staging import Staging, stage_tree
from stoker.worker.adapters import Adapters
from stoker.worker.graphs import Graphs, pad, padded_sizes
from stoker.worker.images import ImageFeed

_MIN_PROMPT_STEP = 16
# Attention launches programs for as many rows as a step could hold. Large steps of few rows, such
# as a lone prompt, have graphs of their own without all those idle programs. In the largest, those
# cost too little to be worth a longer start.
_FEW_ROWS, _LARGE_STEPS = 16, range(512, 2049)
# Small steps with drafts have more kinds: they may split a context among SMs, and may have no
# plain decode.
_MAX_SMALL_ROUND, _LONG_CONTEXT, _CONTEXT_PARTS = 64, 1024, 16
# Up to so many rows, a step is too short for the host to build masks and launch a tail's kernels.
_QUICK_TAIL = 256


class StagedStep(NamedTuple):
    size: StepSize
    batch: Batch
    kept_indexes: Tensor  # The batch's tokens that are sampled from, then those scored.
    sample_slots: Tensor  # [max_samples]
    sample_positions: Tensor  # [max_samples]
    tail_ops: ReferenceOps
    is_adapted: bool  # Steps with adapters have graphs of their own.


def _short_parts(size: StepSize) -> int:
    """The smallest round has so few rows that even a short context is worth splitting."""
    return _CONTEXT_PARTS // 2 if size.num_tokens <= _MIN_PROMPT_STEP else 1


def empty_plan() -> Plan:
    none = np.zeros(0, np.int32)
    return Plan(none, none, none, none.astype(bool), none)


class Runner:
    def __init__(
        self,
        model: Decoder,
        ops: ReferenceOps,
        capacity: Capacity,
        *,
        adapters: Adapters | None = None,
        tables: SlotTables | None = None,
        logits: Tensor | None = None,
    ) -> None:
        """A drafter's runner shares `tables` and `logits` with the target's."""
        self.model, self.ops, self.capacity, self.adapters = model, ops, capacity, adapters
        self._graphs: Graphs | None = None
        slots, samples = capacity.max_batch_size, capacity.max_samples
        self._row_sizes, self.sample_sizes = padded_sizes(slots), padded_sizes(samples)
        sizes = padded_sizes(capacity.max_num_tokens)
        self._token_sizes = [n for n in sizes if n >= min(_MIN_PROMPT_STEP, sizes[-1])]

        ints = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        table_width = -(-capacity.max_seq_len // capacity.page_size)
        self.tables = tables or SlotTables(
            pages=ints(slots, table_width),
            history=ints(capacity.num_pages, capacity.page_size),
            last_sampled=ints(slots),
            settings=ints(slots, NUM_SETTINGS),
            window_pages=ints(slots, table_width) if capacity.windows else None,
        )
        self.staging = Staging.for_steps(capacity.max_num_tokens, samples, ops.device)
        self._images = None
        if model.embedding.vision is not None and tables is None:
            self._images = ImageFeed(model.embedding.vision, model.embedding.tokens, capacity)
        self._other_layouts = {block.attention.layout: block.attention for block in model.blocks}
        del self._other_layouts[model.blocks[0].attention.layout]
        attention = model.blocks[-1].attention
        vocab_size, hidden_size = model.embedding.tokens.shape
        zeros = partial(torch.zeros, device=ops.device)
        mixed_dtype = FP8 if attention.output_format else ops.dtype
        num_kept = capacity.max_num_tokens + 2 * samples  # Scored rows, sampled rows and padding.
        self._mixed = zeros(num_kept, model.blocks[-1].mixed_width, dtype=mixed_dtype)
        self._residual = zeros(num_kept, hidden_size, dtype=ops.dtype)
        self.logits = (
            torch.empty(samples, vocab_size, device=ops.device, dtype=torch.float32)
            if logits is None
            else logits
        )
        self.sampled = ints(samples)
        # A GPU writes these in the host's memory, so that a step without NaNs pays nothing.
        is_pinned = ops.device.type == "cuda"
        self.nan_marks = torch.zeros(samples, dtype=torch.int32, pin_memory=is_pinned)

    @property
    def can_stage_early(self) -> bool:
        """Whether a step's positions are all in `staging`, where they can be corrected."""
        return self.ops.is_capturable and self._images is None and not self.capacity.num_snapshots

    def stage(
        self, plan: Plan, size: StepSize | None = None, scored: Sequence[Ints] = ()
    ) -> StagedStep:
        if self._images is not None:
            self._images.feed(plan)
        is_adapted = self.adapters is not None and self.adapters.are_used(plan)
        return self._stage(plan, size or self._size_of(plan), scored, is_adapted)

    def forward(self, step: StagedStep) -> None:
        if self._graphs is None:
            self.trunk(self.model, step)
        else:
            self._graphs.replay((step.size, step.is_adapted))

    def sample(self, step: StagedStep, count: int) -> None:
        """Fills `sampled`, after `forward`."""
        if count and self._graphs is None:
            self.tail(self.model, step, count)
        elif count and self._graphs is not None:
            self._graphs.replay((pad(count, self.sample_sizes), step.is_adapted))

    def logits_of(self, first: int, count: int, ops: ReferenceOps) -> Tensor:
        """For some of the rows that the trunk kept. Padding may spoil the rows after them."""
        padded = count if self._graphs is None else pad(count, self.sample_sizes)
        if self._graphs and not first and ops is self.ops and ("logits", padded) in self._graphs:
            self._graphs.replay(("logits", padded))
        else:
            self.predict(self.model, first, padded, ops)
        return self.logits[:count]

    def draw(self, step: StagedStep, rows: slice) -> Tensor:
        slots, positions = step.sample_slots[rows], step.sample_positions[rows]
        out, marks = self.sampled[rows], self.nan_marks[rows]
        self.ops.sample(self.logits[rows], slots, positions, self.tables, out, marks)
        return out

    def draw_among(self, step: StagedStep, count: int, rows: slice) -> Tensor:
        """As `draw`, in a step of `count` samples, and from a graph if `rows` are all of them."""
        key = "draw", pad(count, self.sample_sizes)
        if not (self._graphs and rows == slice(0, count) and key in self._graphs):
            return self.draw(step, rows)
        self._graphs.replay(key)
        return self.sampled[rows]

    def kept(self, rows: slice) -> tuple[Activations, Tensor]:
        """The last attention's result and its residual, for rows that the trunk kept."""
        wanted = self.model.blocks[-1].attention.output_format
        if wanted is not None and wanted.scale is not None:
            return Quantized(self._mixed[rows], wanted.scale), self._residual[rows]
        return self._mixed[rows], self._residual[rows]

    def ops_for(self, slot: int, count: int) -> ReferenceOps:
        """For so many rows of one sequence, outside any graph."""
        slots, room = np.full(count, slot, np.int32), pad(count, self.sample_sizes)
        if self.adapters is None:
            return self.ops
        staging = Staging(64 * room, self.ops.device)
        ops = self._adapted_ops(slots, room, staging)
        staging.send()
        return ops

    def trunk(self, model: Decoder, step: StagedStep) -> None:
        self.ops.place_tokens(step.batch)
        mixed, residual = model.attend(step.batch)
        values = mixed.values if isinstance(mixed, Quantized) else mixed
        pairs = [(values, self._mixed), (residual, self._residual)]
        self.ops.gather_rows(pairs, step.kept_indexes)

    def predict(self, model: Decoder, first: int, count: int, ops: ReferenceOps) -> None:
        model.predict(*self.kept(slice(first, first + count)), ops, self.logits[:count])

    def tail(self, model: Decoder, step: StagedStep, num_rows: int) -> None:
        self.predict(model, 0, num_rows, step.tail_ops)
        self.draw(step, slice(0, num_rows))

    def warm_up(self, capture_graphs: bool) -> None:
        """On a GPU: compile every kernel, and record each size of step from one of padding."""
        graphs = Graphs()
        graphs.rehearse(partial(self.ops.compile, self._rehearse))
        if capture_graphs:
            self.each_size(self.model, graphs.capture)
            self._graphs = graphs

    def each_size(
        self, model: Decoder, visit: Callable[[Hashable, Callable[[], object]], object]
    ) -> None:
        """Largest first, so that later graphs fit in the memory that earlier ones took."""
        sizes = {self._mixed_size(n, rows) for n in self._token_sizes for rows in (1, n)}
        rounds = [size for size in sizes if size.num_tokens <= _MAX_SMALL_ROUND]
        for size in rounds if self.capacity.drafting else ():
            kinds = product((False, True), (_short_parts(size), _CONTEXT_PARTS))
            sizes |= {size._replace(has_decodes=a, prompt_parts=b) for a, b in kinds}
        sizes |= {StepSize(n, n, False) for n in self._row_sizes}
        for is_adapted in (True, False) if self.adapters else (False,):
            for size in sorted(sizes, reverse=True):
                step = self._stage(empty_plan(), size, (), is_adapted)
                visit((size, is_adapted), partial(self.trunk, model, step))
            for num_rows in reversed(self.sample_sizes):
                visit((num_rows, is_adapted), partial(self.tail, model, step, num_rows))
        for num_rows in reversed([n for n in self.sample_sizes if n <= _QUICK_TAIL]):
            visit(("logits", num_rows), partial(self.predict, model, 0, num_rows, self.ops))
            visit(("draw", num_rows), partial(self.draw, step, slice(0, num_rows)))

    def _rehearse(self) -> None:
        """Launch each kernel at each size, with one block of each kind and the last."""
        *others, last = self.model.blocks
        kinds = {block.kind: block for block in others}
        self.each_size(replace(self.model, blocks=[*kinds.values(), last]), lambda _, work: work())
        no_rows = self.sampled[:0]
        self.ops.mask_logits(self.logits, no_rows, no_rows, no_rows[:, None])

    def _stage(
        self, plan: Plan, size: StepSize, scored: Sequence[Ints], is_adapted: bool
    ) -> StagedStep:
        staging, max_samples = self.staging, self.capacity.max_samples
        slots, places, sampled = (
            np.repeat(plan.slots, plan.lengths),
            plan.positions(),
            plan.sampled(),
        )
        positions, ancestors = plan.tree_layout() if self.capacity.has_trees else (places, None)
        ops = tail_ops = self.ops
        # The tail's inputs come first, since its graphs do not know the trunk's size.
        sample_slots = staging.put(slots[sampled], max_samples)
        sample_positions = staging.put(positions[sampled], max_samples)
        if is_adapted:
            tail_ops = self._adapted_ops(slots[sampled], max_samples, staging)
            ops = self._adapted_ops(slots, size.num_tokens, staging)
        kept = staging.put(np.concatenate([sampled, *scored]), size.num_tokens + size.max_rows)
        batch = Batch(
            ops,
            staging.put(plan.token_ids, size.num_tokens, fill=0),
            staging.put(slots, size.num_tokens),
            staging.put(places, size.num_tokens, fill=0),
            self.tables,
            self.ops.plan_attention(plan, size, self.model.blocks[0].attention, staging),
        )
        for layout, layer in self._other_layouts.items():
            batch.other_work[layout] = self.ops.plan_attention(plan, size, layer, staging)
        if self.capacity.num_snapshots:
            batch.snapshots = staging.put(plan.snapshot_of_each_token(), size.num_tokens)
        if ancestors is not None and size.has_prompts:
            batch.tree = stage_tree(positions, ancestors, size.num_tokens, staging)
        staging.send()
        return StagedStep(size, batch, kept, sample_slots, sample_positions, tail_ops, is_adapted)

    def _adapted_ops(self, slots: Ints, room: int, staging: Staging) -> ReferenceOps:
        adapters = self.adapters
        assert adapters is not None
        work = self.ops.plan_adapters(adapters.rows_of(slots), room, adapters.config, staging)
        return cast(ReferenceOps, AdaptedOps(self.ops, adapters.banks, work))

    def _size_of(self, plan: Plan) -> StepSize:
        num_tokens, num_rows = len(plan.token_ids), len(plan.slots)
        if self._graphs is None:
            return StepSize(num_tokens, num_rows, num_tokens > num_rows)
        size = self._padded_size(num_tokens, num_rows, has_prompts=num_tokens > num_rows)
        is_small_round = size.has_prompts and size.num_tokens <= _MAX_SMALL_ROUND
        if not (plan.trees and self.capacity.drafting and is_small_round):
            return size
        parts = _CONTEXT_PARTS if plan.starts.max() >= _LONG_CONTEXT else _short_parts(size)
        return size._replace(has_decodes=bool(plan.lengths.min() == 1), prompt_parts=parts)

    def _padded_size(self, num_tokens: int, num_rows: int, has_prompts: bool) -> StepSize:
        if has_prompts:
            return self._mixed_size(pad(num_tokens, self._token_sizes), num_rows)
        num_rows = pad(num_rows, self._row_sizes)
        return StepSize(num_rows, num_rows, False)

    def _mixed_size(self, num_tokens: int, num_rows: int) -> StepSize:
        max_rows = _FEW_ROWS if num_rows <= _FEW_ROWS and num_tokens in _LARGE_STEPS else num_tokens
        return StepSize(num_tokens, min(max_rows, self.capacity.max_batch_size), True)
