"""Looking ahead: how long outputs will be, and how many pages each coming step will need.

A forecast is exact to the page when the lengths that it is given are. It is built afresh for a step
that needs one, so a wrong guess is forgotten as soon as it shows.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from stoker.core.status import PoolSize

Counts = NDArray[np.integer]

FIRST_GUESS = 256  # Output tokens, until some request has finished.
HISTORY_SIZE = 256
GOLDEN_RATIO = 0.6180339887498949


class OutputHistory:
    """Guesses output lengths from those of recent requests."""

    def __init__(self) -> None:
        self._lengths = deque([FIRST_GUESS], HISTORY_SIZE)
        self._sorted: Counts | None = None

    def record(self, output_length: int) -> None:
        self._lengths.append(output_length)
        self._sorted = None

    def guess_remaining(self, output_lengths: Counts, arrivals: Counts) -> Counts:
        """How many more tokens outputs of these lengths will get: at least one.

        Each draws its own quantile of the past outputs that went further. Giving all the mean would
        have them end together, at a peak that never comes.
        """
        if self._sorted is None:
            self._sorted = np.sort(self._lengths)
        past = self._sorted
        num_shorter = past.searchsorted(output_lengths, side="right")
        quantiles = (arrivals * GOLDEN_RATIO) % 1
        draws = num_shorter + (quantiles * (len(past) - num_shorter)).astype(np.intp)
        remaining = past.take(draws, mode="clip") - output_lengths
        return np.where(remaining > 0, remaining, output_lengths)


class Forecast:
    """A pool's pages in use at each step from the one being planned (step 0) on.

    A sequence spends `delay` steps on its prompt, then samples a token a step, `remaining` times.
    Its pages come back one step after its last, which is still in flight while the next is planned.
    """

    def __init__(
        self,
        pool: PoolSize,
        page_size: int,
        min_used: int,
        *,
        lengths: Counts,
        delays: Counts,
        remaining: Counts,
        num_held: Counts,
        num_borrowed: Counts,
    ) -> None:
        self._pool, self._page_size = pool, page_size
        final_pages = np.maximum(-(-(lengths + remaining - 1) // page_size), num_held)
        if pool.most_each:
            most = num_borrowed + pool.most_each
            num_held, final_pages = np.minimum(num_held, most), np.minimum(final_pages, most)
        num_used = max(min_used, int(num_held.sum() - num_borrowed.sum()))
        ends = delays + remaining + 1
        num_steps = (int(ends.max(initial=0)) // page_size + 2) * page_size

        # A sequence takes a page every `page_size` steps. Mark where each such series starts and
        # stops, and a running sum with that stride gives the pages taken at every step.
        first = (delays + num_held * page_size - (lengths - 1)) * (final_pages > num_held)
        stop = first + (final_pages - num_held) * page_size
        marks = np.bincount(first, minlength=num_steps) - np.bincount(stop, minlength=num_steps)
        taken = marks.reshape(-1, page_size).cumsum(axis=0).ravel()
        returned = np.bincount(ends, final_pages - num_borrowed, minlength=num_steps)
        self._used = num_used + (taken - returned.astype(np.int64)).cumsum()

    def use_with(
        self, *, length: int, delay: int, remaining: int, num_borrowed: int
    ) -> Counts | None:
        """During the life of one more sequence. None if that passes the pool's size."""
        num_steps = delay + remaining + 1
        if num_steps >= len(self._used):
            self._used = np.pad(self._used, (0, num_steps), mode="edge")
        last_positions = np.arange(length - 1 - delay, length + remaining)
        last_positions[:delay] = length - 1
        last_positions[-1] -= 1
        own = last_positions // self._page_size + (1 - num_borrowed)
        if self._pool.most_each:
            own = np.minimum(own, self._pool.most_each)
        used = self._used[:num_steps] + own
        return None if used.max() > self._pool.num_pages else used

    def adopt(self, used: Counts) -> None:
        self._used[: len(used)] = used
