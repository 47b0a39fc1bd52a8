"""How far each sequence should draft: as far as its drafts pay at the present load, or not at all.

A step with drafts waits for the one before it, whose tokens its rows begin with, so it has drafts
only if they are expected to pay for that. It can still be planned ahead: counts leave out the
drafts in flight, and pages leave room for them. A pipeline's steps in flight share no decode row,
so there each drafts without waiting.
"""

from array import array
from collections import deque
from collections.abc import Iterable

import numpy as np

from stoker.core.plan import Plan, Verdict, Wish
from stoker.core.status import Capacity, Drafting
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.slots import Indexes, SlotTable

_MAX_SEQUENCES = 128
_FIRST_GUESS = 0.7  # The chance that a draft is accepted, if those before it were.
_MARGIN, _BOLDEST_GUESS = 0.05, 0.95
_MEMORY = 0.85  # What each round leaves of the rounds before it.
_RECOVERY = 0.004  # For each step without drafts, so that a sequence tries again in the end.
_FREE_MISSES, _MAX_HALVINGS = 2, 2  # Each further round in a row without a hit halves that.
# A drafter that keeps finding nothing is asked only at every so many steps, the same for all.
_PATIENCE, _NAP_STEPS = 3, 8
_HORIZON = 128  # Drafts must win back the drafter's catching up within so many tokens.


def _first_guess_for(drafting: Drafting) -> float:
    """Higher for a dear drafter, which would otherwise never be tried, however good it is."""
    row_time = 1 / drafting.rows_per_step_time
    enough = (drafting.cost + drafting.waiting_cost + row_time) / (1 + row_time) + _MARGIN
    return enough if _FIRST_GUESS < enough <= _BOLDEST_GUESS else _FIRST_GUESS


class NoSpeculation:
    """What the scheduler asks of speculation, and the answers of an engine without a drafter."""

    total_drafted = total_accepted = 0

    def admit(self, sequence: Sequence) -> None: ...

    def retire(self, sequence: Sequence) -> None: ...

    def must_wait(self, decodes: Indexes) -> bool:
        """Whether the next step cannot be planned until none is in flight."""
        return False

    def add_wishes(self, plan: Plan, decodes: Indexes, may_grow: bool) -> None:
        """Called for every plan. `decodes` are the slots of its first rows."""

    def take_verdicts(self, verdicts: dict[int, Verdict]) -> Iterable[tuple[int, int]]:
        """Called for every step. Counts accepted drafts, and returns their slots and tokens."""
        return ()


