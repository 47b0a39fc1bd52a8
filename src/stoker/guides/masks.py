"""Builds a step's masks, with the grammars' share of the work spread over the cores."""

import os
from functools import cache
from time import perf_counter, thread_time

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from stoker.guides.guide import Guide
from stoker.guides.slow_lane import SLOW_SECONDS

_USUAL_SECONDS = 2e-5  # That each mask adds to a batch.
_BATCHES_BETWEEN_SEARCHES = 32  # After one that has found nothing, as on a busy host.


class MaskBuilder:
    """After a slow batch, it builds the next one's masks in turn, to learn whose are slow."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._is_searching = False
        self._num_to_skip = 0
        self._buffer = np.empty((0, vocab_size // 32 + 1), np.int32)

    def build(self, guides: list[Guide]) -> NDArray[np.int32]:
        """[guides, words], until the next call. Bit `t % 32` of word `t // 32` allows token `t`."""
        if len(self._buffer) < len(guides):  # Fresh memory would cost a page fault for every row.
            self._buffer = np.empty((len(guides), self._buffer.shape[1]), np.int32)
        masks = self._buffer[: len(guides)]
        matchers = []
        for row, guide in enumerate(guides):
            if (matcher := guide.active_matcher) and guide.next_mask:
                masks[row] = np.frombuffer(guide.next_mask.result(), np.int32)
            elif matcher:
                matchers.append((matcher, row))
            else:
                masks[row, :-1], masks[row, -1] = -1, (1 << self._vocab_size % 32) - 1
        if matchers and self._is_searching:
            self._is_searching, self._num_to_skip = False, _BATCHES_BETWEEN_SEARCHES
            for matcher, row in matchers:
                began = thread_time()
                masks[row] = np.frombuffer(matcher.compute_bitmask(), np.int32)
                if thread_time() - began > SLOW_SECONDS:
                    guides[row].compiled.is_slow, self._num_to_skip = True, 0
        elif matchers:
            began = perf_counter()
            fill_next_token_bitmask_par(_executor(), matchers, masks)
            is_slow = perf_counter() - began > SLOW_SECONDS + len(matchers) * _USUAL_SECONDS
            self._num_to_skip -= 1
            self._is_searching = is_slow and self._num_to_skip < 0
        for guide, mask in zip(guides, masks.view(np.uint32), strict=True):
            guide.finish(mask)
        return masks


@cache
def _executor() -> LLExecutor:
    """Most masks take less time than waking a thread does, and front ends need cores too."""
    return LLExecutor(min(os.cpu_count() or 1, 4))
