"""Checks on the values that users pass. Each returns the value as a plain Python type."""

import reprlib
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def quoted(value: object) -> str:
    """A user's value as it may appear in a message: short, with control characters escaped."""
    return _short.repr(value)


class Checks:
    """Raises `error(message, name)` for a value of the wrong type or out of range."""

    def __init__(self, error: Callable[[str, str], Exception]) -> None:
        self._error = error

    def refuse(self, name: str, expected: str, value: object) -> Exception:
        return self._error(f"{name} must be {expected}, not {quoted(value)}.", name)

    def integer(self, name: str, value: Any, low: int, high: int | None = None) -> int:
        whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
        if not whole or value < low or (high is not None and value > high):
            bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise self.refuse(name, f"an integer {bounds}", value)
        return int(value)

    def number(self, name: str, value: Any, low: float, high: float) -> float:
        real: bool = isinstance(value, Real) and not isinstance(value, bool)
        if not real or not low <= value <= high:  # NaN fails every comparison.
            raise self.refuse(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            raise self.refuse(name, "true or false", value)
        return value

    def choice(self, name: str, value: object, choices: Sequence[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(name, f"one of {', '.join(choices)}", value)
        return value
