"""Tokens that would complete a bad word or repeat an n-gram, over the prompt and the output."""

from collections.abc import Sequence

import numpy as np

from stoker.core.rules import Rules


class Bans:
    def __init__(self, rules: Rules) -> None:
        self._ngram_size = rules.no_repeat_ngram_size
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *beginning, last in rules.bad_ids:
            self._endings.setdefault(tuple(beginning), []).append(last)
        self._lengths = {len(beginning) for beginning in self._endings}

    def after(self, tokens: Sequence[int]) -> list[int]:
        banned = self._repeats(np.asarray(tokens)) if self._ngram_size else []
        for length in self._lengths:
            if length <= len(tokens):
                banned += self._endings.get(tuple(tokens[len(tokens) - length :]), ())
        return banned

    def _repeats(self, tokens: np.ndarray) -> list[int]:
        ends = np.arange(self._ngram_size - 1, len(tokens))  # Of earlier n-grams that still match.
        for back in range(1, self._ngram_size):
            if not ends.size:
                break
            ends = ends[tokens[ends - back] == tokens[-back]]
        return tokens[ends].tolist()
