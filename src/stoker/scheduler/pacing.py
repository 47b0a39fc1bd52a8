"""How many prompt tokens a step takes while more work is queued than the cache can hold.

Admitted as fast as they fit, requests of like length run in waves: all are short together, when the
cache is half empty, and long together. Admitted at the rate that the cache sustains, they are of
all ages, so more run at once, and every step has prompt tokens to fill its padding with.

Pacing applies only while the cache is scarcer than slots and all outputs have like, stated lengths.
Any other request turns it off, and so never waits for the pace of longer ones.
"""

from collections import Counter
from dataclasses import dataclass

from stoker.core.status import Capacity, PoolSize
from stoker.scheduler.sequence import Sequence

# Just under full, so that admission seldom refuses a prompt and leaves a step ragged.
TARGET_CACHE_USE = 0.99
MIN_PROMPT_ONLY_STEP = 128  # In tokens. With nothing to decode, a smaller step would waste time.


def padding_multiple(num_tokens: int) -> int:
    """A GPU step of about this size is padded to a multiple of the result."""
    return 256 if num_tokens > 4096 else 128


@dataclass(slots=True)
class _Demand:
    """On one pool, as sums over every unfinished request."""

    pool: PoolSize
    first_tokens: int = 0
    final_tokens: int = 0
    token_steps: int = 0


class Pacer:
    def __init__(self, capacity: Capacity, steps_are_padded: bool) -> None:
        self._capacity = capacity
        self._steps_are_padded = steps_are_padded
        self._credit = 0.0  # Prompt tokens earned and not yet spent.
        self._num_requests = self._prompt_tokens = 0  # Of those that are unfinished.
        self._demands = [_Demand(pool) for pool in capacity.pools]
        self._output_bit_lengths: Counter[int] = Counter()

    def add(self, sequence: Sequence) -> None:
        self._count(sequence, 1)

    def remove(self, sequence: Sequence) -> None:
        self._count(sequence, -1)

    def rate(self) -> float | None:
        """The prompt tokens a step that keep the cache just full, or None for no pacing."""
        rates = [rate for rate in map(self._rate_for, self._demands) if rate is not None]
        return min(rates, default=None)

    def earn(self, rate: float, num_decodes: int) -> int:
        """The prompt tokens that this step may take beside its decode rows."""
        multiple = padding_multiple(num_decodes + int(rate)) if self._steps_are_padded else 1
        self._credit = min(self._credit, multiple) + rate
        num_tokens = num_decodes + int(self._credit)
        num_prompt_tokens = num_tokens - num_tokens % multiple - num_decodes
        return max(num_prompt_tokens, 0 if num_decodes else MIN_PROMPT_ONLY_STEP)

    def spend(self, num_tokens: int) -> None:
        self._credit = max(0.0, self._credit - num_tokens)

    def _rate_for(self, demand: _Demand) -> float | None:
        num_slots = self._capacity.max_batch_size
        cache_tokens = demand.pool.num_pages * self._capacity.page_size
        if demand.final_tokens * num_slots <= cache_tokens * max(self._num_requests, num_slots):
            return None
        bit_lengths = +self._output_bit_lengths
        if 0 in bit_lengths or max(bit_lengths) - min(bit_lengths) > 1:
            return None
        # One prompt is always part-way in, and holds its pages already.
        usable_tokens = cache_tokens - demand.first_tokens / self._num_requests
        return max(1.0, TARGET_CACHE_USE * usable_tokens * self._prompt_tokens / demand.token_steps)

    def _count(self, sequence: Sequence, sign: int) -> None:
        prompt, output = len(sequence.request.prompt_ids), sequence.stated_output
        page_size = self._capacity.page_size
        self._num_requests += sign
        self._prompt_tokens += sign * prompt
        self._output_bit_lengths[output.bit_length()] += sign
        for demand in self._demands:
            most = (demand.pool.most_each or demand.pool.num_pages + 1) * page_size
            mean_tokens_held = min(prompt + (output + page_size) // 2, most)
            demand.first_tokens += sign * min(prompt, most)
            demand.final_tokens += sign * min(prompt + output, most)
            demand.token_steps += sign * mean_tokens_held * (output + 1)
