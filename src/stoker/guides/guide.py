"""Follows one sequence's tokens, and says which may come next.

A mask has a bit for each token, and one more that llguidance sets when the grammar is complete.
A thinking budget overrides everything. Then comes the grammar. Bans and `min_tokens` give way
whenever they would leave no token.
"""

from array import array
from collections import deque
from copy import copy
from enum import Enum, auto

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from stoker.core.request import Request
from stoker.guides.bans import Bans
from stoker.guides.compiler import Compiled, problem_of

Mask = NDArray[np.uint32]

_NEEDS_STOP_ID = "The grammar needs a token that is a stop id. Change stop_token_ids."


class _Phase(Enum):
    OPENING = auto()  # Thinking may yet open.
    THINKING = auto()
    GAP = auto()  # A line break may set the answer apart.
    ANSWER = auto()
    OVER = auto()


_WITHOUT_GRAMMAR = (_Phase.THINKING, _Phase.OVER)


class Guide:
    def __init__(self, request: Request, vocab_size: int) -> None:
        rules = request.rules
        assert rules is not None
        self.request = request
        self.tokens = array("i", request.prompt_ids)
        self.error: str | None = None
        self._vocab_size = vocab_size
        self._bans = Bans(rules) if rules.bad_ids or rules.no_repeat_ngram_size else None
        self.compiled: Compiled = rules.compiled
        self._matcher = self.compiled.matcher.deep_copy() if rules.grammar else None
        # The matcher's, if another thread has built it or is doing so.
        self.next_mask = self.compiled.first_mask if rules.grammar else None
        self._thinking = rules.thinking
        self._phase = _Phase.ANSWER
        self._forced: deque[int] = deque()
        self._recent = b""  # As much of the output as a tag could begin in.
        self._num_thought = 0
        if self._thinking is not None:
            self._phase = _Phase.THINKING if self._thinking.is_open else _Phase.OPENING
            self._opener_ids = self.compiled.vocabulary.encode(self._thinking.opener)
            self._enforce_budget()
        for token in request.output_ids:
            self.push(token)

    @property
    def is_over(self) -> bool:
        return self._phase is _Phase.OVER

    @property
    def active_matcher(self) -> LLMatcher | None:
        """The matcher whose mask `finish` starts from, if any."""
        return None if self._phase in _WITHOUT_GRAMMAR else self._matcher

    @property
    def is_slow(self) -> bool:
        return self.active_matcher is not None and self.compiled.pace.is_slow

    def rest(self) -> None:
        """Keeps its sequence out of further steps, until `look_ahead` has its next mask."""
        self.compiled.slow_lane.resting_ids.add(self.request.id)

    def look_ahead(self) -> None:
        if (matcher := self.active_matcher) and not self.next_mask:
            self.next_mask = self.compiled.slow_lane.start(
                self.request.id, matcher, self.compiled.pace
            )
        else:
            self.compiled.slow_lane.resting_ids.discard(self.request.id)

    def push(self, token: int) -> None:
        self.tokens.append(token)
        if self._forced:
            self._forced.popleft()
        phase = self._phase
        if phase is _Phase.OVER or token in self.request.stop_ids:
            self._phase = _Phase.OVER
        elif phase is _Phase.ANSWER:
            self._answer([token])
        elif phase is _Phase.GAP:
            self._answer([] if token in self.compiled.vocabulary.line_break_ids else [token])
        else:
            (self._open if phase is _Phase.OPENING else self._think)(token)
            self._enforce_budget()

    def after(self, token: int) -> "Guide":
        """A copy that has taken one more token."""
        twin = copy(self)
        twin.tokens, twin._forced = self.tokens[:], self._forced.copy()
        twin._matcher = self._matcher and self._matcher.deep_copy()
        twin.push(token)
        return twin

    def fail(self, message: str) -> None:
        self.error, self._phase = self.error or message, _Phase.OVER

    def takes_as_is(self, mask: bytes) -> bool:
        """Whether `finish` would surely change nothing."""
        if self._phase is not _Phase.ANSWER or self._forced or self._bans or not self._matcher:
            return False
        for token in (self._vocab_size, *self.request.stop_ids):
            if mask[token >> 3] >> (token & 7) & 1:
                return False
        return not self._matcher.is_error()

    def finish(self, mask: Mask) -> None:
        """`mask` is the active matcher's, or else allows every token."""
        request = self.request
        if self.is_over:
            return
        if self._forced:
            mask[:] = 0
            _allow(mask, [self._forced[0]])
            if self._matcher is not None and self._forced[0] in request.stop_ids:
                self.fail(_NEEDS_STOP_ID)
            return
        if self._matcher is not None:
            self._finish_grammar(mask, self._matcher)
        banned = self._bans.after(self.tokens) if self._bans else []
        if len(self.tokens) - len(request.prompt_ids) < request.sampler.min_tokens:
            banned += request.stop_ids
        if banned:
            narrower = mask.copy()
            _forbid(narrower, banned)
            if narrower.any():
                mask[:] = narrower

    def _finish_grammar(self, mask: Mask, matcher: LLMatcher) -> None:
        stop_ids, words = self.request.stop_ids, mask.data
        if self._phase is _Phase.OPENING:
            _allow(mask, self._opener_ids[:1])
        elif self._phase is _Phase.GAP:
            _allow(mask, self.compiled.vocabulary.line_break_ids)
        has_end = words[self._vocab_size >> 5] >> (self._vocab_size & 31) & 1
        if has_end:
            _forbid(mask, [self._vocab_size])
        if has_end and matcher.is_accepting():  # A range of token ids can set that bit as well.
            _allow(mask, stop_ids)
        elif (_forbid(mask, stop_ids) or has_end) and not matcher.is_error() and not mask.any():
            self.fail(_NEEDS_STOP_ID)
        if matcher.is_error():
            self.fail(f"The grammar cannot go on: {problem_of(matcher)}")

    def _answer(self, tokens: list[int]) -> None:
        self._phase, self.next_mask = _Phase.ANSWER, None
        if self._matcher is not None and not self._matcher.consume_tokens(tokens):
            self.fail(f"The grammar cannot go on: {problem_of(self._matcher)}")

    def _open(self, token: int) -> None:
        assert self._thinking is not None
        if self._matcher is None:
            opener = self._thinking.opener.encode()
            self._recent = (self._recent + self.compiled.vocabulary.pieces[token]).lstrip()
            if self._recent.startswith(opener):
                self._phase = _Phase.THINKING
            elif not opener.startswith(self._recent):
                self._phase = _Phase.ANSWER
            return
        first, *rest = self._opener_ids
        # A mere piece of the opener, such as `[`, belongs to the grammar if that can use it.
        if token == first and not (rest and self._matcher.validate_tokens([token])):
            self._phase = _Phase.THINKING
            self._forced.extend(rest)
        else:
            self._answer([token])

    def _think(self, token: int) -> None:
        assert self._thinking is not None
        closer, vocabulary = self._thinking.closer.encode(), self.compiled.vocabulary
        self._num_thought += 1
        self._recent = self._recent[-len(closer) :] + vocabulary.pieces[token]
        _, is_closed, rest = self._recent.partition(closer)
        if is_closed:
            self._forced.clear()
            self._phase = _Phase.GAP
            if rest.strip():
                self._answer(vocabulary.encode(rest.lstrip().decode(errors="replace")))

    def _enforce_budget(self) -> None:
        assert self._thinking is not None
        budget = self._thinking.budget
        is_spent = budget is not None and self._num_thought >= budget
        if is_spent and self._phase is _Phase.THINKING and not self._forced:
            self._forced.extend(self.compiled.vocabulary.encode(self._thinking.closer))


def _allow(mask: Mask, token_ids: list[int]) -> None:
    words = mask.data  # Far quicker than NumPy for a few elements.
    for token in token_ids:
        words[token >> 5] |= 1 << (token & 31)


def _forbid(mask: Mask, token_ids: list[int]) -> bool:
    """Returns whether any of them was allowed."""
    words, was_allowed = mask.data, False
    for token in token_ids:
        if words[token >> 5] & (bit := 1 << (token & 31)):
            words[token >> 5] ^= bit
            was_allowed = True
    return was_allowed
