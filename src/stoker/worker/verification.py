"""The one verifier. The target samples at every node of a draft, as it would have anyway, and the
path is followed for as long as a child holds the token that was sampled at its parent."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from stoker.core.plan import Ints, Plan, Verdict
from stoker.ops.staging import Download


@dataclass(slots=True)
class Draft:
    """Tokens that may follow a sequence's newest, which is node 0. Parents come first."""

    token_ids: list[int]
    parents: list[int]

    @classmethod
    def chain(cls, token_ids: list[int]) -> "Draft":
        return cls(token_ids, list(range(len(token_ids))))


def with_drafts(plan: Plan, drafts: dict[int, Draft]) -> Plan:
    """`drafts` are by row. Each joins its row, which had one token, as did all before it."""
    rows = [row for row in sorted(drafts) if drafts[row].token_ids]
    if not rows:
        return plan
    head, lengths = [], plan.lengths.copy()
    for row, token in enumerate(plan.token_ids[: rows[-1] + 1].tolist()):
        drafted = drafts[row].token_ids if row in drafts else []
        head += [token, *drafted]
        lengths[row] += len(drafted)
    token_ids = np.concatenate([np.array(head, np.int32), plan.token_ids[rows[-1] + 1 :]])
    trees = {row: [-1, *drafts[row].parents] for row in rows}
    drafted_plan = replace(plan, lengths=lengths, token_ids=token_ids, trees=trees)
    if plan.draft_states:
        drafted_plan.snapshots = _snapshots_with_drafts(plan, lengths)
    return drafted_plan


def _snapshots_with_drafts(plan: Plan, lengths: Ints) -> list[tuple[int, int]]:
    """A drafted row keeps the state after each of its tokens. That of the last is in its slot."""
    old_ends, ends = np.cumsum(plan.lengths), np.cumsum(lengths)
    snapshots = [
        (token + int((ends - old_ends)[old_ends.searchsorted(token, "right")]), state)
        for token, state in plan.snapshots
    ]
    for row, first_state in plan.draft_states.items():
        tokens = range(ends[row] - lengths[row], ends[row] - 1)
        snapshots += zip(tokens, count(first_state))
    return snapshots


class Samples:
    """A step's sampled positions, in order: one for a plain row, and one for each draft node."""

    def __init__(self, plan: Plan, drafts: dict[int, Draft]) -> None:
        counts = plan.samples.astype(np.intp)
        for row, parents in plan.trees.items():
            counts[row] = len(parents)
        firsts = np.cumsum(counts) - counts
        self.slots = np.repeat(plan.slots, counts)
        self.roots = firsts[plan.samples]
        self.drafts = {int(firsts[row]): draft for row, draft in drafts.items()}  # By their roots.
        self.drafted_rows = list(drafts)
        self.tokens: Download  # Set once they have been drawn.

    @cached_property
    def paths(self) -> dict[int, list[int]]:
        """For each draft's root, the nodes that were accepted after it. Waits for the device."""
        paths = {}
        for root, draft in self.drafts.items():
            path, node = [], 0
            for child, (token, parent) in enumerate(
                zip(draft.token_ids, draft.parents, strict=True), 1
            ):
                if parent == node and token == self._token_ids[root + node]:
                    path.append(node := child)
            paths[root] = path
        return paths

    def is_kept(self, index: int) -> bool:
        return index not in self._rejected

    def tokens_from(self, root: int) -> list[int]:
        """All that the sequence gains in this step."""
        if root not in self.drafts:
            return [self._token_ids[root]]
        return [self._token_ids[root + node] for node in (0, *self.paths[root])]

    def verdicts(self) -> dict[int, Verdict]:
        verdicts = {}
        for root, draft in self.drafts.items():
            last = (self.paths[root] or [0])[-1]
            verdict = Verdict(
                self.tokens_from(root)[1:], len(draft.token_ids), last in draft.parents
            )
            verdicts[int(self.slots[root])] = verdict
        return verdicts

    @cached_property
    def _token_ids(self) -> list[int]:
        return self.tokens.wait().tolist()

    @cached_property
    def _rejected(self) -> set[int]:
        return {
            root + node
            for root, draft in self.drafts.items()
            for node in set(range(1, len(draft.token_ids) + 1)).difference(self.paths[root])
        }
