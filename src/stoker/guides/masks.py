"""Builds a step's masks. Token `t` is allowed where bit `t % 32` of word `t // 32` is set.

Most sequences' masks are alike, and are kept once. Otherwise each step would write enough to empty
the core's cache, which halves the speed of all that the host does next.
"""

import os
from functools import cache
from time import perf_counter, thread_time

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from stoker.guides.guide import Guide
from stoker.guides.slow_lane import SLOW_SECONDS

Masks = NDArray[np.int32]

_USUAL_SECONDS = 2e-5  # That each mask adds to a batch.
_BATCHES_BETWEEN_SEARCHES = 32  # After one that has found nothing, as on a busy host.
# Waking other threads can take milliseconds, so they get only work that would take longer.
_POOL_SECONDS, _SAMPLE_SIZE = 12e-3, 32
_KEY_BYTES = 48  # Single characters have low ids, and tell most masks apart.


def mask_words(vocab_size: int) -> int:
    return vocab_size // 32 + 1


class _Rows:
    """A step's masks so far, and the one that each guide has."""

    def __init__(self, out: Masks, num_guides: int) -> None:
        assert out.flags.c_contiguous and len(out) >= num_guides  # It is written by address.
        self.out, self.count, self.picks = out, 0, [0] * num_guides
        self._address, self._row_bytes = out.ctypes.data, out.strides[0]
        self._shared: dict[bytes, list[tuple[bytes, int]]] = {}

    def add(self, index: int, guide: Guide, mask: bytes) -> None:
        self.out[self.count] = np.frombuffer(mask, np.int32)
        self._share_or_finish(index, guide, mask)

    def compute(self, index: int, guide: Guide, matcher: LLMatcher) -> None:
        """This takes a third of the time of `compute_bitmask`."""
        row_bytes = self._row_bytes
        matcher.unsafe_compute_mask_ptr(self._address + self.count * row_bytes, row_bytes)
        self._share_or_finish(index, guide, self.out[self.count].tobytes())

    def finish_next(self, index: int, guide: Guide) -> None:
        guide.finish(self.out[self.count].view(np.uint32))
        self.picks[index] = self.count
        self.count += 1

    def _share_or_finish(self, index: int, guide: Guide, mask: bytes) -> None:
        if not guide.takes_as_is(mask):
            self.finish_next(index, guide)
            return
        alike = self._shared.setdefault(mask[:_KEY_BYTES], [])
        for known, row in alike:
            if known == mask:
                self.picks[index] = row
                return
        alike.append((mask, self.count))
        self.picks[index] = self.count
        self.count += 1


class MaskBuilder:
    """After a slow batch, it builds the whole of the next one in turn, to learn whose are slow."""

    def __init__(self, vocab_size: int) -> None:
        self._everything = ((1 << vocab_size) - 1).to_bytes(4 * mask_words(vocab_size), "little")
        self._is_searching = False
        self._num_to_skip = 0

    def build(self, guides: list[Guide], out: Masks) -> tuple[Masks, list[int]]:
        """The first rows of `out`, which has one for each guide, and each guide's among them."""
        rows, work = _Rows(out, len(guides)), []
        for index, guide in enumerate(guides):
            if (matcher := guide.active_matcher) is None:
                rows.add(index, guide, self._everything)
            elif guide.next_mask:
                rows.add(index, guide, guide.next_mask.result())
            else:
                work.append((index, guide, matcher))
        if rest := work[self._build_in_turn(work, rows) :]:
            places = [(matcher, rows.count + at) for at, (_, _, matcher) in enumerate(rest)]
            began = perf_counter()
            fill_next_token_bitmask_par(_executor(), places, out)
            is_slow = perf_counter() - began > SLOW_SECONDS + len(rest) * _USUAL_SECONDS
            self._num_to_skip -= 1
            self._is_searching = is_slow and self._num_to_skip < 0
            for index, guide, _ in rest:
                rows.finish_next(index, guide)
        return out[: rows.count], rows.picks

    def _build_in_turn(self, work: list[tuple[int, Guide, LLMatcher]], rows: _Rows) -> int:
        """Returns how many it has built. The rest are better left to other threads."""
        builds_all, self._is_searching = self._is_searching, False
        if builds_all:
            self._num_to_skip = _BATCHES_BETWEEN_SEARCHES
        first_cpu_time, began = thread_time(), perf_counter()
        latest = began
        for num_done, (index, guide, matcher) in enumerate(work, 1):
            rows.compute(index, guide, matcher)
            before, latest = latest, perf_counter()
            if latest - before > SLOW_SECONDS:  # Perhaps only because the thread was not running.
                guide.compiled.pace.note(thread_time() - first_cpu_time - (before - began))
                self._num_to_skip = 0
            seconds_left = (latest - began) / max(num_done, _SAMPLE_SIZE) * (len(work) - num_done)
            if seconds_left > _POOL_SECONDS and not builds_all:
                return num_done
        return len(work)


@cache
def _executor() -> LLExecutor:
    """Each further thread takes time to wake, and front ends need cores too."""
    return LLExecutor(min(os.cpu_count() or 1, 4))
