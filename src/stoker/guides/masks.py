"""Builds a step's masks, with the grammars' share of the work spread over the cores."""

from functools import cache

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from stoker.guides.guide import Guide


def build_masks(guides: list[Guide], vocab_size: int) -> NDArray[np.int32]:
    """[guides, words]. Token `t` is allowed where bit `t % 32` of word `t // 32` is set."""
    masks = np.full((len(guides), vocab_size // 32 + 1), -1, np.int32)
    masks[:, -1] = (1 << vocab_size % 32) - 1
    matchers = [(m, row) for row, guide in enumerate(guides) if (m := guide.active_matcher)]
    if matchers:
        fill_next_token_bitmask_par(_executor(), matchers, masks)
    for guide, mask in zip(guides, masks.view(np.uint32), strict=True):
        guide.finish(mask)
    return masks


@cache
def _executor() -> LLExecutor:
    return LLExecutor()
