"""One row of a batch's input, whatever the file's format."""

from dataclasses import dataclass, field
from typing import Any

from stoker.core.errors import ConfigError

# In order of preference. Case does not matter.
PROMPT_NAMES = ("prompt", "text", "question", "input", "instruction")


@dataclass(slots=True)
class Row:
    line: int  # Where it starts, from 1. This is its identity.
    size: int  # In characters.
    fields: dict[str, Any] = field(default_factory=dict)
    prompt_key: str | None = None
    error: str | None = None  # Why it could not be read.
    advice: str = ""  # For that error, if it names a batch's flags.
    is_typed: bool = True  # False when every value is a string, as in CSV.

    @property
    def error_with_advice(self) -> str | None:
        return self.error and f"{self.error} {self.advice}".strip()


def prompt_keys(keys: list[str], column: str | None) -> list[str]:
    """The keys that may hold the prompt. More than one means that it is ambiguous."""
    for names in [(column.strip().casefold(),)] if column else [PROMPT_NAMES[:1], PROMPT_NAMES]:
        if found := [key for key in keys if key.strip().casefold() in names]:
            return found
    return []


class InputError(ConfigError):
    """A file that is wrong as a whole. `advice` may name flags that only a batch has."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem
