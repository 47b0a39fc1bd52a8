"""Plans each step, and commits its output.

A step holds one row for every decoding sequence, then as many prompt tokens as its budget allows.
Planning needs only counts, so it can run a step ahead of the newest token. Hence:

- a stop is noticed one step late, and the extra token is dropped;
- a sequence that will end by length is not planned again;
- a slot and its pages are released only after every step that names them has been committed.

At most one prompt is unfinished between steps. The oldest sequence is never paused, and nothing is
admitted while it waits for a page, so every request ends.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Set
from copy import copy
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from stoker.core.config import CapacitySchedulerPolicy
from stoker.core.plan import LAST_SAMPLED, NAN_ERROR, Plan, StepOutput
from stoker.core.request import Deltas, Finish, FinishReason, Request
from stoker.core.status import Capacity, EngineStats
from stoker.scheduler.adapters import AdapterUnits, Fetch
from stoker.scheduler.admission import Admission, Budget
from stoker.scheduler.journal import PageEvents
from stoker.scheduler.loans import Loans
from stoker.scheduler.pacing import Pacer
from stoker.scheduler.safety import safe_growers
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.slots import Indexes, SlotTable
from stoker.scheduler.speculation import NoSpeculation, Speculation

Chunk = tuple[Sequence, int]  # So many of a sequence's known tokens, from its first uncomputed one.


@dataclass(slots=True)
class _StepInFlight:
    slots: Indexes
    sampling_slots: list[int]
    slots_to_release: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        *,
        policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION,
        reuse_pages: bool = True,
        chunk_prompts: bool = True,
        steps_are_padded: bool = False,
        num_stages: int = 1,
        plans_over_drafts: bool = False,
        fetch_adapter: Fetch = lambda _: None,
        is_loading_pages: Callable[[], bool] = lambda: False,
    ) -> None:
        self._num_stages = num_stages
        self._capacity = capacity
        self._never_pause = policy == CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
        self._chunk_prompts = chunk_prompts
        adapters = AdapterUnits(capacity.num_adapter_units, fetch_adapter)
        self._table = SlotTable(capacity, reuse_pages, adapters, is_loading_pages)
        self._speculation = NoSpeculation()
        if capacity.drafting:
            self._speculation = Speculation(self._table, capacity, plans_over_drafts, num_stages)
        self.loans, self.forget_forks = Loans(self._table), self._table.forget_forks
        self._admission = Admission(self._table, capacity, self._never_pause)
        self._pacer = Pacer(capacity, steps_are_padded)
        self._sequences: dict[int, Sequence] = {}  # Every unfinished one, by request id.
        self._unfinished_prompt: Sequence | None = None
        self._in_flight: deque[_StepInFlight] = deque()
        self._deltas = Deltas()
        self._totals = EngineStats()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._in_flight or self._deltas.finishes)

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def request_ids(self) -> list[int]:
        return list(self._sequences)

    def stats(self) -> EngineStats:
        stats = copy(self._totals)
        stats.num_waiting = len(self._admission.waiting)
        stats.num_running = len(self._table.sequences)
        stats.total_drafted_tokens = self._speculation.total_drafted
        stats.total_accepted_tokens = self._speculation.total_accepted
        stats.total_restored_tokens = self._table.total_restored_tokens
        stats.num_used_pages = self._table.num_used
        return stats

    def page_events(self, cursor: int | None) -> PageEvents:
        return self._table.index.events_since(cursor)

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.id in self._sequences:
                raise ValueError(f"Request id {request.id} is already in use.")
            sequence = self._admission.new_sequence(request)
            if sequence.length >= sequence.limit:
                self._deltas.finishes.append(Finish(request.id, "length"))
                continue
            self._sequences[request.id] = sequence
            self._admission.enqueue(sequence)
            self._pacer.add(sequence)

    def cancel(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if sequence := self._sequences.get(request_id):
                self._finish(sequence, "cancelled")

    def plan(self, resting_ids: Set[int] = frozenset()) -> Plan | None:
        """The next step, without these requests' rows, or None if nothing can run now."""
        table = self._table
        decodes = table.decoding.nonzero()[0]
        if resting_ids:
            resting = [each.slot for each in map(self._sequences.get, list(resting_ids)) if each]
            decodes = np.setdiff1d(decodes, resting, assume_unique=True)
        if self._speculation.must_wait(decodes):
            return None
        share = None
        if self._num_stages > 1:
            share, decodes = -(-len(decodes) // self._num_stages), self._not_in_flight(decodes)
        needs_page = table.num_computed[decodes] == table.num_pages[decodes] * table.page_size
        may_admit = True
        if np.count_nonzero(needs_page):
            stalled = self._grow(decodes[needs_page])
            decodes = decodes[table.decoding[decodes]]  # Some may have been paused.
            if stalled.size:
                decodes = np.setdiff1d(decodes, stalled, assume_unique=True)
                oldest = table.arrival[table.occupied].min()
                may_admit = self._never_pause and table.arrival[stalled].min() > oldest
        decodes = decodes[:share]  # For each stage, of those that can run.
        chunks = []
        if self._unfinished_prompt or self._admission.waiting:
            chunks = self._choose_chunks(len(decodes), may_admit)
            self._fail(self._admission.failures)
        return self._build_plan(decodes, chunks) if chunks or decodes.size else None

    def commit(self, output: StepOutput) -> None:
        """Take in the output of the oldest step in flight."""
        step = self._in_flight.popleft()
        running = self._table.sequences
        self._fail(output.errors)
        if output.scores:
            heard = {running[slot].request.id for slot in step.slots.tolist() if slot in running}
            self._deltas.scores += [each for each in output.scores if each.request_id in heard]
        request_ids, token_ids = self._deltas.request_ids, self._deltas.token_ids
        pairs = zip(step.sampling_slots, output.token_ids.tolist(), strict=True)
        accepted = self._speculation.take_verdicts(output.verdicts)
        for slot, token in chain(pairs, accepted):
            if (sequence := running.get(slot)) is None:
                continue  # It stopped, or was cancelled or paused, after this step was planned.
            request = sequence.request
            request_ids.append(request.id)
            token_ids.append(token)
            sequence.tokens.append(token)
            sequence.length += 1
            if token in request.stop_ids:
                self._finish(sequence, "stop")
            elif sequence.length == sequence.limit:
                self._finish(sequence, "length")
        for slot in step.slots_to_release:
            self._table.release(slot)

    def take_deltas(self) -> Deltas:
        """All tokens and finishes since the last call."""
        deltas, self._deltas = self._deltas, Deltas()
        self._totals.total_output_tokens += len(deltas.token_ids)
        return deltas

    def _not_in_flight(self, decodes: Indexes) -> Indexes:
        """A pipeline's first stage can take only tokens that have been committed."""
        is_ready = np.ones(self._capacity.max_batch_size, np.bool_)
        for step in self._in_flight:
            is_ready[step.sampling_slots] = False
        return decodes[is_ready[decodes]]

    def _grow(self, slots: Indexes) -> Indexes:
        """Give each slot its next page. Returns those that were refused, and sit this step out."""
        table, num_pages = self._table, self._capacity.num_pages
        granted = slots
        if self._never_pause:
            if table.total_max_pages > num_pages:
                running = np.flatnonzero(table.occupied)
                wants_page = np.isin(running, slots, kind="table")
                held, maxima = table.num_pages[running], table.max_pages[running]
                granted = running[safe_growers(num_pages, held, maxima, wants_page)]
        elif len(slots) > table.num_free:
            self._pause_youngest(slots)
            granted = slots[table.occupied[slots]]
            granted = granted[table.arrival[granted].argsort()]
        granted = granted[: table.num_free]
        table.grow(granted)
        return slots[:0] if len(granted) == len(slots) else np.setdiff1d(slots, granted)

    def _pause_youngest(self, growing: Indexes) -> None:
        """Pause enough sequences for the rest of `growing` to have their pages by the next step."""
        table = self._table
        running = np.flatnonzero(table.occupied)
        is_ending = table.length[running] == table.limit[running]
        leaving = running[is_ending].tolist()
        leaving += [slot for step in self._in_flight for slot in step.slots_to_release]
        shortfall = len(growing) - table.num_free
        shortfall -= sum(table.pool.count_unshared(table.pages[slot]) for slot in leaving)

        staying = running[~is_ending]
        for slot in staying[table.arrival[staying].argsort()][:0:-1].tolist():
            if shortfall <= 0:
                break
            shortfall -= table.pool.count_unshared(table.pages[slot]) + (slot in growing)
            sequence = table.sequences[slot]
            self._unseat(sequence)
            self._admission.put_first(sequence)
            self._totals.total_pauses += 1
            sequence.num_pauses += 1

    def _choose_chunks(self, num_decodes: int, may_admit: bool) -> list[Chunk]:
        num_tokens = tokens_per_step = self._capacity.max_num_tokens - num_decodes
        rate = self._pacer.rate() if self._chunk_prompts else None
        if rate is not None and rate < num_tokens:
            num_tokens = min(num_tokens, self._pacer.earn(rate, num_decodes))
            tokens_per_step = int(rate)

        # A prompt that cannot end in this step offers half of it to whole short prompts.
        unfinished = self._unfinished_prompt
        num_pending = self._table.num_pending(unfinished.slot) if unfinished else 0
        is_long = num_pending > num_tokens
        num_offered = num_tokens // 2 if is_long else num_tokens - num_pending
        if unfinished:  # Before others can take its room.
            self._table.cover(unfinished.slot, num_tokens - num_offered)
        budget = Budget(num_offered, tokens_per_step, self._chunk_prompts and not is_long)
        admitted = self._admission.admit(budget, unfinished, is_long) if may_admit else []
        for sequence in admitted:
            self._count_admission(sequence)

        chunks = []
        num_left = num_tokens
        if unfinished:
            admitted.insert(len(admitted) if is_long else 0, unfinished)
        for sequence in admitted:
            if size := self._table.cover(sequence.slot, num_left):
                chunks.append((sequence, size))
                num_left -= size
        self._pacer.spend(num_tokens - num_left)
        return chunks

    def _count_admission(self, sequence: Sequence) -> None:
        self._speculation.admit(sequence)
        if sequence.num_cached_tokens is None:
            prompt_length = len(sequence.request.prompt_ids)
            num_cached = min(int(self._table.num_computed[sequence.slot]), prompt_length)
            sequence.num_cached_tokens = num_cached
            self._totals.total_prompt_tokens += prompt_length
            self._totals.total_cached_tokens += num_cached

    def _build_plan(self, decodes: Indexes, chunks: list[Chunk]) -> Plan:
        table, num_decodes = self._table, len(decodes)
        slots = decodes
        token_ids = array("i", [LAST_SAMPLED]) * num_decodes
        lengths = array("i", [1]) * num_decodes
        if chunks:
            slots = np.append(decodes, [sequence.slot for sequence, _ in chunks])
        starts = table.num_computed[slots]
        for (sequence, size), start in zip(chunks, starts[num_decodes:].tolist(), strict=True):
            token_ids += sequence.tokens[start : start + size]
            lengths.append(size)
            table.index.add(sequence, table.pages[sequence.slot], start, start + size)
            self._unfinished_prompt = sequence if start + size < sequence.length else None

        row_lengths = np.frombuffer(lengths, np.int32)
        samples = table.advance(slots, starts + row_lengths)
        all_ids = np.frombuffer(token_ids, np.int32)
        plan = Plan(slots.astype(np.int32), starts, row_lengths, samples, all_ids)
        may_grow = not self._never_pause or table.total_max_pages <= self._capacity.num_pages
        self._speculation.add_wishes(plan, decodes, may_grow)
        table.add_changes(plan)
        self._in_flight.append(_StepInFlight(slots, slots[samples].tolist()))
        self._totals.total_steps += 1
        return plan

    def _fail(self, errors: dict[int, str]) -> None:
        while errors:
            request_id, error = errors.popitem()
            if failed := self._sequences.get(request_id):
                is_tainted = error == NAN_ERROR and failed.slot >= 0
                pages = self._table.pages[failed.slot] if is_tainted else []
                self._finish(failed, "error", error)
                self._table.forget_pages(pages)

    def _finish(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        request_id = sequence.request.id
        del self._sequences[request_id]
        self._pacer.remove(sequence)
        if not self._admission.retire(sequence):
            self._unseat(sequence)
        counts = sequence.num_drafted_tokens, sequence.num_accepted_tokens, sequence.num_pauses
        finish = Finish(request_id, reason, sequence.num_cached_tokens or 0, error, *counts)
        self._deltas.finishes.append(finish)
        self._speculation.retire(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        slot = sequence.slot
        self._table.vacate(slot)
        if sequence is self._unfinished_prompt:
            self._unfinished_prompt = None
        if self._in_flight and sequence.length < sequence.limit:
            self._in_flight[-1].slots_to_release.append(slot)
        else:
            self._table.release(slot)
