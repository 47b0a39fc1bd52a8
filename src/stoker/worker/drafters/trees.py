"""Grows a draft level by level from a head that reads the target's hidden states.

Each level expands the likeliest nodes, and the draft is the likeliest of all that were seen, as in
EAGLE-2. A chain is the tree of width one. A node's first child is drawn as the target will draw.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Wish
from stoker.core.speculative import MAX_DRAFT_TOKENS, SpeculativeConfig
from stoker.core.status import Capacity
from stoker.ops.operands import Linear
from stoker.ops.staging import Download, upload
from stoker.worker.drafters.base import Drafter
from stoker.worker.graphs import padded_sizes
from stoker.worker.runner import Runner, StagedStep
from stoker.worker.verification import Draft, Samples


@dataclass(slots=True, eq=False)
class Node:
    token: int
    parent: "Node | None" = None
    ranks: tuple[int, ...] = ()  # Its place among its siblings, and its ancestors' among theirs.
    logprob: float = 0.0  # Of the whole path.
    state: Tensor | None = None  # The head's own, once the node has been expanded.


@dataclass(slots=True)
class Growth:
    wish: Wish
    frontier: list[Node]
    expanded: list[Node] = field(default_factory=list)  # The frontier comes last. Never the root.
    seen: list[Node] = field(default_factory=list)


class TreeDrafter(Drafter):
    def __init__(self, config: SpeculativeConfig, max_depth: int, state_width: int) -> None:
        super().__init__()
        self._paths = {path for path in config.tree_paths if len(path) <= max_depth}
        self._width = max((path[-1] + 1 for path in self._paths), default=config.tree_width)
        size = config.max_tree_size or len(self._paths) or max_depth * self._width
        self.max_depth = min(max(map(len, self._paths), default=max_depth), size)
        self.max_size = min(size, MAX_DRAFT_TOKENS) if self._width > 1 else self.max_depth
        self._state_width = state_width
        self.linears: list[Linear] = []  # Those that run outside any graph.

    def attach(self, target: Runner, capture_graphs: bool) -> None:
        self.ops, tables = target.ops, target.tables
        self._tables = replace(tables, last_sampled=torch.zeros_like(tables.last_sampled))
        self._logits = target.logits  # Nothing else needs them between two steps.
        # A state for each of the latest step's samples, then one for each slot that sat it out.
        self._num_recent, num_slots = target.capacity.max_samples, target.capacity.max_batch_size
        self._states = self.zeros(self._num_recent + num_slots, self._state_width)
        self._places = self._num_recent + np.arange(num_slots)  # By slot.
        self.ops.compile(partial(self._rehearse, target.capacity))

    def _rehearse(self, capacity: Capacity) -> None:
        max_drafts = capacity.max_samples - capacity.max_batch_size
        for linear in {(x.weight.shape, x.reader): x for x in self.linears}.values():
            most = max_drafts if linear.reader == "sampler" else capacity.max_num_tokens
            for rows in padded_sizes(most):
                self.ops.linear(self.zeros(rows, linear.num_inputs), linear)

    @abstractmethod
    def expand(self, growths: list[Growth], depth: int, logits: Tensor) -> None:
        """Fills `logits` for the token after each frontier node. Those are at `depth`."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.ops.dtype, device=self.ops.device)

    def upload(self, values: object) -> Tensor:
        return upload(np.array(values, np.int32), self.ops.device)

    def root_states(self, slots: list[int], out: Tensor | None = None) -> Tensor:
        """Those from which the sequences' newest tokens came."""
        if out is not None and len(slots) == 1:  # The device is waiting, so spare it an upload.
            return out.copy_(self._states[int(self._places[slots[0]])])
        return torch.index_select(self._states, 0, self.upload(self._places[slots]), out=out)

    def remember(self, samples: Samples, step: StagedStep, states: Tensor) -> None:
        """`states` has a row for each of the step's tokens."""
        slots, count = samples.slots[samples.roots], len(samples.slots)
        self._places[slots] = self._num_recent
        if len(absent := np.flatnonzero(self._places < count)):
            homes = self._num_recent + absent
            self._states[self.upload(homes)] = self.root_states(absent.tolist())
            self._places[absent] = homes
        torch.index_select(states, 0, step.kept_indexes[:count], out=self._states[:count])
        self._places[slots] = samples.roots

    def settle(self, samples: Samples) -> None:
        for root, path in samples.paths.items():
            self._places[samples.slots[root]] = root + (path or [0])[-1]

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        growths = [Growth(wish, [Node(wish.tokens[-1])]) for wish in wishes]
        for depth in range(max(wish.depth for wish in wishes)):
            if going := [each for each in growths if each.frontier and each.wish.depth > depth]:
                options = iter(self._options(going, depth))
                for growth in going:
                    self._grow(growth, [next(options) for _ in growth.frontier], depth)
        return list(map(_best_draft, growths))

    def _options(self, growths: list[Growth], depth: int) -> list[list[tuple[int, float]]]:
        """For each frontier node, its children's tokens and logprobs, best first."""
        rows = [(g.wish.slot, len(g.wish.tokens) - 1 + depth) for g in growths for _ in g.frontier]
        slots, positions = (self.upload(column) for column in zip(*rows, strict=True))
        logits, drawn = self._logits[: len(rows)], torch.empty_like(slots)
        self.expand(growths, depth, logits)
        self.ops.sample(logits, slots, positions, self._tables, drawn)
        if self._width == 1:
            return [[(token, 0.0)] for token in Download(drawn).wait().tolist()]
        top = logits.log_softmax(1).topk(min(self._width, logits.shape[1]))
        downloads = [Download(each) for each in (drawn, top.indices, top.values)]
        return [
            list(zip([first, *(token for token in ids if token != first)], logprobs, strict=False))
            for first, ids, logprobs in zip(*(x.wait().tolist() for x in downloads), strict=True)
        ]

    def _grow(self, growth: Growth, options: list[list[tuple[int, float]]], depth: int) -> None:
        wish = growth.wish
        width = 1 if wish.size == wish.depth else self._width
        children = [
            Node(token, parent, (*parent.ranks, rank), parent.logprob + logprob)
            for parent, each in zip(growth.frontier, options, strict=True)
            for rank, (token, logprob) in enumerate(each[:width])
            if not self._paths or (*parent.ranks, rank) in self._paths
        ]
        growth.seen += children
        # Expanded nodes take places in the sequence's pages, and one must be left for each level.
        room = wish.size - len(growth.expanded) - (wish.depth - depth - 1)
        children.sort(key=lambda node: -node.logprob)
        growth.frontier = children[: room if self._paths else min(room, width)]
        growth.expanded += growth.frontier


def frontier_slots(growths: list[Growth]) -> list[int]:
    return [growth.wish.slot for growth in growths for _ in growth.frontier]


def _best_draft(growth: Growth) -> Draft:
    """Depth first, so that the likeliest path needs no moving if it is accepted."""
    best = sorted(growth.seen, key=lambda node: -node.logprob)[: growth.wish.size]
    numbers: dict[tuple[int, ...], int] = {(): 0}
    draft = Draft([], [])
    for node in sorted(best, key=lambda node: node.ranks):
        if node.ranks[:-1] in numbers:
            draft.token_ids.append(node.token)
            draft.parents.append(numbers[node.ranks[:-1]])
            numbers[node.ranks] = len(draft.token_ids)
    return draft
