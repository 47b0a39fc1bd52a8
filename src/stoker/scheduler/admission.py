"""The queue, and the decision of who leaves it for a slot.

Requests are admitted in order of arrival, or a server's in the order that `Turns` gives, while the
forecast of page use stays within the cache.
A much smaller request may overtake the head of the queue, but only while the head is held up by
something that must end: a long prompt being computed, or sequences older than itself. So nobody
starves. The work for a step does not depend on the queue's length.

A request whose next page another sequence is about to compute steps aside until it can share that
page. So the `n` sequences of one request, or a burst with one system prompt, compute it once.
One whose adapter is still being read, or whose pages are coming from the host, steps aside too.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from stoker.core.errors import StokerError
from stoker.core.request import Request
from stoker.core.status import Capacity
from stoker.scheduler.forecast import Forecast, OutputHistory
from stoker.scheduler.safety import is_safe
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.slots import Indexes, SlotTable
from stoker.scheduler.turns import Turns, may_overtake

# The forecast reserves at most this share of the cache for one sequence's growth.
MAX_RESERVED_SHARE = 1 / 32
MIN_HORIZON, MAX_HORIZON = 16, 16384  # In steps.
OVERTAKING_WINDOW = 128
MAX_ASIDE = 256


@dataclass(slots=True)
class Budget:
    """The prompt tokens that the step being planned can still take."""

    num_tokens: int
    tokens_per_step: int  # What later steps are expected to take.
    may_split: bool  # Whether a prompt may be left unfinished.


class Admission:
    def __init__(self, table: SlotTable, capacity: Capacity, never_pause: bool) -> None:
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.history = OutputHistory()
        self.failures: dict[int, str] = {}  # By request id: those whose adapter cannot be read.
        self._table = table
        self._capacity = capacity
        self._never_pause = never_pause
        self._arrivals = count()
        self._turns = Turns()
        reserved_tokens = int(capacity.num_pages * capacity.page_size * MAX_RESERVED_SHARE)
        self._horizon = min(max(reserved_tokens, MIN_HORIZON), MAX_HORIZON)
        self._pools = capacity.pools
        self._fewest_pages = min(pool.num_pages for pool in self._pools)
        self._forecasts: list[Forecast] = []  # For each pool, once this step has needed them.

    def new_sequence(self, request: Request) -> Sequence:
        prompt_length = len(request.prompt_ids)
        max_output = self._capacity.max_seq_len - prompt_length
        stated_output = 0
        if request.max_tokens is not None and request.max_tokens <= max_output:
            max_output = request.max_tokens
            if not (request.stop_ids or request.fork) and max_output <= self._horizon:
                stated_output = max_output
        length = prompt_length + len(request.output_ids)
        limit = prompt_length + max_output
        return Sequence(request, next(self._arrivals), length, limit, stated_output)

    def enqueue(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        if sequence.is_forked:  # Its family has queued and been counted already.
            sequence.num_cached_tokens = 0
            self.put_first(sequence)
        elif sequence.request.sender:
            self._turns.add(sequence)

    def retire(self, sequence: Sequence) -> bool:
        """Called for each sequence that ends. Whether it was waiting."""
        if sequence.output_length and not (sequence.stated_output or sequence.request.fork):
            self.history.record(sequence.output_length)
        if sequence.request.sender and not self._turns.discard(sequence):
            self._turns.charge(sequence, sequence.output_length - len(sequence.request.output_ids))
        return self.waiting.pop(sequence.request.id, None) is not None

    def admit(
        self, budget: Budget, unfinished: Sequence | None, behind_long_prompt: bool
    ) -> list[Sequence]:
        """Seat all that can start in this step, and take their tokens out of `budget`."""
        table, waiting = self._table, self.waiting
        self._forecasts = []
        admitted: list[Sequence] = []
        aside: list[tuple[Sequence, bool]] = []  # Each with whether it awaits its turn.
        promised = {self._next_key(unfinished)} if unfinished else set()
        while waiting and self._is_open(budget) and len(aside) < MAX_ASIDE:
            head = next(iter(waiting.values()))
            if self._turns.lanes and head in self._turns:  # One that was paused goes before all.
                self.put_first(head := self._turns.next())
            is_restoring = table.restore(head)
            cached = self._match(head)
            key = table.index.wanted_key(head, len(cached))
            if is_restoring or (key and key in promised) or not self._has_adapter(head):
                aside.append((waiting.pop(head.request.id), self._turns.discard(head)))
            elif self._try_seat(head, cached, budget):
                admitted.append(head)
                promised.add(self._next_key(head))
            else:
                admitted += self._overtake(head, budget, behind_long_prompt)
                break
        for sequence, awaits_turn in reversed(aside):
            self.put_first(sequence)
            if awaits_turn:
                self._turns.add(sequence, is_first=True)
        return admitted

    def put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)

    def _has_adapter(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        try:
            return adapter is None or self._table.adapters.is_at_hand(adapter)
        except StokerError as error:
            self.failures[sequence.request.id] = str(error)
            return False

    def _lacks_units(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return adapter is not None and not self._table.adapters.has_room(adapter)

    def _match(self, sequence: Sequence) -> list[int]:
        sequence.load_tokens()
        return self._table.match(sequence)

    def _next_key(self, running: Sequence) -> bytes | None:
        table = self._table
        index = int(table.num_computed[running.slot]) // table.page_size
        return table.index.promised_key(running, index)

    def _is_open(self, budget: Budget) -> bool:
        return budget.num_tokens > 0 and bool(self._table.free_slots)

    def _overtake(self, head: Sequence, budget: Budget, permitted: bool) -> list[Sequence]:
        admitted = []
        # Halving the bar at each refusal keeps the costly tries few.
        max_length, max_limit = head.length // 2, head.limit // 2
        for sequence in list(islice(self.waiting.values(), 1, OVERTAKING_WINDOW)):
            if sequence.length > max_length and sequence.limit > max_limit:
                continue
            if not may_overtake(sequence, head):
                continue
            permitted = permitted or self._is_held_up_by_elders(head, budget)
            if not permitted or not self._is_open(budget):
                break
            if self._has_adapter(sequence) and self._try_seat(
                sequence, self._match(sequence), budget
            ):
                admitted.append(sequence)
            else:
                max_length = min(max_length, sequence.length // 2)
                max_limit = min(max_limit, sequence.limit // 2)
        return admitted

    def _is_held_up_by_elders(self, head: Sequence, budget: Budget) -> bool:
        """Whether it would have to wait even if all who overtook it were gone."""
        table = self._table
        elders = np.flatnonzero(table.occupied & (table.arrival < head.arrival))
        if not elders.size:
            return False
        forecasts = self._look_ahead(elders, budget, [0, 0])
        num_borrowed = self._count_borrowed(table.match(head))
        return not (
            self._is_safe_with(head, elders) and self._add_to(forecasts, head, 0, num_borrowed)
        )

    def _try_seat(self, sequence: Sequence, cached: list[int], budget: Budget) -> bool:
        table = self._table
        start = table.count_cached(sequence, cached)
        num_pending = sequence.length - start
        if num_pending > budget.num_tokens and not budget.may_split:
            return False
        num_new_pages = table.pages_for(sequence.length) - table.pool.count_in_use(cached)
        if num_new_pages > table.pool.num_free or self._lacks_units(sequence):
            return False
        end = start + 1 if budget.may_split else sequence.length
        if table.windows and not table.windows.has_room(cached, start, end):
            return False

        num_borrowed = self._count_borrowed(cached)
        num_at_most = table.total_max_pages + table.max_pages_of(sequence)
        if self._forecasts or num_at_most > self._fewest_pages:
            running = np.flatnonzero(table.occupied)
            if not self._forecasts:
                used = [table.pool.num_used, table.windows.num_used if table.windows else 0]
                self._forecasts = self._look_ahead(running, budget, used)
            delay = -(-max(0, num_pending - budget.num_tokens) // budget.tokens_per_step)
            if not (
                self._is_safe_with(sequence, running)
                and self._add_to(self._forecasts, sequence, delay, num_borrowed)
            ):
                return False

        del self.waiting[sequence.request.id]
        if sequence.request.sender:
            self._turns.start(sequence)
        table.seat(sequence, cached, num_borrowed)
        budget.num_tokens -= table.cover(sequence.slot, budget.num_tokens)
        return True

    def _count_borrowed(self, cached: list[int]) -> int:
        # The safety check gives no credit for sharing, so its forecast must not either.
        return 0 if self._never_pause else self._table.pool.count_in_use(cached)

    def _is_safe_with(self, sequence: Sequence, slots: Indexes) -> bool:
        table = self._table
        if not self._never_pause:
            return True
        held = np.append(table.num_pages[slots], table.pages_for(sequence.length))
        maxima = np.append(table.max_pages[slots], table.max_pages_of(sequence))
        return is_safe(self._capacity.num_pages, held, maxima) and all(
            maxima.clip(max=pool.most_each).sum() <= pool.num_pages for pool in self._pools[1:]
        )

    def _look_ahead(self, slots: Indexes, budget: Budget, min_used: list[int]) -> list[Forecast]:
        table = self._table
        lengths = table.length[slots]
        remaining = np.minimum(table.limit[slots] - lengths, self._horizon)
        is_stated = table.has_stated_output[slots]
        if not is_stated.all():
            output_lengths = lengths - table.prompt_length[slots]
            guesses = self.history.guess_remaining(output_lengths, table.arrival[slots])
            remaining = np.where(is_stated, remaining, np.minimum(remaining, guesses))
        delays = (lengths - table.num_computed[slots] - 1) // budget.tokens_per_step
        return [
            Forecast(
                pool,
                table.page_size,
                num_used,
                lengths=lengths,
                delays=np.minimum(delays, self._horizon),
                remaining=remaining,
                num_held=table.num_pages[slots],
                num_borrowed=table.num_borrowed[slots],
            )
            for pool, num_used in zip(self._pools, min_used, strict=False)
        ]

    def _add_to(
        self, forecasts: list[Forecast], sequence: Sequence, delay: int, num_borrowed: int
    ) -> bool:
        remaining = min(sequence.limit - sequence.length, self._horizon)
        if not sequence.stated_output:
            guess = self.history.guess_remaining(
                np.array([sequence.output_length]), np.array([sequence.arrival])
            )
            remaining = min(remaining, int(guess[0]))
        delay, uses = min(delay, self._horizon), []
        for forecast in forecasts:
            used = forecast.use_with(
                length=sequence.length, delay=delay, remaining=remaining, num_borrowed=num_borrowed
            )
            if used is None:
                return False
            uses.append(used)
        for forecast, used in zip(forecasts, uses, strict=True):
            forecast.adopt(used)
        return True
