"""The tools that a request offers. Whatever their protocol and kind, the model sees functions."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError
from stoker.protocols.fields import read_item, unknown_keys
from stoker.protocols.job import Json
from stoker.text.answers.parts import FREE_TEXT_PARAMETER

_NAME = re.compile(r"[\w.\-/:]{1,128}")

_check = Checks(RequestError)

_S = TypeVar("_S", bound=Struct)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None
    namespace: str | None = None
    takes_free_text: bool = False
    is_strict: bool = False


class Toolbox:
    def __init__(self, unused: list[str]) -> None:
        self.tools: dict[str, Tool] = {}  # By the name that the model sees.
        self.allows_parallel_calls = True
        self.must_call = False
        self._only: str | None = None
        self._unused = unused

    @property
    def callable_tools(self) -> dict[str, Tool]:
        return self.tools if self._only is None else {self._only: self.tools[self._only]}

    def read(self, fields: Any, kind: type[_S], where: str) -> _S:
        """A tool's own fields. Reports the others, but for a schema, without which it is wrong."""
        tool = read_item(fields, kind, where)
        for key in unknown_keys(fields, kind):
            is_schema = isinstance(fields[key], dict) and "properties" in fields[key]
            if is_schema and key != "output_schema" and getattr(tool, "parameters", {}) is None:
                problem = f"{where} has its schema under {quoted(key)}. Call that key parameters."
                raise RequestError(problem, f"{where}.parameters")
            self._unused.append(f"tools[].{key}")
        return tool

    def add(self, tool: Tool, where: str) -> None:
        name = full_name(tool.name, tool.namespace)
        if not _NAME.fullmatch(name):
            raise _check.refuse(f"{where}.name", "up to 128 letters, digits and _.-/:", name)
        if name in self.tools:
            raise RequestError(f"Two tools are named {quoted(name)}.", f"{where}.name")
        self.tools[name] = tool

    def add_free_text(
        self, name: str, description: str, grammar: str, where: str, namespace: str | None = None
    ) -> None:
        about = "The tool's whole input, as plain text."
        if grammar:
            about += f" It must follow this grammar:\n{grammar}"
            self._unused.append("tools.format")
        parameters = {
            "type": "object",
            "properties": {FREE_TEXT_PARAMETER: {"type": "string", "description": about}},
            "required": [FREE_TEXT_PARAMETER],
        }
        self.add(Tool(name, description, parameters, namespace, takes_free_text=True), where)

    def skip_hosted(self, entry: Json, where: str, shape: str) -> None:
        """Reports a tool that only the API's vendor can run. A client's own must have `shape`."""
        kind = entry["type"]
        is_misspelt = difflib.get_close_matches(kind.lower(), ("function", "custom"), 1, 0.8)
        if is_misspelt or "function" in entry or "input_schema" in entry:
            raise wrong_shape(where, shape)
        self._unused.append(f"tools.{kind}")

    def choose(self, mode: str, allowed: Collection[str] | None = None) -> None:
        """With `none` the model is shown no tools, since nothing else would stop it calling one."""
        if _check.choice("tool_choice", mode, ("none", "auto", "required")) == "none":
            allowed = ()
        if allowed is not None:
            self.tools = {name: tool for name, tool in self.tools.items() if name in allowed}
        self.must_call = mode == "required"
        if self.must_call and not self.tools:
            raise RequestError("tool_choice requires a call, but there is no tool.", "tool_choice")

    def force(self, name: str) -> None:
        """One call of this tool. The model still sees all, so that the prompt stays the same."""
        self.check_offered(name)
        self._only, self.must_call, self.allows_parallel_calls = name, True, False

    def check_offered(self, name: str) -> None:
        if name not in self.tools:
            raise RequestError(
                f"tool_choice names {quoted(name)}, which is not among the tools.", "tool_choice"
            )

    def find(self, name: str) -> Tool:
        """A model may call a tool that was not offered. The client can tell it so."""
        return self.tools.get(name) or Tool(name)

    def for_template(self) -> list[Json]:
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": tool.description,
                    "parameters": tool.parameters or {"type": "object", "properties": {}},
                },
            }
            for name, tool in self.tools.items()
        ]


def wrong_shape(where: str, shape: str) -> RequestError:
    return RequestError(f"On this route, {where} must look like {shape}.", where)


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
