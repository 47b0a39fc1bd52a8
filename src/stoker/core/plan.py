"""The two messages between scheduler and worker: a plan goes down, its output comes back."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stoker.core.request import Request
from stoker.core.scores import Scores

Ints = NDArray[np.int32]

# In place of a token id: whatever the worker last sampled for this slot.
LAST_SAMPLED = -1


@dataclass(slots=True)
class Plan:
    """One step. Row `i` computes `lengths[i]` positions of `slots[i]`, from `starts[i]` on.

    A slot has at most one row, and a row reads only what earlier steps wrote. The worker is done
    with these arrays when `launch` returns.
    """

    slots: Ints  # [rows]
    starts: Ints  # [rows]
    lengths: Ints  # [rows]
    samples: NDArray[np.bool_]  # [rows]: whether to sample from the row's last position
    token_ids: Ints  # [sum(lengths)], row after row
    page_updates: Ints  # [updates, 3]: slot, index in its page table, page
    admitted: list[tuple[int, Request]]  # Slots' new owners, each with its output so far.
    # Source and target. All are read before any is written, and before the step runs.
    page_copies: list[tuple[int, int]] = field(default_factory=list)

    def positions(self) -> Ints:
        """The position of each of the step's tokens."""
        firsts = np.cumsum(self.lengths, dtype=np.int32) - self.lengths
        offsets = np.repeat(self.starts - firsts, self.lengths)
        return offsets + np.arange(len(offsets), dtype=np.int32)


@dataclass(slots=True)
class StepOutput:
    token_ids: Ints  # One for each row that samples, in row order.
    scores: list[Scores] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # By request id. Their tokens are void.
