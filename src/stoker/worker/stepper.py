"""One step on the device: update the tables, draft, run the model, score, sample and verify."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from stoker.core.plan import NAN_ERROR, Ints, Plan, StepOutput
from stoker.core.request import Request
from stoker.ops.operands import Attention
from stoker.ops.sampling import pack_settings
from stoker.ops.staging import Download, upload
from stoker.worker.drafters.base import Drafter
from stoker.worker.prompt_scores import PromptScorer, score_run
from stoker.worker.rounds import Moves, Rounds
from stoker.worker.runner import Runner
from stoker.worker.scoring import BLOCK_ROWS
from stoker.worker.states import States
from stoker.worker.steering import Reports, Steering
from stoker.worker.verification import Samples


@dataclass(slots=True)
class LaunchedStep:
    samples: Samples
    reports: Reports


class Stepper:
    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self._runner = runner
        self._rounds = Rounds(runner, drafter, self._move_on_all_ranks) if drafter else None
        self.announce_moves: Callable[[Moves], None] = lambda moves: None  # To other ranks.
        self._request_ids: dict[int, int] = {}  # By slot.
        self._steering = Steering(runner.ops, runner.logits.shape[1])
        self._scorer = PromptScorer(min(runner.capacity.max_samples, BLOCK_ROWS))
        layers = [block.attention for block in runner.model.blocks]
        layers += drafter.attention_layers if drafter else []
        paged = [layer for layer in layers if layer.num_parts and layer.donor is None]
        self._layers = [layer for layer in paged if not layer.gives_back_pages]
        self._windowed = [layer for layer in paged if layer.gives_back_pages]
        self._states = States(layers, runner.capacity)

    def launch(self, plan: Plan) -> LaunchedStep:
        runner, rounds = self._runner, self._rounds
        self._update_tables(plan)
        plan, drafts, step = rounds.add_drafts(plan) if rounds else (plan, {}, None)
        runs = [] if step else self._scorer.runs(plan)
        step = step or runner.stage(plan, scored=[run.indexes for run in runs])
        if rounds:
            rounds.forward(plan, step)
        else:
            runner.forward(step)
        self._prepare_to_sample(plan.admitted)
        samples, reports = Samples(plan, drafts), Reports()
        num_samples = len(samples.slots)

        # Last first, and the sampled rows after all: padding overwrites the rows that follow it.
        end = num_samples + sum(len(run.indexes) for run in runs)
        for run in reversed(runs):
            count = len(run.indexes)
            end -= count
            logits = runner.logits_of(end, count, runner.ops_for(run.slot, count))
            reports.readers.insert(0, score_run(run, logits))
        if self._steering.has_say(samples):
            logits = runner.logits_of(0, num_samples, step.tail_ops)
            self._steering.sample(
                logits, samples, partial(runner.draw_among, step, num_samples), reports
            )
        else:
            runner.sample(step, num_samples)
        samples.tokens = Download(runner.sampled[:num_samples])
        if rounds:
            rounds.follow(plan, step, samples)
        return LaunchedStep(samples, reports)

    def draft_ahead(self, plans: list[Plan]) -> Plan:
        """The last with its drafts, though none has been launched. They share no decode row."""
        assert self._rounds is not None
        updates = np.concatenate([plan.page_updates for plan in plans])
        updates = updates[np.isin(updates[:, 0], [x.slot for x in plans[-1].wishes.values()])]
        # A drafter writes to its new pages now, so no copy may still need what they held.
        copied = {source for plan in plans for source, _ in plan.page_copies}
        copied |= {copy.page for plan in plans for copy in plan.host_copies}
        self._put_pages(self._runner.tables.pages, updates)
        return self._rounds.draft_ahead(plans[-1], copied.isdisjoint(updates[:, 2].tolist()))

    def collect(self, step: LaunchedStep) -> StepOutput:
        samples, reports = step.samples, step.reports
        scores = [scores for read in reports.readers for scores in read()]
        token_ids = samples.tokens.wait()[samples.roots]
        self._report_nans(samples, reports)
        output = StepOutput(token_ids, scores, reports.errors(samples))
        if self._rounds:
            self._rounds.settle(samples)
            output.verdicts = samples.verdicts()
        return output

    def _report_nans(self, samples: Samples, reports: Reports) -> None:
        """A mark for another slot is the next step's."""
        marks = self._runner.nan_marks.numpy()[: len(samples.slots)]
        if marks.any():
            for index in np.flatnonzero(marks == samples.slots + 1).tolist():
                failure = self._request_ids[int(samples.slots[index])], NAN_ERROR
                reports.failures.setdefault(index, failure)
                marks[index] = 0

    def _move_on_all_ranks(self, moves: Moves) -> None:
        self.announce_moves(moves)
        self.move_tokens(moves)

    def move_tokens(self, moves: Moves) -> None:
        ops, tables = self._runner.ops, self._runner.tables
        page_size = tables.history.shape[1]
        slots, *places = upload(np.array(moves, np.int64).T.copy(), ops.device)
        source, target = ((tables.pages[slots, at // page_size], at % page_size) for at in places)
        tables.history[target] = tables.history[source]
        for layer in self._layers:
            ops.move_tokens(layer, source, target)
        for layer in self._windowed:
            pages = tables.pages_of(layer)
            ops.move_tokens(
                layer, *((pages[slots, at // page_size], at % page_size) for at in places)
            )

    def _update_tables(self, plan: Plan) -> None:
        runner, tables = self._runner, self._runner.tables
        self._put_pages(tables.pages, plan.page_updates)
        for slot, request in plan.admitted:
            self._scorer.admit(slot, request)
        if plan.admitted and runner.adapters:
            runner.adapters.take_changes(plan)
        if self._rounds:
            self._rounds.drafter.take_changes(plan)
        if plan.page_copies:
            sources, targets = self._copy_pages(plan.page_copies, self._layers)
            tables.history[targets] = tables.history[sources]
        if plan.window_updates is not None and tables.window_pages is not None:
            self._put_pages(tables.window_pages, plan.window_updates)
        if plan.window_copies:
            self._copy_pages(plan.window_copies, self._windowed)
        if plan.state_copies:
            self._states.copy(plan.state_copies)

    def _prepare_to_sample(self, admitted: list[tuple[int, Request]]) -> None:
        """Only sampling needs this, so an idle device does not wait for it."""
        if not admitted:
            return
        table = self._runner.tables.settings
        slots = upload(np.array([slot for slot, _ in admitted], np.int64), table.device)
        table[slots] = upload(pack_settings([request for _, request in admitted]), table.device)
        for slot, request in admitted:
            self._request_ids[slot] = request.id
            self._steering.admit(slot, request)

    def _put_pages(self, table: torch.Tensor, updates: Ints) -> None:
        if len(updates):
            flat = updates[:, 1:].T.copy()  # Indexing by slot and place would take three kernels.
            flat[0] += updates[:, 0] * table.shape[1]
            table.view(-1).scatter_(0, *upload(flat, table.device))

    def _copy_pages(self, pairs: list[tuple[int, int]], layers: list[Attention]) -> torch.Tensor:
        """Returns the sources and the targets, on the device."""
        both = upload(np.array(pairs, np.int64).T.copy(), self._runner.ops.device)
        for layer in layers:
            cache = layer.cache.view(torch.uint8)
            cache.index_copy_(1, both[1], cache.index_select(1, both[0]))
        return both