class Speculation(NoSpeculation):
    def __init__(
        self, table: SlotTable, capacity: Capacity, may_overlap: bool, num_stages: int
    ) -> None:
        assert capacity.drafting is not None
        self._table, self._drafting = table, capacity.drafting
        self._is_pipeline, self._has_states = num_stages > 1, bool(capacity.num_snapshots)
        # Windows and states move with a sequence's true length.
        self._may_overlap = may_overlap and not (capacity.windows or self._has_states)
        self._in_flight: deque[bool] = deque()  # For each step, whether it has wishes.
        self._sizes: dict[int, int] = {}  # By slot: the latest plan's wishes.
        self._max_num_tokens = capacity.max_num_tokens
        self._usual_chance = self._first_guess = _first_guess_for(self._drafting)
        self._chances = np.zeros(capacity.max_batch_size)
        self._weights = np.zeros_like(self._chances)  # How many trials each chance rests on.
        self._num_blanks = np.zeros(capacity.max_batch_size, np.int32)
        self._num_misses = np.zeros_like(self._num_blanks)
        self._num_taken = np.zeros_like(self._num_blanks)  # Where its latest draft ended.
        self._may_draft = np.zeros(capacity.max_batch_size, np.bool_)
        self._num_steps = 0
        self._ended_outputs: deque[tuple[bytes, array[int]]] = deque(maxlen=_MAX_SEQUENCES)

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        self._chances[slot] = 0.9 if sequence.request.draft_ids else self._usual_chance
        self._weights[slot], self._num_blanks[slot], self._num_misses[slot] = 2, 0, 0
        self._may_draft[slot], self._num_taken[slot] = sequence.may_draft, 0

    def retire(self, sequence: Sequence) -> None:
        if sequence.output_length and sequence.request.fork is None:
            output = sequence.tokens[-sequence.output_length :]
            self._ended_outputs.append((sequence.request.cache_scope, output))

    def must_wait(self, decodes: Indexes) -> bool:
        if self._is_pipeline or not self._in_flight:
            return False
        if not self._may_overlap:
            return bool(self._sizes or self._choose_depths(decodes, len(decodes)).any())
        table = self._table
        return any(
            table.length[slot] + size >= table.limit[slot]
            or table.num_computed[slot] + size >= table.num_pages[slot] * table.page_size
            for slot, size in self._sizes.items()
            if slot in table.sequences
        )

    def add_wishes(self, plan: Plan, decodes: Indexes, may_grow: bool) -> None:
        is_alone = not self._in_flight
        if self._is_pipeline:  # All drafts keep their recurrent states in one place.
            is_alone = not (self._has_states and any(self._in_flight))
        table, drafting, num_tokens = self._table, self._drafting, len(plan.token_ids)
        budget = min(drafting.max_step_tokens, self._max_num_tokens - num_tokens)
        depths = self._choose_depths(decodes, num_tokens) * (is_alone or self._may_overlap)
        unheard = {} if is_alone else self._sizes
        for row in np.flatnonzero(depths).tolist():
            slot, depth = int(decodes[row]), int(depths[row])
            sequence = table.sequences[slot]
            size = self._tree_size(depth, len(decodes)) if sequence.may_branch else depth
            taken, left = unheard.get(slot, 0), int(table.limit[slot] - table.length[slot])
            size = min(size, budget)
            room = table.make_room(slot, min(taken + size + self._may_overlap, left), may_grow)
            if (size := min(size, room - taken)) > 0:
                plan.wishes[row] = Wish(slot, sequence.tokens, min(depth, size), size)
                self._num_taken[slot] = table.length[slot] + size
                budget -= size
        self._sizes = {wish.slot: wish.size for wish in plan.wishes.values()}
        self._in_flight.append(bool(plan.wishes))
        plan.ended_outputs = list(self._ended_outputs)
        self._ended_outputs.clear()
        self._num_steps += 1
        if len(plan.wishes) < len(decodes):
            resting = decodes[(depths == 0) & (self._chances[decodes] < self._first_guess)]
            halvings = (self._num_misses[resting] - _FREE_MISSES).clip(0, _MAX_HALVINGS)
            self._chances[resting] += _RECOVERY * 0.5**halvings

    def take_verdicts(self, verdicts: dict[int, Verdict]) -> Iterable[tuple[int, int]]:
        self._in_flight.popleft()
        for slot, verdict in verdicts.items():
            if sequence := self._table.sequences.get(slot):
                num_hits = len(verdict.token_ids)
                self._table.accept(slot, verdict)
                self._learn(slot, verdict)
                sequence.num_drafted_tokens += verdict.num_drafted
                sequence.num_accepted_tokens += num_hits
                self.total_drafted += verdict.num_drafted
                self.total_accepted += num_hits
        return ((slot, token) for slot, each in verdicts.items() for token in each.token_ids)

    def _choose_depths(self, slots: Indexes, num_tokens: int) -> Indexes:
        """For decoding `slots`, in a step of so many tokens without drafts."""
        drafting = self._drafting
        if not 0 < len(slots) <= _MAX_SEQUENCES:
            return np.zeros_like(slots)
        # Each sequence chooses as if all were like it.
        depths, row_time = np.arange(drafting.max_depth + 1), 1 / drafting.rows_per_step_time
        times = 1 + num_tokens * row_time + depths * (drafting.cost + len(slots) * row_time)
        yields = (self._chances[slots, None] ** depths).cumsum(1)
        overheads = drafting.waiting_cost + drafting.context_cost * self._table.length[slots, None]
        if drafting.catch_up_cost:
            overheads = overheads + yields * self._catch_up_per_token(slots)[:, None]
        best = (yields / (times + overheads * (depths > 0))).argmax(1)
        if drafting.waiting_cost and self._num_steps % _NAP_STEPS:
            best *= self._num_blanks[slots] < _PATIENCE
        return best * self._may_draft[slots]

    def _catch_up_per_token(self, slots: Indexes) -> np.ndarray:
        lengths = self._table.length[slots]
        num_behind = (lengths - self._num_taken[slots]).clip(0)
        num_ahead = (self._table.limit[slots] - lengths).clip(1, _HORIZON)
        return self._drafting.catch_up_cost * num_behind / num_ahead

    def _tree_size(self, depth: int, num_sequences: int) -> int:
        """A tree grows only into rows that cost little."""
        drafting = self._drafting
        full = -(-drafting.max_size * depth // drafting.max_depth)
        return max(min(full, drafting.rows_per_step_time // num_sequences - 1), depth)

    def _learn(self, slot: int, verdict: Verdict) -> None:
        self._num_blanks[slot] = 0 if verdict.num_drafted else self._num_blanks[slot] + 1
        num_hits = len(verdict.token_ids)
        if num_trials := num_hits + verdict.has_miss:
            self._num_misses[slot] = 0 if num_hits else self._num_misses[slot] + 1
            weight = self._weights[slot] * _MEMORY
            chance = (self._chances[slot] * weight + num_hits) / (weight + num_trials)
            self._chances[slot], self._weights[slot] = chance, weight + num_trials
            self._usual_chance += (chance - self._usual_chance) / 32
