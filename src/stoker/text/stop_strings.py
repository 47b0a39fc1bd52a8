"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    __slots__ = ("_held", "_keep_match", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that can now be shown. Once `matched` is set, there is no more."""
        num_seen = len(self._held)
        window = self._held + text
        if may_stop:
            matches = [
                (start, len(stop), stop)
                for stop in self._stops
                if (start := window.find(stop, max(0, num_seen - len(stop) + 1))) >= 0
            ]
            if matches:
                start, length, self.matched = min(matches)
                self._held = ""
                return window[: start + length if self._keep_match else start]
        cut = min(start_of_partial_match(window, stop) for stop in self._stops)
        self._held = window[cut:]
        return window[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the end of `text` begins to spell `stop`, or else its length."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
