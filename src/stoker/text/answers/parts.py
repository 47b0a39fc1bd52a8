"""The parts of an answer, and the writer through which every format's reader reports them."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from stoker.text.answers.scanner import Scanner

# A tool that takes free text is shown to the model as a function of this one string.
FREE_TEXT_PARAMETER = "input"

TOOL_NAME = re.compile(r"[\w.\-/:]*")

PartKind = Literal["thinking", "text", "call", "arguments"]


class Part(NamedTuple):
    """A `call` holds a tool's name. The `arguments` after it join to its JSON, or its free text."""

    kind: PartKind
    text: str


class PartWriter:
    """Drops the white space that only sets markup apart, since templates write it back."""

    def __init__(
        self,
        scanner: Scanner,
        schemas: Mapping[str, Any],
        free_text_tools: Collection[str],
        max_calls: int | None,
    ) -> None:
        self.schemas = schemas  # Each offered tool's parameters, by its name.
        self.num_calls = 0
        self.trims_start = False
        self._scanner = scanner
        self._free_text_tools = free_text_tools
        self._max_calls = max_calls
        self._parts: list[Part] = []
        self._held_space = ""
        self._arguments: list[str] = []  # Of the latest call that is wanted.
        self._holds_arguments = False  # Free text is sent in one piece.

    @property
    def is_idle(self) -> bool:
        """Whether it holds no white space back, and waits to drop none."""
        return not (self._held_space or self.trims_start)

    @property
    def has_unfinished_call(self) -> bool:
        try:
            decode_json("".join(self._arguments))
        except ValueError:
            return self.num_calls > 0
        return False

    def drain(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def thinking(self, text: str) -> None:
        self._add_trimmed("thinking", text)

    def end_thinking(self) -> None:
        self._held_space, self.trims_start = "", True

    def text(self, text: str) -> None:
        self._add_trimmed("text", text)

    def end_text(self) -> None:
        if not self.num_calls:
            self._add("text", self._held_space)
        self._held_space = ""

    def call(self, name: str) -> None:
        """From here on, the markup that was read can no longer turn out to be text."""
        self._scanner.commit()
        self.end_call()
        self.num_calls += 1
        self.trims_start = True
        if self._is_call_wanted():
            self._parts.append(Part("call", name))
            self._arguments, self._holds_arguments = [], name in self._free_text_tools

    def arguments(self, text: str) -> None:
        if self._is_call_wanted():
            self._arguments.append(text)
            if not self._holds_arguments:
                self._add("arguments", text)

    def string_argument(self, text: str) -> None:
        """A piece from between the quotes of a string."""
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def end_call(self) -> None:
        if self._holds_arguments:
            self._holds_arguments = False
            self._add("arguments", _free_text_of("".join(self._arguments)))

    def _is_call_wanted(self) -> bool:
        return self._max_calls is None or self.num_calls <= self._max_calls

    def _add_trimmed(self, kind: PartKind, text: str) -> None:
        if self.trims_start:
            text = text.lstrip()
            self.trims_start = not text
        if body := text.rstrip():
            self._add(kind, self._held_space + body)
            self._held_space = text[len(body) :]
        else:
            self._held_space += text

    def _add(self, kind: PartKind, text: str) -> None:
        if self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        if text:
            self._parts.append(Part(kind, text))


def decode_json(text: str) -> Any:
    """Raises `ValueError` for anything that a reply could not carry, such as NaN."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _free_text_of(arguments: str) -> str:
    try:
        value = decode_json(arguments)
    except ValueError:
        return arguments
    text = value.get(FREE_TEXT_PARAMETER) if isinstance(value, dict) else value
    return text if isinstance(text, str) else arguments
