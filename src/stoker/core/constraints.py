"""What a user can ask about the shape of an output: a grammar for it, and room to think first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from stoker.core.checks import Checks
from stoker.core.errors import RequestError

_check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True, slots=True)
class GuidedDecodingParams:
    """Exactly one of these, which the whole answer must match."""

    json: Any = None  # A JSON Schema: a mapping, its text, or a Pydantic model.
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF, or llguidance's Lark.

    def __post_init__(self) -> None:
        _check.flag("json_object", self.json_object)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = [name for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            raise RequestError(
                f"Structured output takes exactly one of {', '.join(values)}, "
                f"not {' and '.join(given) or 'none'}.",
                "guided_decoding",
            )
        if hasattr(self.json, "model_json_schema"):
            object.__setattr__(self, "json", self.json.model_json_schema())
        if not isinstance(self.json, Mapping | str | None):
            raise _check.refuse("json", "a JSON Schema", self.json)
        for name in ("regex", "grammar"):
            if not isinstance(values[name], str | None):
                raise _check.refuse(name, "a string", values[name])
        if (choice := self.choice) is not None:
            is_list = isinstance(choice, list | tuple) and len(choice) > 0
            if not is_list or not all(isinstance(each, str) for each in choice):
                raise _check.refuse("choice", "a list of one or more strings", choice)
            object.__setattr__(self, "choice", tuple(choice))


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the servers put in place of a `GuidedDecodingParams`: a grammar that has compiled."""

    source: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ThinkingParams:
    """The output may open with thinking, which a grammar does not apply to."""

    budget: int | None = None  # After so many tokens of thinking, it is closed.
    opener: str = "<think>"
    closer: str = "</think>"
    is_open: bool = False  # The prompt has opened it already.

    def __post_init__(self) -> None:
        if self.budget is not None:
            object.__setattr__(self, "budget", _check.integer("budget", self.budget, 0))
        for name in ("opener", "closer"):
            tag = getattr(self, name)
            if not isinstance(tag, str) or not 0 < len(tag.strip()) == len(tag) <= 64:
                raise _check.refuse(name, "a tag of 1 to 64 characters", tag)
            if tag.encode(errors="ignore").decode() != tag:
                raise _check.refuse(name, "valid Unicode", tag)
        _check.flag("is_open", self.is_open)
