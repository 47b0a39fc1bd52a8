"""The two messages between scheduler and worker: a plan goes down, its output comes back."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.request import Request
from stoker.core.scores import Scores

Ints = NDArray[np.int32]

# In place of a token id: whatever the worker last sampled for this slot.
LAST_SAMPLED = -1

NAN_ERROR = "The model's logits are NaN. Its weights, its adapter or its dtype may be at fault."


class Wish(NamedTuple):
    """Asks for a draft after a decode row's token. The sequence has pages for it."""

    slot: int
    tokens: "array[int]"  # All of the sequence's that have been committed.
    depth: int
    size: int  # In tokens. Above `depth`, the draft may be a tree.


class Verdict(NamedTuple):
    token_ids: list[int]  # What accepted drafts add to the row's own token.
    num_drafted: int
    has_miss: bool  # Whether it ended at a wrong guess, rather than at the draft's end.


class HostCopy(NamedTuple):
    is_load: bool  # Otherwise the page is saved.
    page: int
    place: int  # In host memory.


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
    # [updates, 3]: slot, index in its page table, page
    page_updates: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int32))
    # Slots' new owners, each with its output so far.
    admitted: list[tuple[int, Request]] = field(default_factory=list)
    # Source and target. All are read before any is written, and before the step runs.
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    # The same two for the pages of `Capacity.windows`.
    window_updates: Ints | None = None
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    # As `page_copies`, among the states that `Capacity` numbers.
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    # Indexes among the step's tokens, and the snapshots that take the state after them.
    snapshots: list[tuple[int, int]] = field(default_factory=list)
    # By row, for each wish: the first of a run of states that keep what its draft may take back.
    draft_states: dict[int, int] = field(default_factory=dict)
    host_copies: list[HostCopy] = field(default_factory=list)  # In order, before all other work.
    adapter_units: dict[int, tuple[int, ...]] = field(default_factory=dict)  # For admitted slots.
    adapter_loads: list[tuple[tuple[int, ...], Any]] = field(
        default_factory=list
    )  # Units, weights.
    wishes: dict[int, Wish] = field(default_factory=dict)  # By row.
    # For drafters to learn from, each with its cache scope.
    ended_outputs: "list[tuple[bytes, array[int]]]" = field(default_factory=list)
    # By row, once the worker has added drafts: each token's parent in the row, or -1. Such a row
    # samples at every token.
    trees: dict[int, list[int]] = field(default_factory=dict)

    def sampled(self) -> NDArray[np.integer]:
        """The indexes of the tokens that are sampled from."""
        ends = np.cumsum(self.lengths)
        inner = [np.arange(ends[row] - self.lengths[row], ends[row] - 1) for row in self.trees]
        lasts = ends[self.samples] - 1
        return np.sort(np.concatenate([lasts, *inner])) if inner else lasts

    def tree_layout(self) -> tuple[Ints, NDArray[np.int64]]:
        """Each token's position on its own path, and a bit for each of its row's that it sees."""
        positions, ends = self.positions(), np.cumsum(self.lengths)
        ancestors = np.full(len(positions), -1, np.int64)
        for row, parents in self.trees.items():
            seen: list[int] = []
            for node, parent in enumerate(parents):
                seen.append(1 << node | (seen[parent] if parent >= 0 else 0))
            tokens = slice(ends[row] - len(parents), ends[row])
            ancestors.view(np.uint64)[tokens] = seen
            positions[tokens] = [self.starts[row] + bits.bit_count() - 1 for bits in seen]
        return positions, ancestors

    def snapshot_of_each_token(self) -> Ints:
        """-1 for none."""
        snapshots = np.full(len(self.token_ids), -1, np.int32)
        for token, snapshot in self.snapshots:
            snapshots[token] = snapshot
        return snapshots

    def positions(self) -> Ints:
        """Where in its sequence's pages each of the step's tokens goes."""
        firsts = np.cumsum(self.lengths, dtype=np.int32) - self.lengths
        offsets = np.repeat(self.starts - firsts, self.lengths)
        return offsets + np.arange(len(offsets), dtype=np.int32)


@dataclass(slots=True)
class StepOutput:
    token_ids: Ints  # One for each row that samples, in row order.
    scores: list[Scores] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # By request id. Their tokens are void.
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By slot, for each wish.
