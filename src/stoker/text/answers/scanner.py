"""Reads text that arrives piece by piece.

Readers are generators that yield when they need more. No method decides anything until enough
text has come, so what a reader finds never depends on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from stoker.text.stop_strings import start_of_partial_match

_T = TypeVar("_T")
Waits = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    __slots__ = ("_mark", "_position", "_text", "ended")

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._mark: int | None = None

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._text)

    def feed(self, text: str) -> None:
        if self._mark is None:
            self._text, self._position = self._text[self._position :] + text, 0
        else:
            self._text += text

    def mark(self) -> None:
        """Remembers this place, unless an earlier one is remembered."""
        if self._mark is None:
            self._mark = self._position

    def commit(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        """Goes back to the mark, if it has not been committed."""
        if self._mark is not None:
            self._position, self._mark = self._mark, None

    def take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += len(text)
        return text

    def take_all(self) -> str:
        return self.take(len(self._text))

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while self.is_empty and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def span(self, run: re.Pattern[str]) -> Waits[str]:
        """Takes the longest run of a class of characters."""
        taken = ""
        while True:
            if found := run.match(self._text, self._position):
                taken += self.take(len(found[0]))
            if not self.is_empty or self.ended:
                return taken
            yield

    def peek_past_space(self) -> Waits[str]:
        yield from self.span(_SPACE)
        return (yield from self.peek())

    def accept(self, *options: str, after_space: bool = True) -> Waits[str | None]:
        """Takes the first of `options` that comes next."""
        if after_space:
            yield from self.span(_SPACE)
        for option in options:
            while option.startswith(ahead := self._ahead(len(option))):
                if ahead == option:
                    return self.take(len(option))
                if self.ended:
                    break
                yield
        return None

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waits[str | None]:
        """Passes text to `sink` up to a marker, which it returns but does not take."""
        whole, initial = _patterns(markers)
        while True:
            text, found = self._text, None
            end = len(text)
            if candidate := initial.search(text, self._position):
                found = whole.search(text, candidate.start())
                if not self.ended:
                    start = candidate.start()
                    end = min(start_of_partial_match(text, each, start) for each in markers)
                if found and found.start() < end:
                    end = found.start()
                else:
                    found = None
            if end > self._position:
                sink(self.take(end - self._position))
            if found or self.ended:
                return found[0] if found else None
            yield

    def through(self, markers: tuple[str, ...], sink: Sink) -> Waits[str | None]:
        """Like `until`, and takes the marker."""
        marker = yield from self.until(markers, sink)
        self.take(len(marker or ""))
        return marker

    def _ahead(self, length: int) -> str:
        return self._text[self._position : self._position + length]


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a whole marker, and the other a character that may begin one."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    initials = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(whole), re.compile(f"[{initials}]")
