"""Lookahead decoding: drafts from Jacobi iteration, with no model of their own.

A window of guesses rides along as one branch of each draft. What the target samples at each guess
becomes the next guess for the place after it. The runs that grow this way go into a pool, and those
that begin with the sequence's newest token are the other branches.
"""

from dataclasses import dataclass, field

from stoker.core.plan import Plan, Wish
from stoker.core.speculative import MAX_DRAFT_TOKENS
from stoker.worker.drafters.base import Drafter
from stoker.worker.verification import Draft, Samples

Run = tuple[int, ...]

_MAX_POOL_KEYS = 4096


@dataclass(slots=True)
class _State:
    window: list[Run] = field(default_factory=list)  # Each guess is the last of its run.
    pool: dict[int, dict[Run, None]] = field(default_factory=dict)  # By first token, oldest first.
    num_drafted: int = 0


class LookaheadDrafter(Drafter):
    def __init__(self, window_size: int, ngram_size: int, num_candidates: int) -> None:
        super().__init__()
        self._ngram_size, self._num_candidates = max(ngram_size, 2), num_candidates
        self.max_depth = window_size
        self.max_size = min(window_size + num_candidates * (self._ngram_size - 1), MAX_DRAFT_TOKENS)
        self._states: dict[int, _State] = {}

    def take_changes(self, plan: Plan) -> None:
        super().take_changes(plan)
        self._states |= {slot: _State() for slot, _ in plan.admitted}

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        return [self._draft(wish, self._states[wish.slot]) for wish in wishes]

    def settle(self, samples: Samples) -> None:
        sampled = samples.tokens.wait().tolist()
        for root in samples.drafts:
            state = self._states[int(samples.slots[root])]
            guesses = enumerate(state.window[: state.num_drafted], root + 1)
            runs = [(*run, sampled[index])[-self._ngram_size :] for index, run in guesses]
            for first, *rest in runs:
                candidates = state.pool.setdefault(first, {})
                candidates[tuple(rest)] = None
                if len(candidates) > self._num_candidates:
                    del candidates[next(iter(candidates))]
            if len(state.pool) > _MAX_POOL_KEYS:
                del state.pool[next(iter(state.pool))]
            state.window, state.num_drafted = runs[len(samples.paths[root]) :], 0

    def _draft(self, wish: Wish, state: _State) -> Draft:
        tokens = wish.tokens
        while len(state.window) < wish.depth:  # Any token will do to start from.
            state.window.append((tokens[(len(tokens) * 7 + len(state.window)) % len(tokens)],))
        candidates = list(reversed(state.pool.get(tokens[-1], {})))
        is_chain = wish.size == wish.depth
        state.num_drafted = 0 if is_chain and candidates else wish.depth
        draft = Draft.chain([run[-1] for run in state.window[: state.num_drafted]])
        for run in candidates[:1] if is_chain else candidates:
            _graft(draft, run[: wish.depth], wish.size)
        return draft


def _graft(draft: Draft, run: Run, max_size: int) -> None:
    node = 0
    for token in run:
        nodes = list(zip(draft.token_ids, draft.parents, strict=True))
        if (token, node) in nodes:
            node = nodes.index((token, node)) + 1
        elif len(nodes) < max_size:
            draft.token_ids.append(token)
            draft.parents.append(node)
            node = len(draft.token_ids)
        else:
            return
