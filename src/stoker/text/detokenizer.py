"""Turns a sequence's new tokens into the text that they add to its prompt."""

import codecs
from collections.abc import Sequence

from stoker.text.pieces import Pieces

_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Never splits a character, and gives the same text however the tokens are grouped."""

    __slots__ = ("_at_start", "_pending", "_pieces")

    def __init__(self, pieces: Pieces, prompt_ids: Sequence[int]) -> None:
        self._pieces = pieces
        self._pending = b""
        self._at_start = not any(pieces[token_id] for token_id in reversed(prompt_ids))
        if not self._at_start:
            # A prompt of ids can end inside a character, which the output then completes.
            self.push(prompt_ids[1 - _MAX_CHARACTER_BYTES :])

    def push(self, token_ids: Sequence[int]) -> str:
        pieces = self._pieces
        parts = [pieces[token_id] for token_id in token_ids]
        if self._at_start:
            for index, part in enumerate(parts):
                if part:
                    parts[index] = pieces.opening(token_ids[index])
                    self._at_start = False
                    break
        data = self._pending + b"".join(parts)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[num_used:]
        return text

    def flush(self) -> str:
        """At the end, an unfinished character becomes U+FFFD."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
