"""Builds a step's masks, with the grammars' share of the work spread over the cores."""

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
_Work = list[tuple[LLMatcher, int]]  # Each with its row.

_USUAL_SECONDS = 2e-5  # That each mask adds to a batch.
_BATCHES_BETWEEN_SEARCHES = 32  # After one that has found nothing, as on a busy host.
# Waking other threads takes as long as dozens of usual masks. But among many, one is often dear.
_MOST_IN_TURN = 16


def mask_words(vocab_size: int) -> int:
    return vocab_size // 32 + 1


class MaskBuilder:
    """After a slow batch, it builds the whole of the next one in turn, to learn whose are slow."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._is_searching = False
        self._num_to_skip = 0

    def build(self, guides: list[Guide], out: Masks | None = None) -> Masks:
        """[guides, words]. Token `t` is allowed where bit `t % 32` of word `t // 32` is set."""
        shape = len(guides), mask_words(self._vocab_size)
        masks, work = np.empty(shape, np.int32) if out is None else out, []
        assert masks.shape == shape and masks.flags.c_contiguous  # It is written by address.
        for row, guide in enumerate(guides):
            if (matcher := guide.active_matcher) and guide.next_mask:
                masks[row] = np.frombuffer(guide.next_mask.result(), np.int32)
            elif matcher:
                work.append((matcher, row))
            else:
                masks[row, :-1], masks[row, -1] = -1, (1 << self._vocab_size % 32) - 1
        if self._is_searching or len(work) <= _MOST_IN_TURN:
            self._build_in_turn(work, guides, masks)
        else:
            began = perf_counter()
            fill_next_token_bitmask_par(_executor(), work, masks)
            is_slow = perf_counter() - began > SLOW_SECONDS + len(work) * _USUAL_SECONDS
            self._num_to_skip -= 1
            self._is_searching = is_slow and self._num_to_skip < 0
        for guide, mask in zip(guides, masks.view(np.uint32), strict=True):
            guide.finish(mask)
        return masks

    def _build_in_turn(self, work: _Work, guides: list[Guide], masks: Masks) -> None:
        if self._is_searching:
            self._is_searching, self._num_to_skip = False, _BATCHES_BETWEEN_SEARCHES
        address, row_bytes = masks.ctypes.data, masks.strides[0]
        for matcher, row in work:
            began = thread_time()
            matcher.unsafe_compute_mask_ptr(address + row * row_bytes, row_bytes)
            (pace := guides[row].compiled.pace).note(thread_time() - began)
            if pace.is_slow:
                self._num_to_skip = 0


@cache
def _executor() -> LLExecutor:
    """Front ends need cores too."""
    return LLExecutor(min(os.cpu_count() or 1, 8))
